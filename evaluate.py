"""Score a model, or a file of its predictions, and show the boxes.

    python evaluate.py --model runs/grpo/final --data data/test.parquet --output_dir eval/grpo --baseline eval/sft
    python evaluate.py --predictions answers.jsonl --data data/test.parquet --output_dir eval/theirs
    python evaluate.py --model runs/grpo/final --image street.jpg --query "the red car"

Writes scores.json, predictions.jsonl and report.html. A row with no prediction, or with one that cannot be read,
counts as wrong, and is counted by cause. torch is imported only to run a model.
"""

import itertools
import json
import math
import os
import secrets
from argparse import BooleanOptionalAction
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanoground import flags
from nanoground.data.images import check_image
from nanoground.errors import UserError, run_main, warn
from nanoground.evaluation.answers import AnswerReader, Completion, count_causes, count_readings, explain
from nanoground.evaluation.blind import blind_scores
from nanoground.evaluation.data_file import DataFile
from nanoground.evaluation.detection import detection_scores
from nanoground.evaluation.grading import grade, read_choices
from nanoground.evaluation.predictions import BOXES_IN, format_predictions, line_of, read_baseline, read_predictions
from nanoground.evaluation.report import build_report, draw_answer
from nanoground.evaluation.scores import FORMAT_VERSION, MAP, Graded, difference, format_scores, summarize
from nanoground.files import fresh_output, write_json
from nanoground.rewards.text import Tags
from nanoground.rewards.weighted import Rewards, add_reward_flags
from nanoground.training.eval_jobs import worker_requests

if TYPE_CHECKING:
    from nanoground.evaluation.inference import Predictor


# fmt: off
def build_parser() -> flags.Parser:
    parser = flags.Parser(__doc__, usage="(--model MODEL | --predictions FILE) --data FILE --output_dir DIR [flags]")
    add, more = parser.group("whose answers, to which questions")
    add("--model", help="a hub name, a folder, or random:lfm2-vl-tiny")
    add("--predictions", type=Path, metavar="FILE", help='JSON Lines of {"id", "completion"}; needs no photos')
    more("--worker", action="store_true", help="for --eval_mode: the models that a trainer sends")
    add("--data", type=Path, nargs="+", action="extend", metavar="FILE", help="files of rows to score")
    add("--image", type=Path, nargs="+", metavar="PHOTO", help="in place of --data: photos to ask about")
    add("--query", help="with --image: what to find")
    add("--max_completion_length", type=flags.COUNT, default=256, help="tokens in an answer")
    more("--multiple_choice", choices=("logprob", "generate"), default="logprob",
         help="for rows with a `choices` column: take the likeliest option, or let the model write")
    more("--ask_absent", action=BooleanOptionalAction, default=True,
         help="of a detection data set, also ask each photo for the classes that it lacks, as mAP needs")
    parser.refuse(lambda a: bool(a.model) + bool(a.predictions) + a.worker != 1, "give either --model or --predictions")

    add, more = parser.group("reading and output")
    add("--boxes_in", choices=BOXES_IN, metavar="SCALE",
        help="of the boxes in --predictions: unit, thousandths, or pixels of the upright photo")
    add("--lenient", action="store_true", help="also read boxes in prose, and in broken or cut JSON; needs json-repair")
    add("--output_dir", type=Path, metavar="DIR", help="a new or empty folder (default with --image: ./answer-N)")
    add("--baseline", type=Path, metavar="DIR", help="an earlier evaluation, for the paired difference")
    more("--report_rows", type=flags.NATURAL, default=300, help="most rows in report.html")
    more("--seed", type=flags.NATURAL, default=0, help="seeds the bootstrap and a random model")
    parser.refuse(lambda a: a.boxes_in and not a.predictions,
                  "--boxes_in is for --predictions, such as the predictions.jsonl of a model's evaluation. "
                  "--box_format sets what a model is asked to write.")
    parser.refuse(lambda a: a.boxes_in and a.box_format, "--boxes_in and --box_format do one job; give one of them")
    add_reward_flags(parser)
    flags.add_model_flags(parser)
    flags.add_rollout_flags(parser)
    return parser
# fmt: on


def evaluate_files(args: flags.Args, folder: Path, model: "Predictor | None" = None) -> None:
    # 1. Everything that can be wrong with the input, before the model loads.
    rewards = Rewards(args)
    rewards.progress.restore(args.model)  # of the run that staged these weights, if one did
    AnswerReader(rewards.tags, args.lenient)  # fails without json-repair
    if len({path.stem for path in args.data}) < len(args.data):
        raise UserError("two --data files have the same name, and scores go by that name; rename one")
    files = [DataFile(path, check_images=bool(args.model)) for path in args.data]
    rewards.check(*(file.rows for file in files))
    for row in (row for file in files for row in file.rows):
        if row.columns.get("choices") and rewards.tags.read(row.solution).strip() not in read_choices(row):
            raise UserError(
                f"{row.where}: the answer {row.solution!r:.80} is none of the choices {row.columns['choices']!r:.99}.\n"
                'In a multiple-choice row "choices" is a list and the answer is the text of one; else rename "choices".'
            )
    if args.baseline:
        read_baseline(args.baseline, files)

    try:
        # 2. The answers, with boxes in 0-1.
        if args.predictions:
            read_predictions(args.predictions, files, args)
        else:
            model = model or load_model(args)
            for file in files:
                ask(model, file, args, rewards.tags)

        # 3. The scores.
        graded, scores = {}, {}
        for file in files:
            graded[file.name], scores[file.name] = score_file(file, args, rewards)
            warn_of_reading(file, graded[file.name], scores[file.name])

        # 4. The files; scores.json last, so that whoever waits for it finds the others.
        title = f"{args.model or args.predictions}" + (f", against {args.baseline}" if args.baseline else "")
        (folder / "report.html").write_text(build_report(title, graded, scores, args.report_rows), encoding="utf-8")
        (folder / "predictions.jsonl").write_text(format_predictions(files), encoding="utf-8")
        write_json(folder / "scores.json", scores)
    except BaseException:
        if args.model and files[0].answers:  # they may have taken hours; the folder itself is cleared for the next try
            kept = Path(f"{folder.resolve()}-predictions-{secrets.token_hex(4)}.jsonl")
            kept.write_text(format_predictions(files), encoding="utf-8")
            warn(f"the model's answers so far are kept; score them with --predictions {kept}")
        raise
    print(format_scores(scores))


def load_model(args: flags.Args) -> "Predictor":
    from nanoground.evaluation.inference import Predictor  # imports torch

    return Predictor(args)


def ask(model: "Predictor", file: DataFile, args: flags.Args, tags: Tags) -> None:
    """Greedy answers; for a row with choices, the option with the highest summed log-probability."""
    model.settings.warn_of_mismatch(file.rows, file.name, args)
    model.dropped = 0
    if picked := [row for row in file.rows if args.multiple_choice == "logprob" and read_choices(row)]:
        options = [[tags.like(row.solution, choice) for choice in read_choices(row)] for row in picked]
        for row, logprobs in zip(picked, model.option_logprobs(picked, options), strict=True):
            best = max(logprobs)
            file.answers[row.id] = Completion(read_choices(row)[logprobs.index(best)] if math.isfinite(best) else "")
    if written := [row for row in file.rows if row.id not in file.answers]:
        file.answers |= {row.id: Completion.of(text) for row, text in zip(written, model.answer(written))}
    file.dropped = model.dropped
    if file.absent and args.ask_absent:
        print(f"{file.name}: asking {len(file.absent):,} questions about absent classes (--no-ask_absent does not)")
        file.answers |= {row.id: Completion.of(text) for row, text in zip(file.absent, model.answer(file.absent))}


def score_file(file: DataFile, args: flags.Args, rewards: Rewards) -> tuple[list[Graded], dict[str, Any]]:
    """Each row's answer with its metrics, and the file's entry in scores.json."""
    graded = grade(file.rows, [file.answers.get(row.id, "") for row in file.rows], rewards, args.lenient)
    scores = summarize(graded, args.seed)
    if "iou_f1" in scores:
        scores.setdefault("acc@0.5", None)  # no row has exactly one target
        reader = AnswerReader(rewards.tags, args.lenient)
        absent = [
            Graded(row, text := file.answers[row.id], [], reader.read(text)) for row in file.answered(file.absent)
        ]
        scores |= detection_scores(file, graded + absent) | {"blind": blind_scores(graded)}
    answered = [one for one in graded if one.row.id in file.answers]
    scores |= {"missing": len(graded) - len(answered), "dropped": file.dropped}
    scores |= count_readings([one.reading for one in answered], [one.completion for one in answered], args.lenient)
    if file.baseline is not None:
        before = grade(file.rows, [file.baseline.get(row.id, "") for row in file.rows], rewards, args.lenient)
        graded = [replace(new, before=old) for new, old in zip(graded, before)]
        scores["baseline"] = {
            "folder": str(args.baseline),
            "difference": summarize(list(map(difference, graded, before)), args.seed),
            "unreadable": count_causes([one.reading.unreadable for one in before]),
        }
    return graded, scores | {"data_hash": file.data_hash, "format_version": FORMAT_VERSION}


def warn_of_reading(file: DataFile, graded: list[Graded], scores: dict[str, Any]) -> None:
    """A forgotten flag gives a score of 0, which looks like a bad model."""
    name, reading, absent = file.name, scores["reading"], scores.get("absent")
    if scores["missing"]:
        warn(f"{scores['missing']} of the {scores['n']} rows of {name} have no prediction, and count as wrong")
    for cause, count in scores["unreadable"].items():
        first = next(one.row.id for one in graded if one.reading.unreadable == cause and one.row.id in file.answers)
        why = explain(cause, reading["lenient"])
        warn(f"{count} answers for {name} are unreadable and count as wrong (the first: {first!r:.80}): {why}")
    if reading["clipped_boxes"]:
        warn(f"{reading['clipped_boxes']} boxes for {name} reach a little past an edge of the image, and are clipped")
    if reading["invalid_boxes"]:
        warn(f"{reading['invalid_boxes']} items for {name} are invalid or in another box format, and count as wrong")
    if absent and "reward" not in scores and (text := [one.row.where for one in graded if one.targets is None]):
        warn(f"{len(text)} answers are not boxes, and only a --reward would score them (the first: {text[0]})")
    if absent and absent["unasked"] and scores[MAP] is not None:
        warn(f"{absent['unasked']} absent classes were not asked for, so the precision and mAP of {name} are too high")
    if absent and absent["unreadable"]:
        warn(f"some answers about absent classes of {name} are unreadable: {absent['unreadable']}")


def answer_query(args: flags.Args, folder: Path) -> None:
    """Ask one question, worded as the model was trained, and draw the answer."""
    photos = [os.path.abspath(path) for path in args.image]
    for photo in photos:
        check_image(photo)
    reader = AnswerReader(Rewards(args).tags, args.lenient)
    model = load_model(args)
    settings, query = model.settings, args.query.strip()
    if settings.ask == "all" and (settings.objects or settings.question):
        query = settings.objects
        warn("the model was taught one question for all classes, and is asked that; predict.py keeps a --query's boxes")
    row = replace(settings.wording.row("0", photos, query), where="--query")
    completion = Completion.of(model.answer([row])[0])
    print(completion)
    reading = reader.read(completion)
    if reading.unreadable:
        warn(f"the answer is unreadable: {explain(reading.unreadable, args.lenient)}")
    elif reading.invalid:
        warn(f"{reading.invalid} items of the answer are not valid boxes, and are not drawn")
    for number, image in enumerate(draw_answer(photos, reading.items)):
        image.save(folder / ("answer.png" if len(photos) == 1 else f"answer-{number}.png"))
    graded = Graded(settings.wording.row("0", photos, query, answer=""), completion, None, reading)
    (folder / "report.html").write_text(build_report(args.model, {"query": [graded]}, {}, 1), encoding="utf-8")
    (folder / "predictions.jsonl").write_text(json.dumps(line_of("query", "0", completion)) + "\n", encoding="utf-8")


def work(args: flags.Args) -> None:
    """--worker: score each model that a trainer sends."""
    engine = None
    for args.model, folder in worker_requests():
        model = load_model(args)
        model.adopt(engine)
        with fresh_output(folder):
            evaluate_files(args, folder, model)
        engine = model.close()


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    flags.check_flags(args)
    if args.worker and args.data:
        return work(args)
    if args.image or args.query is not None:
        if not (args.image and args.model and (args.query or "").strip()) or args.data or args.baseline or args.reward:
            raise UserError("one question takes --model, --image and --query, and no --data, --baseline or --reward")
        unused = (Path(f"answer-{n}") for n in itertools.count(1) if not os.path.lexists(f"answer-{n}"))
        args.output_dir = args.output_dir or next(unused)
    elif not args.data or not args.output_dir:
        raise UserError("give --data FILE and --output_dir DIR, or ask one question with --image PHOTO --query TEXT")
    with fresh_output(args.output_dir) as folder:
        (answer_query if args.image else evaluate_files)(args, folder)
    print(f"see {folder / 'report.html'}")


if __name__ == "__main__":
    run_main(main)
