"""Score a model, or a file of its predictions, and show the boxes.

    python evaluate.py --model runs/grpo/final --data data/test.parquet --output_dir eval/grpo --baseline eval/sft
    python evaluate.py --predictions answers.jsonl --data data/test.parquet --output_dir eval/theirs
    python evaluate.py --model runs/grpo/final --image street.jpg --query "the red car"

Writes scores.json, predictions.jsonl and report.html. A model is asked as predict.py would ask it, and not about the
photos that it trained on. A row with no prediction, or an unreadable one, counts as wrong.
"""

import itertools
import json
import math
import os
from argparse import BooleanOptionalAction
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanoground import flags
from nanoground.data.classes import DETECTION_TASKS
from nanoground.data.images import check_image
from nanoground.data.trained_photos import TrainedPhotos
from nanoground.data.wording import labels_of
from nanoground.errors import UserError, require, run_main, warn
from nanoground.evaluation import predictions
from nanoground.evaluation.answers import AnswerReader, Completion, count_causes, count_readings, explain
from nanoground.evaluation.asking import Asking
from nanoground.evaluation.blind import blind_scores
from nanoground.evaluation.data_file import DataFile
from nanoground.evaluation.detection import Detections, add_metrics
from nanoground.evaluation.grading import grade, read_choices
from nanoground.evaluation.mistakes import likely_mistakes
from nanoground.evaluation.report import build_report, draw_answer
from nanoground.evaluation.scores import FORMAT_VERSION, Graded, difference, format_scores, summarize, warnings_on
from nanoground.parser import Args, Parser, check_flags
from nanoground.rewards.weighted import Rewards, add_reward_flags
from nanoground.training.eval_jobs import worker_requests
from nanoground.writing import fresh_output, write_json

if TYPE_CHECKING:
    from nanoground.evaluation.inference import Predictor


# fmt: off
def build_parser() -> Parser:
    parser = Parser(__doc__, usage="(--model MODEL | --predictions FILE) --data FILE --output_dir DIR [flags]")
    add, more = parser.group("whose answers, to which questions")
    add("--model", help="a hub name, a folder, or random:lfm2-vl-tiny")
    add("--predictions", type=Path, metavar="FILE", help='JSON Lines of {"id", "completion"}; needs no photos')
    more("--worker", action="store_true", help="for --eval_mode: the models that a trainer sends")
    add("--data", type=Path, nargs="+", action="extend", metavar="FILE", help="files of rows to score")
    add("--image", type=Path, nargs="+", metavar="PHOTO", help="in place of --data: photos to ask about")
    add("--query", help="with --image: what to find")
    add("--max_completion_length", type=flags.COUNT, help="tokens in an answer (default: room for the targets)")
    more("--multiple_choice", choices=("logprob", "generate"), default="logprob",
         help="for rows with a `choices` column: take the likeliest option, or let the model write")
    more("--ask_absent", action=BooleanOptionalAction, default=True,
         help="of a detection data set, also ask each photo for the classes that it lacks, as mAP needs")
    add("--include_trained", action="store_true", help="score photos that it trained on, and list label mistakes")
    more("--reword", action=BooleanOptionalAction, default=True,
         help="put our questions as the model was taught them, as predict.py does")
    parser.refuse(lambda a: bool(a.model) + bool(a.predictions) + a.worker != 1, "give either --model or --predictions")

    add, more = parser.group("reading and output")
    add("--boxes_in", choices=predictions.BOXES_IN, metavar="SCALE",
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


def evaluate_files(args: Args, folder: Path, model: "Predictor | None" = None) -> None:
    # 1. Everything that can be wrong with the input, before the model loads.
    rewards = Rewards(args)
    rewards.progress.restore(args.model)  # of the run that staged these weights, if one did
    reader = AnswerReader(rewards.tags, args.lenient)  # fails without json-repair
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
    if args.predictions:
        predictions.read_predictions(args.predictions, files, args)
    elif not args.include_trained:
        leave_out_trained(files, args.model)
    if args.baseline:
        predictions.read_baseline(args.baseline, files)

    answers = folder / "predictions.jsonl"
    try:
        # 2. The model's answers.
        if args.model:
            longest = max(len(row.solution) for file in files for row in file.rows)  # no more tokens than this
            model = model or load_model(args, longest)
            for file in files:
                for row_id, answer in ask(model, file, args, reader):
                    predictions.add_answer(answers, file, row_id, answer)

        # 3. The scores.
        graded, scores, mistakes = {}, {}, []
        for file in files:
            graded[file.name], summary = score_file(file, args, rewards)
            if "iou_f1" in summary:
                views = [score_as_detector(file, summary, reader, args.seed)]
                if args.include_trained and model and file.exhaustive:
                    turned = copy(file)  # a model learns wrong labels by heart, but only in the views that it has seen
                    turned.answers = dict(ask(model, turned, args, reader, upside_down=True))
                    views.append(Detections(turned, reader, upside_down=True))
                mistakes += likely_mistakes(*views) if args.include_trained else []
            scores[file.name] = summary
            for text in warnings_on(summary):
                warn(f"{file.name}: {text}")
        mistakes.sort(key=lambda one: -one["suspicion"])

        # 4. The files; scores.json last, so that whoever waits for it finds the others.
        title = f"{args.model or args.predictions}" + (f", against {args.baseline}" if args.baseline else "")
        page = build_report(title, graded, scores, args.report_rows, mistakes=mistakes)
        (folder / "report.html").write_text(page, encoding="utf-8")
        if args.include_trained:
            (folder / "label_mistakes.jsonl").write_text("".join(json.dumps(one) + "\n" for one in mistakes))
        predictions.write_predictions(answers, files)
        write_json(folder / "scores.json", scores)
    except BaseException:
        predictions.rescue(answers)
        raise

    print(f"{format_scores(scores)}\nsee {folder / 'report.html'}")
    if mistakes:
        print(f"{len(mistakes):,} likely label mistakes are in {folder / 'label_mistakes.jsonl'}")
    if best := scores[files[0].name].get("best_f1"):
        print(f"the best F1 on {files[0].name}, {best['f1']:.3f}, is at predict.py --min_score {best['min_score']}")


def leave_out_trained(files: Sequence[DataFile], model: str) -> None:
    photos = TrainedPhotos.load(model)
    if photos.photos["area"].any():  # they have perceptual hashes
        require("imagehash", "leaving out copies of the photos that the model trained on", "ImageHash")
    for file in files:
        rows = file.rows + file.absent
        file.leave_out({row.id for row, seen in zip(rows, photos.seen(rows)) if seen})
        if not file.rows:
            raise UserError(
                f"{model} trained on the photos of all rows of {file.name}, so their score would say nothing about "
                "new photos. Give held-out rows, or --include_trained."
            )


def load_model(args: Args, longest_target: int = 0) -> "Predictor":
    from nanoground.evaluation.inference import Predictor  # imports torch

    return Predictor(args, longest_target)


def ask(
    model: "Predictor", file: DataFile, args: Args, reader: AnswerReader, upside_down: bool = False
) -> Iterator[tuple[str, Completion]]:
    """Greedy answers by id; for a row with choices, the option with the highest summed log-probability."""
    picked = {row.id: row for row in file.rows if args.multiple_choice == "logprob" and read_choices(row)}
    rows = [row for row in file.rows if row.id not in picked]
    if absent := file.absent * args.ask_absent:
        print(f"{file.name}: asking {len(absent):,} questions about absent classes (--no-ask_absent does not)")
    # A question in the file's own words cannot be taken apart.
    asking = Asking(rows + absent, model.settings, reader, args.reword and not file.wording.question)
    file.asked = asking.describe() | {"max_completion_length": model.max_completion_length}
    if as_written := [row for row, wanted in zip(rows, asking.wanted) if not wanted and labels_of(row)]:
        model.settings.warn_of_mismatch(as_written, f"{file.name}, in {len(as_written):,} rows,", args)

    options = [[reader.tags.like(row.solution, choice) for choice in read_choices(row)] for row in picked.values()]
    for row, logprobs in zip(picked.values(), model.option_logprobs([*picked.values()], options) if picked else ()):
        ran = math.isfinite(best := max(logprobs))
        file.dropped += not ran
        yield row.id, Completion(read_choices(row)[logprobs.index(best)] if ran else "")
    for number, (row, answer) in enumerate(asking.answers(lambda own: model.stream(own, upside_down))):
        if isinstance(answer, UserError) and number < len(rows):
            file.dropped += 1
            if file.dropped <= 3:
                warn(f"counted as wrong: {row.where} (id {row.id}): {answer}")
        yield row.id, Completion("") if isinstance(answer, UserError) else answer


def score_file(file: DataFile, args: Args, rewards: Rewards) -> tuple[list[Graded], dict[str, Any]]:
    """Each row's answer with its metrics, and the file's entry in scores.json."""
    graded = grade(file.rows, [file.answers.get(row.id, "") for row in file.rows], rewards, args.lenient)
    scores = summarize(graded, args.seed)
    answered = [one for one in graded if one.row.id in file.answers]
    scores |= {"missing": len(graded) - len(answered), "dropped": file.dropped}
    scores |= count_readings([one.reading for one in answered], [one.completion for one in answered], args.lenient)
    scores |= {"asked": file.asked, "trained": file.trained, "neighbours": file.neighbours}
    if old := file.baseline:  # on the rows that neither model trained on
        before = grade(old.rows, [old.answers.get(row.id, "") for row in old.rows], rewards, args.lenient)
        by_id = {one.row.id: one for one in before}
        graded = [replace(one, before=by_id.get(one.row.id)) for one in graded]
        scores["baseline"] = {
            "folder": str(args.baseline),
            "difference": summarize([difference(one, one.before) for one in graded if one.before], args.seed),
            "unreadable": count_causes([one.reading.unreadable for one in before]),
        }
    if "iou_f1" in scores:
        scores.setdefault("acc@0.5", None)  # no row has exactly one target
        scores["blind"] = blind_scores(graded)
    return graded, scores | {"data_hash": file.data_hash, "format_version": FORMAT_VERSION}


def score_as_detector(file: DataFile, summary: dict[str, Any], reader: AnswerReader, seed: int) -> Detections:
    """Add to a file's scores those of the boxes that predict.py would give."""
    found = Detections(file, reader)
    summary |= found.counts() | found.curve()
    add_metrics(summary, found.resampled(seed), first=file.exhaustive)
    if old := file.baseline:
        new = copy(old)  # the same photos, and so the same draws of them
        new.answers = file.answers
        if new.answered(old.absent) == old.answered(old.absent):  # or else one was spared false alarms
            after, before = (Detections(one, reader).resampled(seed) for one in (new, old))
            add_metrics(summary["baseline"]["difference"], after - before, file.exhaustive)
    return found


def answer_query(args: Args, folder: Path) -> None:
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
    row = replace(settings.wording.row("0", photos, query), where="--query", task=DETECTION_TASKS[0])  # tiles apply
    (completion,) = model.stream([row])
    if isinstance(completion, UserError):
        raise completion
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
    (folder / "predictions.jsonl").write_text(json.dumps(predictions.line_of("query", "0", completion)) + "\n")
    print(f"see {folder / 'report.html'}")


def work(args: Args) -> None:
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
    check_flags(args)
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


if __name__ == "__main__":
    run_main(main)
