"""Evaluation beside training: the queue with small stand-in models, then the real trainer and worker."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import evaluate
import grpo
import prepare_data
import sft
from nanoground.errors import UserError
from nanoground.model.saving import save_model
from nanoground.parser import check_flags
from nanoground.training.eval_jobs import SlurmJob, Worker, evaluate_flags, worker_devices
from nanoground.training.eval_queue import EvalQueue
from tests.train_helpers import make_policy, perturb

ROOT = Path(__file__).parents[2]
SKIPPED, FAILED = {"eval/skipped": 1, "eval/failed": 0}, {"eval/skipped": 0, "eval/failed": 1}
TINY = (
    *("--rollout", "transformers", "--dataloader_num_workers", "0"),
    *("--prompts_per_step", "2", "--num_generations", "2", "--max_completion_length", "6", "--beta", "0"),
    *("--learning_rate", "1e-2", "--lr_scheduler_type", "constant", "--no-mask_truncated_completions"),
)

# Any change in a model's answers changes this score, so it tells one step's weights from another's.
CHECKSUM_REWARD = """
import zlib

def checksum(completions):
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]
"""


def talkative_model(folder):
    """The flag for a model whose greedy answers vary. As initialised, it only repeats the prompt's last token."""
    policy = make_policy()
    perturb(policy.parameters(), by=0.2)
    save_model(policy, folder / "start")
    return f"--model={folder}/start"


# The real worker loop. Its "weights" name their step and what to do: score, crash, or wait for a file.
STAND_IN = f"""
import json, os, sys, time
sys.path.insert(0, {str(ROOT)!r})
from nanoground.writing import write_json
from nanoground.training.eval_jobs import worker_requests

for weights, folder in worker_requests():
    step, order = json.load(open(weights))
    print("evaluating", step, "in", os.getpid(), "with", json.dumps(dict(os.environ)))
    assert order != "crash", "out of memory"
    while order and not os.path.exists(order):
        time.sleep(0.01)
    write_json(folder / "scores.json", {{"test": {{"reward": step, "intervals": {{}}, "data_hash": "abc"}}}})
"""


def until(condition, pause=0.02):
    for _ in range(int(240 / pause)):
        if result := condition():
            return result
        time.sleep(pause)
    raise AssertionError("it never happened")


def parse(*flags, script=grpo):
    return script.build_parser().parse_args(["--data=rows", "--output_dir=run", *map(str, flags)])


def stage(queue, step, order="", last=False):
    if folder := queue.admit(step, last):
        folder.mkdir(parents=True)
        (folder / "weights").write_text(json.dumps([step, str(order)]))
        queue.add(folder)


def drain(queue):
    results = {}
    until(lambda: results.update(queue.collect()) or not queue.pending())
    return results


def scored(step):
    return {"eval/skipped": 0, "eval/failed": 0, "eval/test/reward": step}


def lines_of(run):
    return {line["step"]: line for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines())}


def log_of(run, step):
    log = run / f"eval/step-{step}.log"
    return until(lambda: log.exists() and log.read_text().endswith("\n") and log.read_text())


def worker_of(run, step):
    return int(log_of(run, step).split()[3])


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def new_queue(tmp_path):
    queues = []

    def make(*flags, runner=None, lasting=True):
        runner = runner or Worker([sys.executable, "-c", STAND_IN], "3", lasting)
        queues.append(EvalQueue(parse("--output_dir", tmp_path, *flags), runner))
        return queues[-1]

    yield make
    for queue in queues:
        queue.close()


@pytest.mark.parametrize("overlap, lasting", [("skip", False), ("queue", True)])
def test_overlap_skips_or_queues_but_never_skips_the_last_step(new_queue, tmp_path, overlap, lasting):
    queue = new_queue("--eval_overlap", overlap, lasting=lasting)
    stage(queue, 1, tmp_path / "go")
    stage(queue, 2)
    stage(queue, 3, last=True)
    assert queue.collect() == ({2: SKIPPED} if overlap == "skip" else {})
    steps = {1, 3} if overlap == "skip" else {1, 2, 3}
    assert queue.pending() == steps and len(list(tmp_path.glob("eval/staged/*"))) == len(steps)
    (tmp_path / "go").touch()
    assert drain(queue) == {step: scored(step) for step in steps}
    assert not list(tmp_path.glob("eval/staged/*")) and (tmp_path / "eval/step-3/scores.json").exists()
    assert (worker_of(tmp_path, 1) == worker_of(tmp_path, 3)) == lasting
    queue.close()
    until(lambda: gone(worker_of(tmp_path, 1)) and gone(worker_of(tmp_path, 3)))


def test_only_failures_in_a_row_turn_evaluation_off(new_queue, tmp_path, capsys):
    queue = new_queue("--eval_overlap=queue", "--eval_max_failures=2")
    for step, order in enumerate(["crash", "", "crash", "crash", ""], 1):
        stage(queue, step, order)
    assert drain(queue) == {1: FAILED, 2: scored(2), 3: FAILED, 4: FAILED, 5: SKIPPED}
    assert capsys.readouterr().err.count("evaluation is off") == 1
    stage(queue, 6)
    stage(queue, 7, last=True)
    assert drain(queue) == {6: SKIPPED, 7: scored(7)}
    assert "out of memory" in log_of(tmp_path, 3) and "out of memory" not in log_of(tmp_path, 2)
    assert not list(tmp_path.glob("eval/staged/*"))


def test_a_command_that_cannot_start_is_a_failure(new_queue, tmp_path):
    queue = new_queue(runner=Worker([str(tmp_path / "missing")], "", lasting=False))
    stage(queue, 1)
    assert queue.collect() == {1: FAILED}


def test_a_hanging_sbatch_holds_nothing_up_and_times_out(new_queue, tmp_path, monkeypatch):
    for name in ("sbatch", "scancel"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho $$ "$@" > "$0.called"\nexec sleep {600 * (name == "sbatch")}\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def call(name):
        return until(lambda: (file := tmp_path / f"{name}.called").exists() and file.read_text().split())

    queue = new_queue(runner=SlurmJob(["true"], "--mem=1G", on_gpu=True, timeout=600))
    stage(queue, 1)
    pid, *words = call("sbatch")
    assert {"--gpus=1", "--mem=1G"} <= set(words) and "--mem=64G" not in words
    assert queue.collect() == {} and not gone(int(pid))
    queue.deadline = 0
    assert queue.collect() == {1: FAILED}
    until(lambda: gone(int(pid)))
    assert call("scancel")[1].replace("--name", "--job-name") in words


def test_a_resumed_run_collects_repeats_or_voids_what_was_out(new_queue, tmp_path):
    earlier = new_queue("--eval_overlap=queue")
    stage(earlier, 2, tmp_path / "go")
    stage(earlier, 4)
    stage(earlier, 6)
    (tmp_path / "go").touch()
    until(lambda: list(tmp_path.glob("eval/staged/2-*/scores/scores.json")))
    earlier.close()
    # Step 6's scores belong to weights that the resumed run never had. Step 3's folder is no trainer's: a job that
    # outlived an older attempt made it. Step 1 was killed while it was staged.
    (void,) = tmp_path.glob("eval/staged/6-*")
    for folder in (void / "scores", tmp_path / "eval/staged/3-old/scores", tmp_path / "eval/step-5"):
        folder.mkdir(parents=True)
        (folder / "scores.json").write_text('{"test": {"reward": -1}}')
    (tmp_path / "eval/staged/1-cut/weights").mkdir(parents=True)

    queue = new_queue()
    queue.resume(4)
    assert list(tmp_path.glob("eval/staged/2-*/scores/scores.json"))  # until they are collected, a kill loses nothing
    assert queue.admit(4, required=False) is None
    assert drain(queue) == {2: scored(2), 4: scored(4)}
    assert log_of(tmp_path, 2).count("evaluating") == 1
    assert {path.name for path in tmp_path.glob("eval/step-*/")} == {"step-2", "step-4"}
    assert not list(tmp_path.glob("eval/staged/*"))


def test_scores_on_other_rows_are_never_taken(new_queue, tmp_path, capsys):
    earlier = new_queue()
    stage(earlier, 2)
    until(lambda: list(tmp_path.glob("eval/staged/2-*/scores/scores.json")))
    earlier.close()

    queue = new_queue()
    queue.eval_hash = "of other rows"
    queue.resume(2)
    assert drain(queue) == {2: scored(2)} and log_of(tmp_path, 2).count("evaluating") == 2

    queue.file_hashes = {"test": "as the run began"}
    stage(queue, 3)
    assert drain(queue) == {3: FAILED} and "test was changed during the run" in capsys.readouterr().err


def test_the_worker_inherits_no_job_settings_and_ends_with_a_killed_trainer(tmp_path):
    trainer = f"""
import sys, time
from pathlib import Path
from nanoground.training.eval_jobs import Worker
worker = Worker([sys.executable, "-c", {STAND_IN!r}], "3", lasting=True)
worker.start(Path(sys.argv[1]), Path(sys.argv[1]) / "eval/step-1.log")
time.sleep(600)
"""
    (tmp_path / "eval").mkdir()
    (tmp_path / "weights").write_text(json.dumps([1, str(tmp_path / "never")]))
    own = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_PORT", "ACCELERATE_USE_CPU", "SLURM_NTASKS", "SBATCH_GPUS")
    kept = {"SLURM_CONF": "conf", "JUDGE_API_KEY": "key"}
    variables = {"CUDA_VISIBLE_DEVICES": "0"} | dict.fromkeys(own, "2") | kept
    with subprocess.Popen([sys.executable, "-c", trainer, tmp_path], cwd=ROOT, env=variables) as process:
        try:
            seen = json.loads(log_of(tmp_path, 1).partition(" with ")[2])
        finally:
            process.kill()
    assert not seen.keys() & set(own) and (kept | {"CUDA_VISIBLE_DEVICES": "3"}).items() <= seen.items()
    until(lambda: gone(worker_of(tmp_path, 1)))


def test_evaluate_gets_the_runs_flags():
    args = parse(
        *("--eval_data", "a b.jsonl", "c.parquet", "--reward", "my file.py::f:2", "tag_format", "--think_tag="),
        *("--system_prompt=-be 'brief'", "--no-image_splitting", "--box_format=pixels", "--max_image_tokens=99"),
        *("--max_completion_length=7", "--max_prompt_length=50", "--judge_model=m", "--rollout=vllm-server"),
    )
    job = evaluate.build_parser().parse_args([*evaluate_flags(args, 7), "--worker"])
    differing = {name for name in vars(job).keys() & vars(args).keys() if getattr(job, name) != getattr(args, name)}
    assert differing == {"model", "data", "output_dir", "rollout"}
    assert job.rollout == "auto" and job.data == [Path("a b.jsonl").absolute(), Path("c.parquet").absolute()]
    assert "--reward format:0.1 auto_ciou_f1:1.0" in " ".join(evaluate_flags(parse(), 7))
    assert evaluate.build_parser().parse_args([*evaluate_flags(parse(script=sft), 7), "--worker"]).reward is None


def test_a_reserved_device_is_one_that_does_not_train(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert worker_devices(parse("--eval_mode=reserved"), gpus=3) == "6"
    assert worker_devices(parse("--eval_mode=reserved", "--eval_devices=cpu"), gpus=3) == ""
    assert worker_devices(parse("--eval_mode=reserved"), gpus=0) == ""
    with pytest.raises(UserError, match="GPU 5 trains"):
        worker_devices(parse("--eval_mode=reserved", "--eval_devices=6,5"), gpus=3)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    assert worker_devices(parse("--eval_mode=sidecar"), gpus=3) == "4"
    with pytest.raises(UserError, match="fewer processes"):
        worker_devices(parse("--eval_mode=reserved"), gpus=3)


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--eval_mode=sidecar"], "needs --eval_data"),
        (["--eval_overlap=queue"], "--eval_overlap and .* needs"),
        (["--eval_devices=7"], "--eval_devices needs"),
        (["--eval_data=x", "--eval_mode=reserved", "--eval_sbatch_args=-p short"], "is for --eval_mode sidecar"),
    ],
)
def test_flags_that_would_be_ignored_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        check_flags(parse(*flags))


@pytest.mark.parametrize("flag", ["--eval_devices=cuda:1", "--eval_sbatch_args=--comment='open"])
def test_malformed_values_are_refused(flag):
    with pytest.raises(SystemExit):
        parse(flag)


@pytest.mark.slow
def test_every_mode_gives_each_step_the_scores_of_sync(tmp_path, monkeypatch):
    from nanoground.training import validation

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    data = tmp_path / "data"
    scenes = ["--source", "synthetic", "--num_scenes", "40", "--shares", "60", "20", "20", "--no-format_hint"]
    prepare_data.main([*scenes, "--output", str(data)])
    (tmp_path / "sums.py").write_text(CHECKSUM_REWARD)
    start = talkative_model(tmp_path)

    def train(name, *flags):
        grpo.main(
            [*TINY, start, f"--data={data}/grpo.parquet", f"--output_dir={tmp_path / name}", "--max_steps=3"]
            + [f"--eval_data={data}/test.parquet", "--eval_steps=1", "--eval_on_start", "--system_prompt=Be brief."]
            + ["--reward", f"{tmp_path}/sums.py::checksum:2", "format", "--lora_rank=4", "--save_steps=0", *flags]
        )
        lines = lines_of(tmp_path / name)
        return {step: {k: v for k, v in line.items() if k.startswith("eval/test/")} for step, line in lines.items()}

    expected = train("sync")
    assert len({line["eval/test/reward"] for line in expected.values()}) == 4
    assert train("reserved", "--eval_mode=reserved", "--eval_overlap=queue") == expected
    assert not list(tmp_path.glob("reserved/eval/staged/*"))

    # A signal ends the wait for the last evaluation. The resumed run, with no step left to train, finishes it.
    submit = validation.Validation.evaluate

    def submit_then_stop(self, step):
        if step == 0:  # a baseline whose weights do not fit on the disk
            with monkeypatch.context() as patch:
                patch.setattr(
                    "nanoground.training.validation.save_model", lambda *_, **__: Path("/dev/full").write_text("0")
                )
                return submit(self, step)
        if step == 3:
            signal.raise_signal(signal.SIGUSR1)
            return submit(self, step)
        return {}

    with monkeypatch.context() as patch:
        patch.setattr(validation.Validation, "evaluate", submit_then_stop)
        assert not any(train("sidecar", "--eval_mode=sidecar").values())
    assert not (tmp_path / "sidecar/final").exists() and lines_of(tmp_path / "sidecar")[0]["eval/failed"] == 1
    assert train("sidecar", "--eval_mode=sidecar", "--resume")[3] == expected[3]
    assert (tmp_path / "sidecar/final").exists() and not list(tmp_path.glob("sidecar/eval/staged/*"))
