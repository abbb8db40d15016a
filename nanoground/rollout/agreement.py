"""Whether the engine runs the trainer's model. One that does not would give no error, only a worse result."""

import math
from collections.abc import Sequence

import torch

from nanoground.errors import UserError
from nanoground.model.policy import Policy
from nanoground.model.samples import Sample

SURE = math.log(0.9)
MIN_TOKENS = 8  # the least that the gap is averaged over, so that one token's rounding cannot stop a run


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
