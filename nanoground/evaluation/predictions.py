"""The predictions file: reading anybody's, writing ours, and taking an earlier evaluation's as the baseline."""

import json
import os
import secrets
import shutil
from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Any

from nanoground.data.box_formats import BoxFormat, Sizes, qwen_size, with_box_key
from nanoground.data.images import image_size
from nanoground.data.rows import Row, to_id
from nanoground.errors import UserError, warn
from nanoground.evaluation.answers import Completion
from nanoground.evaluation.confidence import FOUR_NUMBERS, to_score
from nanoground.evaluation.data_file import DataFile
from nanoground.evaluation.scores import FORMAT_VERSION
from nanoground.parser import Args
from nanoground.reading import excerpt, read_table
from nanoground.rewards.sampled import Sampled
from nanoground.writing import replacing

BOXES_IN = {"unit": "bbox", "pixels": "pixels", "thousandths": "bbox_2d"}  # each scale's box format


def read_predictions(path: Path, files: Sequence[DataFile], args: Args) -> None:
    """Give each file its answers, with their boxes in 0-1."""
    rows = {file.name: {row.id: row for row in file.rows + file.absent} for file in files}
    by_name = {file.name: file for file in files}
    lines = _read_lines(path)
    # One data file on both sides is taken for the same file, whatever it was called then.
    ignore_names = len(files) == 1 and len({str(line.get("data")) for _, line in lines}) == 1
    if ignore_names and (theirs := lines[0][1].get("data")) not in (None, *rows):
        warn(f"{path} answers a file called {theirs}, and is scored against {files[0].name}: are they the same?")
    unused = []
    for where, line in lines:
        row_id, completion, sizes = _read_line(line, where)
        names = [name for name in rows if row_id in rows[name] and (ignore_names or line.get("data") in (None, name))]
        if len(names) > 1:
            raise UserError(
                f"{where}: the id {row_id!r} is in both {names[0]} and {names[1]}. "
                f'Add "data": "{names[0]}" to the lines of that file, or score one file at a time.'
            )
        if not names:
            unused.append(row_id)
            continue
        completion = _to_unit(completion, sizes, rows[names[0]][row_id], args)
        _read_header(line, by_name[names[0]])
        if by_name[names[0]].answers.setdefault(row_id, completion) != completion:
            raise UserError(f"{where}: a second, different prediction for the id {row_id!r}")
    if len(unused) == len(lines):
        raise UserError(
            f"{path}: no prediction belongs to a row of the data. "
            f"Its first id is {unused[0]!r}; the first id of {files[0].name} is {files[0].rows[0].id!r}."
        )
    if unused:
        warn(f"{path}: {len(unused)} predictions belong to no row and are not scored, such as {unused[0]!r}")


def _read_lines(path: Path) -> list[tuple[str, dict]]:
    """Each prediction with its place, those that stand inside another's line too."""
    lines = []
    for number, line in read_table(path):
        where, absent = f"{path}, row {number}", line.get("absent") or []
        if not isinstance(absent, list) or not all(isinstance(one, dict) for one in absent):
            raise UserError(f'{where}: "absent" is a list of predictions, not {excerpt(absent)}')
        lines += [(where, one | {"data": line.get("data")}) for one in (line, *absent)]
    if not lines:
        raise UserError(f"{path} holds no predictions")
    return lines


def _read_header(line: dict, file: DataFile) -> None:
    """What our own first line of a file holds, so that its answers score the same again."""
    if isinstance(header := line.get("nanoground"), dict):
        file.asked = header.get("asked")
        file.leave_out(set(header.get("left_out") or ()))


def _read_line(record: dict, where: str) -> tuple[str, Completion, Sizes | None]:
    """The id, the answer, and for boxes in pixels each image's size as the model saw it."""
    record = {str(key).strip().lower(): value for key, value in record.items()}
    if record.get("id") is None or "completion" not in record:
        raise UserError(f'{where}: a prediction needs "id" and "completion", but this one has {sorted(record)}')
    row_id, completion = record["id"], record["completion"]
    try:
        row_id = to_id(row_id)
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    if not isinstance(completion, str):  # an answer stored as JSON rather than as its text, or null for none
        completion = "" if completion is None else json.dumps(completion)
    given, boxes = record.get("scores"), len(FOUR_NUMBERS.findall(completion))
    scores: Any = list(map(to_score, given)) if isinstance(given, list) else None
    if given is not None and (scores is None or len(scores) != boxes or None in scores):
        raise UserError(f'{where}: "scores" must hold a number for each of the {boxes} boxes, not {excerpt(given)}')
    completion = Sampled(completion, thinking=record.get("thinking") == 1)
    scales, repeats = _read_sizes(record, "box_scales", where), int(to_score(record.get("repeats")) or 0)
    cut, looped = record.get("truncated") == 1, record.get("looped") == 1
    sizes = _read_sizes(record, "image_sizes", where)
    return row_id, Completion(completion, cut, scales, scores, looped, repeats), sizes


def _read_sizes(record: dict, key: str, where: str) -> list[list[int]] | None:
    if not record.get(key):
        return None
    try:
        sizes = [[int(width), int(height)] for width, height in record[key]]
    except (TypeError, ValueError, OverflowError):
        sizes = []
    if not sizes or min(map(min, sizes)) < 1:
        raise UserError(f'{where}: "{key}" must hold a [width, height] for each image')
    return sizes


def _to_unit(given: Completion, sizes: Sizes | None, row: Row, args: Args) -> Completion:
    box_format = BoxFormat(BOXES_IN.get(args.boxes_in) or args.box_format or "bbox")
    if box_format.name == "pixels" and not sizes:
        try:
            sizes = [image_size(path) for path in row.images]
        except UserError as error:
            raise UserError(
                f"{row.where}: {error}.\nBoxes in pixels need the photo's size, or its size as the model saw it "
                'in the prediction\'s line: "image_sizes": [[width, height]].'
            ) from None
        if not args.boxes_in:
            sizes = [qwen_size(width, height, args.min_image_tokens, args.max_image_tokens) for width, height in sizes]
    text = with_box_key(given, "bbox" if args.boxes_in == "unit" else "bbox_2d") if args.boxes_in else given
    text = Sampled(box_format.to_unit(text, sizes or []), thinking=given.thinking)
    scales = box_format.scales(sizes or []) or given.box_scales
    return Completion(text, given.truncated, scales, given.scores, given.looped, given.repeats)


def write_predictions(path: Path, files: Sequence[DataFile]) -> None:
    """A line for each row, which names its data file, since ids repeat between files.

    The answers about absent classes stand inside the first line of their photo, or lacking one, of their file.
    """
    lines = []
    for file in files:
        first: dict[str, dict] = {}
        for row in file.answered(file.rows):
            lines.append(line_of(file.name, row.id, file.answers[row.id]) | ({} if first else _header(file)))
            first.setdefault("".join(row.images), lines[-1])
        for row in file.answered(file.absent) if first else ():
            line = first.get(row.images[0]) or next(iter(first.values()))
            line.setdefault("absent", []).append(line_of("", row.id, file.answers[row.id]))
    with replacing(path) as partial:
        partial.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")


def add_answer(path: Path, file: DataFile, row_id: str, answer: Completion) -> None:
    """Write it down at once: a model's answers may take hours, and the disk may be full by the end."""
    with open(path, "a", encoding="utf-8") as stream:
        print(json.dumps(line_of(file.name, row_id, answer) | ({} if file.answers else _header(file))), file=stream)
    file.answers[row_id] = answer


def rescue(path: Path) -> None:
    """Move the whole lines out of the output folder, which a failure clears for the next try."""
    if whole := path.exists() and path.read_bytes().rfind(b"\n") + 1:
        os.truncate(path, whole)
        kept = shutil.move(path, f"{path.parent.resolve()}-predictions-{secrets.token_hex(4)}.jsonl")
        warn(f"the model's answers so far are kept; score them with --predictions {kept}")


def _header(file: DataFile) -> dict[str, Any]:
    return {"nanoground": {"asked": file.asked, "left_out": file.left_out}} if file.asked else {}


def line_of(data: str, row_id: str, completion: Completion) -> dict[str, Any]:
    names = "truncated", "looped", "repeats", "box_scales", "thinking"
    extras = {"data": data} | {name: vars(completion)[name] for name in names}
    scores = {} if completion.scores is None else {"scores": completion.scores}
    return {"id": row_id, "completion": completion} | {key: value for key, value in extras.items() if value} | scores


def read_baseline(folder: Path, files: Sequence[DataFile]) -> None:
    """Give another evaluation's answers to each file that it scored on the very same rows."""
    try:
        scores = json.loads((folder / "scores.json").read_bytes())
        hashes = {name: own["data_hash"] for name, own in scores.items()}
        newest = max(own["format_version"] for own in scores.values())
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"--baseline {folder}: not an output folder of evaluate.py ({error!r})") from None
    if newest > FORMAT_VERSION:
        raise UserError(f"--baseline {folder} was written by a newer nanoground")
    lines = _read_lines(folder / "predictions.jsonl")
    for file in files:
        if name := next((name for name in (file.name, *hashes) if hashes.get(name) == file.data_hash), None):
            before, own = copy(file), [(line, where) for where, line in lines if line["data"] == name]
            before.answers = dict(_read_line(*one)[:2] for one in own)
            _read_header(own[0][0] if own else {}, before)
            file.baseline = before if before.rows else None
        elif file.name in hashes:
            raise UserError(f"--baseline {folder} scored another {file.name}: the data hashes differ. Evaluate it anew")
    lacking = [file.name for file in files if file.baseline is None]
    if len(lacking) == len(files):
        raise UserError(f"--baseline {folder} scored {', '.join(hashes)}, and none of these rows")
    if lacking:
        warn(f"--baseline {folder} did not score {', '.join(lacking)}, which get no comparison")
