"""Puts a file's entry of scores.json into words: the terminal's lines, and the warnings and notes beside the scores."""

from collections.abc import Sequence

from nanoground.evaluation.answers import explain
from nanoground.evaluation.scores import MAP

MOST_GROUPS = 5  # in one line of the terminal


def format_scores(scores: dict[str, dict], columns: Sequence[str] = ()) -> str:
    """Returns the content of scores.json as lines for a terminal, with the main metrics by each of `columns`."""
    lines = []
    for file_name, summary in scores.items():
        lines.append(f"{file_name}: {summary['n']:,} rows, with 95% intervals")
        file_lines = _metric_lines(summary)
        file_lines += _size_lines(summary)
        for column in columns:
            file_lines += _column_lines(summary, column)
        if summary.get("blind"):
            file_lines.append(_blind_line(summary["blind"]))
        file_lines += notes_on(summary)
        lines += [f"  {line}" for line in file_lines]
    return "\n".join(lines)


def _metric_lines(summary: dict) -> list[str]:
    """Returns a line for each metric of a file, with its interval and its change from the baseline."""
    change = summary.get("baseline", {}).get("difference", {})
    width = max(map(len, summary["intervals"]), default=0)
    lines = []
    for name in summary["intervals"]:
        line = f"{name:<{width}}  {_with_interval(summary, name)}"
        if change.get(name) is not None:
            line += f"   change {_with_interval(change, name, '+.3f')}"
        num_rows = summary["counts"].get(name, 0)
        if 0 < num_rows < summary["n"]:
            line += f"   of {num_rows:,} rows"
        lines.append(line)
    return lines


def _size_lines(summary: dict) -> list[str]:
    """Returns a line with the recall for each size of target. Returns no line if only one size class has targets."""
    sizes = {size: group for size, group in summary.get("by_size", {}).items() if group["targets"]}
    if len(sizes) < 2:
        return []
    parts = [f"{size} {group['recall']:.3f} of {group['targets']:,}" for size, group in sizes.items()]
    return [f"recall by size: {', '.join(parts)}"]


def _column_lines(summary: dict, column: str) -> list[str]:
    """Returns a line for each of a file's main metrics, with its value in the largest groups of a --by column."""
    lines = []
    for metric in _main_metrics(summary):
        groups = [(name, group) for name, group in summary[f"by_{column}"].items() if metric in group]
        groups.sort(key=lambda named_group: -named_group[1]["n"])
        parts = [f"{name:.30} {group[metric]:.3f} of {group['counts'][metric]:,}" for name, group in groups]
        if len(parts) > MOST_GROUPS:
            parts[MOST_GROUPS:] = [f"and {len(parts) - MOST_GROUPS:,} more in the report"]
        if parts:
            lines.append(f"{metric} by {column}: {', '.join(parts)}")
    return lines


def _main_metrics(summary: dict) -> list[str]:
    """Returns the metrics that sum a file up: Acc@0.5 and click if every row has them, else one general metric."""
    if summary["counts"].get("click") == summary["n"]:
        return ["acc@0.5", "click"]
    return [name for name in ("iou_f1", "accuracy", "reward") if name in summary][:1]


def _blind_line(blind: dict) -> str:
    """Returns a line with the score of the better of the two blind answers: one constant box, or always `[]`."""
    if blind["empty_iou_f1"] > blind["iou_f1"]:
        return f"a blind model, which always answers [], has iou_f1 {blind['empty_iou_f1']:.3f}"
    return f"a blind model, with one constant box, has iou_f1 {blind['iou_f1']:.3f}"


def _with_interval(summary: dict, name: str, number_format: str = ".3f") -> str:
    """Formats a metric like "0.512 (0.450 to 0.571)", or as the number alone if it has no interval."""
    text = format(summary[name], number_format)
    if not summary["intervals"][name]:
        return text
    low, high = summary["intervals"][name]
    return f"{text} ({low:{number_format}} to {high:{number_format}})"


def warnings_on(summary: dict) -> list[str]:
    """Returns a sentence for each problem that distorts a file's scores, and that the user can fix.

    Without them, a forgotten flag would look like a bad model.
    """
    reading = summary["reading"]
    has_boxes = "iou_f1" in summary
    counted = [
        (summary["missing"], f"of the {summary['n']:,} rows have no prediction, and count as wrong"),
        (summary["dropped"], "rows could not be run, and count as wrong"),
        *_unreadable("answers", summary["unreadable"], reading["lenient"]),
    ]
    if has_boxes:
        counted += _unreadable("answers about absent classes", summary["absent"]["unreadable"], reading["lenient"])
    counted += [
        (reading["truncated"] - reading["looped"], "answers were cut at --max_completion_length"),
        (reading["invalid_boxes"], "items are invalid or in another box format, and count as wrong"),
    ]
    if has_boxes and "reward" not in summary:
        num_text_rows = summary["n"] - summary["counts"]["iou_f1"]
        counted.append((num_text_rows, "rows' answers are not boxes, and only a --reward would score them"))
    if summary.get(MAP):
        num_unasked = summary["absent"]["unasked"]
        counted.append((num_unasked, "absent classes were not asked for, so precision and mAP flatter"))
    if has_boxes:
        counted.append((summary["boxes"]["unscored"], "boxes have no score, so there is no mAP"))
    return _sentences(counted)


def notes_on(summary: dict) -> list[str]:
    """Returns a sentence for each fact that a reader of a file's scores should know, but that needs no fixing."""
    reading = summary["reading"]
    neighbours = summary["neighbours"]
    counted = [
        (summary["trained"]["rows"], "rows are left out: the model trained on their photos (see --include_trained)"),
        (
            summary["lookalikes"]["rows"],
            "rows are scored although their photos resemble trained ones, since none is proven to be a copy",
        ),
        (
            neighbours["photos"],
            f"of {neighbours['of']} photos have a nearby frame of their video in training, so scores flatter",
        ),
    ]
    if asked := summary["asked"]:
        if asked.get("samples", 1) > 1:
            counted.append((asked["samples"], "samples voted on each answer about boxes"))
        counted.append((asked.get("reworded"), "questions were reworded, as predict.py would ask this model"))
    alarms = summary.get("false_alarms")
    if alarms:
        text = f"questions are about an absent class; false alarms: {alarms['with_boxes']}"
        counted.append((alarms["questions"], text))
    counted += [
        (reading["looped"], "answers were ended where they looped"),
        (reading["faulty_samples"], "samples were unreadable or cut, and so had no vote or only a part of one"),
        (sum(reading["repaired"].values()), "answers were repaired by --lenient"),
        (reading["clipped_boxes"], "boxes reach a little past an edge of the image, and are clipped"),
    ]
    if boxes := summary.get("boxes"):
        counted.append((boxes["repeats"], "repeated boxes are dropped from precision, recall and mAP"))

    notes = _sentences(counted)
    if alarms and not alarms["questions"]:
        notes.append("no question is about an absent object, so false alarms were not tested")
    if summary["answered_by"] and summary["answered_by"]["server_url"]:
        notes.append(_note_on_server(summary["answered_by"]))
    return notes


def _note_on_server(answered_by: dict) -> str:
    """Returns a sentence that names the server that answered, and how far its log-probs are from --model's."""
    note = f"the answers are from {answered_by['model'] or 'a model'} at {answered_by['server_url']}"
    if answered_by["logprob_gap"] is not None:
        note += f", whose log-probs are {answered_by['logprob_gap']:.2f} from those of {answered_by['wording_of']}"
    return note


def _unreadable(subject: str, counts_by_cause: dict[str, int], lenient: bool) -> list[tuple[int, str]]:
    """Returns a count and a text for each cause of unreadable answers. `subject` says which answers are meant."""
    return [
        (count, f"{subject} are unreadable and count as wrong: {explain(cause, lenient)}")
        for cause, count in counts_by_cause.items()
    ]


def _sentences(counted: list[tuple[int, str]]) -> list[str]:
    """Puts each count before its text, and leaves out the texts whose count is 0."""
    return [f"{count:,} {text}" for count, text in counted if count]
