"""The interface of a rollout engine, and the checks that one runs the trainer's model.

An engine with other weights or other pixels raises no error by itself. It only spoils the gradient.
"""

import math
from collections.abc import Sequence

import torch

from nanoground.errors import UserError
from nanoground.model.policy import Policy
from nanoground.model.samples import Prompt, Sample, Sampling
from nanoground.model.tree import common_prefix

SURE = math.log(0.9)  # a token with a higher log-prob says little about the weights
MIN_TOKENS = 8  # the least that the gap is averaged over, so that one token's rounding cannot stop a run


class Engine:
    """Samples from the policy. It starts with the policy's weights, and needs `load_weights` after every change."""

    slow_to_start = False  # if so, it is worth keeping for the next model of the same shape
    held_bytes = 0.0  # of the device's memory, also during the training pass

    def __init__(self, policy: Policy):
        self.policy = policy

    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[Sample]:
        """Generates `sampling.n` completions of each prompt, and returns them prompt after prompt."""
        raise NotImplementedError

    def load_weights(self, policy: Policy) -> None:
        """Wakes the engine, and gives it the policy's current weights. Every process must make this call."""
        self.policy = policy

    def sleep(self) -> None:
        """Lets the engine free its memory. It cannot generate again until the next `load_weights`."""

    def sample(self, prompt: Prompt, ids: list[int], logprobs: list[float] | None) -> Sample:
        """Makes a Sample of generated ids, which is truncated unless it ends in a stop token.

        `logprobs` is None where the engine has no raw ones, and becomes NaNs. Raises if a given log-prob is NaN.
        """
        if logprobs is None:
            logprobs = [math.nan] * len(ids)
        elif math.isnan(sum(logprobs)):
            raise UserError(f"{prompt.row.where}: the model's output is not a number; try a wider --precision")
        return Sample(prompt, ids, logprobs, truncated=ids[-1] not in self.policy.encoder.stop_ids)


def check_prompt(prompt: Prompt, engine_ids: list[int]) -> None:
    """Raises if vLLM, which expands image tokens by itself, has built another prompt than the trainer's."""
    if engine_ids != prompt.ids:
        raise UserError(
            f"{prompt.row.where}: vLLM built a prompt of {len(engine_ids)} tokens and the trainer one of "
            f"{len(prompt.ids)}, which differ from token {common_prefix(engine_ids, prompt.ids)} on. Give a server "
            "a model with the trainer's image settings, or use --rollout transformers"
        )


@torch.no_grad()
def logprob_gap(policy: Policy, samples: Sequence[Sample]) -> float:
    """Returns the mean |trainer - engine| log-prob on all processes, over the tokens of which either is unsure.

    A token is left out if both give it a log-prob over SURE. Such boilerplate is as likely under stale weights as
    under fresh ones, and would dilute the mean. The sum is divided by at least MIN_TOKENS.
    """
    total = 0.0
    count = 0.0
    for batch in policy.micro_batches(samples):
        trainer_logp = policy(batch).raw_logp  # [B, T]
        engine_logp = batch.engine_logp  # [B, T]; NaN for a sample that no engine drew
        both_sure = trainer_logp.minimum(engine_logp) > SURE
        compared = batch.mask & ~engine_logp.isnan() & ~both_sure
        total += (trainer_logp - engine_logp)[compared].abs().sum().item()
        count += compared.sum().item()
    totals, counts = zip(*policy.world.gather([(total, count)]))
    return sum(totals) / max(sum(counts), MIN_TOKENS)


def check_engine(policy: Policy, samples: Sequence[Sample], limit: float) -> None:
    """Raises if the engine's log-probs of its samples are further than `limit` from the policy's."""
    gap = logprob_gap(policy, samples)
    if math.isnan(gap) or gap > limit:
        remedy = "" if policy.args.rollout == "transformers" else ". --rollout transformers avoids it"
        raise UserError(
            f"the rollout engine's log-probs are {gap:.3f} from the trainer's, over --max_logprob_gap {limit}: "
            f"it runs other weights, or sees other pixels{remedy}"
        )
