"""A model's greedy answers to rows, and its log-probs of given options."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import torch
from tqdm import tqdm

from nanoground.errors import UserError, warn
from nanoground.families import Reconcile
from nanoground.flags import check_flags
from nanoground.loader import prefetch
from nanoground.parallel import World
from nanoground.policy import Policy
from nanoground.prompts import Encoder
from nanoground.rollout import Engine, check_gap, start_engine
from nanoground.rows import Row
from nanoground.samples import Prompt, Sample, Sampling


class _Chunks:
    def __init__(self, rows: Sequence[Row], encoder: Encoder):
        self.rows, self.encoder = rows, encoder

    def __getitem__(self, numbers: Sequence[int]) -> list[Prompt | str]:
        return self.encoder.encode_all([self.rows[i] for i in numbers])


def _encoded(policy: Policy, rows: Sequence[Row], numbers: range) -> Iterator[tuple[dict[int, Prompt], list[str]]]:
    """A chunk at a time: the prompts by row number, and why the other rows cannot be run."""
    size = min(policy.args.rollout_batch_size, 128)
    chunks = [numbers[i : i + size] for i in range(0, len(numbers), size)]
    quiet = not policy.world.is_main or len(chunks) < 2
    prepared = prefetch(_Chunks(rows, policy.encoder), chunks, policy)
    with closing(prepared):
        for chunk, results in zip(tqdm(chunks, desc="evaluate", leave=False, disable=quiet), prepared):
            reasons = [result for result in results if isinstance(result, str)]
            for reason in reasons[:3]:
                warn(f"counted as wrong: {reason}")
            yield {i: result for i, result in zip(chunk, results) if isinstance(result, Prompt)}, reasons


def answer(engine: Engine, rows: Sequence[Row]) -> tuple[list[str], int]:
    """Each row's greedy completion, shared out over the processes; and how many rows could not be run."""
    policy, world = engine.policy, engine.policy.world
    texts: list[tuple[int, str]] = []
    dropped = cut = 0
    for prompts, reasons in _encoded(policy, rows, range(world.rank, len(rows), world.size)):
        samples = engine.generate(list(prompts.values()), Sampling(policy.args.max_completion_length))
        texts += zip(prompts, map(policy.encoder.decode, samples))
        dropped += len(reasons)
        cut += sum(sample.truncated for sample in samples)
    by_row = dict(world.gather(texts))
    if (cut := sum(world.gather([cut]))) and world.is_main:
        warn(f"{cut} of {len(rows)} answers were cut at --max_completion_length {policy.args.max_completion_length}")
    return [by_row.get(i, "") for i in range(len(rows))], sum(world.gather([dropped]))


class Answerer:
    """The model `args.model`, loaded for evaluation."""

    def __init__(self, args: Namespace, reconcile: Reconcile):
        check_flags(args)
        if args.rollout == "vllm-server":
            raise UserError("--rollout vllm-server is for training; evaluate with vllm or transformers")
        self.policy = Policy(args, World(), reconcile)
        self.settings = self.policy.settings
        self.engine: Engine | None = None
        self.dropped = 0

    def answer(self, rows: Sequence[Row]) -> list[str]:
        if self.engine is None:
            self.engine = start_engine(self.policy)
            self._check(self.engine, rows[:1])
        texts, dropped = answer(self.engine, rows)
        self.dropped += dropped
        return texts

    @torch.no_grad()
    def _check(self, engine: Engine, rows: Sequence[Row]) -> None:
        """An engine that runs the model wrongly would give low scores, and no error."""
        policy = self.policy
        prompts = [prompt for prompt in policy.encoder.encode_all(rows) if isinstance(prompt, Prompt)]
        samples = engine.generate(prompts, Sampling(min(16, policy.args.max_completion_length)))
        for batch in policy.micro_batches(samples):
            theirs = batch.padded([sample.logprobs for sample in batch.samples])
            check_gap((policy(batch).raw_logp - theirs)[batch.mask].abs().mean().item(), policy.args.max_logprob_gap)

    @torch.no_grad()
    def option_logprobs(self, rows: Sequence[Row], options: list[list[str]]) -> list[list[float]]:
        """Of each option and its end of turn, as the answer to its row. A row's options are branches of one tree."""
        policy = self.policy
        sums = [[-float("inf")] * len(choices) for choices in options]
        for prompts, reasons in _encoded(policy, rows, range(len(rows))):
            self.dropped += len(reasons)
            places = [(i, j) for i in prompts for j in range(len(options[i]))]
            samples = [Sample(prompts[i], self._as_answer(prompts[i], options[i][j])) for i, j in places]
            for batch in policy.micro_batches(samples):
                for k, total in zip(batch.index.tolist(), (policy(batch).logp * batch.mask).sum(1).tolist()):
                    sums[places[k][0]][places[k][1]] = total
        return sums

    def _as_answer(self, prompt: Prompt, text: str) -> list[int]:
        turn = {"role": "assistant", "content": [{"type": "text", "text": text}]}
        return self.policy.encoder.encode(
            replace(prompt.row, messages=[*prompt.row.prompt, turn]), prompt.pictures
        ).answer
