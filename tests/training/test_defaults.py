"""What a run does with no flag typed: its size, best/, its photos, tiles, resume and secrets."""

import json
import random
from dataclasses import replace

import pytest

import grpo
import sft
from nanoground.data.chats import REASONING
from nanoground.data.rows import read_rows
from nanoground.data.trained_photos import TrainedPhotos
from nanoground.errors import UserError
from nanoground.rewards.weighted import Rewards
from nanoground.training.checkpoints import saved_steps
from nanoground.training.loader import DataOrder, Loader
from nanoground.training.plan import make_plan
from tests.data.test_transforms import mark_in, marked
from tests.train_helpers import LFM2, TEXT, identical, make_policy, metrics, photo, row, rows_file, train, weights


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("nanoground.training.log.plot_curves", lambda *_: None)


def detection(name, path, *boxes):
    answer = json.dumps([{"label": "cat", "bbox": list(box)} for box in boxes])
    return replace(row(name, path, "Find cat", answer=answer), task="voc")


def stored(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    "script, rows, flags, expected",
    [
        (sft, 258, "", (8, 16, 53)),
        (sft, 20_000, "", (32, 1, 63)),
        (sft, 1_440_000, "", (128, 1, 1000)),
        (sft, 258, "--min_steps 0", (128, 1, 1000)),
        (sft, 258, "--batch_size 128 --epochs 1 --eval_steps 1000", (128, 1, 1000)),
        (sft, 258, "--max_steps 9", (8, 1, 20)),
        (grpo, 258, "", (8, 7, 24)),
        (grpo, 360_000, "", (32, 1, 1000)),
    ],
)
def test_the_batch_and_the_epochs_follow_from_the_rows(script, rows, flags, expected):
    args = script.build_parser().parse_args(f"--data - --output_dir - {flags}".split())
    batch = ("batch_size", sft.MAX_BATCH_SIZE) if script is sft else ("prompts_per_step", grpo.MAX_PROMPTS_PER_STEP)
    plan = make_plan(args, rows, *batch, script.MIN_EPOCHS, script.MAX_EVAL_STEPS)
    assert (plan.batch_size, plan.epochs, plan.eval_steps) == expected


def test_the_answers_length_follows_from_the_targets_and_travels(tmp_path):
    boxes = [(i / 50, 0.1, i / 50 + 0.3, 0.9) for i in range(30)]
    data = rows_file(tmp_path, [detection("crowd", photo(tmp_path, "a"), *boxes)])
    sft.main(f"--model {LFM2} --data {data} --output_dir {tmp_path}/run --max_steps 0".split())
    limit = stored(tmp_path / "run/run.json")["flags"]["max_completion_length"]
    (prompt,) = make_policy().encoder.encode_all(read_rows(data))
    assert 256 < 1.5 * len(prompt.answer) <= limit < 2 * len(prompt.answer)
    train("grpo", rows_file(tmp_path), tmp_path / "next", "--max_steps", 0, model=tmp_path / "run/final")  # it types 6
    assert stored(tmp_path / "next/run.json")["flags"]["max_completion_length"] == 6
    assert stored(tmp_path / "next/final/nanoground.json")["max_completion_length"] == limit


def test_targets_that_shrink_to_nothing_are_refused_and_tiles_train(tmp_path):
    data = rows_file(tmp_path, [detection("far", photo(tmp_path, "large", (1600, 1200)), (0.5, 0.5, 0.5125, 0.52))])
    with pytest.raises(UserError, match="(?s)too small to learn.*--tile_size"):
        train("sft", data, tmp_path / "run", "--max_steps", 1)
    train("sft", data, tmp_path / "run", "--max_steps", 1, "--tile_size", 256)
    assert stored(tmp_path / "run/final/nanoground.json")["tile_size"] == 256
    with pytest.raises(UserError, match="--tile_size is for detection rows"):
        train("sft", rows_file(tmp_path), tmp_path / "other", "--tile_size", 256)


@pytest.mark.parametrize("flags", [[], ["--image_transforms", "crop", "flip"]])
def test_tiles_are_fresh_some_are_empty_and_their_boxes_lie_on_the_object(tmp_path, flags):
    path, (cat,) = marked(tmp_path / "cat.png", random.Random(2), ["cat"])
    rows = [detection("tiled", path, cat.bbox), row("whole", path, "Is it?", answer="yes")]
    policy = make_policy(LFM2, "--tile_size", 48, *flags)
    loader, boxes = Loader(rows, DataOrder(rows, 2, 0), policy, range(0), Rewards(policy.args)), []
    whole = policy.encoder.encode_all(rows[1:])[0].images[0].pil.tobytes()
    for step in range(1, 41):
        tile, other = sorted(loader[step][0], key=lambda prompt: prompt.row.id)
        assert other.images[0].pil.tobytes() == whole
        for box in json.loads(tile.row.solution):
            assert mark_in(tile.images[0].pil, "cat") == pytest.approx(box["bbox"], abs=0.05)
            boxes.append(tuple(box["bbox"]))
    assert 10 < len(set(boxes)) <= len(boxes) < 40


@pytest.mark.parametrize("flags", [[], ["--lora_rank", 2]])
def test_a_stage_that_only_gets_worse_hands_on_its_start_also_across_a_resume(tmp_path, monkeypatch, capsys, flags):
    data, scores = rows_file(tmp_path, [row("0", "Find it")]), iter([0.5, 0.4, 0.3])
    train("sft", data, tmp_path / "start", "--max_steps", 0, model=TEXT)
    monkeypatch.setattr("nanoground.training.validation.score", lambda *_, **__: {"iou_f1": next(scores)})
    flags = [*flags, "--eval_data", data, "--eval_on_start", "--resume"]
    for steps in (1, 2):
        train("sft", data, tmp_path / "run", *flags, "--max_steps", steps, model=TEXT)
        assert identical(weights(tmp_path / "run/best"), weights(tmp_path / "start/final"))
        assert not identical(weights(tmp_path / "run/final"), weights(tmp_path / "start/final"))
        assert f"{tmp_path}/run/best: the start" in capsys.readouterr().out.splitlines()[-1]


def test_best_needs_no_other_checkpoint(tmp_path, monkeypatch):
    data, scores = rows_file(tmp_path, [row("0", "Find it")]), iter([0.1, 0.2, 0.9, 0.3])
    monkeypatch.setattr("nanoground.training.validation.score", lambda *_, **__: {"iou_f1": next(scores)})
    flags = ["--eval_data", data, "--eval_steps", 1, "--max_steps", 4, "--save_steps", 0]
    train("sft", data, tmp_path / "run", *flags, model=TEXT)
    assert saved_steps(tmp_path / "run") == [3]
    assert identical(weights(tmp_path / "run/best"), weights(tmp_path / "run/checkpoint-3"))


def test_a_model_knows_the_photos_of_all_its_stages_and_is_not_scored_on_them(tmp_path):
    rows = [row(name, photo(tmp_path, name), "Find it") for name in "abc"]
    files = []
    for number, own in enumerate([rows[:1], rows[1:2], rows]):
        (tmp_path / str(number)).mkdir()
        files.append(rows_file(tmp_path / str(number), own))
    train("sft", files[0], tmp_path / "sft", "--lora_rank", 2)
    flags, start = ["--no-include_trained", "--eval_data"], tmp_path / "sft/final/adapter"
    with pytest.raises(UserError, match="trained on the photos of all rows.*--include_trained"):
        train("grpo", files[1], tmp_path / "grpo", *flags, files[0], model=start)
    (line,) = train("grpo", files[1], tmp_path / "grpo", *flags, files[2], model=start)
    assert line["eval/rows/n"] == 1
    for name in ("checkpoint-1", "final", "best", "best/adapter"):
        assert TrainedPhotos.load(tmp_path / "grpo" / name).hold_out(rows, "rows").held_out == rows[2:]


def test_resume_keeps_what_is_not_typed_and_notices_other_reasoning(tmp_path):
    def thinking(thought):
        one = row("0", "Find it")
        return rows_file(tmp_path, [replace(one, messages=[one.messages[0], one.messages[1] | {REASONING: thought}])])

    data = thinking("first")
    train("sft", data, tmp_path / "run", "--max_steps", 1, "--weight_decay", 0.3, "--seed", 4, model=TEXT)
    before, bare = stored(tmp_path / "run/run.json")["flags"], f"--data {data} --output_dir {tmp_path}/run --resume"
    sft.main(f"{bare} --epochs 2".split())
    assert len(metrics(tmp_path / "run")) == 2
    assert stored(tmp_path / "run/run.json")["flags"] == before | {"resume": True, "epochs": 2, "max_steps": None}
    thinking("second")
    with pytest.raises(UserError, match="the data changed"):
        sft.main(f"{bare} --epochs 3".split())


def test_no_secret_reaches_a_file_or_a_message(tmp_path, monkeypatch, capfd):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    data = rows_file(tmp_path, [row("0", "Find it")])
    for steps, host in ((1, "127.0.0.1"), (2, "localhost")):
        flags = ["--judge_url", f"http://me:PASSW0RD@{host}/v1?key=THEK3Y", "--wandb_project", "p", "--resume"]
        monkeypatch.setattr("sys.argv", ["sft.py", *flags])
        train("sft", data, tmp_path / "run", *flags, "--max_steps", steps, model=TEXT)
    wandb.teardown()
    with pytest.raises(SystemExit):
        sft.main(["--data=-", "--output_dir=-", "--jugde", flags[1]])
    written = b"".join(path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    written += "".join(capfd.readouterr()).encode()
    assert b"--judge_url was" in written and b"PASSW0RD" not in written and b"THEK3Y" not in written
