"""The records that pass between the loader, the rollout engines and the policy."""

from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from nanoground.data.rows import Row


@dataclass(eq=False)
class EncodedImage:
    """One image after the model's processor has resized it and cut it into patches.

    It holds arrays rather than tensors, because arrays leave a loader's worker process without shared memory.
    """

    path: str  # the photo's file
    pil: Image.Image | None  # the picture that a vLLM engine is sent; None where no engine needs it
    size: tuple[int, int]  # the (width, height) that boxes in pixels refer to
    inputs: dict[str, np.ndarray]  # the vision tower's inputs, without padding
    ids: list[int]  # the tokens that the image's one placeholder token expands to
    features: int  # how many of those tokens stand for a feature vector; the others mark its start, rows and end
    smaller: dict[int, "EncodedImage"] = field(default_factory=dict)  # shrunken copies, by the number of shrinks

    @property
    def key(self) -> tuple[str, int]:
        """A value that is equal for images with the same pixels. Two rows may show one photo at two scales."""
        return self.path, self.features


@dataclass(eq=False)
class Prompt:
    """A row as the model reads it: the tokens and images of its chat, up to where the last answer begins."""

    row: Row  # the row that it was made from
    ids: list[int]  # its tokens, with each image's placeholder expanded
    unexpanded_ids: list[int]  # its tokens with one placeholder for each image, as vLLM takes them
    images: list[EncodedImage]  # in the order in which the chat shows them
    slots: list[int]  # the positions in `ids` that hold image features. No other position does, whatever its token
    answer: list[int] = field(default_factory=list)  # the tokens of the row's last answer, with its stop token
    earlier_answers: list[int] = field(default_factory=list)  # the positions in `ids` of earlier turns' answers
    inputs: dict[str, np.ndarray] = field(default_factory=dict)  # the processor's output, for an unknown model family
    seed: int = 0  # of its samples. The row's place in the run sets it, so no split of the work changes a sample
    opening: str = ""  # the think tag that `ids` end in, if they do. Every completion's text then begins with it
    thinking: bool = False  # whether the model is expected to reason before it answers


@dataclass(eq=False)
class Sample:
    """A prompt and one completion of it: either one that an engine drew, or the row's own answer."""

    prompt: Prompt  # the question's tokens and images; `prompt.row` is the row, and `prompt.answer` its true answer
    ids: list[int]  # the completion's tokens, which end in a stop token unless it is truncated
    # The engine's log-prob of each token, before temperature, top-p and penalties. Empty if no engine drew the sample.
    logprobs: list[float] = field(default_factory=list)
    truncated: bool = False  # whether the completion was cut off before its stop token
    also_scored: list[int] = field(default_factory=list)  # positions in the prompt to learn too: SFT's earlier answers
    text: str = ""  # the completion as the rewards read it, with its boxes in 0–1
    reward: float = 0.0  # the weighted sum of the rewards; NaN where none of them applied
    advantage: float = 0.0  # how far the reward lies above its group's mean, as a rule in standard deviations
    weight: float = 0.0  # the weight in the loss of each of its tokens; 0 leaves the sample out

    @property
    def scored(self) -> list[int]:
        """The positions, in prompt + completion, of the tokens whose log-probs the policy computes."""
        start = len(self.prompt.ids)
        return [*self.also_scored, *range(start, start + len(self.ids))]


# A completion loops when the same 8 to 128 tokens, which is up to about four boxes, come four times in a row.
# The boxes of a crowd are no loop, since their digits differ. This is vLLM's own rule, under its names.
LOOP = {"min_pattern_size": 8, "max_pattern_size": 128, "min_count": 4}


@dataclass(frozen=True)
class Sampling:
    """How an engine draws completions."""

    max_tokens: int  # the longest completion
    n: int = 1  # completions of each prompt
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is all tokens
    repetition_penalty: float = 1.0
    end_loops: bool = False  # whether to cut off a completion that repeats itself
    inference: bool = False  # whether the completions are a model's answers, as in a vote, and not GRPO's rollouts

    @property
    def for_training(self) -> bool:
        """Whether the completions are rollouts. Greedy ones never are."""
        return self.temperature > 0 and not self.inference

    def loops(self, ids: list[int]) -> bool:
        """Returns whether a completion must be cut off here, because `end_loops` is set and its end repeats itself."""
        if not self.end_loops:
            return False
        repeats = LOOP["min_count"]
        longest = min(LOOP["max_pattern_size"], len(ids) // repeats)
        for size in range(LOOP["min_pattern_size"], longest + 1):
            # Comparing one token first spares most sizes the comparison of whole lists.
            if ids[-1] == ids[-1 - size] and ids[-size * repeats :] == ids[-size:] * repeats:
                return True
        return False
