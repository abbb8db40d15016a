"""Turn a data set into rows, split 72/18/10 for SFT, GRPO and testing, with no photo in two splits.

    python prepare_data.py --source synthetic --output data/shapes
    python prepare_data.py --source voc --input BCCD --labels WBC --augment flip --output data/wbc

Writes sft.parquet, grpo.parquet, test.parquet and summary.json, which counts everything that was left out.
"""

import argparse
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from tqdm import tqdm

from nanoground.augment import with_flips
from nanoground.errors import UserError, run_main, warn
from nanoground.examples import Example, Tally, to_row
from nanoground.files import fresh_output, write_json
from nanoground.rows import Row, write_rows
from nanoground.sources import detection, synthetic, voc
from nanoground.splits import SHARES, Splitter, evaluation_photos, stable_hash

GROUNDING_TASKS = ["refer", "multi", "absent", "multi_image"]

# The flags that only some sources read. Giving one to another source is an error, so that none is silently ignored.
SOURCE_FLAGS = {
    "voc": {"input", "images", "labels", "negatives", "augment"},
    "synthetic": {"labels", "negatives", "augment", "num_scenes", "tasks", "image_size"},
}


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    # fmt: off
    add = parser.add_argument_group("input and output").add_argument
    add("--source", required=True, choices=list(SOURCE_FLAGS), help="the kind of data set")
    add("--input", help="voc: a folder; coco: the JSON file or its folder; mgrounding, qa: a local copy or a hub name")
    add("--images", type=Path, help="the folder of the photos, if they are not with the labels")
    add("--output", type=Path, required=True, help="a new or empty folder")
    add("--exclude", nargs="+", default=[], metavar="EVAL_FILE", help="drop rows whose photo is in these row files")
    add("--seed", type=int, default=0, help="seeds the split, the wording, the negatives and the scenes (default: 0)")
    add("--skip_bad", action="store_true", help="leave out and count unreadable labels and photos, and go on")
    add("--skip_image_check", action="store_true", help="do not decode the photos; copies are then known by name only")

    add = parser.add_argument_group("questions").add_argument
    add("--labels", nargs="+", default=[], help="ask only for these classes (default: all)")
    add("--negatives", type=float, default=0.0, help="add this many rows about an absent class per row (default: 0)")
    add("--augment", choices=["none", "flip"], default="none", help="flip: add mirrored copies to sft and grpo")
    add("--format_hint", action=argparse.BooleanOptionalAction, default=True,
        help='open each question with the answer format and vary the wording; without, ask just "Find LABEL"')
    add("--question_first", action=argparse.BooleanOptionalAction, default=False, help="put the text before the images")

    add = parser.add_argument_group("--source synthetic").add_argument
    add("--num_scenes", type=int, default=2000, help="how many scenes to draw (default: 2000)")
    add("--tasks", nargs="+", choices=[*GROUNDING_TASKS, "count"], default=GROUNDING_TASKS,
        help="the kinds of question, taken in turn (default: all but count)")
    add("--image_size", type=int, default=128, help="a scene's side in pixels (default: 128)")
    # fmt: on

    args = parser.parse_args(argv)
    for flag in sorted(set().union(*SOURCE_FLAGS.values()) - SOURCE_FLAGS[args.source]):
        if getattr(args, flag) != parser.get_default(flag):
            raise UserError(f"--{flag} does not apply to --source {args.source}")
    if args.source in ("voc", "coco", "qa") and not args.input:
        raise UserError(f"--source {args.source} needs --input")
    if not 0 <= args.negatives <= 1:
        raise UserError(f"--negatives is a share from 0 to 1, not {args.negatives}")
    if args.num_scenes < 1 or not 16 <= args.image_size <= 4096:
        raise UserError("--num_scenes must be at least 1, and --image_size from 16 to 4096")
    return args


def read_source(args: argparse.Namespace, tally: Tally) -> Iterable[Example]:
    scenes = args.output.resolve() / "images"
    if args.source == "synthetic":
        return synthetic.read(
            scenes, args.num_scenes, args.tasks, args.image_size, args.seed, args.labels, args.negatives
        )
    photos = voc.read(Path(args.input), args.images, tally)
    return detection.examples(photos, args.source, args.labels, args.negatives, args.seed, tally)


def write_split(split: str, examples: Iterable[Example], args: argparse.Namespace, tally: Tally) -> dict:
    """Word and write one split. Training rows vary their wording; test rows all take the pinned one."""
    tasks: Counter[str] = Counter()
    if args.augment == "flip" and split != "test":
        examples = with_flips(examples, args.output / "flipped" / split, tally)

    def rows() -> Iterator[Row]:
        for example in tqdm(examples, desc=f"writing {split}", unit=" rows", disable=None, leave=False):
            tasks[example.task] += 1
            wording = 0 if split == "test" else stable_hash(args.seed, example.id)
            yield to_row(example, wording, args.format_hint, args.question_first)

    write_rows(args.output / f"{split}.parquet", rows())
    return {"rows": tasks.total(), "tasks": dict(sorted(tasks.items()))}


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    tally = Tally(args.skip_bad)
    with fresh_output(args.output) as output, tempfile.TemporaryFile(dir=output) as spool:
        # Read the source, check its photos, and group the examples that share one.
        excluded = evaluation_photos(args.exclude, by_content=not args.skip_image_check)
        splitter = Splitter(spool, excluded, not args.skip_image_check, tally)
        splitter.add(tqdm(read_source(args, tally), desc="reading", unit=" rows", disable=None, leave=False))

        # Deal whole groups to the splits, and write them.
        members = splitter.deal(args.seed)
        if not (total := sum(map(len, members.values()))):
            raise UserError("\n".join([f"{args.input or args.source}: no usable rows", *tally.lines()]))
        splits = {split: write_split(split, splitter.load(members[split]), args, tally) for split in SHARES}

        notes = []
        for split in SHARES:
            splits[split]["share"] = round(len(members[split]) / total, 4)  # before any mirrored copies
        if any(abs(splits[split]["share"] - share) > 0.02 for split, share in SHARES.items()):
            shares = "/".join(f"{100 * split['share']:.0f}" for split in splits.values())
            notes.append(
                f"the split is {shares}, not 72/18/10, because rows that share a photo stay together: "
                f"the largest such group holds {splitter.largest_group:,} of the {total:,} rows"
            )
            warn(notes[-1])

        local = args.images or (args.input if args.input and os.path.exists(args.input) else None)
        summary = {
            "format_version": 1,
            "source": args.source,
            "settings": {
                flag: str(value) if isinstance(value, Path) else value
                for flag, value in vars(args).items()
                if flag != "output" and (flag in SOURCE_FLAGS[args.source] or not is_source_flag(flag))
            },
            "photo_folder": local and os.path.realpath(local),
            "splits": splits,
            "notes": notes,
            "excluded_photos": splitter.excluded_photos,
            **tally.report(),
        }
        write_json(output / "summary.json", summary)
    print(f"{output}: " + ", ".join(f"{counts['rows']:,} {split} rows" for split, counts in splits.items()))


def is_source_flag(flag: str) -> bool:
    return any(flag in flags for flags in SOURCE_FLAGS.values())


if __name__ == "__main__":
    run_main(main)
