"""Puts a file's entry of scores.json into words: the terminal's lines, and the warnings and notes beside the scores."""

from nanoground.evaluation.answers import explain
from nanoground.evaluation.scores import MAP


def format_scores(scores: dict[str, dict]) -> str:
    """Returns the content of scores.json as lines for a terminal."""
    lines = []
    for file_name, summary in scores.items():
        lines.append(f"{file_name}: {summary['n']:,} rows, with 95% intervals")
        file_lines = _metric_lines(summary)
        if blind := summary.get("blind"):
            file_lines.append(f"a blind model, with one constant box, has iou_f1 {blind['iou_f1']:.3f}")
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
        counted.append((asked.get("reworded"), "questions were reworded, as predict.py would ask this model"))
    alarms = summary.get("false_alarms")
    if alarms:
        text = f"questions are about an absent class; false alarms: {alarms['with_boxes']}"
        counted.append((alarms["questions"], text))
    counted += [
        (reading["looped"], "answers were ended where they looped"),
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
