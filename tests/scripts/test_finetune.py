"""finetune.sh through two rounds of the tiny model. But for the run that is killed, its stages run in this process."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from PIL import Image

from nanoground.data.rows import read_rows
from nanoground.data.wording import wording_of
from nanoground.errors import UserError
from nanoground.parser import check_flags
from nanoground.training import pipeline
from scripts import finetune
from tests.data_helpers import write
from tests.train_helpers import LFM2, ROOT, metrics, rows_file, train

EXPORT = ["--source", "yolo", "--input", "export", "--shares", "70", "0", "30"]
TRAINING, SCORING = ["sft", "val-sft", "grpo", "val-grpo", "val-vote"], ["test", "labelled"]


def add_photos(folder, numbers):
    for number in numbers:
        name = f"{number * 7919 % 1000}-photo"
        Path(folder, "images").mkdir(parents=True, exist_ok=True)
        Image.effect_noise((8, 8), 80).resize((64, 64)).save(Path(folder, "images", f"{name}.png"))
        write(Path(folder, "labels", f"{name}.txt"), f"{number % 2} 0.5 0.5 0.4 0.4\n")


def photos(rows):
    return {Path(image) for row in read_rows(rows) for image in row.images}


def fix_label(photo):
    write(photo.parents[1] / f"labels/{photo.stem}.txt", "0 0.3 0.3 0.2 0.2\n")


def flags_of(run):
    return json.loads(Path(run, "run.json").read_text())["flags"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add_photos("export", range(20))
    add_photos("new", range(50, 52))
    write(Path("export/classes.txt"), "cone\ncube\n")
    monkeypatch.setenv("MODEL", LFM2)
    monkeypatch.setenv("FLAGS", "--max_completion_length 4 --rollout transformers --dataloader_num_workers 0")
    monkeypatch.setenv("TRAIN_FLAGS", "--max_steps 1")
    monkeypatch.setenv("GRPO_FLAGS", "--prompts_per_step 2 --num_generations 2 --no-mask_truncated_completions")


def scores_of(iou_f1, **blind):
    scores = {
        "photos": 6,
        "iou_f1": iou_f1,
        "intervals": {"iou_f1": [iou_f1 / 2, 0.9]},
        "blind": {"iou_f1": 0.3} | blind,
    }
    return scores | {"best_f1": {"min_score": 0.25}}


@pytest.fixture
def scores():
    """What the stubbed evaluate.py writes."""
    return {"val": scores_of(0.7), "test": scores_of(0.6)}


@pytest.fixture
def stubbed(project, scores, monkeypatch):
    """A round in which the model's stages only parse their flags and leave their files. It returns those that ran."""
    ran = {}

    def run_script(script, words):
        words = list(map(str, words))
        if script is finetune.prepare_data:
            return script.main(words)
        check_flags(args := script.build_parser().parse_args(words))
        folder = Path(args.output_dir)
        ran[folder.name] = args
        write(folder / "begun", "by the stub")
        if "STOPPED" in os.environ:
            return
        if script is finetune.evaluate:
            by_vote = {"val": scores.get("vote", scores["val"])} if args.samples > 1 else {}
            write(folder / "scores.json", scores | by_vote)
            write(folder / "predictions.jsonl", str(time.time_ns()))
        elif script is finetune.predict:
            write(folder / "summary.json", {"complete": True})
        elif not (folder / "final").exists():  # as a trainer, which leaves a finished run alone
            settings = {
                "format_version": 1,
                "classes": ["cone"],
                "native_prompt": True,
                "own_words": wording_of(read_rows(args.data)).own_words,
            }
            for model in ("best", "final"):
                write(folder / model / "nanoground.json", settings)
                write(folder / model / "model.safetensors", str(time.time_ns()))

    def one_round(out="run", export=EXPORT):
        ran.clear()
        finetune.main([out, "new/images", *export])
        return dict(ran)

    monkeypatch.setattr(pipeline, "run_script", run_script)
    return one_round


def test_a_change_redoes_what_depends_on_it_and_deletes_nothing(stubbed, monkeypatch):
    first = stubbed()
    assert list(first) == TRAINING + SCORING and not stubbed()
    assert first["sft"].data == first["grpo"].data and first["grpo"].eval_data == ["run/data/val.parquet"]
    assert (first["labelled"].model, first["labelled"].min_score) == ("run/grpo/best", 0.25)
    assert first["sft"].image_transforms == ["crop"]

    write(Path("run/labelled/labels/mine.txt"), "corrected by the user")
    add_photos("new", [50])  # other pixels under the same name
    assert list(stubbed()) == ["labelled"] and len(list(Path("run").glob("earlier-*/labelled/labels/mine.txt"))) == 1
    fix_label(min(photos("run/data/test.parquet")))
    assert list(stubbed()) == ["test"]
    write(Path("mine.py"), "one version")
    monkeypatch.setenv("GRPO_FLAGS", "--reward mine.py::reward:0.5")
    assert list(stubbed()) == ["grpo", "val-grpo", "val-vote", *SCORING] and not stubbed()
    write(Path("mine.py"), "another")
    assert list(stubbed()) == ["grpo", "val-grpo", "val-vote", *SCORING]
    fix_label(min(photos("run/data/sft.parquet")))
    assert list(stubbed()) == TRAINING + SCORING


def test_a_stopped_trainer_is_resumed_in_place(stubbed, monkeypatch):
    monkeypatch.setenv("STOPPED", "1")
    with pytest.raises(UserError, match="sft.py was stopped"):
        stubbed()
    monkeypatch.delenv("STOPPED")
    assert stubbed()["sft"].resume and not any(Path("run").glob("earlier-*"))


@pytest.mark.parametrize(
    "variable, value",
    [
        ("TRAIN_FLAGS", "--epochz 3"),
        ("GRPO_FLAGS", "--num_generations 1"),
        ("FLAGS", "--epochs 3"),  # which only the trainers know
        ("PREDICT_FLAGS", "--min_score 7"),
        ("SFT_FLAGS", "--system_prompt 'open"),
        ("GRPO_FLAGS", "--reward iuo_f1"),
        ("GRPO_FLAGS", "--reward=trl:missing.py::reward"),
        ("LORA_RANK", "sixteen"),
        ("MODEL", "random:lfm2-vl-tinny"),
    ],
)
def test_a_mistyped_flag_is_refused_before_anything_is_written(stubbed, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises((SystemExit, UserError)):
        stubbed()
    assert not Path("run").exists()


def test_only_a_flag_that_changes_the_result_redoes_a_stage_and_finished_work_is_found_again(
    stubbed, monkeypatch, capsys
):
    stubbed()
    weights = Path("run/grpo/best/model.safetensors").read_text()
    monkeypatch.setenv("TRAIN_FLAGS", "--gradient_checkpointing --max_steps=1 --seed 0 --save_steps 5")
    monkeypatch.setenv("FLAGS", "--max_tokens_per_batch 512 --max_completion_length 4")
    assert not stubbed() and not stubbed(str(Path("run").resolve()))

    monkeypatch.setenv("SFT_FLAGS", "--weight_decay 0.1")
    assert list(stubbed()) == TRAINING + SCORING
    assert "run/sft had another --weight_decay, and is now run/earlier-" in capsys.readouterr().out
    monkeypatch.delenv("SFT_FLAGS")
    assert not stubbed() and Path("run/grpo/best/model.safetensors").read_text() == weights
    assert len(list(Path("run").glob("earlier-*"))) == 7  # the other try is kept in its turn

    parser = finetune.grpo.build_parser()
    parser.set_defaults(beta=0.5)
    monkeypatch.setattr(finetune.grpo, "build_parser", lambda: parser)
    assert list(stubbed()) == ["grpo", "val-grpo", "val-vote", *SCORING]


def test_every_neutral_flag_is_a_flag():
    trainer_flags = vars(finetune.grpo.build_parser().parse_args(["--data=", "--output_dir="]))
    assert {*pipeline.NEUTRAL_FLAGS} <= trainer_flags.keys()


def test_a_stage_is_done_only_if_it_holds_what_later_ones_read(stubbed):
    stubbed()
    shutil.rmtree("run/grpo/final")
    assert not stubbed()
    Path("run/val-grpo/predictions.jsonl").unlink()
    assert list(stubbed()) == ["val-grpo", "val-vote"]  # the second has the first as its baseline
    shutil.rmtree("run/sft/best")
    write(Path("run/sft/checkpoint-1/state.json"), {})
    assert stubbed()["sft"].resume and Path("run/sft/best").exists() and Path("run/sft/checkpoint-1").exists()


def test_a_stage_that_an_earlier_version_recorded_is_still_done(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job/sft/final").mkdir(parents=True)
    Path("rows.jsonl").write_text("rows")
    write(Path("job/stages.json"), {"sft": "ae5ec012591a98cd520a852a42302abe00ac975928a5f7807cb1845e369d9f33"})
    ran = []
    monkeypatch.setattr(pipeline, "run_script", lambda *_: (ran.append(1), Path("job/sft/final").mkdir(parents=True)))

    def run(*flags):
        pipeline.Stage(finetune.sft, Path("job/sft"), ["--data", Path("rows.jsonl"), "--resume", *flags]).run()
        return len(ran)

    assert run() == 0
    record = json.loads(Path("job/stages.json").read_text())
    del record["sft"]["weight_decay"], record["sft"]["adam_beta1"]  # as if these flags came with a later version
    write(Path("job/stages.json"), record)
    assert run("--weight_decay=1") == 1 and run() == 1


def test_the_last_lines_give_the_test_score_with_its_interval_and_the_blind_one(stubbed, capsys):
    stubbed()
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "Validation, 6 photos: IoU-F1 0.700 (95% interval 0.350 to 0.900); a blind model has 0.300",
        "Test, 6 photos: IoU-F1 0.600 (95% interval 0.300 to 0.900); a blind model has 0.300",
        "The model is run/grpo/best. Its boxes, at --min_score 0.25, are in run/labelled",
    ]


@pytest.mark.parametrize(
    "vote_f1, flags, samples, line",
    [
        (0.8, "", 8, "a vote of 8, by IoU-F1 on the validation photos (greedy has 0.700, a vote of 8 has 0.800)."),
        (0.7, "", 1, "greedy, by IoU-F1 on the validation photos (greedy has 0.700, a vote of 8 has 0.700)."),
        (0.6, "", 1, "greedy, by IoU-F1 on the validation photos (greedy has 0.700, a vote of 8 has 0.600)."),
        (0.8, "--samples 1", 1, "greedy, as predict.py's --samples says."),
        (0.6, "--samples 16", 16, "a vote of 16, as predict.py's --samples says."),
    ],
)
def test_the_way_that_is_better_on_validation_is_tested_and_labels_at_its_own_threshold(
    stubbed, scores, monkeypatch, capsys, vote_f1, flags, samples, line
):
    scores["vote"] = scores_of(vote_f1) | {"best_f1": {"min_score": 0.55}}
    monkeypatch.setenv("PREDICT_FLAGS", flags)
    ran = stubbed()
    assert ran["test"].samples == ran["labelled"].samples == samples
    assert ran["labelled"].min_score == (0.55 if samples > 1 else 0.25)
    assert ("val-vote" in ran) == (flags != "--samples 1")
    choice, validation = capsys.readouterr().out.splitlines()[-4:-2]
    assert choice == f"Answers: {line}" and f"IoU-F1 {vote_f1 if samples > 1 else 0.7:.3f}" in validation


@pytest.mark.parametrize("val", [scores_of(0), scores_of(0.3), scores_of(0.5, empty_iou_f1=0.5)])
def test_a_model_that_is_no_better_than_a_blind_one_fails_and_labels_nothing(stubbed, scores, capsys, val):
    scores["val"] = val
    with pytest.raises(UserError, match="(?s)no better than a model that never looks.*val-grpo/report.html.*--epochs"):
        stubbed()
    assert "Test, 6 photos: IoU-F1 0.600" in capsys.readouterr().out and not Path("run/labelled").exists()


@pytest.mark.parametrize(
    "model, flags, native, decimals",
    [
        (LFM2, "", True, 3),
        ("random:qwen3-vl-tiny", "", True, None),
        ("random:smolvlm-tiny", "", None, 3),  # which has no native prompt
        (LFM2, "--box_decimals 2", True, 2),
        (LFM2, "--no-native_prompt", False, 3),
        (LFM2, "--box_format bbox_2d", None, None),
        ("random:qwen3-vl-tiny", "--box_decimals 2", None, 2),  # its native boxes have none
    ],
)
def test_an_untuned_model_starts_from_its_native_prompt_unless_a_flag_says_otherwise(
    stubbed, monkeypatch, model, flags, native, decimals
):
    monkeypatch.setenv("MODEL", model)
    monkeypatch.setenv("SFT_FLAGS", flags)
    ran = stubbed()
    assert (ran["sft"].native_prompt, ran["sft"].box_decimals) == (native, decimals)
    assert (ran["grpo"].native_prompt, ran["grpo"].box_decimals) == (None, None)  # it keeps what SFT has taught


def test_a_copy_of_an_untuned_model_has_the_native_prompt_and_a_tuned_one_keeps_its_own(stubbed, monkeypatch):
    train("sft", rows_file(Path.cwd()), "saved", "--max_steps", 0)
    monkeypatch.setenv("MODEL", "saved/final")
    assert stubbed()["sft"].native_prompt is None
    Path("saved/final/nanoground.json").unlink()
    assert stubbed()["sft"].native_prompt


def test_a_model_of_a_tables_texts_labels_new_photos_only_for_a_query(stubbed, monkeypatch, capsys):
    lines = [f"{photo},the left cone,8,8,30,30" for photo in Path("export/images").iterdir()]
    write(Path("table.csv"), "\n".join(["image,text,x1,y1,x2,y2", *lines]))
    table = ["--source", "refer", "--input", "table.csv", "--boxes_in", "pixels", "--val_share", "0.3"]
    table += ["--shares", "70", "0", "30"]
    assert list(stubbed(export=table)) == [*TRAINING, "test"]
    assert "PREDICT_FLAGS=" in capsys.readouterr().out.splitlines()[-1]
    monkeypatch.setenv("PREDICT_FLAGS", "--query 'the right cone'")
    ran = stubbed(export=table)
    assert list(ran) == ["labelled"] and ran["labelled"].query == ["the right cone"]


def test_rows_without_boxes_are_refused_before_training(stubbed):
    lines = [json.dumps({"question": f"What is {n} + 1?", "answer": str(n + 1)}) for n in range(60)]
    write(Path("sums.jsonl"), "\n".join(lines))
    with pytest.raises(UserError, match="holds no box"):
        stubbed(export=["--source", "qa", "--input", "sums.jsonl"])


def test_without_grpo_and_without_lora(stubbed, monkeypatch):
    monkeypatch.setenv("SKIP_GRPO", "1")
    monkeypatch.setenv("LORA_RANK", "0")
    ran = stubbed()
    assert list(ran) == ["sft", "val-sft", "val-vote", *SCORING]
    assert ran["sft"].lora_rank == 0 and ran["labelled"].model == "run/sft/best"


def test_it_moves_neither_its_own_inputs_nor_a_strangers_files(stubbed, monkeypatch):
    write(Path("theirs/data/notes.txt"), "kept")
    with pytest.raises(UserError, match="theirs is not empty"):
        stubbed("theirs")
    with pytest.raises(UserError, match="would be labelled too"):
        stubbed("new/images/run")
    stubbed()
    monkeypatch.setenv("MODEL", "run/grpo/best")
    with pytest.raises(UserError, match="Give each round its own folder"):
        stubbed()


@pytest.mark.slow
def test_two_rounds_after_a_kill_in_the_first_stage(project, monkeypatch):
    first, second = Path("round 1"), Path("round 2")
    command = [ROOT / "scripts/finetune.sh", first, "new/images", *EXPORT]
    variables = os.environ | {"PYTHON": sys.executable, "OWN_VENV": ""}
    with subprocess.Popen(command, env=variables, start_new_session=True) as killed:
        while not (first / "data.partial/.lock").exists():
            assert killed.poll() is None
            time.sleep(0.001)
        os.killpg(killed.pid, signal.SIGKILL)
    write(first / "data.partial/sft.parquet", "half of it")

    monkeypatch.setattr(pipeline, "run_script", lambda script, words: script.main(list(map(str, words))))
    with pytest.raises(UserError, match="no better than a model that never looks"):  # after one step
        finetune.main([str(first), "new/images", *EXPORT])

    # A deleted best/ is written again from the checkpoints, with no step trained, and so no later stage is redone.
    logged = metrics(first / "sft")
    shutil.rmtree(first / "sft/best")
    monkeypatch.setattr(finetune, "beats_blind_model", lambda _: True)
    finetune.main([str(first), "new/images", *EXPORT])
    assert metrics(first / "sft") == logged
    assert [path.name for path in first.glob("earlier-*/*")] == ["sft-final"]
    assert flags_of(first / "grpo")["model"] == str(first / "sft/best")
    assert [line["step"] for line in metrics(first / "grpo") if "eval/val/iou_f1" in line] == [0, 1]
    assert json.loads((first / "labelled/summary.json").read_text())["photos"] == 2

    trained = photos(first / "data/sft.parquet")
    fix_label(min(trained))
    shutil.copytree("new", "export", dirs_exist_ok=True)
    add_photos("export", range(20, 30))
    monkeypatch.setenv("MODEL", str(first / "grpo/best"))
    finetune.main([str(second), "new/images", *EXPORT])
    assert flags_of(second / "sft")["model"] == str(first / "grpo/best")
    answers = [json.loads(row.solution) for row in read_rows(second / "data/sft.parquet")]
    assert [{"label": "cone", "bbox": [0.2, 0.2, 0.4, 0.4]}] in answers
    assert trained < photos(second / "data/sft.parquet") and not trained & photos(second / "data/test.parquet")
    scores = json.loads((second / "test/scores.json").read_text())["test"]
    assert scores["n"] == len(read_rows(second / "data/test.parquet"))


def test_a_round_may_share_a_name_with_a_flags_value_but_not_lie_where_labels_are_searched(tmp_path, monkeypatch):
    def check(out):
        data_args = finetune.prepare_data.parse_args([*EXPORT, "--output", "data"])
        finetune.check_folders(Path(out), Path("new"), "a/model", data_args)

    monkeypatch.chdir(tmp_path)
    for folder in ("export", "new", "yolo"):
        Path(folder).mkdir()
    check("yolo")
    with pytest.raises(UserError, match="which this round may write anew"):
        check(".")
    with pytest.raises(UserError, match="its labels could be taken for yours"):
        check("export/round-1")
    write(Path("export/data.yaml"), "train: images")
    check("export/round-1")
