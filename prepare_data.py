"""Convert a data set into rows, each a question with its answer, and split them for SFT, GRPO and testing.

    python prepare_data.py --source synthetic --output data/shapes
    python prepare_data.py --source voc --input BCCD --labels WBC --augment flip --output data/wbc
    python prepare_data.py --source coco --input instances.json --images photos --val_share 0.1 --output data/mine
    python prepare_data.py --source yolo --input export/data.yaml --ask all --output data/cones
    python prepare_data.py --source refer --input clicks.csv --boxes_in pixels --output data/clicks
    python prepare_data.py --source chats --input llava.json --boxes_in pixels --output data/llava
    python prepare_data.py --source mgrounding --exclude data/refcoco/*.jsonl --output data/mgrounding
    python prepare_data.py --source qa --input hiyouga/geometry3k --output data/geometry3k

Writes sft.parquet, grpo.parquet, test.parquet, val.parquet if there is a validation split, and summary.json, which
counts all that was left out. It follows a data set's own splits, and keeps copies of test photos out of training.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from nanoground.data.augment import COPIES, with_copies
from nanoground.data.examples import Example, Tally, to_row
from nanoground.data.fingerprints import stable_hash
from nanoground.data.rows import Row, write_rows
from nanoground.data.splits import HELD_OUT, Exclusion, Splitter
from nanoground.data.spool import Spool
from nanoground.data.trained_photos import store_beside
from nanoground.errors import UserError, require, run_main, warn
from nanoground.flags import COUNT, NON_NEGATIVE, SHARE, bounded
from nanoground.parser import Parser
from nanoground.sources import box_scales, chats, coco, frames, mgrounding, qa, refer, synthetic, voc, yolo
from nanoground.sources.box_columns import BOX_ORDERS
from nanoground.sources.detection import NEGATIVES, DetectionSet
from nanoground.writing import fresh_output, write_json

GROUNDING_TASKS = ["refer", "multi", "absent", "multi_image"]


class Source(NamedTuple):
    """A kind of data set."""

    read: Callable[[argparse.Namespace, Path, Tally], Iterable[Example]]  # it may save photos in the path
    flags: set[str]  # of the flags that only some sources read, the ones that this source does


_QUESTIONS = {"labels", "negatives", "augment"}
_DETECTION = _QUESTIONS | {"input", "box_frame", "keep_case", "keep_splits", "ask", "unlabelled_as_background"}
_TABLE = {"input", "images", "keep_splits", "limit", "config", "split", "image_column", "keep_columns"}
_BOXES = {"boxes_in", "box_frame"}
_ANSWERS = {"answer_column", "choices_column", "answer_pattern", "answer_is"}
SOURCES = {
    "mgrounding": Source(mgrounding.read, {"input", "images", "subsets", "limit", "download_dir"}),
    "coco": Source(partial(DetectionSet, coco.read), _DETECTION | {"images"}),
    "voc": Source(partial(DetectionSet, voc.read), _DETECTION | {"images"}),
    "yolo": Source(partial(DetectionSet, yolo.read), _DETECTION),
    "refer": Source(refer.read, _TABLE | _BOXES | {"box_columns", "box_order", "question_column", "augment"}),
    "chats": Source(chats.read, _TABLE | _BOXES),
    "synthetic": Source(synthetic.read, _QUESTIONS | {"num_scenes", "tasks", "image_size", "colours", "shapes"}),
    "qa": Source(qa.read, _TABLE | _ANSWERS | {"question_column"}),
}
# A flag that a source does not read is refused rather than ignored, unless it is off or has its value below.
# These are not the defaults: those stand in `parse_args`, and one that you edit there counts as if you had typed it.
NEUTRAL_VALUES = {
    "keep_splits": True,
    "augment": "none",
    "ask": "class",
    "num_scenes": 2000,
    "tasks": GROUNDING_TASKS,
    "colours": list(synthetic.COLOURS),
    "shapes": list(synthetic.SHAPES),
    "image_size": 128,
    "subsets": mgrounding.SUBSETS,
}


def foreign_flags(source: str) -> set[str]:
    """Returns the flags that other sources read, and this one does not."""
    source_flags = {flag for other in SOURCES.values() for flag in other.flags}
    return source_flags - SOURCES[source].flags


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    """Parses the flags, and refuses those that do not fit the source."""
    parser = Parser(__doc__, "--source KIND [--input PATH] --output DIR [flags]")
    # fmt: off
    add, more = parser.group("input and output")
    add("--source", required=True, choices=list(SOURCES), help="the kind of data set")
    add("--input", help="the data set's file or folder; for refer, chats, qa and mgrounding, a hub name works too")
    add("--images", type=Path, metavar="DIR", help="the folder of the photos, if they are not with the labels")
    add("--output", type=Path, metavar="DIR", required=True, help="a new or empty folder")
    add("--exclude", nargs="+", default=[], metavar="EVAL_FILE", help="leave out the photos of these files of rows")
    add("--keep_splits", action=argparse.BooleanOptionalAction, default=True,
        help="follow the data set's own train, valid and test splits; --no-keep_splits splits all photos anew")
    add("--shares", nargs=3, type=NON_NEGATIVE, default=[72, 18, 10], metavar=("SFT", "GRPO", "TEST"),
        help="relative sizes of the splits. If the data set has its own, the first two divide its train split")
    add("--val_share", type=SHARE, default=0.0, help="hold out this share for validation, if the data set has none")
    add("--val_as_test", action="store_true", help="if the data set has no test split, use its val split as one")
    add("--limit", type=COUNT, help="mgrounding, refer, qa, chats: stop after this many rows")
    add("--seed", type=int, default=0, help="seeds the split, the wording, the negatives and the scenes")
    add("--skip_bad", action="store_true", help="leave out and count broken labels and photos, instead of stopping")
    more("--skip_image_check", action="store_true", help="do not read the photos, and so do not recognise their copies")

    add, more = parser.group("questions")
    add("--labels", nargs="+", default=[], help="ask only for these classes (default: all)")
    add("--negatives", type=SHARE,
        help=f"questions about an absent class, for each one with boxes (default: {NEGATIVES}; synthetic: 0)")
    add("--augment", choices=COPIES, default="none", help="copy training photos. flip: mirrored; turns: 7 ways")
    more("--format_hint", action=argparse.BooleanOptionalAction, default=True,
        help='describe the answer format in each question, and vary the wording; otherwise ask just "Find LABEL"')
    more("--question_first", action=argparse.BooleanOptionalAction, default=False,
        help="put the question's text before its images")
    more("--answer_tag", metavar="NAME", help="write each answer as <NAME>answer</NAME>, so that SFT teaches the tag")

    add, more = parser.group("--source voc, coco and yolo")
    add("--unlabelled_as_background", action="store_true",
        help="take a photo without labels to show no object (default: do not train on it)")
    add("--ask", choices=["class", "all"], default="class", help="ask for one class at a time, or for all at once")
    add("--box_frame", choices=frames.BOX_FRAMES,
        help="read the boxes in the photo size that the labels state, or in the upright photo. "
             "If the labels state no size, stated means the photo before its EXIF rotation")
    more("--keep_case", action=argparse.BooleanOptionalAction,
        help="keep classes apart whose names differ only in case, such as K and k (default: if the set declares both)")

    add, more = parser.group("--source refer, chats and qa")
    add("--boxes_in", choices=box_scales.SCALES,
        help="the scale of the file's boxes (default: 0-1). For chats, padded is 0-1 of the photo padded to a square, "
             "and none says that numbers in the text are not coordinates")
    add("--box_order", choices=BOX_ORDERS, help="refer: the order of a box's numbers, unless the columns name it")
    more("--box_columns", nargs="+", default=[], help="refer: one column or four (default: bbox, or x1, y1, x2, y2)")
    add("--split", help="read only this split of the data set")
    add("--keep_columns", nargs="+", default=[], help="further columns to keep (default: all; qa: none)")
    more("--config", help="the data set's configuration, if it has several")
    more("--image_column", nargs="+", default=[], help='embedded images or paths, or "none" (default: images or image)')
    more("--question_column", help="refer, qa: the questions' column (default: a usual name, such as question or text)")
    more("--answer_column", help="qa: the answers' column (default: answer, solution or label)")
    more("--choices_column", nargs="+", default=[],
        help='qa: a list of options, a column for each, or "none" (default: choices or options)')
    more("--answer_is", choices=list(qa.ANSWER_KINDS), help="qa: how an answer names its option (default: what fits)")
    more("--answer_pattern", metavar="REGEX", help="qa: take the answer from this pattern's group, as in '#### (.*)'")

    add, more = parser.group("--source synthetic and mgrounding")
    add("--num_scenes", type=COUNT, default=2000, help="how many scenes to draw")
    more("--tasks", nargs="+", choices=[*GROUNDING_TASKS, "single", "count"], default=GROUNDING_TASKS, metavar="TASK",
        help="the kinds of question, taken in turn: %(choices)s")
    more("--colours", nargs="+", choices=synthetic.COLOURS, default=list(synthetic.COLOURS),
        help="the colours to draw")
    more("--shapes", nargs="+", choices=synthetic.SHAPES, default=list(synthetic.SHAPES), help="the shapes to draw")
    more("--image_size", type=bounded(int, 16, 4096), default=128, help="a scene's side in pixels")
    more("--subsets", nargs="+", choices=mgrounding.SUBSETS, default=mgrounding.SUBSETS, metavar="NAME",
        help="download and read only these subsets, in this order")
    add("--download_dir", type=Path, metavar="DIR", help="where downloads are kept (default: ~/.cache/nanoground)")
    # fmt: on

    args = parser.parse_args(argv)
    for flag in sorted(foreign_flags(args.source)):
        value = vars(args)[flag]
        if value and value != NEUTRAL_VALUES.get(flag):
            raise UserError(f"--{flag} does not apply to --source {args.source}")
    if args.source not in ("synthetic", "mgrounding") and not args.input:
        raise UserError(f"--source {args.source} needs --input, the file or folder of the data set")
    if sum(args.shares) == 0:
        raise UserError("--shares takes the sizes of the SFT, GRPO and test splits: three numbers, not all 0")
    if not args.skip_image_check:  # now, rather than after a long download
        require("imagehash", "recognising the copies of a photo", "ImageHash")
    return args


def shares_to_deal(args: argparse.Namespace, own_splits: Collection[str]) -> dict[str, float]:
    """Returns each split's share, from 0 to 1, of the examples that we deal.

    We deal all examples, or only the training ones if the data set has splits of its own.
    """
    sft, grpo, test = args.shares
    if own_splits and sft + grpo == 0:
        raise UserError(
            "the data set has its own splits, so --shares only divides its train split between SFT and GRPO, and "
            "one of them needs a share. --no-keep_splits ignores the data set's splits, so that all can be test rows"
        )
    test_share = 0 if own_splits else test / sum(args.shares)
    val_share = 0 if "val" in own_splits else args.val_share
    if val_share and val_share + test_share >= 1:
        raise UserError(
            f"--val_share is a share from 0 to under {1 - test_share:.4g}, since it is taken from the training rows. "
            f"{val_share} would leave none of them"
        )

    # SFT and GRPO divide the rest in the ratio of their two numbers.
    scale = (1 - val_share - test_share) / (sft + grpo) if sft + grpo else 0
    shares = {"sft": sft * scale, "grpo": grpo * scale}
    if val_share:
        shares["val"] = val_share
    shares["test"] = test_share
    return shares


def write_splits(
    folder: Path,
    members: dict[str, np.ndarray],
    source: Iterable[Example],
    splitter: Splitter,
    args: argparse.Namespace,
) -> dict[str, dict]:
    """Writes a parquet file for each split of `members`, and returns each split's entry for summary.json."""
    entries = {}
    for split, example_numbers in members.items():
        file = folder / f"{split}.parquet"
        entry: dict = {"share": round(len(example_numbers) / max(splitter.kept.sum(), 1), 4)}
        examples: Iterable[Example] = splitter.spool.load(example_numbers)
        if isinstance(source, DetectionSet):  # its examples are whole photos, which now become questions
            examples, counts = source.questions(examples, file, splitter)
            entry |= counts
        own_names = [name for name, used_as in splitter.own.items() if used_as == split]
        if own_names:
            entry["own"] = own_names[0]
            entry["neighbours_in_training"] = splitter.neighbours_in_training(members, split)
        if split in HELD_OUT:
            entry["lookalikes_in_training"] = splitter.lookalikes_in_training(members, split)
        else:
            examples = with_copies(examples, args.augment, args.output / "flipped" / split, splitter.tally)
        tasks = write_examples(file, examples, splitter.spool, args)
        entries[split] = {"rows": tasks.total(), "tasks": dict(sorted(tasks.items()))} | entry
    return entries


def write_examples(file: Path, examples: Iterable[Example], spool: Spool, args: argparse.Namespace) -> Counter[str]:
    """Words one split's examples as rows, and writes them. Returns the number of rows of each task.

    Training rows vary their wording, and get their photos' fingerprints beside them. Held-out rows share one wording.
    """
    is_for_training = file.stem not in HELD_OUT
    tasks: Counter[str] = Counter()
    photos: set[int] = set()

    def rows() -> Iterator[Row]:
        for example in tqdm(examples, desc=f"writing {file.stem}", unit=" rows", disable=None, leave=False):
            tasks[example.task] += 1
            # The copies of --augment are not in the spool. Evaluation recognises them by their originals.
            photos.update(spool.photo_numbers[path] for path in example.images if path in spool.photo_numbers)
            wording = stable_hash(args.seed, example.id) if is_for_training else 0
            yield to_row(example, wording, args.format_hint, args.question_first, args.answer_tag)

    write_rows(file, rows())
    if is_for_training and photos and not args.skip_image_check:
        store_beside(file, spool.photos[sorted(photos)])
    return tasks


def notes_on(splits: dict[str, dict], excluded: Exclusion, args: argparse.Namespace, tally: Tally) -> Iterator[str]:
    """Yields a sentence for each weakness of the written splits that the user should know of."""
    for split, entry in splits.items():
        if entry.get("neighbours_in_training"):
            yield (
                f"{entry['neighbours_in_training']:,} of the {split} photos have a neighbouring frame of their video "
                "in training, so their scores may be too high. Pass --no-keep_splits to hold out whole videos"
            )
        elif "own" in entry and entry.get("lookalikes_in_training"):
            yield (
                f"{entry['lookalikes_in_training']:,} of the {split} photos look like a training photo. Nothing proves "
                "that they are the same picture, so both stay"
            )
    if excluded.lookalikes:
        yield (
            f"{len(excluded.lookalikes):,} photos resemble a photo of --exclude in look or in name. Nothing proves "
            "that they are the same picture, so they stay; summary.json lists them"
        )
    lacking = [split for split in ("sft", "grpo") if splits[split]["rows"] and splits[split].get("negatives") == 0]
    if lacking and args.negatives != 0:
        yield (
            f"{' and '.join(lacking)} got no negatives (questions about an absent class), since each labelled photo "
            "there shows every class. The model will not learn to answer []; add photos without the object for that"
        )
    if args.source == "mgrounding":
        rows_by_subset: Counter[str] = Counter()
        for entry in splits.values():
            rows_by_subset.update(entry["tasks"])
        yield from mgrounding.heavy_losses(rows_by_subset, tally)


def settings(args: argparse.Namespace) -> dict:
    """Returns the flags that shaped the rows, for summary.json."""
    left_out = foreign_flags(args.source) | {"source", "output"}
    values = {flag: value for flag, value in vars(args).items() if flag not in left_out}
    return {flag: str(value) if isinstance(value, Path) else value for flag, value in values.items()}


def main(argv: list[str] | None = None) -> None:
    """Converts the data set, and writes its splits and summary.json into --output."""
    args = parse_args(argv)
    for file in args.exclude:  # now, rather than after a million rows
        if not Path(file).is_file():
            raise UserError(f"{file}: no such file")
    # A user cannot mend MGrounding's millions of photos, so its bad ones are always skipped and counted.
    tally = Tally(skip_bad=args.skip_bad or args.source == "mgrounding")
    with (
        fresh_output(args.output, args.download_dir, args.images) as output,
        tempfile.TemporaryFile(dir=output) as spool_file,
    ):
        # Read the source, and take a fingerprint of each photo.
        source = SOURCES[args.source].read(args, output.resolve() / "images", tally)
        examples = tqdm(islice(source, args.limit), desc="reading", unit=" rows", disable=None, leave=False)
        spool = Spool(examples, spool_file, not args.skip_image_check, tally)

        # Leave out the copies of held-out photos, and deal groups of photos that belong together to the splits.
        splitter = Splitter(spool, tally)
        excluded = splitter.exclude(args.exclude)
        if args.keep_splits:
            splitter.follow_own_splits(args.val_as_test)
        members = splitter.assign(shares_to_deal(args, splitter.own.values()), args.seed)

        # Write the rows and the summary.
        splits = write_splits(output, members, source, splitter, args)
        if not any(entry["rows"] for entry in splits.values()):
            raise UserError("\n".join([f"{args.input or args.source}: no usable rows", *tally.lines()]))
        notes = [*splitter.notes, *notes_on(splits, excluded, args, tally)]
        summary = {
            "format_version": 1,
            "source": args.source,
            "settings": settings(args),
            "photo_folder": spool.photo_folder(outside=output),
            "own_splits": splitter.own,
            "splits": splits,
            "notes": notes,
            "excluded_photos": excluded.copies,
            "lookalikes_of_excluded": excluded.lookalikes,
            **tally.report(),
        }
        if isinstance(source, DetectionSet):
            summary["classes"] = source.classes
        write_json(output / "summary.json", summary)
    for note in notes:
        warn(note)
    print(f"{output}: " + ", ".join(f"{entry['rows']:,} {split} rows" for split, entry in splits.items()))


if __name__ == "__main__":
    run_main(main)
