"""Turn a data set into rows, split 72/18/10 for SFT, GRPO and testing, with no photo in two splits.

    python prepare_data.py --source synthetic --output data/shapes
    python prepare_data.py --source voc --input BCCD --labels WBC --augment flip --output data/wbc
    python prepare_data.py --source coco --input instances.json --images photos --negatives 0.1 --output data/mine
    python prepare_data.py --source yolo --input export/data.yaml --keep_splits --ask all --output data/cones
    python prepare_data.py --source chats --input llava.json --boxes_in pixels --val_share 0.05 --output data/llava
    python prepare_data.py --source mgrounding --exclude data/refcoco/*.jsonl --output data/mgrounding
    python prepare_data.py --source qa --input hiyouga/geometry3k --output data/geometry3k

Writes sft.parquet, grpo.parquet, test.parquet and summary.json, which counts everything that was left out.
There is a val.parquet too with --val_share, or with --keep_splits if the data set has such a split.
"""

import argparse
import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from nanoground.data.augment import COPIES, with_copies
from nanoground.data.examples import Example, Tally, to_row
from nanoground.data.held_out import describe_photos
from nanoground.data.rows import Row, write_rows
from nanoground.data.splits import HELD_OUT, Splitter, evaluation_photos, stable_hash, with_val
from nanoground.errors import UserError, run_main, warn
from nanoground.files import fresh_output, write_json
from nanoground.flags import COUNT, NON_NEGATIVE, SHARE, Parser, bounded
from nanoground.sources import chat_boxes, chats, coco, detection, frames, mgrounding, qa, synthetic, voc, yolo

SPLITS = ["sft", "grpo", "test"]  # those of --shares
GROUNDING_TASKS = ["refer", "multi", "absent", "multi_image"]

_QUESTIONS = {"labels", "negatives", "augment"}
_DETECTION = _QUESTIONS | {"input", "box_frame", "keep_case", "keep_splits", "ask"}
_TABLE = {"input", "images", "limit", "config", "split", "image_column", "keep_columns"}
# Each source's reader, and the flags that not all sources read. Another source's is refused, never silently ignored.
SOURCES: dict[str, tuple[Callable[[argparse.Namespace, Path, Tally], Iterable[Example]], set[str]]] = {
    "mgrounding": (mgrounding.read, {"input", "images", "subsets", "limit", "download_dir"}),
    "coco": (partial(detection.read, coco.read), _DETECTION | {"images"}),
    "voc": (partial(detection.read, voc.read), _DETECTION | {"images"}),
    "yolo": (partial(detection.read, yolo.read), _DETECTION),
    "chats": (chats.read, _TABLE | {"boxes_in", "box_frame"}),
    "synthetic": (synthetic.read, _QUESTIONS | {"num_scenes", "tasks", "image_size", "colours", "shapes"}),
    "qa": (qa.read, _TABLE | {"question_column", "answer_column", "choices_column", "answer_pattern", "answer_is"}),
}


def foreign_flags(source: str) -> set[str]:
    return {flag for _, flags in SOURCES.values() for flag in flags} - SOURCES[source][1]


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__, "--source KIND [--input PATH] --output DIR [flags]")
    # fmt: off
    add, more = parser.group("input and output")
    add("--source", required=True, choices=list(SOURCES), help="the kind of data set")
    add("--input", help="voc: a folder; coco, yolo: the JSON or YAML file, or its folder; others: a copy or a hub name")
    add("--images", type=Path, metavar="DIR", help="the folder of the photos, if they are not with the labels")
    add("--output", type=Path, metavar="DIR", required=True, help="a new or empty folder")
    add("--exclude", nargs="+", default=[], metavar="EVAL_FILE", help="drop rows whose photo is in these row files")
    add("--shares", nargs=3, type=NON_NEGATIVE, default=[72, 18, 10], metavar=("SFT", "GRPO", "TEST"),
        help="each split's share")
    add("--val_share", type=SHARE, default=0.0, help="where there is no validation split, take this share for one")
    add("--limit", type=COUNT, help="mgrounding, qa, chats: stop after this many rows")
    add("--seed", type=int, default=0, help="seeds the split, the wording, the negatives and the scenes")
    add("--skip_bad", action="store_true", help="leave out and count unreadable labels and photos, and go on")
    more("--skip_image_check", action="store_true", help="do not decode the photos; copies are then known by name only")

    add, more = parser.group("questions")
    add("--labels", nargs="+", default=[], help="ask only for these classes (default: all)")
    add("--negatives", type=SHARE, default=0.0, help="add this many rows about an absent class per row")
    add("--augment", choices=COPIES, default="none", help="for sft and grpo. flip: a mirrored copy; turns: all 7")
    more("--format_hint", action=argparse.BooleanOptionalAction, default=True,
        help='open each question with the answer format and vary the wording; without, ask just "Find LABEL"')
    more("--question_first", action=argparse.BooleanOptionalAction, default=False, help="the text before the images")
    more("--answer_tag", metavar="NAME", help="write each answer as <NAME>answer</NAME>, so that SFT teaches the tag")

    add, more = parser.group("--source voc, coco and yolo")
    add("--keep_splits", action="store_true",
        help="follow the data set's own train, valid and test; --shares then divides train between SFT and GRPO")
    add("--ask", choices=["class", "all"], default="class", help="a question for each class in a photo, or one for all")
    add("--box_frame", choices=frames.BOX_FRAMES,
        help="what the labels' pixels refer to: the size that they state, or the upright photo. "
             "Where yolo or chats state no size, stated is the photo as stored, before its EXIF rotation")
    more("--keep_case", action="store_true", help="keep classes apart whose names differ only in case, such as K and k")

    add, more = parser.group("--source chats and qa")
    add("--boxes_in", choices=chat_boxes.SCALES,
        help="chats: the scale of the file's boxes (default: 0-1). padded: 0-1 of the photo padded to a square")
    add("--split", help="the data set's split to read (default: train, or its only one)")
    add("--keep_columns", nargs="+", default=[], help="further columns to keep, for your rewards (chats: all)")
    more("--config", help="the data set's configuration, if it has several")
    more("--image_column", nargs="+", default=[], help='embedded images or paths, or "none" (default: images or image)')
    more("--question_column", help="qa (default: question, problem, prompt or query)")
    more("--answer_column", help="qa (default: answer, solution or label)")
    more("--choices_column", nargs="+", default=[],
        help='qa: a list of options, a column for each, or "none" (default: choices or options)')
    more("--answer_is", choices=list(qa.ANSWER_KINDS), help="qa: how an answer names its option (default: what fits)")
    more("--answer_pattern", metavar="REGEX", help="qa: take the answer from this pattern's group, as in '#### (.*)'")

    add, more = parser.group("--source synthetic and mgrounding")
    add("--num_scenes", type=COUNT, default=2000, help="how many scenes to draw")
    more("--tasks", nargs="+", choices=[*GROUNDING_TASKS, "single", "count"], default=GROUNDING_TASKS, metavar="TASK",
        help="the kinds of question, taken in turn: %(choices)s")
    more("--colours", nargs="+", choices=synthetic.COLOURS, default=list(synthetic.COLOURS), help="of the shapes")
    more("--shapes", nargs="+", choices=synthetic.SHAPES, default=list(synthetic.SHAPES), help="to draw")
    more("--image_size", type=bounded(int, 16, 4096), default=128, help="a scene's side in pixels")
    more("--subsets", nargs="+", choices=mgrounding.SUBSETS, default=mgrounding.SUBSETS, metavar="NAME",
        help="fetch and read only these; --limit uses up one before the next")
    add("--download_dir", type=Path, metavar="DIR", help="for archives and photos (default: ~/.cache/nanoground)")
    # fmt: on

    args = parser.parse_args(argv)
    for flag in sorted(foreign_flags(args.source)):
        if vars(args)[flag] != parser.get_default(flag):
            raise UserError(f"--{flag} does not apply to --source {args.source}")
    if args.source not in ("synthetic", "mgrounding") and not args.input:
        raise UserError(f"--source {args.source} needs --input")
    if not sum(args.shares):
        raise UserError("--shares takes three numbers from 0 up, and not all 0")
    if args.keep_splits and not sum(args.shares[:2]):
        raise UserError("with --keep_splits, --shares divides train between SFT and GRPO, so one of them needs a share")
    if args.val_share and args.val_share >= (most := 1 - dealt_shares(args)["test"]):
        raise UserError(f"--val_share is a share from 0 to under {most:.4g}, which training has; not {args.val_share}")
    return args


def dealt_shares(args: argparse.Namespace) -> dict[str, float]:
    """Of the rows that are ours to deal: all, or with --keep_splits those of train."""
    shares = [*args.shares[:2], 0] if args.keep_splits else args.shares
    return {split: share / sum(shares) for split, share in zip(SPLITS, shares)}


def write_split(split: str, examples: Iterable[Example], args: argparse.Namespace, tally: Tally) -> dict:
    """Word and write one split. Training rows vary their wording; val and test rows all take the pinned one."""
    tasks: Counter[str] = Counter()
    if split not in HELD_OUT:
        examples = with_copies(examples, args.augment, args.output / "flipped" / split, tally)

    def rows() -> Iterator[Row]:
        for example in tqdm(examples, desc=f"writing {split}", unit=" rows", disable=None, leave=False):
            tasks[example.task] += 1
            wording = 0 if split in HELD_OUT else stable_hash(args.seed, example.id)
            yield to_row(example, wording, args.format_hint, args.question_first, args.answer_tag)

    write_rows(args.output / f"{split}.parquet", rows())
    return {"rows": tasks.total(), "tasks": dict(sorted(tasks.items()))}


def bent_shares(splits: dict[str, dict], shares: dict[str, float], largest_group: int) -> list[str]:
    if all(abs(splits[split]["share"] - share) <= 0.02 for split, share in shares.items()):
        return []
    got = "/".join(f"{100 * split['share']:.0f}" for split in splits.values())
    wanted = "/".join(f"{100 * share:.0f}" for share in shares.values())
    return [
        f"the split is {got}, not {wanted}, because rows that share a photo stay together, "
        f"and the largest such group holds {largest_group:,} row(s)"
    ]


def own_split_notes(args: argparse.Namespace, own: set[str]) -> list[str]:
    """Where --keep_splits gives something else than the user may expect."""
    notes = []
    if "train" not in own:
        notes.append("the data set has no train split, so sft.parquet and grpo.parquet are empty")
    if "test" not in own:
        instead = "val.parquet holds its validation split" if "val" in own else "without --keep_splits, one is made"
        notes.append(f"the data set has no test split, so test.parquet is empty; {instead}")
    if "val" in own and args.val_share:
        notes.append("the data set has a validation split of its own, so --val_share makes none")
    if "val" not in own and not args.val_share:
        notes.append("the data set has no validation split; --val_share makes one, so that nothing is tuned on test")
    return notes


def settings(args: argparse.Namespace) -> dict:
    """The flags that shaped the rows, for summary.json."""
    unused = foreign_flags(args.source) | {"source", "output"}
    return {flag: str(v) if isinstance(v, Path) else v for flag, v in vars(args).items() if flag not in unused}


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    tally = Tally(skip_bad=args.skip_bad or args.source == "mgrounding")  # its millions of photos are not the user's
    with (
        fresh_output(args.output, args.download_dir, args.images) as output,
        tempfile.TemporaryFile(dir=output) as spool,
    ):
        # Read the source, check its photos, and group the examples that share one.
        excluded = evaluation_photos(args.exclude, by_content=not args.skip_image_check)
        source = SOURCES[args.source][0](args, output.resolve() / "images", tally)
        labelled = source if isinstance(source, detection.Questions) else None
        splitter = Splitter(spool, excluded, not args.skip_image_check, tally, keep_keys=bool(labelled))
        splitter.add(tqdm(islice(source, args.limit), desc="reading", unit=" rows", disable=None, leave=False))

        # Deal whole groups to the splits, but for the rows that the data set itself holds out, and write them.
        own = labelled.splits if labelled else set()
        val_share = 0 if "val" in own else args.val_share
        members = splitter.assign(dealt_shares(args), args.seed, val_share)
        if not (total := sum(map(len, members.values()))):
            raise UserError("\n".join([f"{args.input or args.source}: no usable rows", *tally.lines()]))
        members = {s: members.get(s, array("q")) for s in ("sft", "grpo", *HELD_OUT) if s in members or s in own}
        splits = {}
        for split, indices in members.items():
            splits[split] = write_split(split, splitter.load(indices), args, tally)
            splits[split]["share"] = round(len(indices) / total, 4)  # before any mirrored copies

        shares = with_val(dealt_shares(args), val_share)
        fixed = {split: len(members[split]) / total for split in HELD_OUT if split in own}
        wanted = {split: fixed.get(split, shares.get(split, 0) * (1 - sum(fixed.values()))) for split in splits}
        notes = bent_shares(splits, wanted, splitter.largest_group)
        if labelled:
            entries, leaks = describe_photos(
                splitter, members, labelled.empty, labelled.labels, labelled.classes, shares, args.seed, output
            )
            splits = {split: splits[split] | entries[split] for split in splits}
            notes += leaks + (own_split_notes(args, own) if args.keep_splits else [])
        if args.source == "mgrounding":
            kept: Counter[str] = sum((Counter(split["tasks"]) for split in splits.values()), Counter())
            notes += mgrounding.heavy_losses(kept, tally)
        summary = {
            "format_version": 1,
            "source": args.source,
            "settings": settings(args),
            "photo_folder": splitter.photo_folder(outside=output),
            **({"classes": labelled.classes} if labelled else {}),
            "splits": splits,
            "notes": notes,
            "excluded_photos": splitter.excluded_photos,
            **tally.report(),
        }
        write_json(output / "summary.json", summary)
    for note in notes:
        warn(note)
    print(f"{output}: " + ", ".join(f"{counts['rows']:,} {split} rows" for split, counts in splits.items()))


if __name__ == "__main__":
    run_main(main)
