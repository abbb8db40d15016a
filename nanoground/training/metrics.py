"""A step's metrics, and metrics.jsonl, which holds a line of them for each step."""

import json
import math
import resource
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanoground.model.distributed import World
from nanoground.model.samples import Sample
from nanoground.rewards.weighted import Rewards
from nanoground.utils import parse_boxes
from nanoground.writing import replacing

Line = dict[str, Any]
METRICS = "metrics.jsonl"
SHOWN_GROUPS = 4  # of a logged step, in rollouts.html


class Meter:
    """Means over a step's micro-batches and processes. The sums stay on the device until `result`."""

    def __init__(self) -> None:
        self.sums: dict[str, list[Any]] = {}  # name → [total, count]
        self.counts: Counter[str] = Counter()  # summed over the processes
        self.values: Line = {}  # those that are the same on every process
        self.dropped: list[str] = []  # why any of this process's rows could not be run
        self.groups: list[list[Sample]] = []  # to be drawn once the step has set their advantages
        self.times: dict[str, float] = defaultdict(float)
        self.began = self.last_lap = time.perf_counter()

    def set(self, **values: Any) -> None:
        self.values |= values

    def count(self, name: str, number: int) -> None:
        """This process's part of a sum."""
        self.counts[name] += number

    def lap(self, phase: str) -> None:
        """Count the time since the last lap toward `phase`."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.times[f"time/{phase}"] += now - self.last_lap
        self.times["time/step"], self.last_lap = now - self.began, now

    def add(self, name: str, values: Any, mask: Tensor | None = None) -> None:
        """`values`: a list, or a tensor with its mask. None and NaN mean "not measured"."""
        pair = self.sums.setdefault(name, [0.0, 0.0])
        if mask is None:
            known = [value for value in values if value is not None and not math.isnan(value)]
            total, count = sum(known), len(known)
        else:
            mask = mask & ~values.isnan()
            total, count = values.detach().float().where(mask, 0).sum(), mask.sum()
        pair[:] = pair[0] + total, pair[1] + count

    def add_loss(self, part: Tensor) -> None:
        """A micro-batch's part of the step's loss."""
        self.sums.setdefault("loss", [0.0, 0.0])[0] += part.detach()

    def add_rollouts(self, samples: list[Sample], rewards: Rewards, by_name: dict[str, list], shown: int) -> None:
        """Of samples that were just scored. `shown` is 0, or a group's size: the first groups are then logged whole."""
        self.add("reward", [sample.reward for sample in samples])
        for name, values in by_name.items():
            self.add(f"reward/{name}", values)
        self.add("completions/mean_length", [len(sample.ids) for sample in samples])
        self.add("completions/truncated", [sample.truncated for sample in samples])
        answers = [rewards.answer(sample.text, sample.prompt.row) for sample in samples]
        self.add("completions/parsed", [parse_boxes(answer) is not None for answer in answers])
        for name, values in rewards.logged.metrics.items():
            self.add(name, values)
        if shown:
            self.groups = [samples[first : first + shown] for first in range(0, len(samples), shown)][:SHOWN_GROUPS]
            extra = rewards.logged.columns(len(samples))
            self.values["completions"] = [
                {"id": one.prompt.row.id, "solution": one.prompt.row.solution, "completion": one.text}
                | {"reward": _finite(one.reward), **{name: values[i] for name, values in extra.items()}}
                for i, one in enumerate(samples[:shown])
            ]

    def result(self, world: World) -> Line:
        everyone = world.gather([{name: [float(x) for x in pair] for name, pair in self.sums.items()}])
        line: Line = {"loss": 0.0}
        for name in dict.fromkeys(name for sums in everyone for name in sums):
            total, count = (sum(sums[name][i] for sums in everyone if name in sums) for i in (0, 1))
            line[name] = total if name == "loss" else total / count if count else None
        counts, dropped = world.gather([self.counts]), world.gather(self.dropped)
        line |= {name: sum(own[name] for own in counts) for name in self.counts}
        line |= self.values | self.times | {"memory/peak_gb": peak_memory(world.device) / 1e9}
        return line | {"dropped_rows": len(dropped)} | ({"dropped": dropped} if dropped else {})


def peak_memory(device: torch.device) -> int:
    """The process's bytes so far: on the GPU if there is one."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def read_metrics(path: Path) -> Iterator[Line]:
    """The lines of a metrics.jsonl, if there is one, less any that a kill cut short."""
    for text in path.read_bytes().splitlines() if path.exists() else ():
        try:
            yield json.loads(text)
        except ValueError:
            continue


def append_metrics(path: Path, lines: Iterable[Line]) -> None:
    with open(path, "a") as file:
        file.writelines(json.dumps({name: _finite(value) for name, value in line.items()}) + "\n" for line in lines)


def write_metrics(path: Path, lines: Iterable[Line]) -> None:
    with replacing(path) as partial:
        append_metrics(partial, lines)


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN
