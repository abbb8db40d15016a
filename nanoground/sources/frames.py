"""The frame that a label file's pixels refer to, and the way from there to the upright photo."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nanoground.data.examples import Tally
from nanoground.data.images import image_header
from nanoground.data.targets import clip, has_area, is_far_outside, to_number
from nanoground.errors import UserError

BOX_FRAMES = ("stated", "upright")


class Frame(NamedTuple):
    width: float
    height: float
    orientation: int = 1  # EXIF's, if the boxes lie in the stored pixels of a photo that viewers turn

    def in_unit(self, corners: Sequence[float]) -> tuple[float, ...]:
        """A box of this frame in 0-1 of the upright photo, with its corners in order."""
        (x1, x2), (y1, y2) = (
            sorted(x / self.width for x in corners[::2]),
            sorted(y / self.height for y in corners[1::2]),
        )
        if self.orientation >= 5:
            x1, y1, x2, y2 = y1, x1, y2, x2
        if self.orientation in (2, 3, 6, 7):
            x1, x2 = 1 - x2, 1 - x1
        if self.orientation in (3, 4, 7, 8):
            y1, y2 = 1 - y2, 1 - y1
        return x1, y1, x2, y2

    def target(self, corners: Sequence[float], task: str, where: str, tally: Tally) -> tuple[float, ...]:
        """Likewise, and rounded and clipped. It may have no area."""
        if is_far_outside(unit := self.in_unit(corners)):
            raise UserError(f"the box {corners} lies far outside the photo of {self.width:g}×{self.height:g} pixels")
        if has_area(bbox := clip(unit)) and not has_area(corners):
            tally.fix(task, "box with swapped corners", where)
        if has_area(bbox) and (min(unit) < -1e-4 or max(unit) > 1 + 1e-4):
            tally.fix(task, "box clipped to the photo", where)
        return bbox


def stated_size(width: object, height: object) -> tuple[float, float]:
    """(0, 0) where the labels give none."""
    try:
        return to_number(width), to_number(height)
    except UserError:
        return 0, 0


def frame_of(
    path: str, stated: tuple[float, float], box_frame: str | None, task: str, where: str, tally: Tally
) -> Frame:
    """The size that the labels state. Without `box_frame`, one that is not the photo's, or a multiple, is refused."""
    width, height, orientation = image_header(path)
    if stated == (width, height) or box_frame == "upright":
        return Frame(width, height)
    if min(stated) <= 0:  # they state none
        if box_frame == "stated":
            return Frame(*((height, width) if orientation >= 5 else (width, height)), orientation)
        if orientation != 1:
            reason = "boxes on a photo with EXIF rotation are in the upright one; --box_frame stated: the stored one"
            tally.assume(task, reason, where)
        return Frame(width, height)

    def scales_to(across: int, down: int) -> bool:
        """Either size may have been rounded to whole pixels."""
        return abs(math.log(stated[0] / stated[1] * down / across)) <= max(0.005, 1 / min(*stated, across, down))

    sizes = f"the labels state {stated[0]:g}×{stated[1]:g}, and the upright photo is {width}×{height}"
    if not box_frame and not scales_to(width, height):
        choose = "--box_frame stated reads the boxes in the stated size, and --box_frame upright in the photo's"
        raise UserError(f"{sizes}, which is another shape. {choose}")
    if (stated[0] - stated[1]) * (width - height) < 0 and not scales_to(width, height):
        if orientation >= 5:  # some labelling tools ignore EXIF
            return Frame(*stated, orientation)
        if scales_to(height, width):
            raise UserError(f"{sizes}, with no EXIF to say which way it was turned, so --box_frame stated cannot apply")
    tally.fix(task, "boxes scaled from the stated size to the photo's; see --box_frame", f"{sizes}: {where}")
    return Frame(*stated)


def around_rotated(corners: list[float], rotation: object, task: str, where: str, tally: Tally) -> list[float]:
    """The upright box around one that is turned about its centre by `rotation` degrees, as CVAT exports it."""
    if rotation in (None, "") or not to_number(rotation) % 180:
        return corners
    tally.fix(task, "rotated box replaced by the upright box around it", where)
    angle = math.radians(to_number(rotation))
    cos, sin = round(abs(math.cos(angle)), 12), round(abs(math.sin(angle)), 12)
    x1, y1, x2, y2 = corners
    x, y, width, height = (x1 + x2) / 2, (y1 + y2) / 2, abs(x2 - x1), abs(y2 - y1)
    dx, dy = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return [x - dx, y - dy, x + dx, y + dy]


def refuse_rotation(field: str, value: object) -> None:
    """Outside CVAT's attribute, tools differ on an angle's unit and on the point that it turns about."""
    if value not in (None, "") and to_number(value):
        raise UserError(f"{field} is {value}, and only CVAT's rotation attribute is read; export upright boxes")
