"""Converts boxes from the coordinates of a label file to 0-1 of the upright photo.

The two differ where the photo was resized after labelling, or where its EXIF orientation tells viewers to turn it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nanoground.data.examples import Tally
from nanoground.data.images import image_header
from nanoground.data.targets import clip, has_area, is_far_outside, to_number
from nanoground.errors import UserError

BOX_FRAMES = ("stated", "upright")

# These EXIF orientations need each step on the way from the stored pixels to the upright photo.
_SWAPS_AXES = (5, 6, 7, 8)
_MIRRORS_X = (2, 3, 6, 7)
_MIRRORS_Y = (3, 4, 7, 8)
_ROUNDING = 1e-4  # A box that passes an edge by less than this share of the photo does not count as clipped.


class Frame(NamedTuple):
    """The coordinate system of a label file's boxes: its size, and the EXIF orientation that makes it upright."""

    width: float
    height: float
    orientation: int = 1  # EXIF's, if the boxes lie in the stored pixels of a photo that viewers turn

    def in_unit(self, corners: Sequence[float]) -> tuple[float, ...]:
        """Converts x1, y1, x2, y2 in this frame to 0-1 of the upright photo, and puts swapped corners in order."""
        x1, x2 = sorted(x / self.width for x in corners[::2])
        y1, y2 = sorted(y / self.height for y in corners[1::2])
        if self.orientation in _SWAPS_AXES:
            x1, y1, x2, y2 = y1, x1, y2, x2
        if self.orientation in _MIRRORS_X:
            x1, x2 = 1 - x2, 1 - x1
        if self.orientation in _MIRRORS_Y:
            y1, y2 = 1 - y2, 1 - y1
        return x1, y1, x2, y2

    def target(self, corners: Sequence[float], task: str, where: str, tally: Tally) -> tuple[float, ...]:
        """Converts a box in this frame to the box of a row: in 0-1 of the upright photo, rounded and clipped.

        The result may have no area. Fixes are counted in `tally`, and a box far outside the photo raises UserError.
        """
        unclipped = self.in_unit(corners)
        if is_far_outside(unclipped):
            raise UserError(f"the box {corners} lies far outside the photo of {self.width:g}×{self.height:g} pixels")
        bbox = clip(unclipped)
        if has_area(bbox):
            if not has_area(corners):
                tally.fix(task, "box with swapped corners", where)
            if min(unclipped) < -_ROUNDING or max(unclipped) > 1 + _ROUNDING:
                tally.fix(task, "box clipped to the photo", where)
        return bbox


def stated_size(width: object, height: object) -> tuple[float, float]:
    """Returns the photo's width and height as a label file states them, or (0, 0) if either is not a number."""
    try:
        return to_number(width), to_number(height)
    except UserError:
        return 0, 0


def frame_of(
    path: str, stated: tuple[float, float], box_frame: str | None, task: str, where: str, tally: Tally
) -> Frame:
    """Returns the coordinate system, in pixels, of the boxes on the photo at `path`.

    `stated` is the photo's size according to the labels, or (0, 0) if they give none. By default the boxes are in the
    stated size, or without one in the upright photo. A stated size with another aspect ratio raises UserError.

    `box_frame` is the user's --box_frame. "upright" ignores the stated size. "stated" accepts another aspect ratio, and
    reads the boxes before EXIF rotation if the stated size is missing or has the unrotated photo's orientation.
    """
    width, height, orientation = image_header(path)
    if stated == (width, height) or box_frame == "upright":
        return Frame(width, height)

    if min(stated) <= 0:  # The labels state no size.
        if box_frame == "stated":
            stored_size = (height, width) if orientation in _SWAPS_AXES else (width, height)
            return Frame(*stored_size, orientation)
        if orientation != 1:
            reason = "boxes on a photo with EXIF rotation are in the upright one; --box_frame stated: the stored one"
            tally.assume(task, reason, where)
        return Frame(width, height)

    sizes = f"the labels state {stated[0]:g}×{stated[1]:g}, and the upright photo is {width}×{height}"
    if not _same_aspect_ratio(stated, (width, height)):
        if not box_frame:
            choices = "--box_frame stated reads the boxes in the stated size, and --box_frame upright in the photo's"
            raise UserError(f"{sizes}, which is another shape. {choices}")
        is_turned = (stated[0] - stated[1]) * (width - height) < 0  # One size is landscape, and the other portrait.
        if is_turned and orientation in _SWAPS_AXES:  # Some labelling tools ignore EXIF.
            return Frame(*stated, orientation)
        if is_turned and _same_aspect_ratio(stated, (height, width)):
            raise UserError(f"{sizes}, with no EXIF to say which way it was turned, so --box_frame stated cannot apply")
    tally.fix(task, "boxes scaled from the stated size to the photo's; see --box_frame", f"{sizes}: {where}")
    return Frame(*stated)


def _same_aspect_ratio(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Returns whether two sizes have one aspect ratio, given that either may have been rounded to whole pixels."""
    quotient_of_ratios = first[0] / first[1] * second[1] / second[0]
    tolerance = max(0.005, 1 / min(*first, *second))
    return abs(math.log(quotient_of_ratios)) <= tolerance


def around_rotated(corners: list[float], rotation: object, task: str, where: str, tally: Tally) -> list[float]:
    """Returns the axis-aligned box around a box that CVAT has rotated about its centre by `rotation` degrees."""
    if rotation in (None, "") or to_number(rotation) % 180 == 0:
        return corners
    tally.fix(task, "rotated box replaced by the upright box around it", where)
    angle = math.radians(to_number(rotation))
    cos = round(abs(math.cos(angle)), 12)  # The rounding makes the cosine of a right angle exactly 0.
    sin = round(abs(math.sin(angle)), 12)
    x1, y1, x2, y2 = corners
    centre_x = (x1 + x2) / 2
    centre_y = (y1 + y2) / 2
    width = abs(x2 - x1)
    height = abs(y2 - y1)
    half_width = (width * cos + height * sin) / 2
    half_height = (width * sin + height * cos) / 2
    return [centre_x - half_width, centre_y - half_height, centre_x + half_width, centre_y + half_height]


def refuse_rotation(field: str, value: object) -> None:
    """Raises UserError if a label's `field` holds an angle other than 0.

    Outside CVAT's attribute, tools differ on an angle's unit and on the point that the box turns about.
    """
    if value not in (None, "") and to_number(value) != 0:
        raise UserError(f"{field} is {value}, and only CVAT's rotation attribute is read; export upright boxes")
