"""Builds what TRL's GRPOTrainer passes to a reward: chats, token ids, the trainer's state and two logging calls."""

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

# The arguments that TRL's trainer makes itself; and those together with the ones that come from a row.
TRL_OWN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
TRL_GIVEN = (*TRL_OWN, "solution", "id", "task", "images", "image")

# The trainer's own keys in metrics.jsonl, up to any slash, and the columns of its logged completions.
OWN_METRICS = {"step", "loss", "reward", "kl", "entropy", "clip_fraction", "tokens", "frac_reward_zero_std", "eval"}
OWN_METRICS |= {"grad_norm", "learning_rate", "completions", "rollout", "time", "memory", "dropped", "dropped_rows"}
OWN_METRICS |= {"replaced_groups", "transforms", "eval_hash"}
OWN_COLUMNS = {"id", "solution", "completion", "reward"}


def chat_arguments(completions: Sequence[str], rows: Sequence[Row]) -> dict[str, Any]:
    """Returns the arguments of a TRL reward that describe these completions and their rows.

    A completion that was sampled here is passed as the model read and wrote it, with boxes in its --box_format.
    Any other has its boxes in 0–1, and makes `completion_ids` None. A column named "solution" replaces the answer.
    """
    exchanges = [exchange_of(text) or Exchange(row.messages, str(text), []) for text, row in zip(completions, rows)]
    photos = {path: Photo(path) for row in rows for path in row.images}
    all_sampled = all(exchange_of(text) or not text for text in completions)  # a row that cannot be run has no text
    answers = [text_of(exchange.messages[-1]) for exchange in exchanges]

    arguments: dict[str, Any] = {}
    arguments["prompts"] = [_as_trl_chat(exchange.messages[:-1], photos) for exchange in exchanges]
    arguments["completions"] = [[{"role": "assistant", "content": exchange.text}] for exchange in exchanges]
    arguments["completion_ids"] = [list(exchange.ids) for exchange in exchanges] if all_sampled else None
    arguments["solution"] = [row.columns.get("solution", answer) for row, answer in zip(rows, answers)]
    arguments["images"] = [[photos[path] for path in row.images] for row in rows]
    arguments["image"] = [images[0] if len(images) == 1 else None for images in arguments["images"]]
    return arguments


def _as_trl_chat(messages: list[dict], photos: dict[str, "Photo"]) -> list[dict]:
    """Returns a chat as TRL holds it: each content is a list of parts if the chat has images, and else a string."""
    if not image_paths(messages):
        return [{"role": message["role"], "content": text_of(message)} for message in messages]

    def with_photo(part: dict) -> dict:
        return part | {"image": photos[part["image"]]} if part["type"] == "image" else dict(part)

    return [{"role": message["role"], "content": list(map(with_photo, message["content"]))} for message in messages]


class Photo(Image.Image):
    """A PIL image that is read at its first use. Few rewards use images, and with --predictions there may be none."""

    def __init__(self, path: str) -> None:
        self.unread = path  # Image.__init__ is not called, so any use misses an attribute and comes to __getattr__

    def __getattr__(self, name: str) -> Any:
        """Reads the image and takes over its attributes, if that has not happened yet. Returns the attribute `name`."""
        if path := vars(self).get("unread"):
            vars(self).update(vars(load_image(path)), unread=None)
        return super().__getattribute__(name)


@dataclass
class Progress:
    """How far training has come, for the `trainer_state` of TRL's rewards."""

    FILE = "progress.json"
    step: int = 0  # steps that are done
    total_steps: int = 0  # it stays 0 outside a training run
    steps_per_epoch: int = 0

    def save(self, folder: Path) -> None:
        """Writes the progress beside staged weights, for the evaluation that will score them in the background."""
        write_json(folder / self.FILE, vars(self))

    def restore(self, model: str | None) -> None:
        """Takes over the progress that was saved in a model's folder, if there is any."""
        if model and Path(model, self.FILE).is_file():
            vars(self).update(read_json(Path(model, self.FILE)))

    def trainer_state(self) -> SimpleNamespace | None:
        """Returns those fields of transformers' TrainerState that have a meaning here; None outside a run."""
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
    """The metrics and columns that this process's rewards logged about the last batch.

    A name that the trainer itself uses gets the prefix `logged/`.
    """

    def __init__(self) -> None:
        self.warned: set[str] = set()
        self.clear()

    def clear(self) -> None:
        """Forgets the previous batch."""
        self.metrics: dict[str, list[float]] = defaultdict(list)
        self._columns: dict[tuple[str, str], list] = defaultdict(list)  # by reward and name

    def functions(self, reward: str) -> dict[str, Any]:
        """Returns TRL's arguments `log_metric` and `log_extra`, for the reward of this name."""
        return {"log_metric": self._log_metric, "log_extra": partial(self._log_extra, reward)}

    def _log_metric(self, name: str, value: float) -> None:
        key = f"logged/{name}" if name.partition("/")[0] in OWN_METRICS else name
        self.metrics[key].append(float(value))

    def _log_extra(self, reward: str, column: str, values: Iterable) -> None:
        """Adds values to a column. A trip through JSON makes them plain, and turns NaN into None."""
        text = json.dumps(list(values), default=_plain)
        self._columns[reward, column] += json.loads(text, parse_constant=lambda _: None)

    def columns(self, count: int) -> dict[str, list]:
        """Returns the logged columns that have a value for each of `count` completions, and warns of the others.

        If two rewards log the same column, the later one is named REWARD/COLUMN.
        """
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
    """Returns a value that JSON cannot hold as one that it can: an array or tensor as a list, all else as text."""
    import torch

    return value.tolist() if isinstance(value, np.generic | np.ndarray | torch.Tensor) else str(value)
