"""The shell scripts: what they call, read by the real parsers; and the two examples on a tiny model."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from PIL import Image

import evaluate
import grpo
import prepare_data
import prepare_evals
import sft
from nanoground.errors import UserError
from nanoground.parser import check_flags
from scripts import ready, recipe_check

ROOT = Path(__file__).parents[2]
AWKWARD = 'it\'s a "path" $HOME *'

# Stands in for python, sbatch and vllm. It records the call, and leaves the file that marks a stage as done.
RECORDER = f"""#!{sys.executable} -S
import json, os, sys
from pathlib import Path

words = sys.argv[1:]
with open(os.environ["CALLS"], "a+") as calls:
    print(json.dumps([os.environ.get("VLLM_SERVER_DEV_MODE"), *words]), file=calls)
    calls.seek(0)
    print(f"{{len(calls.readlines())}};cluster")
for flag, marks in ("--output", ["summary.json", "a b.jsonl"]), ("--output_dir", ["final", "scores.json"]):
    if flag in words and "--parsable" not in words:
        folder = Path(words[words.index(flag) + 1])
        for mark in ["half"] if "KILLED" in os.environ else marks:
            (folder / mark if mark == "final" else folder).mkdir(parents=True, exist_ok=True)
            (folder / mark).touch()
sys.exit("KILLED" in os.environ)
"""


@pytest.fixture
def calls_of(tmp_path):
    for name in ("python", "sbatch", "vllm"):
        (tmp_path / name).write_text(RECORDER)
        (tmp_path / name).chmod(0o755)

    def run(script, *words, status=0, **variables):
        (calls := tmp_path / "calls").write_text("")
        variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CALLS": calls}
        command = [ROOT / "scripts" / script, *words]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return [json.loads(line) for line in calls.read_text().splitlines()]

    return run


def parsed(call):
    """The name of the script that a call runs, and its flags as that script reads them."""
    at = next(i for i, word in enumerate(call[1:], 1) if word.endswith((".py", ".sh")))
    assert Path(call[at]).is_file()
    name, flags = Path(call[at]).stem, call[at + 1 :]
    if name == "recipe_check":
        return name, flags
    if name.startswith("prepare"):
        return name, {"prepare_data": prepare_data, "prepare_evals": prepare_evals}[name].parse_args(flags)
    args = {"sft": sft, "grpo": grpo, "evaluate": evaluate}[name].build_parser().parse_args(flags)
    check_flags(args)
    return name, args


@pytest.mark.slow
def test_shellcheck():
    done = subprocess.run(
        ["shellcheck", ".ci/run", *ROOT.glob("scripts/**/*.sh")], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    "script", ["recipe.sh", "finetune.sh", "vllm_serve.sh", "geometry3k.sh", "clevr_counting.sh", "slurm/data.sh"]
)
def test_without_arguments_nothing_runs(calls_of, script):
    assert calls_of(script, status=2) == calls_of(script, "--help", status=2) == []


def test_a_run_that_is_already_finished_is_not_requeued(calls_of, tmp_path):
    """Its run.json is newer than final/ if it was once made longer, and failed before the next checkpoint."""
    (tmp_path / "run/final").mkdir(parents=True)
    for age, name in enumerate(("final/state.json", "run.json")):
        (tmp_path / "run" / name).touch()
        os.utime(tmp_path / "run" / name, (age, age))
    for name in ("srun", "scontrol", "squeue"):
        (tmp_path / name).symlink_to(shutil.which("true"))
    calls_of("slurm/train.sh", "sft", "--output_dir", "run", status=0, SLURM_JOB_ID="1", SLURM_JOB_NODELIST="a")


def test_the_server_listens_on_loopback_unless_told_otherwise(calls_of):
    ((dev_mode, *words),) = calls_of("vllm_serve.sh", AWKWARD, "--port", "8001")
    assert dev_mode == "1" and words[:4] == ["serve", AWKWARD, "--host", "127.0.0.1"]
    assert words[-2:] == ["--port", "8001"]


def test_smolvlm_is_scored_alike_before_and_after_and_its_run_continues(calls_of, tmp_path):
    out = tmp_path / AWKWARD
    _, trained, before, after = (args for _, args in map(parsed, calls_of("smolvlm_counting.sh", out, "--seed", "3")))
    assert (trained.model, trained.max_image_tokens, trained.seed) == (before.model, before.max_image_tokens, 3)
    assert (after.model, after.baseline) == (str(out / "run/final"), before.output_dir)
    assert before.data == after.data != [Path(trained.data)] and before.reward == after.reward == trained.reward
    assert calls_of("smolvlm_counting.sh", out) == []


def test_the_recipe_chains_its_stages_and_continues_where_it_was(calls_of, tmp_path):
    out = tmp_path / AWKWARD
    check, *calls = calls_of("recipe.sh", out, "--seed", "3", MODEL=AWKWARD, COCO_IMAGES=AWKWARD)
    assert parsed(check) == ("recipe_check", ["--model", AWKWARD, "--seed", "3"])
    names, (every, first, data, tuned, rewarded, before, after) = zip(*map(parsed, calls))
    assert names == ("prepare_evals", "prepare_evals", "prepare_data", "sft", "grpo", "evaluate", "evaluate")
    assert every.images == Path(AWKWARD) and first.first_expression and not every.first_expression
    assert list(map(Path, data.exclude)) == [every.output / "a b.jsonl"]
    assert (tuned.model, Path(tuned.data), tuned.seed) == (AWKWARD, data.output / "sft.parquet", 3)
    assert data.val_share and Path(tuned.eval_data[0]) == Path(rewarded.eval_data[0]) == data.output / "val.parquet"
    assert Path(rewarded.eval_data[2]) == first.output / "refcoco+_val.jsonl" and tuned.resume and rewarded.resume
    assert rewarded.model == before.model == f"{tuned.output_dir}/best"
    assert after.model == f"{rewarded.output_dir}/best" and after.baseline == before.output_dir
    assert len(after.data) == 9
    assert [parsed(call)[0] for call in calls_of("recipe.sh", out)] == ["sft", "grpo"]


def test_a_failed_gpu_check_stops_the_recipe_before_any_download(calls_of):
    (check,) = calls_of("recipe.sh", "out", status=1, KILLED="1")
    assert parsed(check)[0] == "recipe_check"
    assert calls_of("recipe.sh", "out", GPU_CHECK="0")[0][1].endswith("prepare_evals.py")


@pytest.mark.parametrize(
    "mebibytes, flags, refusal",
    [
        ([], [], "sees none"),
        ([], ["--lora_rank", "16"], "sees none"),
        ([24564], [], "about 73 GB on each GPU, and the card has 26 GB"),
        ([81559, 49140], ["--seed", "3"], "the card has 52 GB"),
        ([81559] * 8, [], None),
        ([24564], ["--lora_rank", "16", "--gradient_checkpointing"], None),
        ([40960] * 8, ["--fsdp"], None),
        ([24564], ["--model", "LiquidAI/LFM2.5-VL-450M"], None),
    ],
)
def test_which_gpus_the_recipe_refuses(monkeypatch, capsys, mebibytes, flags, refusal):
    gpus = [SimpleNamespace(name="card", total_memory=size * 2**20) for size in mebibytes]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    if refusal:
        with pytest.raises(UserError, match=refusal):
            recipe_check.main(flags)
    else:
        recipe_check.main(flags)
        assert capsys.readouterr().out.startswith("card has")


# Stands in for python in the quick start. Every script warns; the one named in FAILS fails, and SLEEPS never ends.
QUICK_START_PYTHON = """#!/bin/bash
case "$*" in
  -c*) echo 5 ;;
  */ready.py*) ;;
  */summary.py*) echo "the table" ;;
  *"$SLEEPS"*) echo $$ > sleeper; exec sleep 600 ;;
  *"$FAILS"*)
    until [ "$SLEEPS" = nothing ] || [ -s sleeper ]; do sleep 0.01; done
    echo "error: the cause" >&2
    exit 1 ;;
  *) mkdir -p out/data; touch out/data/summary.json; echo "a score"; echo "warning: about ${*: -1}" >&2 ;;
esac
"""


@pytest.fixture
def quick_start(tmp_path):
    (tmp_path / "python").write_text(QUICK_START_PYTHON)
    (tmp_path / "python").chmod(0o755)

    def run(fails="nothing", sleeps="nothing"):
        variables = {"PATH": os.environ["PATH"], "PYTHON": tmp_path / "python", "FAILS": fails, "SLEEPS": sleeps}
        command = [ROOT / "scripts/quickstart.sh", "out"]
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run


def test_the_quick_start_names_its_logs_and_shows_warnings_but_not_the_untrained_models(quick_start, tmp_path):
    done = quick_start()
    logs = list(tmp_path.glob("out/logs/*.log"))
    assert done.returncode == 0 and done.stdout.endswith("the table\n") and "a score" not in done.stdout
    assert len(logs) == 7 and all(log.name in done.stdout and "a score" in log.read_text() for log in logs)
    assert "warning: about out/data" in done.stderr and "eval-start" not in done.stderr


@pytest.mark.parametrize("fails, log", [("grpo.py", "grpo.log"), ("eval-vote", "eval-vote.log")])
def test_the_quick_start_shows_the_error_of_a_stage_that_fails(quick_start, fails, log):
    done = quick_start(fails)
    assert done.returncode == 1 and "the table" not in done.stdout
    assert done.stderr.endswith(f"out/logs/{log}:\nerror: the cause\n")


def test_a_quick_start_that_fails_leaves_no_evaluation_running(quick_start, tmp_path):
    assert quick_start(fails="sft.py", sleeps="eval-start").returncode == 1
    with suppress(psutil.NoSuchProcess):
        sleeper = psutil.Process(int((tmp_path / "sleeper").read_text()))
        sleeper.wait(timeout=60)


def test_under_slurm_each_stage_depends_on_the_one_before(calls_of):
    calls = calls_of("recipe.sh", "--slurm", AWKWARD, NODES="2")
    assert calls[0][-2:] == [str(ROOT / "scripts/slurm/data.sh"), f"{AWKWARD}/data"]
    assert all(f"--dependency=afterok:{job}" in call for job, call in enumerate(calls[1:], 1))
    assert ["--nodes=2" in call for call in calls] == [False, True, True, False, False]
    assert [parsed(call)[0] for call in calls[1:]] == ["sft", "grpo", "evaluate", "evaluate"]
    assert parsed(calls[2])[1].eval_mode == "sync"  # on the GPUs that train


def test_without_a_box_flag_the_recipe_writes_three_decimals(calls_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where the files lie that prepare_data.py's parser looks for

    def decimals(*words):
        return next(args.box_decimals for name, args in map(parsed, calls_of("recipe.sh", *words)) if name == "sft")

    assert decimals(AWKWARD) == 3
    assert decimals("pixels", "--box_format=pixels") is None
    assert decimals("two", "--box_decimals", "2") == 2


def test_a_ready_environment_is_used_and_nothing_is_installed(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    command = ["bash", "-ec", 'source scripts/venv.sh; install more no-such-package; echo "$PYTHON"']
    done = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | {"PYTHON": sys.executable, "OWN_VENV": ""},
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == sys.executable and not (tmp_path / ".venv").exists()


@pytest.fixture
def set_up_venv(tmp_path):
    """Sources venv.sh in a checkout that requires no package, with a Python that may lack ensurepip."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "requirements.txt").touch()
    (tmp_path / "debian").mkdir()
    (tmp_path / "debian/ensurepip.py").write_text("raise ImportError")

    def run(has_ensurepip):
        variables = {"PYTHON": sys.executable, "OWN_VENV": "1", "PYTHONPATH": "" if has_ensurepip else "debian"}
        command = ["bash", "-euc", 'source scripts/venv.sh; "$PYTHON" -m pip --version']
        return subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("left_behind", ["no pip", "a link to an interpreter that is gone"])
def test_a_python_that_cannot_make_a_venv_says_what_to_install_and_a_half_made_one_is_repaired(
    set_up_venv, tmp_path, left_behind
):
    venv = tmp_path / ".venv"
    advice = f"apt install python3.{sys.version_info.minor}-venv"
    refused = set_up_venv(has_ensurepip=False)
    assert refused.returncode == 1 and advice in refused.stderr and not venv.exists()

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (venv / "bin/activate").unlink()
    (venv / "mine").touch()
    if left_behind != "no pip":
        (venv / "bin/python").unlink()
        (venv / "bin/python").symlink_to(tmp_path / "gone")
    assert advice in set_up_venv(has_ensurepip=False).stderr
    repaired = set_up_venv(has_ensurepip=True)
    assert repaired.returncode == 0 and str(venv) in repaired.stdout, repaired.stderr
    assert (venv / "bin/activate").exists() and (venv / "mine").exists()


@pytest.mark.parametrize("version, accepted", [("2.11.0+cu128", True), ("2.14.0a0+git1234", True), ("2.10.0", False)])
def test_which_torch_is_ready(monkeypatch, version, accepted):
    real = ready.metadata.version
    monkeypatch.setattr(ready.metadata, "version", lambda name: version if name == "torch" else real(name))
    assert ready.ready([]) == accepted and not ready.ready(["no_such_module"])


def test_a_requeued_data_job_removes_only_its_own_unfinished_folder(calls_of, tmp_path):
    (tmp_path / "data/mgrounding").mkdir(parents=True)
    (tmp_path / "data/mgrounding/mine").touch()
    calls_of("slurm/data.sh", "data", status=1, KILLED="1")
    assert (tmp_path / "data/refcoco/half").exists()
    assert len(calls_of("slurm/data.sh", "data")) == 3
    assert not (tmp_path / "data/refcoco/half").exists() and (tmp_path / "data/mgrounding/mine").exists()


@pytest.mark.slow
def test_accelerate_reads_the_configs():
    from accelerate.commands.config.config_args import load_config_from_file

    configs = [load_config_from_file(str(path)) for path in sorted(ROOT.glob("scripts/accelerate/*.yaml"))]
    assert [(one.num_machines, one.num_processes, one.distributed_type) for one in configs] == [
        (1, 8, "MULTI_GPU"),
        (2, 16, "MULTI_GPU"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "script, reward, flags",
    [
        ("geometry3k.sh", "math", {"num_generations": 5, "beta": 0.01, "fsdp": True}),
        ("clevr_counting.sh", "exact_match", {"load_in_4bit": True, "lora_rank": 16}),
    ],
)
def test_the_examples_train_a_tiny_model(tmp_path, script, reward, flags):
    import pyarrow as pa
    import pyarrow.parquet as pq

    source, out = tmp_path / "it's the data", tmp_path / AWKWARD
    source.mkdir()
    for split, numbers in (("train", range(20)), ("test", range(20, 22))):
        rows = []
        for i in numbers:
            Image.effect_noise((56, 56), 50 + i).save(tmp_path / "photo.png")
            image = {"bytes": (tmp_path / "photo.png").read_bytes(), "path": None}
            rows.append({"images": [image], "problem": "<image>How many?", "answer": str(i)})
        pq.write_table(pa.Table.from_pylist(rows), source / f"{split}-00000-of-00001.parquet")
    variables = {"PYTHON": sys.executable, "MODEL": "random:qwen2.5-vl-tiny", "DATA": source, "OMP_NUM_THREADS": "1"}
    small = ["--max_steps=1", "--prompts_per_step=1", "--max_completion_length=4", "--no-mask_truncated_completions"]
    command = [ROOT / "scripts" / script, out, *small, "--rollout=transformers", "--dataloader_num_workers=0"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    line = json.loads((out / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert line["step"] == 1 and {"reward/tag_format", f"reward/{reward}", f"eval/test/reward/{reward}"} <= line.keys()
    used = json.loads((out / "run/run.json").read_text())["flags"]
    assert flags.items() <= used.items() and Path(used["eval_data"][0]).stem == "val"
    assert "<answer>" in json.loads((out / "run/final/nanoground.json").read_text())["system_prompt"]
