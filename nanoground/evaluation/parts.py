"""Splits rows into the prompts that a model answers, one for each tile, and joins the answers again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, product
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image, ImageOps

from nanoground.data.classes import is_tiled
from nanoground.data.images import image_size, load_image
from nanoground.data.rows import Row
from nanoground.errors import UserError
from nanoground.evaluation.answers import AnswerReader, Completion
from nanoground.evaluation.ballots import class_reader
from nanoground.evaluation.tiles import Window, cover, join
from nanoground.model.samples import EncodedImage
from nanoground.model.settings import Settings

if TYPE_CHECKING:
    from nanoground.model.prompts import PromptEncoder

Answer = Completion | UserError  # a model's answer, or why the row cannot be run


class Part(NamedTuple):
    """One prompt of a row: its question on one tile. A row that is not tiled has a single part, with no tile."""

    row_number: int
    tile: Window | None = None
    is_last: bool = True  # of its row


def split_rows(rows: Sequence[Row], row_numbers: Iterable[int], tile_size: int) -> Iterator[Part]:
    """Yields the parts of these rows: one for each tile of a row that is tiled, and a single one for any other row.

    Neighbouring rows on one photo go through its tiles together, so that they share the decoding and the pixels.
    """

    def photo_to_tile(row_number: int) -> str | None:
        if not tile_size:
            return None
        row = rows[row_number]
        return row.images[0] if is_tiled(row) else None

    for photo, numbers_on_photo in groupby(row_numbers, photo_to_tile):
        try:
            tiles = cover(image_size(photo), tile_size) if photo else []
        except UserError:  # reading the whole photo will say why
            tiles = []
        if len(tiles) > 1:
            for tile, row_number in product(tiles, numbers_on_photo):
                yield Part(row_number, tile, is_last=tile == tiles[-1])
        else:
            yield from map(Part, numbers_on_photo)


def join_parts(
    answers: Iterable[tuple[Part, Answer]], rows: Sequence[Row], settings: Settings, reader: AnswerReader
) -> Iterator[Answer]:
    """Joins the answers of each row's tiles, and yields the row's answer as soon as its last part is answered.

    If a part could not be run, its error is the row's answer.
    """
    pending: dict[int, dict] = defaultdict(dict)  # the answers so far, by row number and tile
    for part, answer in answers:
        if part.tile is None:
            yield answer
            continue
        pending[part.row_number][part.tile] = answer
        if part.is_last:
            tile_answers = pending.pop(part.row_number)
            errors = [error for error in tile_answers.values() if isinstance(error, UserError)]
            class_of = class_reader(rows[part.row_number], settings)
            yield errors[0] if errors else join(tile_answers, reader, class_of)


class PhotoReader:
    """Reads photos and their tiles. With `upside_down`, it first flips each photo vertically.

    It keeps the latest photo, so that a photo is decoded once for all its tiles.
    """

    def __init__(self, upside_down: bool = False):
        self.upside_down = upside_down
        self.latest: dict[str, Image.Image | str] = {}  # one path, with its photo or with what is wrong with it

    def read(self, path: str, tile: Window | None) -> Image.Image:
        """Returns the tile of a photo, or with no tile the whole photo. Raises UserError if it cannot be read."""
        if path not in self.latest:
            self.latest.clear()
            try:
                self.latest[path] = ImageOps.flip(load_image(path)) if self.upside_down else load_image(path)
            except UserError as error:
                self.latest[path] = str(error)
        photo = self.latest[path]
        if isinstance(photo, str):
            raise UserError(photo)
        return photo.crop(tile) if tile else photo

    def encode(self, encoder: "PromptEncoder", path: str, tile: Window | None) -> EncodedImage:
        """Returns the tile of a photo, or with no tile the whole photo, as the model takes it."""
        image = encoder.encode_image(path, lambda _: self.read(path, tile))
        if tile:
            image.path += f"#{tile}"  # the token tree takes images of one path for the same pixels
        return image
