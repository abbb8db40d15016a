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

from nanoground.data.rows import batched
from nanoground.model.distributed import World
from nanoground.model.samples import Sample
from nanoground.rewards.weighted import Rewards
from nanoground.utils import parse_boxes
from nanoground.writing import replacing

Line = dict[str, Any]  # of metrics.jsonl
METRICS = "metrics.jsonl"
EVAL_HASH = "eval_hash"  # in a line with held-out scores: names the rows and the flags that gave them
SHOWN_GROUPS = 4  # of a logged step, in rollouts.html


class Meter:
    """Gathers one step's metrics over its micro-batches and processes. Sums stay on the device until `result`."""

    def __init__(self) -> None:
        self.loss: Any = 0.0
        self.totals: dict[str, Any] = defaultdict(float)  # of the values of each metric that is a mean
        self.sizes: dict[str, Any] = defaultdict(float)  # how many values each total holds
        self.counts: Counter[str] = Counter()  # metrics that are summed over the processes
        self.values: Line = {}  # metrics that are the same on every process
        self.dropped: list[str] = []  # why any of this process's rows could not be run
        self.groups: list[list[Sample]] = []  # for rollouts.html, once the step has set their advantages
        self.times: dict[str, float] = defaultdict(float)
        self.began = time.perf_counter()
        self.last_lap = self.began

    def set(self, **values: Any) -> None:
        """Logs values as they are. They should be the same on every process."""
        self.values |= values

    def count(self, name: str, number: int) -> None:
        """Adds to a metric that is logged as a sum over all processes."""
        self.counts[name] += number

    def lap(self, phase: str) -> None:
        """Adds the seconds since the last lap to `time/PHASE`."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.times[f"time/{phase}"] += now - self.last_lap
        self.times["time/step"] = now - self.began
        self.last_lap = now

    def add(self, name: str, values: Any, mask: Tensor | None = None) -> None:
        """Adds a list, or a tensor with its mask, to a metric that is logged as a mean. None and NaN are left out."""
        if mask is None:
            measured = [value for value in values if value is not None and not math.isnan(value)]
            total = sum(measured)
            size: Any = len(measured)
        else:
            mask = mask & ~values.isnan()
            total = values.detach().float().where(mask, 0).sum()
            size = mask.sum()
        self.totals[name] = self.totals[name] + total
        self.sizes[name] = self.sizes[name] + size

    def add_loss(self, part: Tensor) -> None:
        """Adds a micro-batch's part to the step's loss."""
        self.loss = self.loss + part.detach()

    def add_rollouts(self, samples: list[Sample], rewards: Rewards, by_name: dict[str, list], shown: int) -> None:
        """Adds the metrics of samples that were just scored: rewards, lengths, and whatever the rewards have logged.

        `by_name` holds each single reward's values. `shown` is the size of a group, or 0 to show no completions. If it
        is not 0, the first SHOWN_GROUPS groups go to rollouts.html, and the first of them to metrics.jsonl.
        """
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
            self.groups = [list(group) for group in batched(samples, shown)][:SHOWN_GROUPS]
            self.values["completions"] = _completions_table(samples[:shown], rewards.logged.columns(len(samples)))

    def result(self, world: World) -> Line:
        """Joins all processes' metrics into the step's line. Every process must make this call."""
        sums = {name: (float(total), float(self.sizes[name])) for name, total in self.totals.items()}
        losses, all_sums, all_counts = zip(*world.gather([(float(self.loss), sums, self.counts)]))
        line: Line = {"loss": sum(losses)} | _means(all_sums)
        for counts in all_counts:
            for name, count in counts.items():
                line[name] = line.get(name, 0) + count
        line |= self.values | self.times
        line["memory/peak_gb"] = peak_memory(world.device) / 1e9
        dropped = world.gather(self.dropped)
        line["dropped_rows"] = len(dropped)
        if dropped:
            line["dropped"] = dropped
        return line


def _means(all_sums: Iterable[dict[str, tuple[float, float]]]) -> dict[str, float | None]:
    """Returns each metric's mean from every process's (total, size). It is None where no value was measured."""
    totals: dict[str, float] = defaultdict(float)
    sizes: dict[str, float] = defaultdict(float)
    for sums in all_sums:
        for name, (total, size) in sums.items():
            totals[name] += total
            sizes[name] += size
    return {name: total / sizes[name] if sizes[name] else None for name, total in totals.items()}


def _completions_table(group: list[Sample], extra_columns: dict[str, list]) -> list[dict[str, Any]]:
    """Returns a table row for each sample of a group, with any columns that the rewards have logged."""
    table = []
    for index, sample in enumerate(group):
        row = sample.prompt.row
        entry = {"id": row.id, "solution": row.solution, "completion": sample.text, "reward": _finite(sample.reward)}
        table.append(entry | {name: values[index] for name, values in extra_columns.items()})
    return table


def peak_memory(device: torch.device) -> int:
    """Returns the most bytes that this process has held so far: on the GPU if it has one, else in RAM."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def read_metrics(path: Path) -> Iterator[Line]:
    """Yields the lines of a metrics.jsonl, if there is one. A line that a kill cut short is passed over."""
    if not path.exists():
        return
    for text in path.read_bytes().splitlines():
        try:
            yield json.loads(text)
        except ValueError:
            continue


def append_metrics(path: Path, lines: Iterable[Line]) -> None:
    """Adds lines to the end of a metrics.jsonl."""
    with open(path, "a") as file:
        for line in lines:
            file.write(json.dumps({name: _finite(value) for name, value in line.items()}) + "\n")


def write_metrics(path: Path, lines: Iterable[Line]) -> None:
    """Replaces a metrics.jsonl with these lines, atomically."""
    with replacing(path) as partial:
        append_metrics(partial, lines)


def _finite(value: Any) -> Any:
    """Returns None in place of NaN or an infinity, which JSON cannot hold."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
