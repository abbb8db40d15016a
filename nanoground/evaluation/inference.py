"""A model's greedy answers to rows, and its log-probs of given options."""

import gc
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from tqdm import tqdm

from nanoground.data.prefetch import prefetch
from nanoground.data.rows import Row
from nanoground.errors import UserError, warn
from nanoground.evaluation.answers import Completion
from nanoground.evaluation.confidence import FOUR_NUMBERS, LOWEST, box_scores
from nanoground.flags import Args
from nanoground.model.distributed import World
from nanoground.model.policy import Policy, load_policy
from nanoground.model.prompts import PromptEncoder
from nanoground.model.samples import Prompt, Sample, Sampling
from nanoground.rollout.agreement import check_engine
from nanoground.rollout.engine import Engine
from nanoground.rollout.start import start_engine

CHECKED_ROWS, CHECKED_TOKENS = 8, 64  # on which the engine is compared with the model: enough to reach the digits


@dataclass
class _Chunks:
    rows: Sequence[Row]
    encoder: PromptEncoder

    def __getitem__(self, numbers: Sequence[int]) -> dict[int, Prompt | UserError]:
        """By row number: the prompt, or why the row cannot be run."""
        image = cache(self.encoder.encode_image)
        results: dict[int, Prompt | UserError] = {}
        for i in numbers:
            try:
                results[i] = self.encoder.encode(row := self.rows[i], list(map(image, row.images)))
            except UserError as error:
                results[i] = error
        return results


def _encoded(policy: Policy, rows: Sequence[Row], numbers: range) -> Iterator[dict[int, Prompt | UserError]]:
    size = min(policy.args.rollout_batch_size, 128)
    chunks = [numbers[i : i + size] for i in range(0, len(numbers), size)]
    quiet = not policy.world.is_main or len(chunks) < 2
    with tqdm(desc="answers", total=len(numbers), leave=False, disable=quiet) as bar:
        for chunk in prefetch(_Chunks(rows, policy.encoder), chunks, policy.loader_workers):
            yield chunk
            bar.update(len(chunk))


def _count_as_wrong(rows: Sequence[Row], results: Mapping[int, object]) -> int:
    dropped = [i for i, result in results.items() if isinstance(result, UserError)]
    for i in dropped[:3]:
        warn(f"counted as wrong: {rows[i].where} (id {rows[i].id}): {results[i]}")
    return len(dropped)


def _completion(encoder: PromptEncoder, sample: Sample) -> Completion:
    text, scales = encoder.decode(sample), encoder.boxes.scales([image.size for image in sample.prompt.images])
    scores = None
    if sample.prompt.images and not math.isnan(sum(sample.logprobs)):
        pieces = encoder.tokenizer.batch_decode([[i] for i in sample.ids], clean_up_tokenization_spaces=False)
        scores = box_scores(pieces, sample.logprobs)
        if len(scores) != (boxes := len(FOUR_NUMBERS.findall(text))):  # as when an object has its key twice
            scores = [min(scores, default=LOWEST)] * boxes
    return Completion(text, sample.truncated, scales, scores)


def _answers(engine: Engine, rows: Sequence[Row], numbers: range, limit: int) -> Iterator[Completion | UserError]:
    """Each row's answer as soon as its batch is done, or why it cannot be run. Nothing is kept."""
    for chunk in _encoded(engine.policy, rows, numbers):
        samples = iter(engine.generate([one for one in chunk.values() if isinstance(one, Prompt)], Sampling(limit)))
        for one in chunk.values():
            yield _completion(engine.policy.encoder, next(samples)) if isinstance(one, Prompt) else one


def generate_answers(engine: Engine, rows: Sequence[Row], args: Args) -> tuple[list[str], int]:
    """Each row's greedy completion, shared out over the processes; and how many rows could not be run."""
    world, limit = engine.policy.world, args.max_completion_length
    numbers = range(world.rank, len(rows), world.size)
    own = dict(zip(numbers, _answers(engine, rows, numbers, limit), strict=True))
    by_row = dict(world.gather([(i, one) for i, one in own.items() if isinstance(one, Completion)]))
    if (cut := sum(text.truncated for text in by_row.values())) and world.is_main:
        warn(f"{cut} of {len(rows)} answers were cut at --max_completion_length {limit}")
    return [by_row.get(i, "") for i in range(len(rows))], sum(world.gather([_count_as_wrong(rows, own)]))


class Predictor:
    """A model, loaded for evaluation."""

    def __init__(self, args: Args):
        self.policy, self.args = load_policy(args, World()), args
        self.settings = self.policy.settings
        self.engine: Engine | None = None
        self.dropped = 0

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
            self.engine = start_engine(self.policy, self.args)
            self._check(self.engine, [rows[i] for i in range(min(len(rows), CHECKED_ROWS))])
        return self.engine

    def answer(self, rows: Sequence[Row]) -> list[str]:
        texts, dropped = generate_answers(self._started(rows), rows, self.args)
        self.dropped += dropped
        return texts

    def stream(self, rows: Sequence[Row]) -> Iterator[Completion | UserError]:
        return _answers(self._started(rows), rows, range(len(rows)), self.args.max_completion_length)

    def _check(self, engine: Engine, rows: Sequence[Row]) -> None:
        prompts = [prompt for prompt in self.policy.encoder.encode_all(rows) if isinstance(prompt, Prompt)]
        samples = engine.generate(prompts, Sampling(min(CHECKED_TOKENS, self.args.max_completion_length)))
        check_engine(self.policy, samples, self.args.max_logprob_gap)

    @torch.no_grad()
    def option_logprobs(self, rows: Sequence[Row], options: list[list[str]]) -> list[list[float]]:
        """Of each option and its end of turn, as the answer to its row. A row's options are branches of one tree."""
        policy = self.policy
        sums = [[-float("inf")] * len(choices) for choices in options]
        for chunk in _encoded(policy, rows, range(len(rows))):
            self.dropped += _count_as_wrong(rows, chunk)
            prompts = {i: one for i, one in chunk.items() if isinstance(one, Prompt)}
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
