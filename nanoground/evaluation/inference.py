"""A model's greedy answers to rows, and its log-probs of given options."""

import gc
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby, product
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageOps
from tqdm import tqdm

from nanoground.data.classes import is_tiled
from nanoground.data.images import image_size, load_image, stored_size
from nanoground.data.prefetch import prefetch
from nanoground.data.rows import Row
from nanoground.errors import UserError, warn
from nanoground.evaluation.answers import AnswerReader, Completion
from nanoground.evaluation.confidence import FOUR_NUMBERS, LOWEST, box_scores
from nanoground.evaluation.tiles import Window, cover, join
from nanoground.model.distributed import World
from nanoground.model.loading import ModelSource
from nanoground.model.policy import Policy, load_policy
from nanoground.model.prompts import PromptEncoder
from nanoground.model.samples import EncodedImage, Prompt, Sample, Sampling
from nanoground.model.settings import Settings
from nanoground.parser import Args
from nanoground.rewards.text import Tags
from nanoground.rollout.engine import Engine, check_engine, logprob_gap
from nanoground.rollout.openai_engine import OpenAIEngine
from nanoground.rollout.start import start_engine

ROOM_TO_THINK = 2048  # tokens, for a thinking model that has no stored length
CHUNK_PROMPTS, CHUNK_PIXELS = 128, 40_000_000  # a pixel is held in up to 10 bytes, and a worker is two chunks ahead
CHECKED_ROWS, CHECKED_TOKENS = 8, 64  # on which the engine is compared with the model: enough to reach the digits


class Ask(NamedTuple):
    """One prompt of a row. A row that is not tiled has no other."""

    number: int
    tile: Window | None = None
    last: bool = True


Encoded = dict[Ask, Prompt | UserError]  # each prompt, or why it cannot be run


def _asks(rows: Sequence[Row], numbers: Iterable[int], tile_size: int) -> Iterator[Ask]:
    """Neighbouring rows on one photo go through its tiles together, so that they share the decoding and the pixels."""
    for photos, same in groupby(numbers, lambda i: tile_size and is_tiled(row := rows[i]) and row.images):
        tiles = []
        with suppress(UserError):  # reading the whole photo will say why
            tiles = cover(image_size(photos[0]), tile_size) if photos else []
        if len(tiles) > 1:
            yield from (Ask(i, tile, tile == tiles[-1]) for tile, i in product(tiles, same))
        else:
            yield from map(Ask, same)


def _chunks(policy: Policy, rows: Sequence[Row], numbers: range, tile_size: int) -> Iterator[list[Ask]]:
    """Prompts that are prepared and answered together: fewer where the model sees large images."""
    chunk: list[Ask] = []
    pixels: dict[tuple, int] = {}
    for ask in _asks(rows, numbers, tile_size):
        chunk.append(ask)
        for path in rows[ask.number].images:
            with suppress(UserError, ValueError):  # the encoder will say why
                size = (tile_size, tile_size) if ask.tile else stored_size(path)
                pixels[path, ask.tile] = math.prod(policy.family.target_size(size) or size)
        if len(chunk) == min(policy.args.rollout_batch_size, CHUNK_PROMPTS) or sum(pixels.values()) > CHUNK_PIXELS:
            yield chunk
            chunk, pixels = [], {}
    if chunk:
        yield chunk


@dataclass
class _Prompts:
    rows: Sequence[Row]
    encoder: PromptEncoder
    upside_down: bool = False
    photo: dict[str, Image.Image | str] = field(default_factory=dict)  # the latest one, or what is wrong with it

    def __getitem__(self, asks: Sequence[Ask]) -> Encoded:
        image = cache(self._image)
        results: Encoded = {}
        for ask in asks:
            try:
                row = self.rows[ask.number]
                results[ask] = self.encoder.encode(row, [image(path, ask.tile) for path in row.images])
            except UserError as error:
                results[ask] = UserError(str(error))  # its traceback would hold the photo
        return results

    def _image(self, path: str, tile: Window | None) -> EncodedImage:
        image = self.encoder.encode_image(path, lambda _: self._decoded(path, tile))
        image.path += f"#{tile}" if tile else ""  # the tree takes images of one path for the same pixels
        return image

    def _decoded(self, path: str, tile: Window | None) -> Image.Image:
        """Once for all of a photo's tiles, which may fill several chunks."""
        if path not in self.photo:
            self.photo.clear()
            try:
                self.photo[path] = ImageOps.flip(load_image(path)) if self.upside_down else load_image(path)
            except UserError as error:
                self.photo[path] = str(error)
        if isinstance(photo := self.photo[path], str):
            raise UserError(photo)
        return photo.crop(tile) if tile else photo


def _encoded(policy: Policy, prompts: _Prompts, numbers: range, tile_size: int = 0) -> Iterator[Encoded]:
    chunks = _chunks(policy, prompts.rows, numbers, tile_size)
    with tqdm(desc="answers", total=len(numbers), leave=False, delay=2, disable=not policy.world.is_main) as bar:
        for chunk in prefetch(prompts, chunks, policy.loader_workers):
            yield chunk
            bar.update(sum(ask.last for ask in chunk))


def _count_as_wrong(rows: Sequence[Row], results: Mapping[int, object]) -> int:
    dropped = [i for i, result in results.items() if isinstance(result, UserError)]
    for i in dropped[:3]:
        warn(f"counted as wrong: {rows[i].where} (id {rows[i].id}): {results[i]}")
    return len(dropped)


def _completion(encoder: PromptEncoder, sample: Sample, sampling: Sampling) -> Completion:
    text, scales = encoder.decode(sample), encoder.boxes.scales([image.size for image in sample.prompt.images])
    scores = None
    if sample.prompt.images and not math.isnan(sum(sample.logprobs)):
        pieces = encoder.tokenizer.batch_decode([[i] for i in sample.ids], clean_up_tokenization_spaces=False)
        scores = box_scores(pieces, sample.logprobs)
        if len(scores) != (boxes := len(FOUR_NUMBERS.findall(text))):  # as when an object has its key twice
            scores = [min(scores, default=LOWEST)] * boxes
    return Completion(text, sample.truncated, scales, scores, looped=sampling.loops(sample.ids))


def _answers(
    engine: Engine, rows: Sequence[Row], numbers: range, limit: int, reader: AnswerReader, upside_down: bool = False
) -> Iterator[Completion | UserError]:
    """Each row's answer as soon as its batch is done, or why it cannot be run. Nothing is kept."""
    policy = engine.policy
    pending: dict[int, dict] = defaultdict(dict)  # by row and tile
    for chunk in _encoded(policy, _Prompts(rows, policy.encoder, upside_down), numbers, policy.settings.tile_size):
        results: dict[Ask, Any] = dict(chunk)
        ready = {ask: one for ask, one in chunk.items() if isinstance(one, Prompt)}
        boxed = {ask for ask, one in ready.items() if '"bbox"' in one.row.solution or "[]" in one.row.solution}
        for of_boxes in (True, False):  # only boxes are ended where they loop: a table of zeros may be right
            prompts = {ask: one for ask, one in ready.items() if (ask in boxed) == of_boxes}
            sampling = Sampling(limit, end_loops=of_boxes)
            for ask, sample in zip(prompts, engine.generate(list(prompts.values()), sampling) if prompts else ()):
                results[ask] = _completion(policy.encoder, sample, sampling)
        for ask, result in results.items():
            pending[ask.number][ask.tile] = result
            if ask.last:
                own = pending.pop(ask.number)
                errors = [one for one in own.values() if isinstance(one, UserError)]
                yield errors[0] if errors else join(own, reader) if ask.tile else result


def generate_answers(engine: Engine, rows: Sequence[Row], limit: int, tags: Tags) -> tuple[list[str], int]:
    """Each row's greedy completion, shared out over the processes; and how many rows could not be run."""
    world = engine.policy.world
    numbers = range(world.rank, len(rows), world.size)
    own = dict(zip(numbers, _answers(engine, rows, numbers, limit, AnswerReader(tags, False)), strict=True))
    by_row = dict(world.gather([(i, one) for i, one in own.items() if isinstance(one, Completion)]))
    if (cut := sum(text.truncated and not text.looped for text in by_row.values())) and world.is_main:
        warn(f"{cut} of {len(rows)} answers were cut at --max_completion_length {limit}")
    return [by_row.get(i, "") for i in range(len(rows))], sum(world.gather([_count_as_wrong(rows, own)]))


class Predictor:
    """A model, loaded for evaluation."""

    def __init__(self, args: Args, longest_target: int = 0):
        """`longest_target` is the most tokens that a right answer can have, where the answers are known."""
        self.reader, self.args = AnswerReader(Tags.of(args), args.lenient), args
        native = ModelSource(args.model, args.seed).family.native_prompt()
        settings = Settings.of(args, native=native)
        if native and args.native_prompt is None and not args.box_format and not settings.tuned:
            settings = replace(settings, native_prompt=True, box_format=native.box_format)
        self.policy = load_policy(args, World(), settings)
        self.settings = settings
        thinks = self.policy.encoder.template.thinks and not settings.tuned
        room = ROOM_TO_THINK if thinks else settings.max_completion_length
        if not settings.tile_size:
            room = max(room, longest_target)
        self.max_completion_length: int = args.max_completion_length or room
        self.engine: Engine | None = None

    def adopt(self, engine: Engine | None) -> None:
        """Use an engine that `close` left, of a model of the same shape."""
        if engine:
            engine.load_weights(self.policy)
        self.engine = engine

    def close(self) -> Engine | None:
        """Free the model. Returns the engine, if it is worth keeping for the next one."""
        engine = self.engine if self.engine and self.engine.slow_to_start else None
        if engine:
            del engine.policy
        del self.policy, self.engine
        gc.collect()
        return engine

    def _started(self, rows: Sequence[Row]) -> Engine:
        if self.engine is None:
            self.engine = (
                OpenAIEngine(self.policy)
                if self.args.server_url
                else start_engine(self.policy, self.args, self.max_completion_length)
            )
            self._check(self.engine, rows)
        return self.engine

    def stream(self, rows: Sequence[Row], upside_down: bool = False) -> Iterator[Completion | UserError]:
        limit = self.max_completion_length
        return _answers(self._started(rows), rows, range(len(rows)), limit, self.reader, upside_down)

    def _check(self, engine: Engine, rows: Sequence[Row]) -> None:
        asks = next(_chunks(self.policy, rows, range(len(rows))[:CHECKED_ROWS], self.settings.tile_size), [])
        chunk = _Prompts(rows, self.policy.encoder)[asks[:CHECKED_ROWS]]
        prompts = [one for one in chunk.values() if isinstance(one, Prompt)]
        samples = engine.generate(prompts, Sampling(min(CHECKED_TOKENS, self.max_completion_length)))
        if not self.args.server_url:
            check_engine(self.policy, samples, self.args.max_logprob_gap)
        elif (gap := logprob_gap(self.policy, samples)) > self.args.max_logprob_gap:
            warn(f"the server's log-probs are {gap:.2f} from --model's: its weights are others, or coarsely quantized")

    @torch.no_grad()
    def option_logprobs(self, rows: Sequence[Row], options: list[list[str]]) -> list[list[float]]:
        """Of each option and its end of turn, as the answer to its row. A row's options are branches of one tree."""
        if self.args.server_url:
            raise UserError("a server gives no log-probs of options; give --multiple_choice generate")
        policy = self.policy
        sums = [[-float("inf")] * len(choices) for choices in options]
        for chunk in _encoded(policy, _Prompts(rows, policy.encoder), range(len(rows))):
            _count_as_wrong(rows, {ask.number: one for ask, one in chunk.items()})
            prompts = {ask.number: one for ask, one in chunk.items() if isinstance(one, Prompt)}
            places = [(i, j) for i in prompts for j in range(len(options[i]))]
            samples = [Sample(prompts[i], self._as_answer(prompts[i], options[i][j])) for i, j in places]
            for batch in policy.micro_batches(samples):
                for k, total in zip(batch.index.tolist(), (policy(batch).logp * batch.mask).sum(1).tolist()):
                    sums[places[k][0]][places[k][1]] = total
        return sums

    def _as_answer(self, prompt: Prompt, text: str) -> list[int]:
        turn = {"role": "assistant", "content": [{"type": "text", "text": text}]}
        row = replace(prompt.row, messages=[*prompt.row.prompt, turn])
        return self.policy.encoder.encode(row, prompt.images).answer
