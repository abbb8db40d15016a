"""Trains a model on a labelled export, scores it, and labels new photos with it, on one GPU.

    scripts/finetune.sh runs/round-1 new-photos --source yolo --input cones
    nanoground finetune runs/round-1 new-photos --source yolo --input cones

The same command continues what was stopped, and redoes each stage whose flags, labels, photos or model have changed.
These environment variables steer it; docs/your-photos.md walks through two rounds.

    MODEL            the starting model, such as the last round's best/ (default: LiquidAI/LFM2.5-VL-450M)
    SKIP_GRPO=1      ends the training with SFT
    LORA_RANK=0      trains all weights (default: 16)
    SFT_FLAGS, GRPO_FLAGS, PREDICT_FLAGS
                     add flags to that one script
    TRAIN_FLAGS      adds flags to both trainers
    FLAGS            adds flags to every script that runs the model
"""

import os
import shlex
import shutil
from argparse import REMAINDER, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from pathlib import Path
from types import ModuleType
from typing import Any

import evaluate
import grpo
import predict
import prepare_data
import sft
from nanoground.data.rows import read_rows
from nanoground.data.wording import labels_of
from nanoground.errors import UserError, run_main
from nanoground.model.loading import ModelSource
from nanoground.model.settings import Settings, read_versioned
from nanoground.parser import Args
from nanoground.reading import read_json
from nanoground.training import pipeline
from nanoground.training.pipeline import Stage, flags_from
from nanoground.writing import locked

DEFAULT_MODEL = "LiquidAI/LFM2.5-VL-450M"
SPLIT_FLAGS = ["--shares", "90", "0", "10", "--val_share", "0.1", "--val_as_test"]
# The trainers only crop, because in a mirror a letter or an arrow may be of another class.
AUGMENTATION_FLAGS = ["--image_transforms", "crop", "--image_transforms_strength", "0.3"]
GRPO_SAMPLING_FLAGS = ["--prompts_per_step", "8", "--num_generations", "8"]
LORA_LEARNING_RATES = {"sft": "2e-4", "grpo": "1e-5"}
VOTE_SAMPLES = 8

Scores = dict[str, Any]  # one data file's entry in scores.json


def build_parser() -> ArgumentParser:
    usage = "%(prog)s OUT_DIR NEW_PHOTOS --source KIND --input EXPORT [further flags of prepare_data.py]"
    parser = ArgumentParser(usage=usage, description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, metavar="OUT_DIR", help="a new folder, or that of the round to continue")
    parser.add_argument("photos", type=Path, metavar="NEW_PHOTOS", help="a photo or a folder of photos to label")
    parser.add_argument("data_flags", nargs=REMAINDER, metavar="FLAGS", help="these go to prepare_data.py")
    return parser


# ---- The stages


def training(
    script: ModuleType, out: Path, model: str | Path, rows: Path, prompt_flags: list[str] | None = None
) -> Stage:
    """Returns the stage in which sft.py or grpo.py trains `model` on `rows`. The user's flags come last, and win."""
    name = script.__name__
    words: list[str | Path] = ["--model", model, "--data", rows, "--eval_data", out / "data/val.parquet", "--resume"]
    words += AUGMENTATION_FLAGS
    if script is grpo:
        words += GRPO_SAMPLING_FLAGS
    words += prompt_flags or []
    lora_rank = os.environ.get("LORA_RANK") or "16"
    if lora_rank != "0":
        words += ["--lora_rank", lora_rank, "--lora_vision", "--learning_rate", LORA_LEARNING_RATES[name]]
    words += flags_from("FLAGS", "TRAIN_FLAGS", f"{name.upper()}_FLAGS")
    return Stage(script, out / name, words)


def prompt_flags_for(args: Args) -> list[str]:
    """Returns the flags that give an untuned model its native prompt, if it has one, and boxes with 3 decimals.

    `args` are SFT's flags without them, and whatever those choose is left alone. So is a model that this project has
    trained: it keeps the prompt and the box format that it has learnt.
    """
    native = ModelSource(args.model, args.seed).family.native_prompt()
    if Settings.of(args, native=native).tuned:
        return []
    flags = []
    box_format = "bbox" if args.box_decimals else args.box_format  # only that format has decimals
    if native and args.native_prompt is not False and box_format in (None, native.box_format):
        flags.append("--native_prompt")
        box_format = native.box_format
    if box_format in (None, "bbox") and not args.box_decimals:
        flags += ["--box_decimals", "3"]
    return flags


def sample_flags(samples: int) -> list[str]:
    """Returns the flags for a vote of so many samples. The greedy answer needs none."""
    return ["--samples", str(samples)] if samples > 1 else []


def scoring(folder: Path, model: Path, rows: Path, baseline: Path | None = None, samples: int = 1) -> Stage:
    """Returns the stage in which evaluate.py scores `model` on `rows`, and compares it with a `baseline` folder."""
    words: list[str | Path] = ["--model", model, "--data", rows, *sample_flags(samples)]
    if baseline:
        words += ["--baseline", baseline]
    return Stage(evaluate, folder, [*words, *flags_from("FLAGS")])


def labelling(out: Path, model: Path, photos: Path, min_score: float, samples: int) -> Stage:
    """Returns the stage in which predict.py labels the new photos."""
    words: list[str | Path] = ["--model", model, "--images", photos, "--min_score", str(min_score), "--yolo"]
    return Stage(predict, out / "labelled", [*words, *sample_flags(samples), *flags_from("FLAGS", "PREDICT_FLAGS")])


def convert(data: Path, data_flags: list[str]) -> dict[str, Any]:
    """Converts the export into the folder `data`, and returns the "splits" of its summary.json.

    This is done every time, since only the converter knows which files an export holds.
    """
    print("\n== prepare_data.py", flush=True)
    partial = data.with_name("data.partial")
    shutil.rmtree(partial, ignore_errors=True)
    pipeline.run_script(prepare_data, [*data_flags, "--output", partial])
    shutil.rmtree(data, ignore_errors=True)
    partial.rename(data)

    splits = read_json(data / "summary.json")["splits"]
    if not splits.get("val", {}).get("rows"):
        raise UserError("no photo could be held out to choose the model by. Add other scenes, or a val split")
    if not any(labels_of(row) for row in read_rows(data / "val.parquet", check_images=False)):
        raise UserError(f"{data / 'val.parquet'} holds no box to choose the model by. Label more photos with boxes")
    return splits


def check_folders(out: Path, photos: Path, model: str, data_args: Namespace) -> None:
    """Refuses a round that could move its own inputs aside, label its own pictures, or train on its own labels."""
    if not photos.exists():
        raise UserError(f"{photos}: no such photo or folder")
    inputs: list[str | Path | None] = [photos, model]
    inputs += [data_args.input, data_args.images, data_args.download_dir, *data_args.exclude]
    for path in [Path(given) for given in inputs if given]:
        if path.exists() and path.resolve().is_relative_to(out.resolve()):
            raise UserError(f"{path} is inside {out}, which this round may write anew. Give each round its own folder")
    if out.resolve().is_relative_to(photos.resolve()):
        raise UserError(f"{out} is inside {photos}, so its pictures would be labelled too. Choose another folder")
    if data_args.source in ("yolo", "coco") and data_args.input:
        export = Path(data_args.input)
        searches_subfolders = not any(export.glob("*.y*ml"))  # a data.yaml says where the labels are
        if searches_subfolders and out.resolve().is_relative_to(export.resolve()):
            raise UserError(f"{out} is inside {export}, so its labels could be taken for yours. Choose another folder")


# ---- The verdict


def validation_scores(stage: Stage) -> Scores:
    """Returns the scores that a finished stage gave the validation photos."""
    return read_json(stage.folder / "scores.json")["val"]


def describe_choice(val_stages: list[Stage], chosen: Stage) -> str:
    """Returns a line that says how the model answers in the test and the labelling, and what each way scored."""
    names = {stage: f"a vote of {stage.args.samples}" if stage.args.samples > 1 else "greedy" for stage in val_stages}
    if len(val_stages) == 1:
        return f"Answers: {names[chosen]}, as predict.py's --samples says."
    scores = ", ".join(f"{names[stage]} has {validation_scores(stage)['iou_f1']:.3f}" for stage in val_stages)
    return f"Answers: {names[chosen]}, by IoU-F1 on the validation photos ({scores})."


def blind_iou_f1(scores: Scores) -> float:
    """Returns the IoU-F1 of a model that never looks: it gives one constant box, or always [], whichever is better."""
    blind = scores["blind"]
    return max(blind["iou_f1"], blind.get("empty_iou_f1", 0))


def beats_blind_model(scores: Scores) -> bool:
    """Returns whether the model's IoU-F1 on a split is above that of a model that never looks."""
    return bool(scores.get("blind")) and scores["iou_f1"] > blind_iou_f1(scores)


def describe_scores(title: str, scores: Scores) -> str:
    """Returns a line with a split's IoU-F1, its 95% interval, and the IoU-F1 of a blind model."""
    photos = "1 photo" if scores["photos"] == 1 else f"{scores['photos']:,} photos"
    heading = f"{title}, {photos}"
    if not scores.get("blind"):
        return f"{heading}: there is no box to find"
    interval = scores["intervals"]["iou_f1"]
    spread = f"95% interval {interval[0]:.3f} to {interval[1]:.3f}" if interval else "no interval"
    return f"{heading}: IoU-F1 {scores['iou_f1']:.3f} ({spread}); a blind model has {blind_iou_f1(scores):.3f}"


def score_lines(out: Path, val_scores: Scores, test_split: dict[str, Any]) -> str:
    """Returns the round's validation and test scores as text. `test_split` is from the data's summary.json."""
    lines = [describe_scores("Validation", val_scores)]
    if test_split["rows"]:
        lines.append(describe_scores("Test", read_json(out / "test/scores.json")["test"]))
    else:
        lines.append("There are no test photos. The validation photos chose the model, so their score flatters it.")
    if test_split.get("own") == "val":
        lines.append("The export has no test split, so its validation split was the test, and chose nothing.")
    return "\n".join(lines)


def failure_message(out: Path, model: Path, val_folder: Path) -> str:
    """Returns the error for a model that is no better than a blind one, with what to try."""
    return (
        f"on the validation photos, {model} is no better than a model that never looks, so it labelled nothing.\n"
        f"- Look at its answers in {val_folder / 'report.html'}, and check that the labels there are right.\n"
        f"- If the answers are unreadable, or the score in {out / 'sft/curves.png'} still rises, train longer: "
        'SFT_FLAGS="--epochs N", or a higher --max_steps if you gave that.\n'
        '- If the objects are small, show the model more pixels: FLAGS="--max_image_tokens 1024". '
        'YOLO, COCO and VOC labels can also use tiles: FLAGS="--tile_size 640".\n'
        "- Label more photos, of varied scenes. One constant box is also hard to beat on only a few validation photos."
        f"\nTo label with it anyway, run predict.py --model {shlex.quote(str(model))} --images PHOTOS --output_dir DIR"
    )


# ---- The round


def main(argv: list[str] | None = None) -> None:
    """Runs one round: conversion, SFT, GRPO, the choice of greedy or vote, the test, and the labelling."""
    args = build_parser().parse_args(argv)
    out = args.out
    data = out / "data"
    start = os.environ.get("MODEL") or DEFAULT_MODEL
    with_grpo = os.environ.get("SKIP_GRPO", "") in ("", "0")
    sft_model = out / "sft/best"
    # GRPO's start is a candidate for its best/, so on the validation photos that is never worse than SFT's.
    model = out / "grpo/best" if with_grpo else sft_model

    # 1. Check every script's flags before anything is written or moved. Building a stage checks them.
    data_flags = [*SPLIT_FLAGS, *args.data_flags]
    data_args = prepare_data.parse_args([*data_flags, "--output", str(data)])
    check_folders(out, args.photos, start, data_args)
    start_model = Path(start) if os.path.isdir(start) else start
    sft_args = training(sft, out, start_model, data / "sft.parquet").args
    sft_stage = training(sft, out, start_model, data / "sft.parquet", prompt_flags_for(sft_args))
    val_stage = scoring(out / "val-sft", sft_model, data / "val.parquet")
    # The others are built again below, once their rows and their --min_score are known.
    if with_grpo:
        training(grpo, out, sft_model, data / "sft.parquet")
    # The model may answer greedily or by vote. A --samples in PREDICT_FLAGS overrides both, and leaves one way.
    sample_counts = {labelling(out, model, args.photos, 0, samples).args.samples for samples in (1, VOTE_SAMPLES)}

    pipeline.claim(out)
    with locked(out / ".lock", wait=False):
        # 2. Train, and score each trainer's best step on the validation photos.
        splits = convert(data, data_flags)
        sft_stage.run()
        val_stage.run()
        if with_grpo:
            grpo_rows = data / ("grpo.parquet" if splits["grpo"]["rows"] else "sft.parquet")
            training(grpo, out, sft_model, grpo_rows).run()
            val_stage = scoring(out / "val-grpo", model, data / "val.parquet", baseline=val_stage.folder)
            val_stage.run()

        # 3. Let the validation photos choose the way. IoU-F1 decides, since mAP also counts boxes that a vote does not
        # export. In a tie the greedy answer wins, which is cheaper.
        val_stages = [val_stage] if 1 in sample_counts else []
        if max(sample_counts) > 1:
            vote_stage = scoring(out / "val-vote", model, data / "val.parquet", val_stage.folder, max(sample_counts))
            vote_stage.run()
            val_stages.append(vote_stage)
        val_stage = max(val_stages, key=lambda stage: validation_scores(stage)["iou_f1"])
        val_scores = validation_scores(val_stage)
        samples = val_stage.args.samples

        # 4. Score the test photos that way, and stop if the model has learnt nothing.
        if splits["test"]["rows"]:
            scoring(out / "test", model, data / "test.parquet", samples=samples).run()
        results = describe_choice(val_stages, val_stage) + "\n" + score_lines(out, val_scores, splits["test"])
        if not beats_blind_model(val_scores):
            print(f"\n{results}", flush=True)
            raise UserError(failure_message(out, model, val_stage.folder))

        # 5. Label the new photos, at the --min_score that has the best F1 on the validation photos.
        best_f1 = val_scores.get("best_f1")
        label_stage = labelling(out, model, args.photos, best_f1["min_score"] if best_f1 else 0, samples)
        settings = Settings(**read_versioned(model / "nanoground.json"))
        # The texts of `--source refer` are each about one photo, so they are no classes to ask of every new one.
        has_classes = settings.classes and not settings.own_words
        if has_classes or label_stage.args.query:
            label_stage.run()
            used_flags = " ".join([*sample_flags(samples), f"--min_score {label_stage.args.min_score:g}"])
            ending = f"Its boxes, at {used_flags}, are in {label_stage.folder}"
        else:
            ending = f"It has no classes to look for. To label {args.photos}, run the same command with\n"
            ending += "    PREDICT_FLAGS=\"--query 'what to find' 'and what else'\""
    print(f"\n{results}\nThe model is {model}. {ending}")


if __name__ == "__main__":
    run_main(main)
