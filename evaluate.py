"""Score a model, or a file of its predictions, and show the boxes.

    python evaluate.py --model runs/grpo/final --data data/test.parquet --output_dir eval/grpo --baseline eval/sft
    python evaluate.py --model runs/sft/final --data data/test.parquet --samples 8 --output_dir eval/vote
    python evaluate.py --predictions answers.jsonl --data data/test.parquet --output_dir eval/theirs
    python evaluate.py --server_url http://127.0.0.1:8080/v1 --data data/test.parquet --output_dir eval/large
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
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanoground import flags
from nanoground.data.chats import text_part
from nanoground.data.images import check_image
from nanoground.data.rows import Row
from nanoground.data.trained_photos import TrainedPhotos
from nanoground.data.wording import labels_of
from nanoground.errors import UserError, run_main, warn
from nanoground.evaluation import predictions
from nanoground.evaluation.answers import AnswerReader, Completion, count_causes, count_readings, explain
from nanoground.evaluation.asking import Asking
from nanoground.evaluation.blind import blind_scores
from nanoground.evaluation.data_file import DataFile
from nanoground.evaluation.detection import Detections, add_metrics
from nanoground.evaluation.grading import grade, read_choices
from nanoground.evaluation.groups import check_columns
from nanoground.evaluation.mistakes import Mistake, likely_mistakes
from nanoground.evaluation.page import cut
from nanoground.evaluation.predictor import Predictor
from nanoground.evaluation.remarks import format_scores, warnings_on
from nanoground.evaluation.report import build_report, draw_answer
from nanoground.evaluation.scores import FORMAT_VERSION, Graded, difference, summarize
from nanoground.evaluation.start import add_server_flags, load_predictor
from nanoground.parser import Args, Parser, check_flags
from nanoground.rewards.text import Tags
from nanoground.rewards.weighted import Rewards, add_reward_flags
from nanoground.training.eval_jobs import worker_requests
from nanoground.training.origin import write_origin
from nanoground.writing import fresh_output, write_json

MOST_WARNINGS = 3  # about single rows of a file that the model could not run; the scores count them all


# fmt: off
def build_parser() -> Parser:
    """Returns the parser of this script's flags. Those made with `more` are shown only by --help_all."""
    usage = "(--model MODEL | --server_url URL | --predictions FILE) --data FILE --output_dir DIR [flags]"
    parser = Parser(__doc__, usage=usage)
    add, more = parser.group("whose answers, to which questions")
    add("--model", help="a hub name, a folder, or random:lfm2-vl-tiny")
    add("--predictions", type=Path, metavar="FILE", help='JSON Lines of {"id", "completion"}; needs no photos')
    more("--worker", action="store_true", help="for --eval_mode: the models that a trainer sends")
    add("--data", type=Path, nargs="+", action="extend", metavar="FILE", help="files of rows to score")
    add("--image", type=Path, nargs="+", metavar="PHOTO", help="in place of --data: photos to ask about")
    add("--query", help="with --image: what to find")
    add("--max_completion_length", type=flags.COUNT, help="tokens in an answer (default: room for the targets)")
    add("--samples", type=flags.COUNT, default=1, help="answers to draw and join by vote, such as 8; 1 is greedy")
    more("--multiple_choice", choices=("logprob", "generate"), default="logprob",
         help="for rows with a `choices` column: take the likeliest option, or let the model write")
    more("--ask_absent", action=BooleanOptionalAction, default=True,
         help="of a detection data set, also ask each photo for the classes that it lacks, as mAP needs")
    add("--include_trained", action="store_true", help="score photos that it trained on, and list label mistakes")
    more("--reword", action=BooleanOptionalAction, default=True,
         help="put our questions as the model was taught them, as predict.py does")
    parser.refuse(lambda args: [asks_a_model(args), bool(args.predictions), args.worker].count(True) != 1,
                  "give either --model or --predictions; --server_url may join --model, or stand in its place")
    parser.refuse(lambda args: args.samples > 1 and args.predictions,
                  "--samples needs a model to ask; --predictions already holds the answers")

    add, more = parser.group("reading and output")
    add("--boxes_in", choices=predictions.BOXES_IN, metavar="SCALE",
        help="of the boxes in --predictions: unit, thousandths, or pixels of the upright photo")
    add("--lenient", action="store_true", help="also read boxes in prose, and in broken or cut JSON; needs json-repair")
    add("--output_dir", type=Path, metavar="DIR", help="a new or empty folder (default with --image: ./answer-N)")
    add("--baseline", type=Path, metavar="DIR", help="an earlier evaluation, for the paired difference")
    add("--by", nargs="+", action="extend", default=[], metavar="COLUMN",
        help="also score the rows of each value in these columns")
    more("--report_rows", type=flags.NATURAL, default=300, help="most rows in report.html")
    more("--seed", type=flags.NATURAL, default=0, help="seeds the samples, the bootstrap and a random model")
    parser.refuse(lambda args: args.boxes_in and not args.predictions,
                  "--boxes_in is for --predictions, such as the predictions.jsonl of a model's evaluation. "
                  "--box_format sets what a model is asked to write.")
    parser.refuse(lambda args: args.boxes_in and args.box_format,
                  "--boxes_in and --box_format do one job; give one of them")
    add_reward_flags(parser)
    flags.add_model_flags(parser)
    flags.add_rollout_flags(parser)
    add_server_flags(parser)
    return parser
# fmt: on


def asks_a_model(args: Args) -> bool:
    """Says whether the command names a model to ask, on this machine or behind a server."""
    return bool(args.model or args.server_url)


def evaluate_files(args: Args, folder: Path, model: Predictor | None = None) -> None:
    """Scores the answers to each --data file, and writes the results to `folder`. Loads the model if none is given."""
    # 1. Check everything that can be wrong with the input, before the model loads.
    rewards = Rewards(args)
    rewards.progress.restore(args.model)  # a trainer stores its step beside the weights that it sends here
    reader = AnswerReader(rewards.tags, args.lenient)
    files = read_files(args, rewards)

    predictions_path = folder / "predictions.jsonl"
    try:
        # 2. Get the model's answers.
        if asks_a_model(args):
            # A right answer has no more tokens than characters.
            longest_target = max(len(row.solution) for file in files for row in file.rows)
            model = model or load_predictor(args, longest_target)
            for file in files:
                for row_id, answer in ask(model, file, args, reader):
                    file.answered_by = model.answered_by  # a server names its model only when it answers
                    predictions.add_answer(predictions_path, file, row_id, answer)

        # 3. Score them.
        graded = {}
        scores = {}
        mistakes = []
        for file in files:
            graded[file.name] = grade_file(file, rewards, args.lenient)
            summary = summarize_file(file, graded[file.name], args)
            if "iou_f1" in summary:
                detections = Detections(file, reader)
                add_detector_scores(summary, detections, args.seed)
                if file.baseline:
                    add_detector_changes(summary["baseline"]["difference"], file, reader, args.seed)
                if args.include_trained:
                    mistakes += find_label_mistakes(detections, model, args)
            scores[file.name] = summary
            for text in warnings_on(summary):
                warn(f"{file.name}: {text}")
        mistakes.sort(key=lambda mistake: -mistake["suspicion"])

        # 4. Write the results. scores.json comes last, so that whoever waits for it finds the other files too.
        title = model.name if model else str(args.predictions)
        if args.baseline:
            title += f", against {args.baseline}"
        page = build_report(title, graded, scores, args.report_rows, mistakes=mistakes)
        (folder / "report.html").write_text(page, encoding="utf-8")
        if args.include_trained:
            (folder / "label_mistakes.jsonl").write_text("".join(json.dumps(mistake) + "\n" for mistake in mistakes))
        predictions.write_predictions(predictions_path, files)
        write_origin(folder, args)
        write_json(folder / "scores.json", scores)
    except BaseException:
        predictions.rescue(predictions_path)
        raise

    print(format_scores(scores, args.by))
    print(f"see {folder / 'report.html'}")
    if mistakes:
        print(f"{len(mistakes):,} likely label mistakes are in {folder / 'label_mistakes.jsonl'}")
    if best := scores[files[0].name].get("best_f1"):
        advice = f"--min_score {best['min_score']}"
        samples = (files[0].asked or {}).get("samples", 1)
        if samples > 1:  # a vote's scores are on another scale than a greedy answer's
            advice += f" --samples {samples}"
        print(f"the best F1 on {files[0].name}, {best['f1']:.3f}, is at predict.py {advice}")


# ---- The input


def read_files(args: Args, rewards: Rewards) -> list[DataFile]:
    """Reads and checks the --data files, and adds the answers of --predictions and --baseline.

    The photos that --model trained on are left out, unless --include_trained is given.
    """
    if len({path.stem for path in args.data}) < len(args.data):
        raise UserError("two --data files have the same name, and scores go by that name; rename one")
    files = [DataFile(path, check_images=asks_a_model(args)) for path in args.data]
    rewards.check(*(file.rows for file in files))
    for file in files:
        check_choices(file.rows, rewards.tags)
    check_columns(args.by, [row for file in files for row in file.rows])

    if args.predictions:
        box_scale = predictions.BoxScale(args.boxes_in, args.box_format, args.min_image_tokens, args.max_image_tokens)
        predictions.read_predictions(args.predictions, files, box_scale)
    elif args.model and not args.include_trained:
        trained_photos = TrainedPhotos.load(args.model)
        for file in files:
            overlap = trained_photos.hold_out(file.rows, str(file.path), added_rows=file.absent)
            file.leave_out({row.id for row in overlap.trained})
            file.lookalike_ids = [row.id for row in overlap.lookalikes]
    if args.baseline:
        predictions.read_baseline(args.baseline, files)
    return files


def check_choices(rows: Sequence[Row], tags: Tags) -> None:
    """Raises if a row has a "choices" column, and its right answer is not one of those choices."""
    for row in rows:
        if row.columns.get("choices") and tags.read(row.solution).strip() not in read_choices(row):
            raise UserError(
                f"{row.where}: the answer {row.solution!r:.80} is none of the choices {row.columns['choices']!r:.99}.\n"
                'In a multiple-choice row "choices" is a list and the answer is the text of one; else rename "choices".'
            )


# ---- The answers


def ask(
    model: Predictor, file: DataFile, args: Args, reader: AnswerReader, upside_down: bool = False
) -> Iterator[tuple[str, Completion]]:
    """Yields the id and the model's answer for each question of a file, and notes in `file` how it was asked.

    With --ask_absent, that includes the questions about absent classes. A row that cannot be run gets an empty answer.
    """
    choice_rows = []
    open_rows = []
    for row in file.rows:
        if args.multiple_choice == "logprob" and read_choices(row):
            choice_rows.append(row)
        else:
            open_rows.append(row)
    absent_rows = file.absent if args.ask_absent else []
    if absent_rows:
        print(f"{file.name}: asking {len(absent_rows):,} questions about absent classes (--no-ask_absent does not)")

    reword = args.reword and not file.wording.has_own_template  # only a known template shows what a row asks for
    asking = Asking(open_rows + absent_rows, model.settings, reader, reword)
    file.asked = asking.describe(model.prompt_of)
    file.asked |= {"max_completion_length": model.max_completion_length, "samples": args.samples}
    if file.asked["first"] and not upside_down:
        print(f"{file.name}: first prompt: {cut(file.asked['first'])!r}")
    as_written = [request.row for request in asking.requests if not request.queries and labels_of(request.row)]
    if as_written:
        model.settings.warn_of_mismatch(as_written, f"{file.name}, in {len(as_written):,} rows,", args)

    if choice_rows:
        yield from pick_options(model, file, choice_rows, reader.tags)
    absent_ids = {row.id for row in absent_rows}
    for row, answer in asking.answers(lambda questions: model.stream(questions, upside_down)):
        if not isinstance(answer, UserError):
            yield row.id, answer
            continue
        if row.id not in absent_ids:
            file.dropped += 1
            if file.dropped <= MOST_WARNINGS:
                warn(f"counted as wrong: {row.where} (id {row.id}): {answer}")
        yield row.id, Completion("")


def pick_options(model: Predictor, file: DataFile, rows: list[Row], tags: Tags) -> Iterator[tuple[str, Completion]]:
    """Yields the id of each multiple-choice row, and its option with the highest log-probability under the model."""
    options = [[tags.like(row.solution, choice) for choice in read_choices(row)] for row in rows]
    for row, logprobs in zip(rows, model.option_logprobs(rows, options)):
        best = max(logprobs)
        if math.isfinite(best):
            yield row.id, Completion(read_choices(row)[logprobs.index(best)])
        else:  # the model could not run this row
            file.dropped += 1
            yield row.id, Completion("")


# ---- The scores


def grade_file(file: DataFile, rewards: Rewards, lenient: bool) -> list[Graded]:
    """Returns each row's answer with its metrics. `before` holds the baseline's answer, graded the same way."""
    graded = grade(file.rows, file.completions(), rewards, lenient)
    if not file.baseline:
        return graded
    baseline_graded = grade(file.baseline.rows, file.baseline.completions(), rewards, lenient)
    baseline_by_id = {answer.row.id: answer for answer in baseline_graded}
    return [replace(answer, before=baseline_by_id.get(answer.row.id)) for answer in graded]


def summarize_file(file: DataFile, graded: list[Graded], args: Args) -> dict[str, Any]:
    """Returns a file's entry of scores.json, without the metrics of a detector."""
    summary = summarize(graded, args.seed, args.by)
    answered = [answer for answer in graded if answer.row.id in file.answers]
    readings = [answer.reading for answer in answered]
    completions = [answer.completion for answer in answered]
    summary |= {"missing": len(graded) - len(answered), "dropped": file.dropped}
    summary |= count_readings(readings, completions, args.lenient)
    summary |= {"answered_by": file.answered_by, "asked": file.asked}
    summary |= {"trained": file.trained, "lookalikes": file.count_lookalikes(), "neighbours": file.neighbours}
    if file.baseline:  # it holds only the rows that neither model trained on
        pairs = [(answer, answer.before) for answer in graded if answer.before]
        summary["baseline"] = {
            "folder": str(args.baseline),
            "difference": summarize([difference(new, old) for new, old in pairs], args.seed, args.by),
            "unreadable": count_causes([old.reading.unreadable for _, old in pairs]),
        }
    if "iou_f1" in summary:
        summary.setdefault("acc@0.5", None)  # it is missing if no row has exactly one target
        summary["blind"] = blind_scores(graded)
    return summary | {"data_hash": file.data_hash, "format_version": FORMAT_VERSION}


def add_detector_scores(summary: dict[str, Any], detections: Detections, seed: int) -> None:
    """Adds mAP, precision, recall and false alarms to a file's entry of scores.json, and to each size in it."""
    file = detections.file
    summary |= detections.counts() | detections.curve()
    add_metrics(summary, detections.resampled(seed), first=file.exhaustive)
    for size, size_summary in summary["by_size"].items():
        size_summary["targets"] = len(detections.targets_of_size(size))
        if size_summary["targets"]:
            add_metrics(size_summary, detections.resampled(seed, size), first=file.exhaustive)


def add_detector_changes(change: dict[str, Any], file: DataFile, reader: AnswerReader, seed: int) -> None:
    """Adds to `change` how mAP, precision and recall differ from those of the file's baseline.

    Nothing is added unless both models answered the same questions about absent classes.
    """
    old_file = file.baseline
    assert old_file
    new_file = old_file.with_answers(file.answers)  # with the same photos, both get the same bootstrap draws
    if new_file.answered(old_file.absent) != old_file.answered(old_file.absent):
        return  # one model was not asked about absent classes, and so was spared false alarms
    new = Detections(new_file, reader)
    old = Detections(old_file, reader)
    add_metrics(change, new.resampled(seed) - old.resampled(seed), first=file.exhaustive)
    for size, size_change in change.get("by_size", {}).items():
        if old.targets_of_size(size):
            add_metrics(size_change, new.resampled(seed, size) - old.resampled(seed, size), first=file.exhaustive)


def find_label_mistakes(upright: Detections, model: Predictor | None, args: Args) -> list[Mistake]:
    """Returns the likely mistakes in a file's labels. On a detection data set, it asks the model a second time.

    A model learns wrong labels by heart, but only in the views that it has seen, so it gets the photos upside down.
    """
    if not (model and upright.file.exhaustive):
        return likely_mistakes(upright)
    turned_file = upright.file.with_answers({})
    turned_file.answers.update(ask(model, turned_file, args, upright.reader, upside_down=True))
    return likely_mistakes(upright, Detections(turned_file, upright.reader, upside_down=True))


# ---- The other ways to run


def answer_query(args: Args, folder: Path) -> None:
    """Asks the model for --query in --image, worded as it was trained, and draws the answer into `folder`.

    A model that was taught one question for all classes is asked that question in place of --query.
    """
    photos = [os.path.abspath(path) for path in args.image]
    for photo in photos:
        check_image(photo)
    reader = AnswerReader(Rewards(args).tags, args.lenient)
    model = load_predictor(args)
    settings = model.settings
    query = args.query.strip()
    if settings.ask == "all" and (settings.objects or settings.question):
        query = settings.objects
        warn("the model was taught one question for all classes, and is asked that; predict.py keeps a --query's boxes")
    row = replace(settings.question_row("0", photos, query), where="--query")
    print(f"first prompt: {model.prompt_of(row)!r}")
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
    no_target = {"role": "assistant", "content": [text_part("")]}
    graded = Graded(replace(row, messages=[*row.prompt, no_target]), completion, None, reading)
    (folder / "report.html").write_text(build_report(model.name, {"query": [graded]}, {}, 1), encoding="utf-8")
    (folder / "predictions.jsonl").write_text(json.dumps(predictions.line_of("query", "0", completion)) + "\n")
    print(f"see {folder / 'report.html'}")


def new_answer_folder() -> Path:
    """Returns the first of answer-1, answer-2 and so on that does not exist in the working directory."""
    names = (f"answer-{number}" for number in itertools.count(1))
    return Path(next(name for name in names if not os.path.lexists(name)))


def work(worker_args: Args) -> None:
    """Scores each model that a trainer sends to this --worker."""
    engine = None  # vLLM is slow to start, so the next model takes over the last one's engine
    for weights, folder in worker_requests():
        args = worker_args.replace(model=weights)
        model = load_predictor(args)
        model.adopt(engine)
        with fresh_output(folder):
            evaluate_files(args, folder, model)
        engine = model.close()


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command: one question about a photo, a trainer's worker, or the scoring of files."""
    args = build_parser().parse_args(argv)
    check_flags(args)
    if args.worker and args.data:
        work(args)
    elif args.image or args.query is not None:
        has_question = asks_a_model(args) and args.image and args.query and args.query.strip()
        if not has_question or args.data or args.baseline or args.reward or args.by:
            raise UserError(
                "one question takes --model, --image and --query, and no --data, --baseline, --reward or --by"
            )
        with fresh_output(args.output_dir or new_answer_folder()) as folder:
            answer_query(args, folder)
    elif args.data and args.output_dir:
        with fresh_output(args.output_dir) as folder:
            evaluate_files(args, folder)
    else:
        raise UserError("give --data FILE and --output_dir DIR, or ask one question with --image PHOTO --query TEXT")


if __name__ == "__main__":
    run_main(main)
