"""What a rollout engine is."""

import math

from nanoground.errors import UserError
from nanoground.model.policy import Policy
from nanoground.model.samples import Prompt, Sample, Sampling
from nanoground.model.tree import common_prefix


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
