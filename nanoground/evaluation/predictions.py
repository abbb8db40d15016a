"""Reads anybody's predictions file, writes our own, and reads an earlier evaluation's as the baseline."""

import json
import os
import secrets
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from nanoground.data.box_formats import BoxFormat, Sizes, qwen_size, with_box_key
from nanoground.data.images import image_size
from nanoground.data.rows import Row, to_id
from nanoground.errors import UserError, warn
from nanoground.evaluation.answers import Completion
from nanoground.evaluation.confidence import FOUR_NUMBERS, to_score
from nanoground.evaluation.data_file import DataFile
from nanoground.evaluation.scores import FORMAT_VERSION
from nanoground.reading import excerpt, read_table
from nanoground.rewards.sampled import Sampled
from nanoground.utils import valid_box
from nanoground.writing import replacing

BOXES_IN = {"unit": "bbox", "pixels": "pixels", "thousandths": "bbox_2d"}  # the box format of each --boxes_in


class Line(NamedTuple):
    """One line of a predictions file, as the JSON that it holds."""

    where: str  # the file and the row, for error messages
    fields: dict


class Prediction(NamedTuple):
    """The checked content of a line."""

    row_id: str
    completion: Completion  # with its boxes as they were written
    image_sizes: Sizes | None  # for boxes in pixels, each image's size as the model saw it


@dataclass(frozen=True)
class BoxScale:
    """The flags that say how the boxes of a predictions file are written."""

    boxes_in: str | None
    box_format: str | None
    min_image_tokens: int | None
    max_image_tokens: int | None

    def to_unit(self, prediction: Prediction, row: Row) -> Completion:
        """Returns the prediction's answer with its boxes under "bbox", in 0-1."""
        given = prediction.completion
        text: str = given
        if self.boxes_in:
            box_format = BoxFormat(BOXES_IN[self.boxes_in])
            text = with_box_key(given, "bbox" if self.boxes_in == "unit" else "bbox_2d")
        else:
            box_format = BoxFormat(self.box_format or "bbox")
        sizes = prediction.image_sizes or []
        if box_format.name == "pixels" and not sizes:
            sizes = self._image_sizes(row)
        text = Sampled(box_format.to_unit(text, sizes), thinking=given.thinking)
        box_scales = box_format.scales(sizes) or given.box_scales
        return Completion(
            text,
            truncated=given.truncated,
            box_scales=box_scales,
            scores=given.scores,
            looped=given.looped,
            repeats=given.repeats,
            weaker=given.weaker,
            faulty_samples=given.faulty_samples,
        )

    def _image_sizes(self, row: Row) -> Sizes:
        """Returns the sizes that pixels refer to: the photos' own with --boxes_in, else as Qwen2.5-VL resizes them."""
        try:
            sizes = [image_size(path) for path in row.images]
        except UserError as error:
            raise UserError(
                f"{row.where}: {error}.\nBoxes in pixels need the photo's size, or its size as the model saw it "
                'in the prediction\'s line: "image_sizes": [[width, height]].'
            ) from None
        if self.boxes_in:
            return sizes
        return [qwen_size(width, height, self.min_image_tokens, self.max_image_tokens) for width, height in sizes]


# ---- Reading


def read_predictions(path: Path, files: Sequence[DataFile], box_scale: BoxScale) -> None:
    """Reads a predictions file into the `answers` of the data files, with the boxes converted to 0-1."""
    lines = _read_lines(path)
    rows_by_id = {file.name: {row.id: row for row in file.rows + file.absent} for file in files}

    # With one data file on both sides, it is taken for the same file, whatever it was called then.
    named_files = {str(line.fields["data"]) for line in lines}
    ignore_names = len(files) == 1 and len(named_files) == 1
    old_name = lines[0].fields["data"]
    if ignore_names and old_name not in (None, files[0].name):
        warn(f"{path} answers a file called {old_name}, and is scored against {files[0].name}: are they the same?")

    unused_ids = []
    for line in lines:
        prediction = _read_prediction(line)
        row_id = prediction.row_id
        owners = [file for file in files if row_id in rows_by_id[file.name]]
        if not ignore_names and line.fields["data"] is not None:
            owners = [file for file in owners if file.name == line.fields["data"]]
        if len(owners) > 1:
            raise UserError(
                f"{line.where}: the id {row_id!r} is in both {owners[0].name} and {owners[1].name}. "
                f'Add "data": "{owners[0].name}" to the lines of that file, or score one file at a time.'
            )
        if not owners:
            unused_ids.append(row_id)
            continue
        file = owners[0]
        completion = box_scale.to_unit(prediction, rows_by_id[file.name][row_id])
        _read_header(line, file)
        if file.answers.setdefault(row_id, completion) != completion:
            raise UserError(f"{line.where}: a second, different prediction for the id {row_id!r}")

    if len(unused_ids) == len(lines):
        raise UserError(
            f"{path}: no prediction belongs to a row of the data. "
            f"Its first id is {unused_ids[0]!r}; the first id of {files[0].name} is {files[0].rows[0].id!r}."
        )
    if unused_ids:
        warn(f"{path}: {len(unused_ids)} predictions belong to no row and are not scored, such as {unused_ids[0]!r}")


def read_baseline(folder: Path, files: Sequence[DataFile]) -> None:
    """Sets the `baseline` of each data file that the evaluation in `folder` scored too, judging by the data hash.

    Raises if no file gets a baseline, or if a file was scored there under its name but with other rows.
    """
    hashes = _read_data_hashes(folder)
    lines = _read_lines(folder / "predictions.jsonl")
    for file in files:
        old_names = [name for name, data_hash in hashes.items() if data_hash == file.data_hash]
        if not old_names:
            if file.name in hashes:
                raise UserError(
                    f"--baseline {folder} scored another {file.name}: the data hashes differ. Evaluate it anew"
                )
            continue
        old_name = file.name if file.name in old_names else old_names[0]
        file_lines = [line for line in lines if line.fields["data"] == old_name]
        predictions = [_read_prediction(line) for line in file_lines]
        baseline = file.with_answers({prediction.row_id: prediction.completion for prediction in predictions})
        if file_lines:
            _read_header(file_lines[0], baseline)
        if baseline.rows:  # none are left if each photo was trained on by one of the two models
            file.baseline = baseline

    not_compared = [file.name for file in files if file.baseline is None]
    if len(not_compared) == len(files):
        raise UserError(f"--baseline {folder} scored {', '.join(hashes)}, and none of these rows")
    if not_compared:
        warn(f"--baseline {folder} did not score {', '.join(not_compared)}, which get no comparison")


def _read_data_hashes(folder: Path) -> dict[str, str]:
    """Returns the hash of each data file that the evaluation in `folder` scored, by the file's name."""
    try:
        scores = json.loads((folder / "scores.json").read_bytes())
        hashes = {name: summary["data_hash"] for name, summary in scores.items()}
        format_version = max(summary["format_version"] for summary in scores.values())
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"--baseline {folder}: not an output folder of evaluate.py ({error!r})") from None
    if format_version > FORMAT_VERSION:
        raise UserError(f"--baseline {folder} was written by a newer nanoground")
    return hashes


def _read_lines(path: Path) -> list[Line]:
    """Returns the lines of a predictions file. Each prediction under a line's "absent" becomes a line of its own."""
    lines = []
    for number, fields in read_table(path):
        where = f"{path}, row {number}"
        absent = fields.get("absent") or []
        if not isinstance(absent, list) or not all(isinstance(nested, dict) for nested in absent):
            raise UserError(f'{where}: "absent" is a list of predictions, not {excerpt(absent)}')
        for prediction in (fields, *absent):
            lines.append(Line(where, prediction | {"data": fields.get("data")}))
    if not lines:
        raise UserError(f"{path} holds no predictions")
    return lines


def _read_header(line: Line, file: DataFile) -> None:
    """Restores into `file` what `_header` stored in this line, if anything, so that the answers score the same.

    This also removes the rows that were left out because the model trained on their photos.
    """
    header = line.fields.get("nanoground")
    if isinstance(header, dict):
        file.asked = header.get("asked")
        file.answered_by = header.get("answered_by")
        file.lookalike_ids = header.get("lookalikes") or []
        file.leave_out(set(header.get("left_out") or []))


def _read_prediction(line: Line) -> Prediction:
    """Checks a line, and returns its id, its answer and its image sizes."""
    where = line.where
    fields = {str(key).strip().lower(): value for key, value in line.fields.items()}
    if fields.get("id") is None or "completion" not in fields:
        raise UserError(f'{where}: a prediction needs "id" and "completion", but this one has {sorted(fields)}')
    try:
        row_id = to_id(fields["id"])
    except UserError as error:
        raise UserError(f"{where}: {error}") from None

    text = fields["completion"]
    if text is None:
        text = ""
    elif not isinstance(text, str):  # the answer was stored as JSON, and not as its text
        text = json.dumps(text)
    completion = Completion(
        Sampled(text, thinking=fields.get("thinking") == 1),
        truncated=fields.get("truncated") == 1,
        scores=_read_scores(fields.get("scores"), text, where),
        box_scales=_read_sizes(fields, "box_scales", where),
        looped=fields.get("looped") == 1,
        repeats=int(to_score(fields.get("repeats")) or 0),
        weaker=_read_weaker(fields.get("weaker") or [], where),
        faulty_samples=int(to_score(fields.get("faulty_samples")) or 0),
    )
    return Prediction(row_id, completion, _read_sizes(fields, "image_sizes", where))


def _read_scores(given: Any, text: str, where: str) -> list[float] | None:
    """Returns a line's "scores" as numbers, or None if it has none. Raises unless each box in `text` has one."""
    if given is None:
        return None
    num_boxes = len(FOUR_NUMBERS.findall(text))
    if isinstance(given, list) and len(given) == num_boxes:
        scores = [score for score in map(to_score, given) if score is not None]
        if len(scores) == num_boxes:
            return scores
    raise UserError(f'{where}: "scores" must hold a number for each of the {num_boxes} boxes, not {excerpt(given)}')


def _read_weaker(given: Any, where: str) -> list[dict]:
    """Returns the weaker boxes of a line's vote. Raises unless each is a valid box in 0-1 with a score."""
    if isinstance(given, list) and all(valid_box(item) and to_score(item.get("score")) is not None for item in given):
        return [item | {"score": to_score(item["score"])} for item in given]
    raise UserError(f'{where}: "weaker" is a list of items with a "bbox" in 0-1 and a "score", not {excerpt(given)}')


def _read_sizes(fields: dict, key: str, where: str) -> list[list[int]] | None:
    """Returns the [width, height] of each image that a line holds under `key`, or None if it holds none."""
    if not fields.get(key):
        return None
    try:
        sizes = [[int(width), int(height)] for width, height in fields[key]]
    except (TypeError, ValueError, OverflowError):
        sizes = []
    if not sizes or any(min(size) < 1 for size in sizes):
        raise UserError(f'{where}: "{key}" must hold a [width, height] for each image')
    return sizes


# ---- Writing


def write_predictions(path: Path, files: Sequence[DataFile]) -> None:
    """Writes predictions.jsonl, with a line for each answered row of each file."""
    lines = [line for file in files for line in _lines_of_file(file)]
    with replacing(path) as partial:
        partial.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")


def _lines_of_file(file: DataFile) -> list[dict[str, Any]]:
    """Returns a line for each answered row of a file. The first also holds the header.

    An answer about an absent class is nested in its photo's first line. If the photo has no line, it is nested in the
    file's first line.
    """
    lines = []
    first_line_of_photo: dict[tuple[str, ...], dict] = {}
    for row in file.answered(file.rows):
        lines.append(line_of(file.name, row.id, file.answers[row.id]))
        first_line_of_photo.setdefault(tuple(row.images), lines[-1])
    if not lines:
        return []
    lines[0] |= _header(file)
    for row in file.answered(file.absent):
        line = first_line_of_photo.get(tuple(row.images), lines[0])
        line.setdefault("absent", []).append(line_of("", row.id, file.answers[row.id]))
    return lines


def add_answer(path: Path, file: DataFile, row_id: str, answer: Completion) -> None:
    """Stores an answer in `file`, and appends it to the predictions file at once.

    A model's answers may take hours, and the disk may be full by the end.
    """
    line = line_of(file.name, row_id, answer)
    if not file.answers:
        line |= _header(file)
    with open(path, "a", encoding="utf-8") as stream:
        print(json.dumps(line), file=stream)
    file.answers[row_id] = answer


def rescue(path: Path) -> None:
    """Moves a failed run's predictions file beside the output folder, since that folder will be cleared.

    An unfinished last line is cut off, and a warning gives the new path.
    """
    if not path.exists():
        return
    complete_bytes = path.read_bytes().rfind(b"\n") + 1
    if complete_bytes:
        os.truncate(path, complete_bytes)
        kept = shutil.move(path, f"{path.parent.resolve()}-predictions-{secrets.token_hex(4)}.jsonl")
        warn(f"the model's answers so far are kept; score them with --predictions {kept}")


def line_of(file_name: str, row_id: str, completion: Completion) -> dict[str, Any]:
    """Returns an answer as a line of predictions.jsonl. It names the data file, since ids repeat between files."""
    line: dict[str, Any] = {"id": row_id, "completion": completion}
    optional = {
        "data": file_name,
        "truncated": completion.truncated,
        "looped": completion.looped,
        "repeats": completion.repeats,
        "weaker": completion.weaker,
        "faulty_samples": completion.faulty_samples,
        "box_scales": completion.box_scales,
        "thinking": completion.thinking,
    }
    line |= {key: value for key, value in optional.items() if value}
    if completion.scores is not None:
        line["scores"] = completion.scores
    return line


def _header(file: DataFile) -> dict[str, Any]:
    """Returns what a file's first line adds: who was asked and how, and which rows are or resemble trained ones."""
    if not file.asked:
        return {}
    header = {
        "asked": file.asked,
        "answered_by": file.answered_by,
        "left_out": file.left_out,
        "lookalikes": file.lookalike_ids,
    }
    return {"nanoground": header}
