"""The metrics of each answer."""

import math
from collections.abc import Sequence

from nanoground import utils
from nanoground.data.rows import Row
from nanoground.data.wording import Classes
from nanoground.evaluation.answers import AnswerReader, Reading
from nanoground.evaluation.scores import MIGBENCH, Graded, Table
from nanoground.rewards.text import Tags, exact_match
from nanoground.rewards.weighted import Rewards


def read_targets(row: Row, tags: Tags) -> list | None:
    """A row's target boxes; None where its answer is something else."""
    targets = utils.parse_boxes(tags.read(row.solution))
    return targets if targets is not None and all(map(utils.valid_box, targets)) else None


def box_metrics(
    predicted: list | None, targets: list, labels: utils.Labels, migbench: bool = False
) -> dict[str, float]:
    metrics = {}
    if len(targets) == 1:  # referring expressions: the first box is the answer, however many follow
        first = predicted[0] if predicted else None
        overlap = utils.pair_score(first, targets[0], labels=labels)
        if migbench:  # its authors do not ask which image the box is in
            metrics[MIGBENCH] = reaches(utils.pair_score(first, {"bbox": targets[0]["bbox"]}), 0.5)
        metrics |= {f"acc@{threshold}": reaches(overlap, threshold) for threshold in (0.5, 0.75, 0.9)}
        metrics["mean_iou"] = overlap
    metrics["iou_f1"] = utils.matched_f1(predicted, targets, utils.iou, labels)
    metrics["ciou_f1"] = utils.matched_f1(predicted, targets, utils.ciou, labels)
    metrics["parse_rate"] = float(predicted is not None)
    return metrics


def reaches(overlap: float, threshold: float) -> float:
    return float(overlap >= threshold - 1e-9)  # half of a box can come out as 0.4999999999999999


def grade(rows: Sequence[Row], completions: list[str], rewards: Rewards, lenient: bool = False) -> list[Graded]:
    """Each row's own metrics. A file's scores are their means. Only the box metrics see clipped or repaired boxes."""
    graded = _grade_without_rewards(rows, completions, rewards.tags, lenient)
    rewards = _rewards_for(graded, rewards)
    if rewards.names:
        totals, values = rewards(completions, list(rows))
        for i, one in enumerate(graded):
            own = {"reward": totals[i]} | {f"reward/{name}": column[i] for name, column in values.items()}
            one.metrics |= {name: value for name, value in own.items() if value is not None and not math.isnan(value)}
    return graded


def _grade_without_rewards(rows: Sequence[Row], completions: list[str], tags: Tags, lenient: bool) -> list[Graded]:
    reader, classes = AnswerReader(tags, lenient), Classes(rows)
    graded = []
    for row, completion in zip(rows, completions, strict=True):
        answer, targets = tags.read(completion), read_targets(row, tags)
        reading = Reading(utils.parse_boxes(answer)) if targets is None else reader.read(completion)
        labels = classes.asks_for_several(row) and classes.names_for(row)
        migbench = row.columns.get("benchmark") == MIGBENCH
        metrics = {} if targets is None else box_metrics(reading.items, targets, labels, migbench)
        if choices := read_choices(row):
            picked, right = answer.strip(), tags.read(row.solution).strip()
            metrics["accuracy"] = float(picked == right) if picked in choices else exact_match([picked], [right])[0]
        graded.append(Graded(row, completion, targets, reading, metrics, labels))
    return graded


def _rewards_for(graded: Sequence[Graded], rewards: Rewards) -> Rewards:
    """Returns the rewards that score a file. A file with no boxes and no --reward gets `exact_match`."""
    has_boxes = any(answer.targets is not None for answer in graded)
    return rewards if has_boxes else rewards.or_else("exact_match")


def metric_names(rows: Sequence[Row], rewards: Rewards) -> list[str]:
    """Returns the names of the metrics that an evaluation of these rows will have. It calls no model and no reward.

    They are the keys of `score` beside "n", and stand at the top of the file's entry in scores.json too. A user's
    reward is listed even though it may return None for every row, which only calling it would show.
    """
    graded = _grade_without_rewards(rows, [""] * len(rows), rewards.tags, lenient=False)
    names = [name for answer in graded for name in answer.metrics]
    rewards = _rewards_for(graded, rewards)
    for reward in rewards.rewards:
        if reward.reads != "boxes" or any(rewards._applies(reward, row) for row in rows):
            names += ["reward", f"reward/{reward.name}"]
    return list(dict.fromkeys(names))


def score(rows: Sequence[Row], completions: list[str], rewards: Rewards) -> dict[str, float]:
    """Flat scores, with no intervals and no files. A metric that applies to no row is left out."""
    return {"n": len(rows), **Table(rows, [one.metrics for one in grade(rows, completions, rewards)]).points()}


def read_choices(row: Row) -> list[str]:
    """A multiple-choice row's options; none for any other row."""
    choices = row.columns.get("choices")
    return [str(choice).strip() for choice in choices] if isinstance(choices, list) else []
