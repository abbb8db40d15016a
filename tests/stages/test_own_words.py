"""From a CSV of screens and instructions to a model that follows them, through every stage."""

import csv
import json
from pathlib import Path

import pytest

import evaluate
import grpo
import predict
import prepare_data
import sft
from nanoground.data.rows import read_rows
from tests.screens import BUTTONS, write_screens
from tests.train_helpers import LFM2, metrics


def run(stage, flags, *more):
    stage.main([*flags.split(), *more])


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def click_of(folder):
    return json.loads(Path(folder, "scores.json").read_text())["test"]["click"]


@pytest.mark.slow
def test_the_tiny_model_learns_to_click_what_an_instruction_means(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nanoground.training.log.plot_curves", lambda *_: None)
    table = write_screens(tmp_path, count=1200)

    # The model is too small to read a format hint, and learns faster when it reads the question before the image.
    converting = "--source refer --input table.csv --boxes_in pixels --no-format_hint --question_first"
    run(prepare_data, f"{converting} --shares 85 7 8 --val_share 0.04 --output data")

    answering = "--precision fp32 --rollout transformers --max_completion_length 80 --dataloader_num_workers 0"
    validating = "--eval_data data/val.parquet --metric_for_best_model click"
    run(
        sft,
        f"--model {LFM2} --data data/sft.parquet --output_dir sft {answering} {validating} --no-eval_on_start "
        "--box_decimals 2 --min_image_tokens 12 --batch_size 24 --learning_rate 2e-3 --adam_beta2 0.95 "
        "--max_steps 500 --eval_steps 500",
    )
    run(
        grpo,
        f"--model sft/best --data data/grpo.parquet --output_dir grpo {answering} --reward click "
        "--prompts_per_step 8 --num_generations 4 --learning_rate 2e-5 --max_steps 10",
    )
    steps = metrics("grpo")
    assert all(step["reward"] == step["reward/click"] for step in steps)
    assert any(step["frac_reward_zero_std"] < 1 for step in steps)  # some groups had hits and misses to learn from

    run(evaluate, f"--model grpo/final --data data/test.parquet --output_dir scored {answering}")
    rows = list(read_rows("data/test.parquet"))
    assert len(rows) > 200 and len(read_lines("scored/predictions.jsonl")) == len(rows)

    # A model that ignores the words gives one answer a screen. At best, that is exactly one of its buttons.
    one_button = {row.images[0]: row.solution for row in rows}
    lines = [json.dumps({"id": row.id, "completion": one_button[row.images[0]]}) for row in rows]
    Path("wordless.jsonl").write_text("\n".join(lines))
    run(evaluate, "--predictions wordless.jsonl --data data/test.parquet --output_dir wordless")
    with capsys.disabled():
        print(
            f"\nclick on {len(rows)} test rows: {click_of('scored'):.3f}; at best {click_of('wordless'):.3f} wordless"
        )
    assert click_of("scored") >= 0.8
    assert click_of("wordless") == pytest.approx(1 / len(BUTTONS))

    # A user types what stood in the table, and gets a box in pixels whose centre is on the button.
    screens = list(one_button)[:20]
    queries = [instructions[0] for instructions in BUTTONS.values()]
    capsys.readouterr()
    run(predict, f"--model grpo/final --output_dir found {answering}", "--images", *screens, "--query", *queries)
    printed = "".join(capsys.readouterr())
    assert queries[0] in printed and "Find" not in printed

    query_for = {text: instructions[0] for instructions in BUTTONS.values() for text in instructions}
    buttons = {}
    for image, text, *corners in list(csv.reader(table.read_text().splitlines()))[1:]:
        buttons[Path(image).name, query_for[text]] = [int(edge) for edge in corners]
    hits = []
    for line in read_lines("found/detections.jsonl"):
        left, top, right, bottom = buttons[Path(line["image"]).name, line["query"]]
        x1, y1, x2, y2 = line["boxes"][0]["bbox"] if line["boxes"] else (-1, -1, -1, -1)
        hits.append(left <= (x1 + x2) / 2 <= right and top <= (y1 + y2) / 2 <= bottom)
    assert len(hits) == len(screens) * len(queries) and sum(hits) >= 0.8 * len(hits)
