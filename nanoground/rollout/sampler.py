"""A completion while it is being written, and how its tokens are picked."""

from dataclasses import dataclass, field

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from nanoground.model.attention import padded
from nanoground.model.devices import upload
from nanoground.model.samples import Prompt, Sampling


@dataclass(eq=False)
class Sequence:
    number: int  # in its batch
    prompt: Prompt
    draws: np.ndarray  # a uniform number for each position
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    done: bool = False
    draft: list[int] = field(default_factory=list)  # a guess at the tokens after `ids`
    context: str = ""  # the drafter's view of its last tokens
    guessed: int = 0  # how many of `ids` the drafter knew


class Sampler:
    """Each position's random number comes from its prompt's seed, so neither batching nor drafting changes a token."""

    def __init__(self, prompts: list[Prompt], sampling: Sampling, stop_ids: list[int]):
        self.prompts, self.sampling, self.stop_ids = prompts, sampling, set(stop_ids)
        shape = sampling.n, sampling.max_tokens
        each = [(prompt, draws) for prompt in prompts for draws in np.random.default_rng(prompt.seed).random(shape)]
        self.sequences = [Sequence(number, *one) for number, one in enumerate(each)]
        self.warpers = hf.LogitsProcessorList()
        if sampling.repetition_penalty != 1:
            self.warpers.append(hf.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty))
        if sampling.temperature not in (0, 1):
            self.warpers.append(hf.TemperatureLogitsWarper(sampling.temperature))
        if sampling.top_k:
            self.warpers.append(hf.TopKLogitsWarper(sampling.top_k))
        if sampling.top_p < 1:
            self.warpers.append(hf.TopPLogitsWarper(sampling.top_p))

    def pick(self, logits: Tensor, places: list[tuple[Sequence, int]]) -> Tensor:
        """[R, V] after a sequence and so many tokens of its draft → [R, 2] the token there, and its raw log-prob."""
        logits, seen = logits.float(), None
        if self.sampling.repetition_penalty != 1:
            seen = upload(padded([np.array(s.prompt.ids + s.ids + s.draft[:k]) for s, k in places])[0], logits.device)
        warped = self.warpers(seen, logits)
        if self.sampling.temperature == 0:
            tokens = warped.argmax(-1, keepdim=True)
        else:
            cumulative = warped.softmax(-1).cumsum(-1, dtype=torch.float64)
            draws = upload(np.array([[s.draws[len(s.ids) + k]] for s, k in places]), logits.device)
            tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True).clamp(max=len(logits.T) - 1)
        return torch.cat([tokens.double(), logits.log_softmax(-1).gather(1, tokens).double()], dim=1)

    def accept(self, sequence: Sequence, picks: list[list[float]]) -> list[int]:
        """Append picks up to the first that is not the draft's: those after it follow a wrong token. Returns them."""
        ids, before = sequence.ids, len(sequence.ids)
        for (token, logprob), drafted in zip(picks, [*sequence.draft, None], strict=True):
            ids.append(int(token))
            sequence.logprobs.append(logprob)
            sequence.done = token in self.stop_ids or len(ids) == self.sampling.max_tokens or self.sampling.loops(ids)
            if sequence.done or token != drafted:
                break
        return ids[before:]
