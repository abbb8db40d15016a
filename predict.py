"""Label photos with a model: boxes with scores, in each photo's own pixels.

    python predict.py --model runs/grpo/best --images photos --output_dir labelled
    python predict.py --model runs/grpo/best --images photos --samples 8 --output_dir voted
    python predict.py --model LiquidAI/LFM2.5-VL-450M --images street.jpg --query "red car" person --output_dir out
    python predict.py --server_url http://127.0.0.1:8000/v1 --images photos --query cone --output_dir labelled

Writes detections.jsonl as it goes, then coco.json, report.html and summary.json, which counts all that was left out.
A checkpoint is asked as it was trained, an untuned model in its native prompt, and a server's model with a description
of the box format. Only photos whose answers are whole are exported as labels.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nanoground import flags
from nanoground.data.rows import batched
from nanoground.errors import UserError, run_main, warn
from nanoground.evaluation import exports
from nanoground.evaluation.answers import explain
from nanoground.evaluation.detector import Counts, Detector, Line, add_detector_flags, find_photos
from nanoground.parser import Parser
from nanoground.writing import fresh_output, replacing, write_json


def build_parser() -> Parser:
    """Returns the parser of this script's flags."""
    parser = Parser(__doc__, "(--model MODEL | --server_url URL) --images PHOTO_OR_FOLDER ... --output_dir DIR [flags]")
    add, more = parser.group("photos in, boxes out")
    add("--images", required=True, nargs="+", action="extend", metavar="PHOTO_OR_FOLDER", help="with their subfolders")
    add("--query", nargs="+", action="extend", default=[], help="what to find (default: the checkpoint's classes)")
    add("--min_score", type=flags.SHARE, default=0.0, help="leave out boxes with a lower score")
    add("--output_dir", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    add("--yolo", action="store_true", help="also write a YOLO data set, with copies of the photos")
    more("--report_photos", type=flags.NATURAL, default=300, help="most photos in report.html")
    add_detector_flags(parser)
    return parser


class Progress(NamedTuple):
    """How much detections.jsonl holds, and what stopped the run early, if anything did."""

    photos: int
    boxes: int
    stopped_by: BaseException | None


def write_detections(path: Path, photo_lines: Iterator[list[Line]]) -> Progress:
    """Writes each photo's lines as they come.

    After a failure or Ctrl-C, the file keeps the finished photos and the error is returned as `stopped_by`. It is
    raised only if no photo was finished.
    """
    num_photos = 0
    num_boxes = 0
    whole_bytes = 0
    try:
        with open(path, "w", encoding="utf-8") as file:
            for lines in photo_lines:
                file.write("".join(json.dumps(line) + "\n" for line in lines))
                file.flush()
                whole_bytes = file.tell()
                num_photos += 1
                num_boxes += sum(len(line["boxes"]) for line in lines)
    except BaseException as error:
        if not num_photos:
            raise
        os.truncate(path, whole_bytes)  # a full disk leaves half a line
        return Progress(num_photos, num_boxes, error)
    return Progress(num_photos, num_boxes, None)


def describe_losses(counts: Counts, other_files: int, lenient: bool, limit: int) -> list[str]:
    """Returns a sentence for each kind of photo, answer or box that was left out or cut short."""
    losses = [
        (len(counts.bad_photos), "photos could not be read or run, and are left out; summary.json names them"),
        (other_files, "files beside the photos are no images by their names, and were not opened"),
        (len(counts.unread_frames), "files have several frames or pages, of which only the first is labelled"),
        (len(counts.incomplete_photos), "photos may lack boxes, and are not exported; summary.json names them"),
        (counts.truncated, f"answers were cut at --max_completion_length {limit}"),
        (counts.looped, "answers were ended where they looped"),
        (counts.faulty_samples, "samples were unreadable or cut, and so had no vote or only a part of one"),
        (counts.repeated_boxes, "boxes repeat another, and are left out"),
        *((count, f"answers gave no boxes: {explain(cause, lenient)}") for cause, count in counts.unreadable.items()),
        (counts.invalid_boxes, "items in readable answers are not valid boxes, and are left out"),
        (counts.unknown_labels, "boxes have a label that is none of the classes, and are left out"),
    ]
    return [f"{count:,} {text.removesuffix('.')}." for count, text in losses if count]


def exported_classes(checkpoint_classes: list[str], queries: list[str]) -> list[str]:
    """Returns the classes of the exports, which are the queries.

    If any query is a class of the checkpoint, all the checkpoint's classes come first, so that they keep their numbers.
    """
    if set(queries).isdisjoint(checkpoint_classes):
        return queries
    return list(dict.fromkeys([*checkpoint_classes, *queries]))


def main(argv: Sequence[str] | None = None) -> None:
    """Labels the photos, and writes the detections, the exports, the report and the summary."""
    args = build_parser().parse_args(argv)

    # 1. Check the photos and the folder, before the model loads.
    photos, other_files = find_photos(args.images)
    root = exports.common_folder(args.images)
    if args.yolo:
        exports.check_yolo_names(photos, root)

    with fresh_output(args.output_dir) as folder:
        detector = Detector(args)
        queries = detector.queries(args.query)
        print(f"first prompt: {detector.prompts(queries)[0]!r}", flush=True)

        # 2. Write the answers, a photo at a time. If the run is stopped, what is done is kept and exported.
        detections = folder / "detections.jsonl"
        with closing(detector.predict(photos, queries, args.min_score)) as lines:
            done = write_detections(detections, batched(lines, len(queries)))
        if not done.photos:
            raise UserError(f"none of the {len(photos):,} photos could be read or run")

    # 3. Say what the boxes do not show.
    counts = replace(detector.counts, photos=done.photos, boxes=done.boxes)
    notes = describe_losses(counts, other_files, args.lenient, detector.predictor.max_completion_length)
    if done.stopped_by:
        notes.append(f"The run was stopped after {done.photos:,} of {len(photos):,} photos.")
    for note in notes:
        warn(note)

    # 4. Write the other files. summary.json comes last, so that whoever waits for it finds them all.
    classes = exported_classes(detector.classes, queries)
    shown = exports.photos_to_show(detections, args.report_photos)
    headline = f"{done.boxes:,} boxes on {done.photos:,} photos"
    introduction = " ".join([f"{headline}, of which {len(shown):,} are shown.", *notes])
    answered_by = detector.predictor.answered_by
    summary = {"format_version": 1, "model": answered_by["model"], "answered_by": answered_by}
    summary |= {"queries": queries, "samples": args.samples, "min_score": args.min_score, **vars(counts)}
    summary |= {"other_files": other_files, "complete": not done.stopped_by}
    try:
        if isinstance(done.stopped_by, OSError):  # as on a full disk, where nothing more can be written
            raise done.stopped_by
        exports.write_coco(detections, folder / "coco.json", root, classes)
        if args.yolo:
            exports.write_yolo(detections, folder, root, classes)
        page = exports.build_page(detections, detector.predictor.name, introduction, queries, shown)
        with replacing(folder / "report.html") as partial:
            partial.write_text(page, encoding="utf-8")
        write_json(folder / "summary.json", summary)
    except OSError as error:
        kept = f"The boxes of {done.photos:,} of {len(photos):,} photos are kept in {detections}"
        raise UserError(f"{error}. {kept}") from None
    print(f"{headline}; see {folder / 'report.html'}")
    if done.stopped_by:
        raise done.stopped_by


if __name__ == "__main__":
    run_main(main)
