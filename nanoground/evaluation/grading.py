"""Grades each answer against its row: the box metrics, multiple choice, and the rewards."""

import math
from collections.abc import Sequence

from nanoground import utils
from nanoground.data.rows import Row
from nanoground.data.wording import Classes
from nanoground.evaluation.answers import AnswerReader, Reading
from nanoground.evaluation.scores import MIGBENCH, Graded, Table
from nanoground.rewards.text import Tags, exact_match
from nanoground.rewards.weighted import Rewards

ACCURACY_IOUS = (0.5, 0.75, 0.9)


def grade(rows: Sequence[Row], completions: list[str], rewards: Rewards, lenient: bool = False) -> list[Graded]:
    """Returns each row's answer with its metrics, whose means are a file's scores.

    Only the box metrics see clipped or repaired boxes. The rewards get the answer as it was written.
    """
    graded = _grade_without_rewards(rows, completions, rewards.tags, lenient)
    rewards = _rewards_for(graded, rewards)
    if rewards.names:
        totals, values_by_reward = rewards(completions, list(rows))
        _add_metric(graded, "reward", totals)
        for name, values in values_by_reward.items():
            _add_metric(graded, f"reward/{name}", values)
    return graded


def score(rows: Sequence[Row], completions: list[str], rewards: Rewards) -> dict[str, float]:
    """Returns the number of rows as "n", and the mean of each metric that applies to a row, with no intervals."""
    graded = grade(rows, completions, rewards)
    table = Table(rows, [answer.metrics for answer in graded])
    return {"n": len(rows), **table.means()}


def metric_names(rows: Sequence[Row], rewards: Rewards) -> list[str]:
    """Returns the names of the metrics that an evaluation of these rows will have. It calls no model and no reward.

    They are the keys of `score` beside "n", and stand at the top of the file's entry in scores.json too. A user's
    reward is listed even though it may return None for every row, which only calling it would show.
    """
    graded = _grade_without_rewards(rows, [""] * len(rows), rewards.tags, lenient=False)
    names = [name for answer in graded for name in answer.metrics]
    rewards = _rewards_for(graded, rewards)
    for reward in rewards.rewards:
        if reward.reads != "boxes" or any(rewards.applies(reward, row) for row in rows):
            names += ["reward", f"reward/{reward.name}"]
    return list(dict.fromkeys(names))


def box_metrics(
    predicted: list | None, targets: list, labels: utils.Labels, migbench: bool = False
) -> dict[str, float]:
    """Scores the `predicted` boxes against a row's targets. `predicted` is None if the answer did not parse.

    With one target, the first box also gets `acc@…`, `mean_iou` and `click`, and with `migbench` MIG-Bench's score.
    """
    metrics = {}
    if len(targets) == 1:
        target = targets[0]
        first_box = predicted[0] if predicted else None
        if migbench:  # MIG-Bench's authors do not ask which image the box is in
            metrics[MIGBENCH] = _reaches(utils.pair_score(first_box, {"bbox": target["bbox"]}), 0.5)
        overlap = utils.pair_score(first_box, target, labels=labels)
        for threshold in ACCURACY_IOUS:
            metrics[f"acc@{threshold}"] = _reaches(overlap, threshold)
        metrics["mean_iou"] = overlap
        metrics["click"] = utils.click(predicted, targets)
    metrics["iou_f1"] = utils.matched_f1(predicted, targets, utils.iou, labels)
    metrics["ciou_f1"] = utils.matched_f1(predicted, targets, utils.ciou, labels)
    metrics["parse_rate"] = float(predicted is not None)
    return metrics


def read_targets(row: Row, tags: Tags) -> list | None:
    """Returns a row's target boxes, or None where its right answer is not an array of boxes."""
    targets = utils.parse_boxes(tags.read(row.solution))
    if targets is None or not all(map(utils.valid_box, targets)):
        return None
    return targets


def wants_boxes(row: Row, tags: Tags) -> bool:
    """Returns whether a row's right answer is an array of boxes, which may be empty."""
    return read_targets(row, tags) is not None


def read_choices(row: Row) -> list[str]:
    """Returns the options of a multiple-choice row, and an empty list for any other row."""
    choices = row.columns.get("choices")
    if not isinstance(choices, list):
        return []
    return [str(choice).strip() for choice in choices]


def _grade_without_rewards(rows: Sequence[Row], completions: list[str], tags: Tags, lenient: bool) -> list[Graded]:
    """Returns each row's answer with its box metrics, and with "accuracy" where the row is multiple choice."""
    reader = AnswerReader(tags, lenient)
    classes = Classes(rows)
    graded = []
    for row, completion in zip(rows, completions, strict=True):
        targets = read_targets(row, tags)
        labels = classes.names_for(row) if classes.asks_for_several(row) else False
        if targets is None:
            reading = Reading(utils.parse_boxes(tags.read(completion)))
            metrics = {}
        else:
            reading = reader.read(completion)
            metrics = box_metrics(reading.items, targets, labels, migbench=row.columns.get("benchmark") == MIGBENCH)
        if choices := read_choices(row):
            metrics["accuracy"] = _choice_accuracy(tags.read(completion), tags.read(row.solution), choices)
        graded.append(Graded(row, completion, targets, reading, metrics, labels))
    return graded


def _choice_accuracy(answer: str, solution: str, choices: list[str]) -> float:
    """Returns 1 if the answer names the right option, else 0.

    An answer that equals one of the options must equal the solution exactly. Any other is judged by `exact_match`.
    """
    if answer.strip() in choices:
        return float(answer.strip() == solution.strip())
    return exact_match([answer], [solution])[0]


def _rewards_for(graded: Sequence[Graded], rewards: Rewards) -> Rewards:
    """Returns the rewards that score a file. A file with no boxes and no --reward gets `exact_match`."""
    has_boxes = any(answer.targets is not None for answer in graded)
    return rewards if has_boxes else rewards.or_else("exact_match")


def _add_metric(graded: Sequence[Graded], name: str, values: Sequence[float | None]) -> None:
    """Stores each value in its answer's metrics. None and NaN mean that the metric does not apply, and are skipped."""
    for answer, value in zip(graded, values):
        if value is not None and not math.isnan(value):
            answer.metrics[name] = value


def _reaches(overlap: float, threshold: float) -> float:
    """Returns 1 if an IoU reaches the threshold, else 0."""
    return float(overlap >= threshold - 1e-9)  # half of a box can come out as 0.4999999999999999
