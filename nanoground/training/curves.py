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
    "held-out click": ("eval/*/click",),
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
NOT_PLOTTED = (
    *("tokens", "dropped_rows", "replaced_groups", "frac_reward_zero_std"),
    *("completions/truncated", "completions/parsed", "eval/*", "time/*", "memory/peak_gb", "transforms/*"),
)
PANELS_IN_A_ROW = 4


def read_curves(metrics_jsonl: Path) -> dict[str, Curve]:
    """Reads each metric's finite values by step. Where a step was logged twice, the later line counts."""
    curves: dict[str, Curve] = defaultdict(dict)
    for line in read_metrics(metrics_jsonl):
        for key, value in line.items():
            if key != "step" and type(value) in (int, float) and math.isfinite(value):
                curves[key][line["step"]] = value
    return {key: dict(sorted(points.items())) for key, points in curves.items()}


def choose_panels(keys: list[str]) -> dict[str, list[str]]:
    """Returns each panel's title with the keys that it shows.

    A key that PANELS does not list gets a panel of its own, unless it is in NOT_PLOTTED.
    """
    panels = {}
    placed = set()
    for title, patterns in PANELS.items():
        shown = [key for pattern in patterns for key in keys if _matches_part_by_part(key, pattern)]
        if shown:
            panels[title] = shown
            placed.update(shown)
    for key in keys:
        if key not in placed and not any(fnmatchcase(key, pattern) for pattern in NOT_PLOTTED):
            panels[key] = [key]
    return panels


def _matches_part_by_part(key: str, pattern: str) -> bool:
    """Whether a key fits a pattern whose `*` never spans a slash: `eval/*/iou_f1` is not `eval/val/reward/iou_f1`."""
    return fnmatchcase(key, pattern) and key.count("/") == pattern.count("/")


def deciding_key(flags: dict[str, Any], logged: Container[str]) -> str:
    """Returns the key of the held-out score that chooses a run's best step. `logged` holds the keys that the run logs.

    --metric_for_best_model names it as eval/FILE/METRIC, as FILE/METRIC, or as METRIC of the first --eval_data file.
    Without that flag it is the first file's iou_f1 or, where only the reward is logged, its reward.
    """
    first_file = Path(flags["eval_data"][0]).stem if flags["eval_data"] else ""
    if name := flags["metric_for_best_model"]:
        candidates = [f"eval/{first_file}/{name}", f"eval/{name.removeprefix('eval/')}"]
    else:
        candidates = [f"eval/{first_file}/iou_f1", f"eval/{first_file}/reward"]
    return next((key for key in candidates if key in logged), candidates[0])


def plot_curves(metrics_jsonl: Path, png: Path) -> None:
    """Draws one run's metrics into a picture, with a panel for each kind that is not 0 throughout."""
    curves = read_curves(metrics_jsonl)
    panels = {}
    for title, keys in choose_panels(list(curves)).items():
        if any(value != 0 for key in keys for value in curves[key].values()):
            panels[title] = {_line_label(key): [curves[key]] for key in keys}
    draw(panels, png)


def _line_label(key: str) -> str:
    return "total" if key == "reward" else key.removeprefix("eval/").removeprefix("reward/")


def draw(panels: dict[str, dict[str, list[Curve]]], png: Path, one_legend: bool = False) -> None:
    """Draws a grid of panels into a picture. `panels[title][label]` holds one line's curves, one for each seed."""
    from matplotlib.figure import Figure  # not pyplot, which keeps global state and looks for a screen

    rows = max(1, math.ceil(len(panels) / PANELS_IN_A_ROW))
    columns = max(1, math.ceil(len(panels) / rows))
    figure = Figure(figsize=(3.9 * columns, 2.8 * rows), layout="constrained")
    if not panels:
        figure.text(0.5, 0.5, "no steps were logged", ha="center", color="grey")
    handles: dict[str, Any] = {}
    for position, (title, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, position)
        handles |= _draw_panel(axes, title, lines, with_legend=not one_legend)
    if one_legend:
        options: dict[str, Any] = {"loc": "outside upper left", "frameon": False}
        figure.legend(handles=[handles[label] for label in sorted(handles)], **options)
    figure.savefig(png, dpi=110)


def _draw_panel(axes: Any, title: str, lines: dict[str, list[Curve]], with_legend: bool) -> dict[str, Any]:
    """Draws one panel, and returns its matplotlib lines by label.

    Curves are smoothed, except held-out scores and the learning rate. A loss or a gradient norm that spans more than a
    factor of 100 gets a log scale.
    """
    from matplotlib.ticker import MaxNLocator

    held_out = title.startswith(("held-out", "eval/"))
    smooth = not held_out and not title.startswith("learning")
    handles = {}
    for number, (label, seeds) in enumerate(lines.items()):
        if seeds:
            label = label.replace("$", r"\$")  # or matplotlib would read it as a formula
            handles[label] = _draw_line(axes, seeds, smooth, f"C{number % 10}", label)

    values = [value for seeds in lines.values() for curve in seeds for value in curve.values()]
    if title.startswith(("loss", "grad")) and min(values) > 0 and max(values) > 100 * min(values):
        axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:.4g}")
    axes.set_title(title, parse_math=False, loc="left", fontsize=11)
    axes.set_xlabel("step", fontsize=8, color="grey")
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, steps=[1, 2, 5, 10], integer=True))
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if with_legend and (len(lines) > 1 or held_out):
        axes.legend(fontsize=8, frameon=False)
    return handles


def _draw_line(axes: Any, seeds: list[Curve], smooth: bool, color: str, label: str) -> Any:
    """Draws the mean of the seeds' curves, and returns that line.

    Behind it stands a band of the seeds' range or, for a single seed, the curve before smoothing.
    """
    steps = sorted(set().union(*seeds))
    values = np.full((len(seeds), len(steps)), np.nan)  # NaN where a seed did not log the step
    for row, curve in zip(values, seeds):
        logged = list(curve.values())
        row[np.searchsorted(steps, list(curve))] = _moving_mean(logged) if smooth else logged
    if len(seeds) > 1:
        axes.fill_between(steps, np.nanmin(values, 0), np.nanmax(values, 0), color=color, alpha=0.2, linewidth=0)
    else:
        axes.plot(steps, list(seeds[0].values()), color=color, alpha=0.2, linewidth=0.7)
    marker = "o" if len(steps) < 30 else None
    (line,) = axes.plot(steps, np.nanmean(values, 0), marker=marker, markersize=3.5, color=color, label=label)
    return line


def _moving_mean(values: list[float]) -> np.ndarray:
    """Averages over a centred window of about a thirtieth of the values. Fewer than 60 values stay as they are."""
    window = np.ones(len(values) // 60 * 2 + 1)
    return np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")
