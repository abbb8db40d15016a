"""Runs a model on this machine: its answers to rows, and its log-probs of given options."""

import gc
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch

from nanoground.data.chats import text_part
from nanoground.data.rows import Row, batched
from nanoground.errors import UserError, warn
from nanoground.evaluation.answers import AnswerReader, Completion
from nanoground.evaluation.ballots import voted_answer
from nanoground.evaluation.chat_client import Reply
from nanoground.evaluation.chunks import ChunkEncoder, encoded_chunks, plan_chunks, runnable
from nanoground.evaluation.confidence import text_scores
from nanoground.evaluation.grading import wants_boxes
from nanoground.evaluation.parts import Answer, Part, join_parts
from nanoground.evaluation.predictor import CHECKED_ROWS, CHECKED_TOKENS, Predictor, inference_settings
from nanoground.evaluation.vote import TEMPERATURE
from nanoground.model.distributed import World
from nanoground.model.loading import ModelSource
from nanoground.model.policy import load_policy
from nanoground.model.prompts import PromptEncoder
from nanoground.model.samples import Prompt, Sample, Sampling
from nanoground.model.settings import Settings
from nanoground.parser import Args
from nanoground.rewards.text import Tags
from nanoground.rollout.engine import Engine, check_engine, logprob_gap
from nanoground.rollout.start import start_engine

MOST_NAMED = 3  # of the rows that cannot be run, in warnings


def generate_answers(engine: Engine, rows: Sequence[Row], limit: int, tags: Tags) -> tuple[list[str], int]:
    """Returns each row's greedy answer of at most `limit` tokens, and how many rows could not be run.

    The processes share the rows out, and each gets all the answers. A row that cannot be run gets an empty one.
    """
    world = engine.policy.world
    row_numbers = range(world.rank, len(rows), world.size)
    reader = AnswerReader(tags, lenient=False)
    stream = join_parts(_answer_parts(engine, rows, row_numbers, limit, reader), rows, engine.policy.settings, reader)
    local_answers = dict(zip(row_numbers, stream, strict=True))

    answered = [(number, answer) for number, answer in local_answers.items() if isinstance(answer, Completion)]
    completions = dict(world.gather(answered))
    num_cut = sum(completion.truncated and not completion.looped for completion in completions.values())
    if num_cut and world.is_main:
        warn(f"{num_cut} of {len(rows)} answers were cut at --max_completion_length {limit}")
    num_failed = sum(world.gather([_warn_of_failures(rows, local_answers)]))
    return [completions.get(number, "") for number in range(len(rows))], num_failed


def _answer_parts(
    engine: Engine,
    rows: Sequence[Row],
    row_numbers: range,
    limit: int,
    reader: AnswerReader,
    num_samples: int = 1,
    upside_down: bool = False,
) -> Iterator[tuple[Part, Answer]]:
    """Yields each part of these rows with its answer, a chunk at a time. Nothing is kept.

    An answer of boxes is the vote of `num_samples` samples, if that is over 1. Every other answer is greedy.
    """
    policy = engine.policy
    for chunk in encoded_chunks(policy, rows, row_numbers, policy.settings.tile_size, upside_down):
        prompts = runnable(chunk)
        for_boxes = {part: prompt for part, prompt in prompts.items() if wants_boxes(prompt.row, reader.tags)}
        for_text = {part: prompt for part, prompt in prompts.items() if part not in for_boxes}
        answers: dict[Part, Answer] = {part: error for part, error in chunk.items() if isinstance(error, UserError)}
        # Only an answer of boxes is ended where it loops. In any other, a table of zeros may be right.
        if num_samples > 1:
            sampling = Sampling(limit, n=num_samples, temperature=TEMPERATURE, end_loops=True, inference=True)
            answers |= _voted_answers(engine, for_boxes, sampling, reader)
        else:
            answers |= _greedy_answers(engine, for_boxes, Sampling(limit, end_loops=True))
        answers |= _greedy_answers(engine, for_text, Sampling(limit))
        for part in chunk:
            yield part, answers[part]


def _greedy_answers(engine: Engine, prompts: dict[Part, Prompt], sampling: Sampling) -> dict[Part, Completion]:
    """Returns each part's one answer, whose boxes are scored by their tokens' log-probs."""
    if not prompts:
        return {}
    samples = engine.generate(list(prompts.values()), sampling)
    return {part: _to_completion(engine.policy.encoder, sample, sampling) for part, sample in zip(prompts, samples)}


def _voted_answers(
    engine: Engine, prompts: dict[Part, Prompt], sampling: Sampling, reader: AnswerReader
) -> dict[Part, Completion]:
    """Returns for each part the vote of `sampling.n` samples, which share one pass over its prompt."""
    if not prompts:
        return {}
    policy = engine.policy
    seeded_prompts = [replace(prompt, seed=_seed_of(prompt, policy.args.seed)) for prompt in prompts.values()]
    groups = batched(engine.generate(seeded_prompts, sampling), sampling.n)
    answers = {}
    for (part, prompt), samples in zip(prompts.items(), groups, strict=True):
        completions = [_to_completion(policy.encoder, sample, sampling) for sample in samples]
        answers[part] = voted_answer(completions, prompt.row, policy.settings, reader)
    return answers


def _seed_of(prompt: Prompt, seed: int) -> int:
    """Returns the seed of a prompt's samples, made from --seed and from what the model reads.

    So a photo gets the same boxes whatever its name, and whichever other photos come with it.
    """
    checksums = [zlib.crc32(image.pil.tobytes()) for image in prompt.images if image.pil]
    return int(np.random.default_rng([seed, *checksums, *prompt.ids]).integers(2**62))


def _to_completion(encoder: PromptEncoder, sample: Sample, sampling: Sampling) -> Completion:
    """Returns a sample's text with its boxes in 0-1, and if it is greedy, with each box's score from the log-probs."""
    text = encoder.decode(sample)
    box_scales = encoder.boxes.scales([image.size for image in sample.prompt.images])
    scores = None
    if sample.prompt.images and not sampling.temperature and not math.isnan(sum(sample.logprobs)):
        tokens = encoder.tokenizer.batch_decode([[i] for i in sample.ids], clean_up_tokenization_spaces=False)
        scores = text_scores(text, tokens, sample.logprobs)
    return Completion(text, sample.truncated, box_scales, scores, looped=sampling.loops(sample.ids))


def _warn_of_failures(rows: Sequence[Row], results: Mapping[int, object]) -> int:
    """Names the first few rows whose result is an error, and returns how many such rows there are."""
    failed = [number for number, result in results.items() if isinstance(result, UserError)]
    for number in failed[:MOST_NAMED]:
        warn(f"counted as wrong: {rows[number].where} (id {rows[number].id}): {results[number]}")
    return len(failed)


class LocalPredictor(Predictor):
    """A model whose weights are loaded here. Its engine starts with the first question."""

    def __init__(self, args: Args, longest_target: int = 0):
        settings = inference_settings(args, ModelSource(args.model, args.seed).family.native_prompt())
        self.policy = load_policy(args, World(), settings)
        self.engine: Engine | None = None
        super().__init__(args, settings, self.policy.encoder.template.thinks, longest_target)

    def adopt(self, engine: Engine | None) -> None:
        if engine:
            engine.load_weights(self.policy)
        self.engine = engine

    def close(self) -> Engine | None:
        engine = self.engine if self.engine and self.engine.slow_to_start else None
        if engine:
            del engine.policy
        del self.policy, self.engine
        gc.collect()
        return engine

    def stream(self, rows: Sequence[Row], upside_down: bool = False) -> Iterator[Answer]:
        if self.engine is None:
            self.engine = start_engine(self.policy, self.args, self.max_completion_length)
            self._check(self.engine, rows)
        limit = self.max_completion_length
        answers = _answer_parts(self.engine, rows, range(len(rows)), limit, self.reader, self.args.samples, upside_down)
        return join_parts(answers, rows, self.settings, self.reader)

    def _check(self, engine: Engine, rows: Sequence[Row]) -> None:
        """Raises if the engine's log-probs on the first few rows are over --max_logprob_gap from the model's."""
        first_rows = range(min(len(rows), CHECKED_ROWS))
        parts = next(plan_chunks(self.policy, rows, first_rows, self.settings.tile_size), [])
        prompts = runnable(ChunkEncoder(rows, self.policy.encoder)[parts[:CHECKED_ROWS]])
        samples = engine.generate(list(prompts.values()), Sampling(min(CHECKED_TOKENS, self.max_completion_length)))
        check_engine(self.policy, samples, self.args.max_logprob_gap)

    @torch.no_grad()
    def option_logprobs(self, rows: Sequence[Row], options: list[list[str]]) -> list[list[float]]:
        """Returns for each row the log-prob of each option, with its end of turn. A row's options share its prompt."""
        logprobs = [[-math.inf] * len(row_options) for row_options in options]
        for chunk in encoded_chunks(self.policy, rows, range(len(rows))):
            _warn_of_failures(rows, {part.row_number: prompt for part, prompt in chunk.items()})
            samples = []
            places = []  # each sample's row number and option number
            for part, prompt in runnable(chunk).items():
                for option_number, option in enumerate(options[part.row_number]):
                    samples.append(Sample(prompt, self._answer_ids(prompt, option)))
                    places.append((part.row_number, option_number))
            for batch in self.policy.micro_batches(samples):
                sums = (self.policy(batch).logp * batch.mask).sum(1)
                for sample_number, logprob in zip(batch.index.tolist(), sums.tolist()):
                    row_number, option_number = places[sample_number]
                    logprobs[row_number][option_number] = logprob
        return logprobs

    def _answer_ids(self, prompt: Prompt, text: str) -> list[int]:
        """Returns the tokens of `text` as the answer to a prompt, with the end of turn."""
        answer = {"role": "assistant", "content": [text_part(text)]}
        row = replace(prompt.row, messages=[*prompt.row.prompt, answer])
        return self.policy.encoder.encode(row, prompt.images).answer


def gap_to_replies(args: Args, settings: Settings, replies: Sequence[tuple[Prompt, Reply]]) -> float | None:
    """Loads --model's weights, and returns the `logprob_gap` between them and a server's log-probs of its replies.

    Returns None if no reply has any text. It also does if the weights cannot be loaded, as when the server fills the
    GPU: the evaluation can go on without them.
    """
    try:
        policy = load_policy(args, World(), settings)
        samples = []
        for prompt, reply in replies:
            # The API gives no token ids. So each of our tokens gets the log-prob of the one that ends where it does.
            logprob_by_end: dict[int, float] = {}
            for end, logprob in zip(accumulate(map(len, reply.tokens)), reply.logprobs):
                logprob_by_end.setdefault(end, logprob)  # the end of turn may be a further token with no text
            text = "".join(reply.tokens)
            encoded = policy.encoder.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            logprobs = [logprob_by_end.get(end, math.nan) for _, end in encoded.offset_mapping]
            if logprobs:
                samples.append(Sample(prompt, encoded.input_ids, logprobs))
        return logprob_gap(policy, samples) if samples else None
    except (UserError, torch.OutOfMemoryError):
        return None
