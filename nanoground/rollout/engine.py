"""What a rollout engine is, and the checks that it runs the trainer's model: if not, it would give no error."""

import math
from collections.abc import Sequence

import torch

from nanoground.errors import UserError
from nanoground.model.policy import Policy
from nanoground.model.samples import Prompt, Sample, Sampling
from nanoground.model.tree import common_prefix

SURE = math.log(0.9)
MIN_TOKENS = 8  # the least that the gap is averaged over, so that one token's rounding cannot stop a run


class Engine:
    """Samples from the policy. It starts with the policy's weights, and needs `load_weights` after every change."""

    slow_to_start = False  # if so, it is worth keeping for the next model of the same shape
    held_bytes = 0.0  # of the device's memory, also during the training pass

    def __init__(self, policy: Policy):
        self.policy = policy

    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[Sample]:
        """`sampling.n` completions of each prompt, prompt after prompt."""
        raise NotImplementedError

    def load_weights(self, policy: Policy) -> None:
        """Wake, and take the policy's current weights. Every process must make this call."""
        self.policy = policy

    def sleep(self) -> None:
        """No sampling comes before the next `load_weights`, so memory may be given back."""

    def sample(self, prompt: Prompt, ids: list[int], logprobs: list[float] | None) -> Sample:
        """`logprobs` is None where the engine cannot give raw ones; they then count as not measured."""
        if logprobs is None:
            logprobs = [math.nan] * len(ids)
        elif math.isnan(sum(logprobs)):
            raise UserError(f"{prompt.row.where}: the model's output is not a number; try a wider --precision")
        return Sample(prompt, ids, logprobs, truncated=ids[-1] not in self.policy.encoder.stop_ids)


def check_prompt(prompt: Prompt, engine_ids: list[int]) -> None:
    """An engine expands image tokens by itself. If it does so differently, its samples answer another prompt."""
    if engine_ids != prompt.ids:
        raise UserError(
            f"{prompt.row.where}: vLLM built a prompt of {len(engine_ids)} tokens and the trainer one of "
            f"{len(prompt.ids)}, which differ from token {common_prefix(engine_ids, prompt.ids)} on. Give a server "
            "a model with the trainer's image settings, or use --rollout transformers"
        )


@torch.no_grad()
def logprob_gap(policy: Policy, samples: Sequence[Sample]) -> float:
    """The mean |trainer - engine| log-prob on all processes, over the tokens of which either side is unsure.

    Most of an answer is boilerplate, of which stale weights are as sure as fresh ones. It would dilute the mean.
    """
    total = count = 0.0
    for batch in policy.micro_batches(samples):
        ours, theirs = policy(batch).raw_logp, batch.engine_logp
        telling = batch.mask & ~theirs.isnan() & ~(ours.minimum(theirs) > SURE)
        total += (ours - theirs)[telling].abs().sum().item()
        count += telling.sum().item()
    totals, counts = zip(*policy.world.gather([(total, count)]))
    return sum(totals) / max(sum(counts), MIN_TOKENS)


def check_engine(policy: Policy, samples: Sequence[Sample], limit: float) -> None:
    if not (gap := logprob_gap(policy, samples)) <= limit:
        raise UserError(
            f"the rollout engine's log-probs are {gap:.3f} from the trainer's, over --max_logprob_gap {limit}: "
            "it runs other weights, or sees other pixels. --rollout transformers avoids it"
        )
