"""Converts a box from the scale that --boxes_in names to 0-1 of the upright photo, and refuses a wrong scale."""

from nanoground.data.box_formats import is_fractions
from nanoground.data.examples import Tally
from nanoground.data.targets import WrongScale, has_area, is_far_outside
from nanoground.errors import UserError
from nanoground.sources.frames import Frame

SCALES = ("unit", "pixels", "thousandths", "padded", "none")


def in_scale(frame: Frame, scale: str | None) -> Frame:
    """Returns a photo's pixel `frame` in `scale`: as it is for pixels, 1000×1000 for thousandths, and otherwise 1×1."""
    if scale == "pixels":
        return frame
    side = 1000 if scale == "thousandths" else 1
    return Frame(side, side, frame.orientation)


def without_padding(corners: list[float], width: float, height: float) -> list[float]:
    """Converts a box from 0-1 of the photo padded to a square, equally on both sides, to 0-1 of the photo itself."""
    square_side = max(width, height)
    photo_sides = (width, height, width, height)
    return [0.5 + (value - 0.5) * square_side / side for value, side in zip(corners, photo_sides)]


def check_scale(corners: list[float], frame: Frame, scale: str | None, other_scales: str) -> None:
    """Raises WrongScale if a box cannot be in `scale`, because it is made of fractions or lies far outside `frame`.

    If the user has given no scale, the message suggests `other_scales`.
    """
    if scale in ("pixels", "thousandths") and is_fractions(corners):
        raise WrongScale(f"the box {corners} is in 0-1, not in {scale}; see --boxes_in")
    if is_far_outside(frame.in_unit(corners)):
        if scale is None:
            raise WrongScale(f"the box {corners} is outside 0-1; give --boxes_in {other_scales}")
        size = f"{frame.width:g}×{frame.height:g}"
        raise WrongScale(f"the box {corners} lies far outside {size}; is --boxes_in {scale} right?")


def target_with_area(corners: list[float], frame: Frame, task: str, where: str, tally: Tally) -> tuple[float, ...]:
    """Converts a box in `frame` to 0-1 of the upright photo, rounded and clipped.

    Raises UserError if the box has swapped corners, has no area, or lies far outside the photo.
    """
    if has_area(corners):
        bbox = frame.target(corners, task, where, tally)
        if has_area(bbox):  # Clipping and rounding can take a box's area away.
            return bbox
    raise UserError(f"the box {corners} has no area: it must be [x1, y1, x2, y2] with x2 > x1 and y2 > y1")
