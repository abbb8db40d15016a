"""Score a model, or a file of its predictions, and show the boxes.

    python evaluate.py --model runs/grpo/final --data data/test.parquet --output_dir eval/grpo --baseline eval/sft
    python evaluate.py --predictions answers.jsonl --data data/test.parquet --output_dir eval/theirs
    python evaluate.py --model runs/grpo/final --image street.jpg --query "the red car"

Writes scores.json, predictions.jsonl and report.html. A row with no prediction, or with one that cannot be read,
counts as wrong, and is counted by cause. torch is imported only to run a model.
"""

import argparse
import itertools
import json
import math
import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import utils
from nanoground.data.box_formats import BoxFormat, qwen_size, with_box_key
from nanoground.data.images import check_image, image_size
from nanoground.data.rows import Row, data_hash, read_rows
from nanoground.errors import UserError, run_main, warn
from nanoground.evaluation.absent import Questions, questions_of
from nanoground.evaluation.answers import AnswerReader, Completion, Reading, count_causes, count_readings, explain
from nanoground.evaluation.blind import best_constant_box
from nanoground.evaluation.detection import MAP, detection_scores
from nanoground.evaluation.grading import box_figures, grade, reaches, read_choices, read_targets
from nanoground.evaluation.predictions import Prediction, format_predictions, read_baseline, read_predictions
from nanoground.evaluation.report import build_report, draw_answer
from nanoground.evaluation.scores import FORMAT_VERSION, Graded, Table, difference, format_scores, summarize
from nanoground.files import fresh_output, write_json
from nanoground.flags import COUNT, NATURAL, Args, Parser, add_model_flags, add_rollout_flags, check_flags
from nanoground.rewards.sampled import Sampled
from nanoground.rewards.text import Tags
from nanoground.rewards.weighted import Rewards, add_reward_flags
from nanoground.training.eval_jobs import worker_requests

BOXES_IN = {"unit": "bbox", "pixels": "pixels", "thousandths": "bbox_2d"}  # each scale's box format
Answered = list[tuple[Row, Prediction]]


def build_parser() -> Parser:
    parser = Parser(__doc__)
    source = parser.add_argument_group("whose answers").add_mutually_exclusive_group(required=True)
    source.add_argument("--model", help="a hub name, a folder, or random:lfm2-vl-tiny")
    source.add_argument("--predictions", type=Path, help='JSON Lines of {"id", "completion"}; needs no photos')
    source.add_argument("--worker", action="store_true", help="for --eval_mode: the models that a trainer sends")

    group = parser.add_argument_group("to which questions")
    group.add_argument("--data", type=Path, nargs="+", action="extend", metavar="FILE", help="files of rows to score")
    group.add_argument("--image", type=Path, nargs="+", metavar="PHOTO", help="in place of --data: photos to ask about")
    group.add_argument("--query", help="with --image: what to find")
    group.add_argument("--max_completion_length", type=COUNT, default=256, help="tokens in an answer (default: 256)")
    group.add_argument(
        "--multiple_choice",
        choices=("logprob", "generate"),
        default="logprob",
        help="for rows with a `choices` column: take the likeliest option (default), or let the model write",
    )
    group.add_argument(
        "--ask_absent",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="of a detection data set, also ask each photo for the classes that it lacks, as mAP needs (default: on)",
    )

    group = parser.add_argument_group("how the answers are read")
    group.add_argument(
        "--boxes_in",
        choices=BOXES_IN,
        help="the scale of the boxes in --predictions; pixels are those of the upright photo",
    )
    group.add_argument(
        "--lenient", action="store_true", help="also read boxes in prose, and in broken or cut JSON; needs json-repair"
    )

    group = parser.add_argument_group("output")
    group.add_argument("--output_dir", type=Path, help="a new or empty folder (default with --image: ./answer-N)")
    group.add_argument("--baseline", type=Path, metavar="DIR", help="an earlier evaluation, for the paired difference")
    group.add_argument("--report_rows", type=NATURAL, default=300, help="most rows in report.html (default: 300)")
    group.add_argument("--seed", type=NATURAL, default=0, help="seeds the bootstrap and a random model (default: 0)")
    add_reward_flags(parser)
    add_model_flags(parser)
    add_rollout_flags(parser)
    return parser


# ----------------------------------------------------------------------------------------------------------------------
# The metrics


def hits(predicted: list, targets: list) -> int:
    """How many boxes can be paired with a target of their own, at an IoU of 0.5 or more."""
    f1 = utils.matched_f1(predicted, targets, lambda a, b: reaches(utils.iou(a, b), 0.5))
    return round(f1 * (len(predicted) + len(targets)) / 2)


def blind_scores(rows: Sequence[Row], graded: list[Graded]) -> dict[str, Any] | None:
    """The figures of the one box that does best as the answer to every row."""
    if not (item := best_constant_box([one.targets for one in graded if one.targets])):
        return None
    figures = [{} if one.targets is None else box_figures([item], one.targets) for one in graded]
    return item | Table(rows, figures).points()


def detector_scores(
    stem: str, questions: Questions, rows: list[Row], graded: list[Graded], absent: Answered, reader: AnswerReader
) -> dict[str, Any]:
    """Precision, recall, mAP and false alarms: of the rows, and of the answers about absent classes."""
    readings = [(one.completion, reader.read(one.completion)) for _, one in absent]
    more = [Graded(text, [], reading.items, reading=reading) for text, reading in readings]
    scores = detection_scores(stem, questions, rows + [row for row, _ in absent], graded + more, hits)
    unasked = len(questions.absent) - len(absent)
    if unasked and scores[MAP] is not None:
        warn(
            f"{unasked} questions about absent classes have no answer, so the precision and mAP of {stem} are too high"
        )
    unreadable = count_causes([one.reading.unreadable for one in more])
    if count := sum(unreadable.values()):
        warn(f"{count} of the {len(more)} answers about absent classes of {stem} are unreadable: {unreadable}")
    return scores | {"absent": {"asked": len(absent), "unasked": unasked, "unreadable": unreadable}}


def check_choices(row: Row, tags: Tags) -> None:
    if row.columns.get("choices") and tags.read(row.solution).strip() not in read_choices(row):
        raise UserError(
            f"{row.where}: the answer {row.solution!r:.80} is none of the choices {row.columns['choices']!r:.200}.\n"
            'In a multiple-choice row "choices" is a list and the answer is the text of one; else rename the column.'
        )


# ----------------------------------------------------------------------------------------------------------------------
# Getting the answers


def load_predictor(args: Args) -> Any:
    from nanoground.evaluation.inference import Predictor  # imports torch

    return Predictor(args)


def run_model(model: Any, rows: list[Row], choices: list[list[str]], tags: Tags) -> list[Prediction | None]:
    """Greedy answers; for a row with choices, the option with the highest summed log-probability."""
    answers: dict[int, str] = {}
    if written := [i for i in range(len(rows)) if not choices[i]]:
        answers |= zip(written, model.answer([rows[i] for i in written]), strict=True)
    if picked := [i for i in range(len(rows)) if choices[i]]:
        options = [[tags.like(rows[i].solution, choice) for choice in choices[i]] for i in picked]
        logprobs = model.option_logprobs([rows[i] for i in picked], options)
        for i, own in zip(picked, logprobs, strict=True):
            best = max(own, default=-math.inf)
            answers[i] = choices[i][own.index(best)] if math.isfinite(best) else ""
    return [Prediction(answers[i]) for i in range(len(rows))]


def to_unit(prediction: Prediction, row: Row, args: Args) -> Prediction:
    """Somebody else's prediction, with its boxes in 0-1."""
    boxes_in, given = args.boxes_in, Completion.of(prediction.completion)
    box_format = BoxFormat(BOXES_IN[boxes_in] if boxes_in else args.box_format or "bbox")
    sizes: Sequence[Sequence[int]] = prediction.image_sizes or []
    if box_format.name == "pixels" and not sizes:
        try:
            sizes = [image_size(path) for path in row.images]
            if not boxes_in:
                sizes = [
                    qwen_size(width, height, args.min_image_tokens, args.max_image_tokens) for width, height in sizes
                ]
        except UserError as error:
            raise UserError(
                f"{row.where}: {error}.\nBoxes in pixels need the photo's size, or its size as the model saw it "
                'in the prediction\'s line: "image_sizes": [[width, height]].'
            ) from None
    text = with_box_key(given, "bbox" if boxes_in == "unit" else "bbox_2d") if boxes_in else given
    scales = box_format.scales(sizes) or given.box_scales
    text = Sampled(box_format.to_unit(text, sizes), thinking=given.thinking)
    return Prediction(Completion(text, given.truncated, scales, given.scores))


def warn_of_other_format(stem: str, completions: list[str], box_format: str | None) -> None:
    """Of boxes in another format that stand beside readable ones."""
    if unread := sum('"bbox_2d"' in text or '"bbox_in_wrong_format"' in text for text in completions):
        warn(
            f"{unread} predictions for {stem} hold boxes that are not in --box_format {box_format or 'bbox'}, and earn "
            "nothing for them. A predictions.jsonl written by this script is always in bbox."
        )


def warn_of_reading(stem: str, by_id: dict[str, Reading], summary: dict) -> None:
    """A forgotten flag gives a score of 0, which looks like a bad model."""
    if missing := summary["missing"]:
        warn(f"{missing} of the {summary['n']} rows of {stem} have no prediction, and count as wrong")
    for cause, count in summary["unreadable"].items():
        example = next(row_id for row_id, reading in by_id.items() if reading.unreadable == cause)
        warn(
            f"{count} of the {len(by_id)} answers for {stem} are unreadable and count as wrong (the first: "
            f"{example!r:.80}): {explain(cause, summary['reading']['lenient'])}"
        )
    if clipped := summary["reading"]["clipped_boxes"]:
        warn(f"{clipped} boxes for {stem} reach a little past an edge of the image, and are clipped")
    if invalid := summary["reading"]["invalid_boxes"]:
        warn(f"{invalid} items in readable answers for {stem} are not valid boxes, and count as wrong")


# ----------------------------------------------------------------------------------------------------------------------
# The commands


def evaluate_files(args: Args, folder: Path, load: Callable[..., Any] | None = None) -> None:
    # 1. Everything that can be wrong with the input, before the model loads.
    rewards = Rewards(args)
    rewards.progress.restore(args.model)  # of the run that staged these weights, if one did
    lenient = args.lenient
    reader = AnswerReader(rewards.tags, lenient)  # fails without json-repair
    data, hashes, questions = {}, {}, {}
    for path in args.data:
        if path.stem in data:
            raise UserError(f"two --data files are called {path.stem}, and scores go by that name; rename {path}")
        rows = read_rows(path, check_images=bool(args.model))
        data[path.stem], hashes[path.stem] = list(rows), data_hash(rows)
        questions[path.stem] = questions_of(rows, path)
    for row in itertools.chain(*data.values()):
        check_choices(row, rewards.tags)
    rewards.check(itertools.chain(*data.values()))
    rewards_of = {stem: choose_rewards(rewards, rows) for stem, rows in data.items()}
    baseline = read_baseline(args.baseline, data, hashes) if args.baseline else {}

    # 2. The answers, with boxes in 0-1.
    predictions, dropped = {}, dict.fromkeys(data, 0)
    absent: dict[str, Answered] = {stem: [] for stem in data}
    try:
        if args.predictions:
            asked = {stem: rows + questions[stem].absent for stem, rows in data.items()}
            for stem, given in read_predictions(args.predictions, asked).items():
                given = [one and to_unit(one, row, args) for one, row in zip(given, asked[stem])]
                predictions[stem], rest = given[: len(data[stem])], given[len(data[stem]) :]
                absent[stem] = [(row, one) for row, one in zip(questions[stem].absent, rest) if one]
        else:
            model = (load or load_predictor)(args)
            for stem, rows in data.items():
                if not load:  # a caller's own model need only answer
                    model.settings.warn_of_mismatch(rows, stem, args)
                options = [read_choices(row) if args.multiple_choice == "logprob" else [] for row in rows]
                predictions[stem] = run_model(model, rows, options, rewards.tags)
                dropped[stem] = model.dropped - sum(dropped.values())
            for stem in data:
                if (more := questions[stem].absent) and args.ask_absent:
                    print(f"{stem}: asking {len(more):,} questions about absent classes (--no-ask_absent does not)")
                    absent[stem] = list(zip(more, map(Prediction, model.answer(more))))

        # 3. The scores, and their paired difference from the baseline's.
        scores, graded, before = {}, {}, {}
        for stem, rows in data.items():
            completions = [one.completion if one else "" for one in predictions[stem]]
            graded[stem] = grade(rows, completions, rewards_of[stem], lenient)
            scores[stem] = summarize(rows, [one.figures for one in graded[stem]], args.seed)
            if "iou_f1" in scores[stem]:
                scores[stem].setdefault("acc@0.5", None)  # no row has exactly one target
                scores[stem] |= detector_scores(stem, questions[stem], rows, graded[stem], absent[stem], reader)
                scores[stem]["blind"] = blind_scores(rows, graded[stem])
            answered = [i for i, one in enumerate(predictions[stem]) if one]
            readings = [graded[stem][i].reading for i in answered]
            scores[stem] |= {"missing": len(rows) - len(answered), "dropped": dropped[stem]}
            scores[stem] |= count_readings(readings, completions, lenient)
            scores[stem] |= {"data_hash": hashes[stem], "format_version": FORMAT_VERSION}
            if stem in baseline:
                before[stem] = grade(rows, baseline[stem], rewards_of[stem], lenient)
                change = summarize(rows, difference(graded[stem], before[stem]), args.seed)
                unreadable = count_causes([one.reading.unreadable for one in before[stem]])
                scores[stem]["baseline"] = {
                    "folder": str(args.baseline),
                    "difference": change,
                    "unreadable": unreadable,
                }
            warn_of_reading(stem, {rows[i].id: graded[stem][i].reading for i in answered}, scores[stem])
            if args.predictions and not args.boxes_in:
                partly_read = [json.dumps(one.items) for one in readings if one.invalid]
                warn_of_other_format(stem, partly_read, args.box_format)

        # 4. The files; scores.json last, so that whoever waits for it finds the others.
        title = f"{args.model or args.predictions}" + (f", against {args.baseline}" if args.baseline else "")
        page = build_report(title, scores, data, graded, before, args.report_rows)
        (folder / "report.html").write_text(page, encoding="utf-8")
        (folder / "predictions.jsonl").write_text(format_predictions(data, predictions, absent), encoding="utf-8")
        write_json(folder / "scores.json", scores)
    except BaseException:
        if args.model and predictions:  # they may have taken hours; the folder itself is cleared for the next try
            place = folder.resolve()
            kept = place.with_name(f"{place.name}-predictions-{secrets.token_hex(4)}.jsonl")
            with open(kept, "x", encoding="utf-8") as file:
                file.write(format_predictions(data, predictions, absent))
            warn(f"the model's answers so far are kept; score them with --predictions {kept}")
        raise
    print(format_scores(scores))


def choose_rewards(rewards: Rewards, rows: list[Row]) -> Rewards:
    """Those of `--reward`. Without it, a file that holds no boxes is scored by exact match."""
    text_rows = [row for row in rows if read_targets(row, rewards.tags) is None]
    if rewards.names or not text_rows:
        return rewards
    if len(text_rows) == len(rows):
        return rewards.or_else("exact_match")
    warn(
        f"{len(text_rows)} of {len(rows)} answers are not boxes, and are left out of the box scores (the first: "
        f"{text_rows[0].where}). --reward scores them."
    )
    return rewards


def answer_query(args: Args, folder: Path) -> None:
    """Ask one question, worded as the model was trained, and draw the answer."""
    photos = [os.path.abspath(path) for path in args.image]
    for photo in photos:
        check_image(photo)
    tags = Rewards(args).tags
    lenient = args.lenient
    reader = AnswerReader(tags, lenient)
    model = load_predictor(args)
    settings, query = model.settings, args.query.strip()
    if settings.ask == "all" and (settings.objects or settings.question):
        query = settings.objects
        warn("the model was taught one question for all classes, and is asked that; predict.py keeps a --query's boxes")
    row = replace(settings.wording.row("0", photos, query), where="--query")
    completion = model.answer([row])[0]
    print(completion)
    reading = reader.read(completion)
    if reading.unreadable:
        warn(f"the answer is unreadable: {explain(reading.unreadable, lenient)}")
    elif reading.invalid:
        warn(f"{reading.invalid} items of the answer are not valid boxes, and are not drawn")
    for number, image in enumerate(draw_answer(photos, reading.items)):
        image.save(folder / ("answer.png" if len(photos) == 1 else f"answer-{number}.png"))
    unanswered = replace(row, messages=[*row.prompt, {"role": "assistant", "content": []}])
    graded = {"query": [Graded(completion, None, reading.items, reading=reading)]}
    page = build_report(args.model, {}, {"query": [unanswered]}, graded, {})
    (folder / "report.html").write_text(page, encoding="utf-8")
    predictions = format_predictions({"query": [row]}, {"query": [Prediction(completion)]})
    (folder / "predictions.jsonl").write_text(predictions, encoding="utf-8")


def work(args: Args) -> None:
    """--worker: score each model that a trainer sends."""
    engine = None
    for args.model, folder in worker_requests():
        predictor = load_predictor(args)
        predictor.adopt(engine)
        with fresh_output(folder) as output:
            evaluate_files(args, output, lambda _: predictor)  # noqa: B023
        engine = predictor.close()


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    check_flags(args)
    if args.boxes_in and not args.predictions:
        raise UserError(
            "--boxes_in is for --predictions, which also takes the predictions.jsonl of a model's evaluation. "
            "--box_format sets what a model is asked to write."
        )
    if args.boxes_in and args.box_format:
        raise UserError("--boxes_in and --box_format both give the scale of the predictions; give one of them")
    if args.worker and args.data:
        return work(args)
    if args.image or args.query is not None:
        if not (args.image and args.model and (args.query or "").strip()) or args.data or args.baseline or args.reward:
            raise UserError(
                "to ask one question give --model, --image and --query, and no --data, --baseline or --reward"
            )
        unused = (Path(f"answer-{n}") for n in itertools.count(1) if not os.path.lexists(f"answer-{n}"))
        args.output_dir = args.output_dir or next(unused)
    elif not args.data or not args.output_dir:
        raise UserError("give --data FILE and --output_dir DIR, or ask one question with --image PHOTO --query TEXT")
    with fresh_output(args.output_dir) as folder:
        (answer_query if args.image else evaluate_files)(args, folder)
    print(f"see {folder / 'report.html'}")


if __name__ == "__main__":
    run_main(main)
