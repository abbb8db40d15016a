"""A completion while the transformers engine writes it, and how its tokens are picked from the logits."""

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
    """One completion of a prompt, while it is being written."""

    number: int  # its place in the batch, where each prompt's sequences stand together
    prompt: Prompt
    draws: np.ndarray  # [max_tokens] the uniform random number that picks the token at each position
    ids: list[int] = field(default_factory=list)  # the tokens so far
    logprobs: list[float] = field(default_factory=list)  # their raw log-probs
    done: bool = False
    draft: list[int] = field(default_factory=list)  # a guess at the tokens after `ids`
    context: str = ""  # its last tokens, as the drafter looks them up
    right_guesses: int = 0  # how many of `ids` the drafter would have guessed
    leader: "Sequence | None" = None  # an equal sequence that runs through the model in its place


# A sequence, and how many tokens of its draft stand before the token that is to be picked.
Place = tuple[Sequence, int]


def _draws(seed: int, sampling: Sampling) -> np.ndarray:
    """Returns the random numbers of one prompt's sequences, [n, max_tokens].

    For inference they are stratified: at each position, the n sequences draw from n different equal parts of 0-1, in
    a random order. Each sequence is still an exact sample, but together they cover the distribution evenly, so their
    vote varies less. They are drawn position by position, so that an answer does not depend on the limit of its length.

    Rollouts are drawn sequence by sequence, an order that stored runs depend on to resume exactly.
    """
    rng = np.random.default_rng(seed)
    if sampling.inference:
        order, offsets = rng.random((sampling.max_tokens, 2, sampling.n)).transpose(1, 2, 0)  # [n, max_tokens] each
        return (order.argsort(0) + offsets) / sampling.n
    return rng.random((sampling.n, sampling.max_tokens))


class Sampler:
    """Holds `sampling.n` sequences for each prompt, and picks their tokens.

    Each position's random number is drawn beforehand from its prompt's seed. So neither the batch nor a draft can
    change which token is picked.
    """

    def __init__(self, prompts: list[Prompt], sampling: Sampling, stop_ids: list[int]):
        self.prompts = prompts
        self.sampling = sampling
        self.stop_ids = set(stop_ids)
        self.sequences: list[Sequence] = []
        for prompt in prompts:
            for draws in _draws(prompt.seed, sampling):
                self.sequences.append(Sequence(len(self.sequences), prompt, draws))

        self.warpers = hf.LogitsProcessorList()
        if sampling.repetition_penalty != 1:
            self.warpers.append(hf.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty))
        if sampling.temperature not in (0, 1):
            self.warpers.append(hf.TemperatureLogitsWarper(sampling.temperature))
        if sampling.top_k:
            self.warpers.append(hf.TopKLogitsWarper(sampling.top_k))
        if sampling.top_p < 1:
            self.warpers.append(hf.TopPLogitsWarper(sampling.top_p))

    def pick(self, logits: Tensor, places: list[Place]) -> Tensor:
        """Picks a token from each row of [places, vocabulary] logits, and returns [places, 2]: it and its raw log-prob.

        Both stand in one float64 tensor, so that reading them back waits for the GPU only once.
        """
        logits = logits.float()
        seen_tokens = None
        if self.sampling.repetition_penalty != 1:
            histories = [sequence.prompt.ids + sequence.ids + sequence.draft[:drafted] for sequence, drafted in places]
            table, _ = padded([np.array(history) for history in histories])
            seen_tokens = upload(table, logits.device)  # [places, longest]
        warped = self.warpers(seen_tokens, logits)  # [places, vocabulary]

        if self.sampling.temperature == 0:
            tokens = warped.argmax(-1, keepdim=True)  # [places, 1]
        else:
            # The pick is the first token at which the cumulative probability passes the position's random number.
            cumulative = warped.softmax(-1).cumsum(-1, dtype=torch.float64)  # [places, vocabulary]
            draws = [[sequence.draws[len(sequence.ids) + drafted]] for sequence, drafted in places]
            thresholds = upload(np.array(draws), logits.device) * cumulative[:, -1:]  # [places, 1]
            tokens = torch.searchsorted(cumulative, thresholds, right=True)  # [places, 1]
            tokens = tokens.clamp(max=logits.shape[1] - 1)
        logprobs = logits.log_softmax(-1).gather(1, tokens)  # [places, 1]
        return torch.cat([tokens.double(), logprobs.double()], dim=1)

    def accept(self, sequence: Sequence, picks: list[list[float]]) -> list[int]:
        """Appends picked tokens to a sequence, up to the first that differs from its draft, and returns those tokens.

        `picks` holds a [token, log-prob] for the place of each drafted token, and for the place after them. Picks
        beyond a wrong draft token are of no use, since the model made them after reading that token.
        """
        length_before = len(sequence.ids)
        for (token, logprob), drafted_token in zip(picks, [*sequence.draft, None], strict=True):
            sequence.ids.append(int(token))
            sequence.logprobs.append(logprob)
            is_full = len(sequence.ids) == self.sampling.max_tokens
            sequence.done = token in self.stop_ids or is_full or self.sampling.loops(sequence.ids)
            if sequence.done or token != drafted_token:
                break
        return sequence.ids[length_before:]
