"""What TRL's GRPOTrainer passes to a reward: chats, token ids, the trainer's state and two functions that log."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from nanoground.data.chats import image_paths, text_of
from nanoground.data.images import load_image
from nanoground.data.rows import Row
from nanoground.errors import warn
from nanoground.reading import read_json
from nanoground.rewards.sampled import Exchange, exchange_of
from nanoground.writing import write_json

TRL_OWN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
TRL_GIVEN = (*TRL_OWN, "solution", "id", "task", "images", "image")

# The trainer's own keys in metrics.jsonl, up to any slash, and the columns of its logged completions.
OWN_METRICS = {"step", "loss", "reward", "kl", "entropy", "clip_fraction", "tokens", "frac_reward_zero_std", "eval"}
OWN_METRICS |= {"grad_norm", "learning_rate", "completions", "rollout", "time", "memory", "dropped", "dropped_rows"}
OWN_METRICS |= {"replaced_groups", "transforms"}
OWN_COLUMNS = {"id", "solution", "completion", "reward"}


def chat_arguments(completions: Sequence[str], rows: Sequence[Row]) -> dict[str, Any]:
    """The model's own words where it sampled them here; else the row's and the given text, both with boxes in 0–1."""
    exchanges = [exchange_of(text) or Exchange(row.messages, str(text), []) for text, row in zip(completions, rows)]
    photos = {path: Photo(path) for row in rows for path in row.images}
    sampled = all(exchange_of(text) or not text for text in completions)  # a row that cannot be run has no text
    return {
        "prompts": [_chat(one.messages[:-1], photos) for one in exchanges],
        "completions": [[{"role": "assistant", "content": one.text}] for one in exchanges],
        "completion_ids": [list(one.ids) for one in exchanges] if sampled else None,
        "solution": [row.columns.get("solution", text_of(one.messages[-1])) for row, one in zip(rows, exchanges)],
        "images": [[photos[path] for path in row.images] for row in rows],
        "image": [photos[row.images[0]] if len(row.images) == 1 else None for row in rows],
    }


def _chat(messages: list[dict], photos: dict[str, "Photo"]) -> list[dict]:
    """As in TRL, a content is a list of parts in a chat with images, and a string in one without."""
    if not image_paths(messages):
        return [{"role": message["role"], "content": text_of(message)} for message in messages]

    def part(own: dict) -> dict:
        return own | {"image": photos[own["image"]]} if own["type"] == "image" else dict(own)

    return [{"role": message["role"], "content": list(map(part, message["content"]))} for message in messages]


class Photo(Image.Image):
    """A PIL image that is read at its first use. Few rewards look, and with --predictions there may be no photos."""

    def __init__(self, path: str) -> None:  # without Image's own, so that any use comes to __getattr__
        self.unread = path

    def __getattr__(self, name: str) -> Any:
        if path := vars(self).get("unread"):
            vars(self).update(vars(load_image(path)), unread=None)
        return super().__getattribute__(name)


@dataclass
class Progress:
    """How far the run is. A file beside the staged weights takes it to an evaluation in the background."""

    FILE = "progress.json"
    step: int = 0  # steps that are done
    total_steps: int = 0  # outside a run
    steps_per_epoch: int = 0

    def save(self, folder: Path) -> None:
        write_json(folder / self.FILE, vars(self))

    def restore(self, model: str | None) -> None:
        if model and (path := Path(model) / self.FILE).is_file():
            vars(self).update(read_json(path))

    def trainer_state(self) -> SimpleNamespace | None:
        """Those fields of transformers' TrainerState that have a meaning here."""
        if not self.steps_per_epoch:
            return None
        return SimpleNamespace(
            global_step=self.step,
            max_steps=self.total_steps,
            epoch=self.step / self.steps_per_epoch,
            num_train_epochs=math.ceil(self.total_steps / self.steps_per_epoch),
            is_world_process_zero=os.environ.get("RANK", "0") == "0",
            is_local_process_zero=os.environ.get("LOCAL_RANK", "0") == "0",
            logging_steps=1,
        )


class Logged:
    """What the rewards logged about the last batch, on this process. A name of the trainer's own gets `logged/`."""

    def __init__(self) -> None:
        self.warned: set[str] = set()
        self.clear()

    def clear(self) -> None:
        self.metrics: dict[str, list[float]] = defaultdict(list)
        self._columns: dict[tuple[str, str], list] = defaultdict(list)  # by reward and name

    def functions(self, reward: str) -> dict[str, Any]:
        return {"log_metric": self._log_metric, "log_extra": partial(self._log_extra, reward)}

    def _log_metric(self, name: str, value: float) -> None:
        self.metrics[f"logged/{name}" if name.partition("/")[0] in OWN_METRICS else name].append(float(value))

    def _log_extra(self, reward: str, column: str, values: Iterable) -> None:
        text = json.dumps(list(values), default=_plain)
        self._columns[reward, column] += json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN

    def columns(self, count: int) -> dict[str, list]:
        """Those with a value for each of `count` completions. Of two with one name, the later gets its reward's."""
        columns: dict[str, list] = {}
        for (reward, name), values in self._columns.items():
            key = f"logged/{name}" if name in OWN_COLUMNS else name
            if len(values) == count:
                columns[f"{reward}/{name}" if key in columns else key] = values
            elif name not in self.warned:
                self.warned.add(name)
                warn(f"{reward} logged {len(values)} values of {name!r} for {count} completions; they are not shown")
        return columns


def _plain(value: Any) -> Any:
    import torch

    return value.tolist() if isinstance(value, np.generic | np.ndarray | torch.Tensor) else str(value)
