"""Label photos with a model: boxes with scores, in each photo's own pixels.

    python predict.py --model runs/grpo/best --images photos --output_dir labelled
    python predict.py --model LiquidAI/LFM2.5-VL-450M --images street.jpg --query "red car" person --output_dir out

Writes detections.jsonl as it goes, then coco.json, report.html and summary.json, which counts all that was left out.
A checkpoint is asked as it was trained, and an untuned model in its native prompt.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nanoground import flags
from nanoground.errors import UserError, run_main, warn
from nanoground.evaluation import exports
from nanoground.evaluation.answers import explain
from nanoground.evaluation.detector import Counts, Detector, add_detector_flags, find_photos
from nanoground.parser import Parser
from nanoground.writing import fresh_output, replacing, write_json


def build_parser() -> Parser:
    parser = Parser(__doc__, "--model MODEL --images PHOTO_OR_FOLDER ... --output_dir DIR [flags]")
    add, more = parser.group("photos in, boxes out")
    add("--images", required=True, nargs="+", action="extend", metavar="PHOTO_OR_FOLDER", help="with their subfolders")
    add("--query", nargs="+", action="extend", default=[], help="what to find (default: the checkpoint's classes)")
    add("--min_score", type=flags.SHARE, default=0.0, help="leave out boxes with a lower score")
    add("--output_dir", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    add("--yolo", action="store_true", help="also write a YOLO data set, with copies of the photos")
    more("--report_photos", type=flags.NATURAL, default=300, help="most photos in report.html")
    add_detector_flags(parser)
    return parser


def describe(counts: Counts, other_files: int, lenient: bool, limit: int) -> list[str]:
    """What the boxes do not show."""
    notes = [
        (len(counts.bad_photos), "photos could not be read or run, and are left out; summary.json names them"),
        (other_files, "files beside the photos are no images by their names, and were not opened"),
        (counts.truncated, f"answers were cut at --max_completion_length {limit}; their whole boxes are kept"),
        (counts.looped, "answers were ended where they looped; their whole boxes are kept"),
        (len(counts.incomplete_photos), "photos may lack boxes; summary.json names them"),
        (counts.repeated_boxes, "boxes repeat another, and are left out"),
        *((n, f"answers gave no boxes: {explain(cause, lenient)}") for cause, n in counts.unreadable.items()),
        (counts.invalid_boxes, "items in readable answers are not valid boxes, and are left out"),
        (counts.unknown_labels, "boxes have a label that is none of the classes, and are left out"),
    ]
    return [f"{count:,} {text.removesuffix('.')}." for count, text in notes if count]


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)

    # 1. What can be wrong with the photos and the folder, before the model loads.
    photos, other_files = find_photos(args.images)
    root = exports.common_folder(args.images)
    if args.yolo:
        exports.check_yolo_names(photos, root)

    with fresh_output(args.output_dir) as folder:
        detector = Detector(args)
        queries = detector.queries(args.query)

        # 2. The answers, a photo at a time. If the run is stopped, what is done is kept and exported.
        detections, stopped = folder / "detections.jsonl", None
        done = boxes = length = 0
        try:
            with open(detections, "w", encoding="utf-8") as file:
                lines = detector.predict(photos, queries, args.min_score)
                for own in zip(*[lines] * len(queries)):
                    file.write("".join(json.dumps(line) + "\n" for line in own))
                    file.flush()
                    done, boxes, length = done + 1, boxes + sum(len(line["boxes"]) for line in own), file.tell()
        except BaseException as error:
            if not done:
                raise
            lines.close()
            os.truncate(detections, length)  # a full disk leaves half a line
            stopped = error
        if not done:
            raise UserError(f"none of the {len(photos):,} photos could be read or run")

    # 3. The other files; summary.json last.
    counts = replace(detector.counts, photos=done, boxes=boxes)
    notes = describe(counts, other_files, args.lenient, detector.predictor.max_completion_length)
    notes += [f"The run was stopped after {done:,} of {len(photos):,} photos."] if stopped else []
    for text in notes:
        warn(text)
    # The checkpoint's classes keep the numbers that they had in its data set, whichever of them are asked for.
    classes = list(dict.fromkeys([*detector.classes, *queries])) if set(queries) & set(detector.classes) else queries
    shown = range(0, done, -(-done // args.report_photos)) if args.report_photos else range(0)
    note = " ".join([f"{boxes:,} boxes on {done:,} photos, of which {len(shown):,} are shown.", *notes])
    summary = {"format_version": 1, "model": args.model, "queries": queries, "min_score": args.min_score}
    try:
        if isinstance(stopped, OSError):
            raise stopped
        exports.write_coco(detections, folder / "coco.json", root, classes)
        if args.yolo:
            exports.write_yolo(detections, folder, root, classes)
        with replacing(folder / "report.html") as partial:
            partial.write_text(exports.build_page(detections, args.model, note, queries, shown), encoding="utf-8")
        summary |= vars(counts) | {"other_files": other_files, "complete": not stopped}
        write_json(folder / "summary.json", summary)
    except OSError as error:
        raise UserError(f"{error}. The boxes of {done:,} of {len(photos):,} photos are kept in {detections}") from None
    print(f"{boxes:,} boxes on {done:,} photos; see {folder / 'report.html'}")
    if stopped:
        raise stopped


if __name__ == "__main__":
    run_main(main)
