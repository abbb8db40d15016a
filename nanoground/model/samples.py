"""The records that pass between the loader, the rollout engines and the policy."""

from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from nanoground.data.rows import Row


@dataclass(eq=False)
class EncodedImage:
    """One image after preprocessing. Arrays rather than tensors: they cross from loader workers without /dev/shm."""

    path: str
    pil: Image.Image | None  # what a vLLM engine is sent
    size: tuple[int, int]  # (width, height) as the model sees it
    inputs: dict[str, np.ndarray]  # the vision tower's inputs, without padding
    ids: list[int]  # what its one placeholder token expands to
    features: int  # how many of those ids stand for a feature
    smaller: dict[int, "EncodedImage"] = field(default_factory=dict)  # its scaled copies, for the rows that share it

    @property
    def key(self) -> tuple[str, int]:
        """Images of one key have the same pixels. Two rows may show one photo at two scales."""
        return self.path, self.features


@dataclass(eq=False)
class Prompt:
    """A row's tokens up to its last answer."""

    row: Row
    ids: list[int]
    unexpanded_ids: list[int]  # one placeholder an image, as vLLM wants them
    images: list[EncodedImage]
    slots: list[int]  # the positions in `ids` that hold image features. Nothing else does, whatever its id
    answer: list[int] = field(default_factory=list)  # the row's last answer and its terminator
    earlier_answers: list[int] = field(default_factory=list)  # the positions in `ids` of those of earlier turns
    inputs: dict[str, np.ndarray] = field(default_factory=dict)  # the processor's output, for a model with no Family
    seed: int = 0  # of its samples: set by the row's place in the run, so no split of the work changes them
    opening: str = ""  # the think tag that `ids` end in, if they do: the beginning of every completion's text
    thinking: bool = False  # whether the answer is to come after reasoning


@dataclass(eq=False)
class Sample:
    """A prompt and one continuation of it, a row's answer or a sampled one."""

    prompt: Prompt
    ids: list[int]
    logprobs: list[float] = field(default_factory=list)  # the engine's, raw: before temperature, top-p and penalties
    truncated: bool = False
    also_scored: list[int] = field(default_factory=list)  # positions in the prompt
    text: str = ""  # with its boxes in 0–1
    reward: float = 0.0  # NaN where no reward applied
    advantage: float = 0.0
    weight: float = 0.0  # in the loss, of each of its tokens

    @property
    def scored(self) -> list[int]:
        """The positions, in prompt + continuation, of the tokens whose log-probs are wanted."""
        start = len(self.prompt.ids)
        return [*self.also_scored, *range(start, start + len(self.ids))]


# A loop is the same tokens, up to about four boxes of them, four times in a row. The boxes of a crowd differ in
# their digits. This is vLLM's own rule, under its names.
LOOP = {"min_pattern_size": 8, "max_pattern_size": 128, "min_count": 4}


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    n: int = 1
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    end_loops: bool = False

    def loops(self, ids: list[int]) -> bool:
        """Whether a completion ends here, in a loop. It then counts as truncated."""
        if not self.end_loops:
            return False
        count = LOOP["min_count"]
        sizes = range(LOOP["min_pattern_size"], min(LOOP["max_pattern_size"], len(ids) // count) + 1)
        return any(ids[-1] == ids[-1 - n] and ids[-n * count :] == ids[-n:] * count for n in sizes)
