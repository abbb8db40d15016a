"""Plot a run's metrics.jsonl as one picture."""

import math
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

from nanoground.training.metrics import read_metrics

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


def read_curves(metrics_jsonl: Path) -> dict[str, dict[int, float]]:
    """Each key's finite numbers by step. Where a step was logged twice, the later line counts."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for line in read_metrics(metrics_jsonl):
        for key, value in line.items():
            if key != "step" and type(value) in (int, float) and math.isfinite(value):
                curves[key][line["step"]] = value
    return {key: dict(sorted(points.items())) for key, points in curves.items()}


def choose_panels(keys: list[str]) -> dict[str, list[str]]:
    panels = {}
    for title, patterns in PANELS.items():
        # `eval/test/reward/iou_f1` is no IoU-F1 of a file: a `*` stands for one part of a key.
        shown = [k for p in patterns for k in keys if fnmatchcase(k, p) and k.count("/") == p.count("/")]
        if shown:
            panels[title] = shown
    known = [*NOT_PLOTTED.split(), *(key for shown in panels.values() for key in shown)]
    return panels | {key: [key] for key in keys if not any(fnmatchcase(key, pattern) for pattern in known)}


def plot_curves(metrics_jsonl: Path, png: Path) -> None:
    """Draw a panel for each kind of metric. A long curve is drawn faintly, under its moving mean."""
    import numpy as np
    from matplotlib.figure import Figure  # not pyplot, which keeps global state and looks for a screen
    from matplotlib.ticker import MaxNLocator

    curves = read_curves(metrics_jsonl)
    panels = choose_panels(list(curves))
    rows = max(1, math.ceil(len(panels) / 4))
    columns = max(1, math.ceil(len(panels) / rows))
    figure = Figure(figsize=(3.9 * columns, 2.8 * rows), layout="constrained")
    if not panels:
        figure.text(0.5, 0.5, "no steps were logged", ha="center", color="grey")
    for index, (title, keys) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        for number, key in enumerate(keys):
            steps, values = np.array(list(curves[key])), np.array(list(curves[key].values()), dtype=float)
            name = key.removeprefix("eval/").removeprefix("reward/").replace("$", r"\$")
            color, label = f"C{number % 10}", "total" if key == "reward" else name
            if len(steps) >= 60 and key != "learning_rate" and not key.startswith("eval/"):
                axes.plot(steps, values, color=color, alpha=0.2, linewidth=0.7)
                window = np.ones(len(steps) // 60 * 2 + 1)
                values = np.convolve(values, window, "same") / np.convolve(np.ones(len(steps)), window, "same")
            axes.plot(steps, values, marker="o" if len(steps) < 30 else None, markersize=3.5, color=color, label=label)
        every = [value for key in keys for value in curves[key].values()]
        if title in ("loss", "gradient norm") and min(every) > 0 and max(every) > 100 * min(every):
            axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:.4g}")
        axes.set_title(title, parse_math=False, loc="left", fontsize=11)
        axes.set_xlabel("step", fontsize=8, color="grey")
        axes.xaxis.set_major_locator(MaxNLocator(nbins=6, steps=[1, 2, 5, 10], integer=True))
        axes.tick_params(labelsize=8)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if len(keys) > 1 or keys[0].startswith("eval/"):
            axes.legend(fontsize=8, frameon=False)
    figure.savefig(png, dpi=110)
