"""What a user edits in a copy of a trainer is what runs."""

import json
import re
import runpy
import textwrap
from dataclasses import fields

import pytest

import grpo
import sft
from nanoground.errors import UserError
from nanoground.model.samples import Sample
from nanoground.rollout.transformers_engine import TransformersEngine
from tests.train_helpers import LFM2, NOISY, ROOT, TEXT, metrics, photo, row, rows_file


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("nanoground.training.log.plot_curves", lambda *_: None)


@pytest.fixture
def required(tmp_path):
    data = rows_file(tmp_path, [row(str(i), f"Find {i}") for i in range(12)])
    return [f"--model={TEXT}", f"--data={data}", f"--output_dir={tmp_path}/run", "--rollout=transformers"]


def copy_of(script, folder, source):
    (folder / f"my_{script}.py").write_text(source)
    return runpy.run_path(str(folder / f"my_{script}.py"))["main"]


def edited(script, folder, by_set_defaults=False, **defaults):
    """The `main` of a copy with these defaults, which stand beside their flags where the script has those."""
    source = (ROOT / f"{script}.py").read_text()
    for name, value in (defaults | {"dataloader_num_workers": 0}).items():
        beside_its_flag = rf'("--{name}", [^\n]*?default=)[^,]+'
        if by_set_defaults or not re.search(beside_its_flag, source):
            source = source.replace(
                "    return parser\n", f"    parser.set_defaults({name}={value!r})\n    return parser\n"
            )
        else:
            source = re.sub(beside_its_flag, rf"\g<1>{value!r}", source)
    return copy_of(script, folder, source)


def record(folder):
    return json.loads((folder / "run/run.json").read_text())


@pytest.fixture
def rollouts(monkeypatch):
    """(prompts, most tokens) of each call that samples."""
    calls, generate = [], TransformersEngine.generate

    def spy(self, prompts, sampling):
        calls.append((len(prompts), sampling.max_tokens))
        return generate(self, prompts, sampling)

    monkeypatch.setattr(TransformersEngine, "generate", spy)
    return calls


@pytest.mark.parametrize("by_set_defaults", [False, True])
def test_grpo_runs_each_edited_default_that_could_follow_from_the_data(tmp_path, required, rollouts, by_set_defaults):
    defaults = {"prompts_per_step": 64, "max_completion_length": 3, "epochs": 2, "reward": NOISY}
    edited("grpo", tmp_path, by_set_defaults, **defaults, mask_truncated_completions=False)(required)
    assert rollouts == [(12, 3), (12, 3)] and "reward/checksum" in metrics(tmp_path / "run")[0]


@pytest.mark.parametrize("by_set_defaults", [False, True])
def test_sft_runs_them_too_also_where_they_equal_the_recipes(
    tmp_path, required, rollouts, monkeypatch, by_set_defaults
):
    budgets, fit = [], sft.fit_token_budget
    monkeypatch.setattr("nanoground.model.memory.fit_token_budget", lambda *a: budgets.append(fit(*a)) or budgets[-1])
    defaults = {"batch_size": 128, "epochs": 3, "max_completion_length": 2, "max_tokens_per_batch": 77}
    defaults |= {"eval_steps": 2, "eval_data": str(tmp_path / "rows.jsonl"), "eval_on_start": False}
    edited("sft", tmp_path, by_set_defaults, **defaults, save_steps=0, save_minutes=1e-9)(required)
    lines = metrics(tmp_path / "run")
    assert ["eval/rows/n" in line for line in lines] == [False, True, True] and lines[0]["tokens"] == lines[1]["tokens"]
    assert rollouts == [(12, 2), (12, 2)] and budgets == [77] and (tmp_path / "run/checkpoint-1").exists()


def test_unset_they_follow_from_the_rows_within_the_scripts_bounds(tmp_path, required):
    source = (ROOT / "sft.py").read_text().replace("MAX_BATCH_SIZE = 128", "MAX_BATCH_SIZE = 6")
    source = source.replace("MIN_COMPLETION_LENGTH = 256", "MIN_COMPLETION_LENGTH = 16")
    copy_of("sft", tmp_path, source)([*required, "--max_steps=0"])
    flags = record(tmp_path)["flags"]
    assert flags["batch_size"] == 6 and 16 < flags["max_completion_length"] <= 64


def test_a_default_is_checked_and_converted_like_a_typed_value_and_a_typed_one_replaces_it(capsys):
    parser = grpo.build_parser()
    parser.set_defaults(data="rows.jsonl", output_dir="run", beta="0.5", image_transforms="color")
    args = parser.parse_args(["--reward", "iou_f1"])
    assert (args.data, args.beta, args.image_transforms, args.reward) == ("rows.jsonl", 0.5, ["colour"], ["iou_f1"])
    for bad in ({"num_generations": 0}, {"num_generations": 4, "loss_type": "dappo"}):
        parser.set_defaults(**bad)
        with pytest.raises(SystemExit):
            parser.parse_args([])
        assert f"the script's default for argument --{list(bad)[-1]}" in capsys.readouterr().err


def test_on_resume_an_edit_runs_unless_the_value_was_typed(tmp_path, required, capsys):
    constant = {"lr_scheduler_type": "constant", "warmup_ratio": 0}

    def rate_after(steps, *flags, **defaults):
        edited("sft", tmp_path, **constant, **defaults)([*required, "--resume", f"--max_steps={steps}", *flags])
        return metrics(tmp_path / "run")[-1]["learning_rate"]

    assert rate_after(1, "--weight_decay=0.3") == 5e-5
    assert rate_after(2, learning_rate=1e-3, weight_decay=0.1) == 1e-3
    assert record(tmp_path)["flags"]["weight_decay"] == 0.3 and "--weight_decay 0.3" in capsys.readouterr().out
    assert rate_after(3, "--learning_rate=2e-3", learning_rate=1e-3) == 2e-3
    assert rate_after(4, learning_rate=3e-3) == 2e-3 and "--learning_rate 0.002" in capsys.readouterr().out
    with pytest.raises(UserError, match="--batch_size was 8 and is 64"):
        rate_after(5, batch_size=64)


def test_edited_epochs_lengthen_a_resumed_run(tmp_path, required):
    edited("sft", tmp_path, epochs=1)([*required, "--resume"])
    edited("sft", tmp_path, epochs=2)([*required, "--resume"])
    assert len(metrics(tmp_path / "run")) == 4


def test_edited_epochs_do_not_cancel_typed_steps(tmp_path, required):
    edited("sft", tmp_path)([*required, "--resume", "--max_steps=1"])
    edited("sft", tmp_path, epochs=2)([*required, "--resume"])
    assert len(metrics(tmp_path / "run")) == 1


def test_the_manuals_true_answer_joins_a_failed_group_and_is_learnt(tmp_path, monkeypatch):
    page = (ROOT / "docs/algorithm.md").read_text()
    shown = set(re.findall(r"^\| `(\w+)` \|", page.partition("### What a sample holds")[2], re.M))
    assert shown == {field.name for field in fields(Sample)}

    change = re.search(r"### A change beyond the loss.*?```python\n(.*?)```", page, re.S)[1]
    place = "        # 3. Compare"
    source = (ROOT / "grpo.py").read_text().replace(place, textwrap.indent(change, 8 * " ") + place)
    source = source.replace(
        "accelerator.backward(loss)", "accelerator.backward(loss); SEEN.append((batch, correction))"
    )
    monkeypatch.setattr("builtins.SEEN", seen := [], raising=False)
    data = rows_file(tmp_path, [row("0", photo(tmp_path, "a"), "Find red circle")])
    flags = f"--model={LFM2} --data={data} --output_dir={tmp_path}/run --rollout=transformers --max_steps=2"
    copy_of("grpo", tmp_path, source)(f"{flags} --max_completion_length=6 --no-mask_truncated_completions".split())

    for line in metrics(tmp_path / "run"):
        assert line["true_answers"] == 1 and line["reward"] == 0 and line["rollout/logprob_gap"] < 1e-3
    for batch, correction in seen:
        (index,) = [i for i, sample in enumerate(batch.samples) if not sample.logprobs]
        assert batch.samples[index].advantage > 1 and (correction[index][batch.mask[index]] == 1).all()
    assert len(seen) == 2
