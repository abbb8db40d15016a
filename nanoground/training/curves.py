"""Plot the metrics.jsonl of one run, or of several, as one picture."""

import math
from collections import defaultdict
from collections.abc import Container
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from nanoground.training.metrics import read_metrics

Curve = dict[int, float]  # by step
# Each panel's title and the keys that it shows. A panel with no values is left out.
PANELS = {
    "reward": ("reward", "reward/*"),
    "held-out Acc@0.5": ("eval/*/acc@0.5",),
    "held-out IoU-F1": ("eval/*/iou_f1",),
    "held-out reward": ("eval/*/reward", "eval/*/accuracy"),
    "loss": ("loss",),
    "gradient norm": ("grad_norm",),
    "KL to the reference": ("kl",),
    "entropy": ("entropy",),
    "clipped share": ("clip_fraction",),
    "completion length": ("completions/mean_length",),
    "rollout log-prob gap": ("rollout/logprob_gap",),
    "learning rate": ("learning_rate",),
    "seconds a step": ("time/step",),
}
# Any key that is neither in a panel nor here, such as one that a copy of a script logs, gets a panel of its own.
NOT_PLOTTED = "tokens dropped_rows replaced_groups frac_reward_zero_std completions/truncated completions/parsed"
NOT_PLOTTED += " eval/* time/* memory/peak_gb transforms/*"


def read_curves(metrics_jsonl: Path) -> dict[str, Curve]:
    """Each key's finite numbers by step. Where a step was logged twice, the later line counts."""
    curves: dict[str, Curve] = defaultdict(dict)
    for line in read_metrics(metrics_jsonl):
        for key, value in line.items():
            if key != "step" and type(value) in (int, float) and math.isfinite(value):
                curves[key][line["step"]] = value
    return {key: dict(sorted(points.items())) for key, points in curves.items()}


def choose_panels(keys: list[str]) -> dict[str, list[str]]:
    panels = {}
    for title, patterns in PANELS.items():
        # `eval/test/reward/iou_f1` is no IoU-F1 of a file: a `*` stands for one part of a key.
        if shown := [k for p in patterns for k in keys if fnmatchcase(k, p) and k.count("/") == p.count("/")]:
            panels[title] = shown
    known = [*NOT_PLOTTED.split(), *(key for shown in panels.values() for key in shown)]
    return panels | {key: [key] for key in keys if not any(fnmatchcase(key, pattern) for pattern in known)}


def deciding_key(flags: dict[str, Any], logged: Container[str]) -> str:
    """The held-out score by which a run of these flags chooses its best step."""
    stem = Path(flags["eval_data"][0]).stem if flags["eval_data"] else ""
    keys = [f"eval/{stem}/{name}" for name in ("iou_f1", "reward")]
    return flags["metric_for_best_model"] or next((key for key in keys if key in logged), keys[0])


def plot_curves(metrics_jsonl: Path, png: Path) -> None:
    """One run, with a panel for each kind of metric."""
    curves = read_curves(metrics_jsonl)
    names = {key: key.removeprefix("eval/").removeprefix("reward/") for key in curves} | {"reward": "total"}
    panels = choose_panels(list(curves))
    draw({title: {names[key]: [curves[key]] for key in keys} for title, keys in panels.items()}, png)


def draw(panels: dict[str, dict[str, list[Curve]]], png: Path, one_legend: bool = False) -> None:
    """A panel's title → a line's label → its seeds' curves, which are drawn as their mean and range."""
    from matplotlib.figure import Figure  # not pyplot, which keeps global state and looks for a screen
    from matplotlib.ticker import MaxNLocator

    rows = max(1, math.ceil(len(panels) / 4))
    columns = max(1, math.ceil(len(panels) / rows))
    figure, legend = Figure(figsize=(3.9 * columns, 2.8 * rows), layout="constrained"), {}
    if not panels:
        figure.text(0.5, 0.5, "no steps were logged", ha="center", color="grey")
    for index, (title, lines) in enumerate(panels.items()):
        axes, held_out = figure.add_subplot(rows, columns, index + 1), title.startswith(("held-out", "eval/"))
        smooth = not held_out and not title.startswith("learning")
        for number, (label, seeds) in enumerate(lines.items()):
            if seeds:
                label = label.replace("$", r"\$")
                legend[label] = _draw_line(axes, seeds, smooth, f"C{number % 10}", label)
        every = [value for seeds in lines.values() for curve in seeds for value in curve.values()]
        if title.startswith(("loss", "grad")) and min(every) > 0 and max(every) > 100 * min(every):
            axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:.4g}")
        axes.set_title(title, parse_math=False, loc="left", fontsize=11)
        axes.set_xlabel("step", fontsize=8, color="grey")
        axes.xaxis.set_major_locator(MaxNLocator(nbins=6, steps=[1, 2, 5, 10], integer=True))
        axes.tick_params(labelsize=8)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if (len(lines) > 1 or held_out) and not one_legend:
            axes.legend(fontsize=8, frameon=False)
    if one_legend:
        figure.legend(handles=[legend[label] for label in sorted(legend)], loc="outside upper left", frameon=False)
    figure.savefig(png, dpi=110)


def _draw_line(axes: Any, seeds: list[Curve], smooth: bool, color: str, label: str) -> Any:
    """A long curve gives way to its moving mean. At each step, the seeds that logged it count."""
    steps = sorted(set().union(*seeds))
    values = np.full((len(seeds), len(steps)), np.nan)
    for row, curve in zip(values, seeds):
        window, own = np.ones(len(curve) // 60 * 2 * smooth + 1), list(curve.values())
        means = np.convolve(own, window, "same") / np.convolve(np.ones(len(own)), window, "same")
        row[np.searchsorted(steps, list(curve))] = means
    if len(seeds) > 1:
        axes.fill_between(steps, np.nanmin(values, 0), np.nanmax(values, 0), color=color, alpha=0.2, linewidth=0)
    else:
        axes.plot(steps, own, color=color, alpha=0.2, linewidth=0.7)
    marker = "o" if len(steps) < 30 else None
    return axes.plot(steps, np.nanmean(values, 0), marker=marker, markersize=3.5, color=color, label=label)[0]
