"""Figures: averaged over a step, and written to metrics.jsonl and wandb."""

import json
import math
import resource
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanoground.errors import UserError
from nanoground.files import replacing
from nanoground.parallel import World
from nanoground.samples import Sample

Line = dict[str, Any]


class Meter:
    """Means over a step's micro-batches and processes. The sums stay on the device until `result`."""

    def __init__(self) -> None:
        self.sums: dict[str, list[Any]] = {}  # name → [total, count]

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

    def add_rollouts(self, samples: list[Sample], totals: list[float], by_name: dict, parsed: list[bool]) -> None:
        self.add("reward", totals)
        for name, values in by_name.items():
            self.add(f"reward/{name}", values)
        self.add("completions/mean_length", [len(sample.ids) for sample in samples])
        self.add("completions/truncated", [sample.truncated for sample in samples])
        self.add("completions/parsed", parsed)

    def result(self, world: World) -> Line:
        everyone = world.gather([{name: [float(x) for x in pair] for name, pair in self.sums.items()}])
        line: Line = {"loss": 0.0}
        for name in dict.fromkeys(name for sums in everyone for name in sums):
            total, count = (sum(sums[name][i] for sums in everyone if name in sums) for i in (0, 1))
            line[name] = total if name == "loss" else total / count if count else None
        return line


def show_completions(samples: list[Sample], texts: list[str], rewards: list[float]) -> Line:
    shown = [
        {"id": row.id, "solution": row.solution, "completion": text, "reward": None if math.isnan(reward) else reward}
        for row, text, reward in zip((sample.prompt.row for sample in samples), texts, rewards)
    ]
    return {"completions": shown}


def memory(device: torch.device) -> Line:
    """The process's peak so far: on the GPU if there is one."""
    if device.type == "cuda":
        return {"memory/peak_gb": torch.cuda.max_memory_allocated() / 1e9}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"memory/peak_gb": peak / 1e9 if sys.platform == "darwin" else peak * 1024 / 1e9}


class Log:
    """metrics.jsonl, one line a step, and its copy in wandb. Only the main process has one."""

    def __init__(self, path: Path, args: Namespace, run_id: str, start: int):
        self.path = path
        path.touch()
        self._rewrite(line for line in self.lines() if start > 0 and line["step"] <= start)
        self.wandb: Any = None
        if args.wandb_project:
            import wandb

            try:
                self.wandb = wandb.init(
                    project=args.wandb_project, id=run_id, resume="allow", dir=path.parent, config=vars(args)
                )
            except wandb.Error as error:
                raise UserError(f"wandb: {error}. Log in, or set WANDB_MODE=offline") from None
            # wandb drops what is logged at an earlier step than its last, as late scores and repeated steps would be.
            self.wandb.define_metric("*", step_metric="step")

    def lines(self) -> Iterator[Line]:
        with open(self.path, encoding="utf-8", errors="replace") as file:
            for text in file:
                try:
                    yield json.loads(text)
                except ValueError:  # the line that a kill cut short
                    continue

    def append(self, line: Line) -> None:
        with open(self.path, "a") as file:
            file.write(_dump(line))
        self._send(line)

    def add(self, step: int, scores: Line) -> None:
        """Put scores into the line of the step that they came from."""
        lines = {line["step"]: line for line in self.lines()}
        lines.setdefault(step, {"step": step}).update(scores)
        self._rewrite(lines[number] for number in sorted(lines))
        self._send({"step": step, **scores})

    def _rewrite(self, lines: Iterator[Line]) -> None:
        with replacing(self.path) as partial, open(partial, "w") as file:
            file.writelines(map(_dump, lines))

    def _send(self, line: Line) -> None:
        if self.wandb:
            import wandb

            figures = {name: value for name, value in line.items() if isinstance(value, (int, float))}
            if shown := line.get("completions"):
                figures["completions"] = wandb.Table(columns=list(shown[0]), data=[list(row.values()) for row in shown])
            self.wandb.log(figures)

    def close(self, failed: bool) -> None:
        if self.wandb:
            self.wandb.finish(exit_code=int(failed))


def _dump(line: Line) -> str:
    finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in line.items()}
    return json.dumps(finite) + "\n"
