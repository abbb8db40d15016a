"""Turn a benchmark into rows, in the source's order and the pinned wording, for evaluate.py and --eval_data.

    python prepare_evals.py --source refcoco --output data/refcoco      # all eight splits, and COCO train2014
    python prepare_evals.py --source refcoco --input refcoco_val.json --images train2014 --output data/refcoco
    python prepare_evals.py --source migbench --output data/migbench

Writes NAME.jsonl for each split or input, and summary.json, which counts everything that was left out or fixed.
"""

import argparse
import os
from collections import Counter
from pathlib import Path

from tqdm import tqdm

from nanoground.data.examples import Example, Tally, to_row
from nanoground.data.images import check_image
from nanoground.data.rows import write_rows
from nanoground.errors import UserError, run_main
from nanoground.parser import Parser
from nanoground.sources import migbench, refcoco
from nanoground.writing import cache_folder, fresh_output, write_json

READERS = {"refcoco": refcoco.read, "migbench": migbench.read}
SETTINGS = ("first_expression", "expressions", "format_hint", "question_first")  # the flags that shape the rows


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    """Parses the flags, and refuses those of another benchmark."""
    parser = Parser(__doc__, "--source KIND --output DIR [flags]")
    add = parser.add_argument
    # fmt: off
    add("--source", required=True, choices=list(READERS), help="the benchmark")
    add("--input", nargs="+", metavar="PATH", help="files, folders or hub names (default: the benchmark on the hub)")
    add("--images", type=Path, metavar="DIR", help="the photos' folder; refcoco fills an empty or new one with COCO")
    add("--output", type=Path, metavar="DIR", required=True, help="a new or empty folder")
    add("--skip_image_check", action="store_true", help="neither fetch nor read photos: enough to score predictions")
    add("--first_expression", action="store_true",
        help="refcoco: only each object's first expression, as in the published recipe (default: every expression)")
    add("--expressions", choices=refcoco.EXPRESSIONS, default="normalised",
        help="refcoco: in lower case without punctuation, or raw as in the published recipe")
    add("--format_hint", action=argparse.BooleanOptionalAction, default=True,
        help="open each question with the answer format; set it as for prepare_data.py")
    add("--question_first", action=argparse.BooleanOptionalAction, default=False,
        help="put the text before the images; set it as for prepare_data.py")
    add("--download_dir", type=Path, metavar="DIR", default=cache_folder(), help="where downloads stay")
    add("--coco_url", default=refcoco.COCO_URL, help="refcoco: a mirror of train2014.zip")
    # fmt: on
    args = parser.parse_args(argv)
    if args.source != "refcoco" and args.first_expression:
        raise UserError(f"--first_expression does not apply to --source {args.source}")
    if args.source != "refcoco" and args.expressions == "raw":
        raise UserError(f"--expressions does not apply to --source {args.source}")
    return args


def check_photos(examples: list[Example]) -> None:
    """Reads every photo, and raises at the first that is missing or corrupt.

    There is no flag to skip such a photo, since a benchmark with a photo missing is another benchmark.
    """
    first_use: dict[str, str] = {}  # by path
    for example in examples:
        for path in example.images:
            first_use.setdefault(path, example.where)
    for path, where in tqdm(first_use.items(), desc="checking photos", disable=None, leave=False):
        try:
            check_image(path)
        except UserError as error:
            hint = "--images names the photos' folder; --skip_image_check needs none."
            raise UserError(f"{where}: {error}\n{hint}") from None


def main(argv: list[str] | None = None) -> None:
    """Writes a file of rows for each split of the benchmark, and summary.json."""
    args = parse_args(argv)
    tally = Tally()
    files: dict[str, dict] = {}  # each file's entry in summary.json, by name
    photo_folders: set[str] = set()
    with fresh_output(args.output, args.download_dir, args.images) as output:
        for name, place, unread_examples in READERS[args.source](args, tally):
            if name in files:
                raise UserError(f"{files[name]['input']} and {place} would both become {name}.jsonl; rename one")
            examples = list(unread_examples)
            if not examples:
                raise UserError("\n".join([f"{place}: no usable rows", *tally.lines()]))
            if not args.skip_image_check:
                check_photos(examples)

            rows = (
                to_row(example, format_hint=args.format_hint, question_first=args.question_first)
                for example in examples
            )
            write_rows(output / f"{name}.jsonl", rows)
            photo_folders.update(os.path.dirname(path) for example in examples for path in example.images)
            tasks = Counter(example.task for example in examples)
            files[name] = {"input": place, "rows": len(examples), "tasks": tasks}

        summary = {
            "format_version": 1,
            "source": args.source,
            "settings": {flag: vars(args)[flag] for flag in SETTINGS},
            "photo_folder": os.path.realpath(os.path.commonpath(list(photo_folders))),
            "files": files,
            **tally.report(),
        }
        write_json(output / "summary.json", summary)
    for name, entry in files.items():
        print(f"{output / name}.jsonl: {entry['rows']:,} rows")


if __name__ == "__main__":
    run_main(main)
