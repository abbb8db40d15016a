"""Several real processes, and processes that are killed."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest

from nanoground.errors import run_main
from nanoground.training import log, optimization
from nanoground.training.checkpoints import latest_complete
from tests.train_helpers import (
    NOISY,
    arguments,
    finish,
    first_gradient,
    identical,
    launch,
    metrics,
    mixed_rows,
    relative_error,
    rows_file,
    train,
    weights,
)

ONE_STEP = ["--max_steps", 1, "--max_grad_norm", 0, "--prompts_per_step", 5]
FLAT = NOISY.replace("checksum", "flat_without_images")

# name → script, rows, flags. With rows 0 and 3, one process has no image; with row 0 alone, one has nothing.
CASES = {
    "sft": ("sft", range(5), [*ONE_STEP[:4], "--batch_size", 5, "--max_tokens_per_batch", 1]),
    "grpo": (
        "grpo",
        range(5),
        [*ONE_STEP, "--max_tokens_per_batch", 1, "--scale_rewards", "batch", "--gradient_checkpointing"],
    ),
    "lora": ("grpo", [0, 3], [*ONE_STEP, "--lora_rank", 2, "--lora_vision"]),
    "flat": ("grpo", [0, 3], [*ONE_STEP, "--beta", 0, "--reward", f"{FLAT}:100"]),
    "idle": ("grpo", [0], [*ONE_STEP, "--logprob_path", "plain"]),
}


def run_modes(folder, *modes):
    """In each of the two processes: all cases, to pay for one start."""
    for mode in modes:
        with pytest.MonkeyPatch.context() as patch:
            run_cases(folder, mode, patch)


def run_cases(folder, mode, patch):
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor

    real = optimization.sum_gradients

    def sum_gradients(policy):
        assert dist.get_world_size() == 2
        assert all(isinstance(p, DTensor) == (mode != "ddp") for p in policy.parameters())
        real(policy)

    for script in ("sft", "grpo"):
        patch.setattr(f"{script}.sum_gradients", sum_gradients)
    patch.setattr(log, "plot_curves", lambda *_: None)
    extra = {"ddp": [], "fsdp": ["--fsdp"], "offload": ["--fsdp", "--fsdp_offload"]}[mode]
    for name, (script, _, flags) in CASES.items():
        train(script, folder / name / "rows.jsonl", folder / name / mode, *flags, *extra)
    data = folder / "grpo/rows.jsonl"
    flags = [*extra, "--resume", "--eval_data", data, "--lr_scheduler_type", "constant", "--num_iterations", 2]
    for name, steps in (("whole", 3), ("parts", 1), ("parts", 3)):
        train("grpo", data, folder / f"{name}-{mode}", *flags, "--max_steps", steps)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    rows = mixed_rows(folder)
    for name, (script, numbers, flags) in CASES.items():
        (folder / name).mkdir()
        train(script, rows_file(folder / name, [rows[i] for i in numbers]), folder / name / "alone", *flags)
    return folder


@pytest.fixture(scope="module")
def replicated(alone):
    finish(launch(__file__, ["cases", alone, "ddp"], processes=2))


@pytest.fixture(scope="module")
def sharded(alone):
    finish(launch(__file__, ["cases", alone, "fsdp", "offload"], processes=2))


@pytest.mark.parametrize("mode", ["ddp", *(pytest.param(mode, marks=pytest.mark.slow) for mode in ("fsdp", "offload"))])
def test_two_processes_give_one_process_its_gradient_and_resume_exactly(alone, mode, request):
    request.getfixturevalue("replicated" if mode == "ddp" else "sharded")
    for name in CASES:
        error = relative_error(first_gradient(alone / name / mode), first_gradient(alone / name / "alone"))
        print(mode, name, f"{error:.1e}")
        assert error < 1e-4, name
        (two,), (one,) = (metrics(alone / name / each) for each in (mode, "alone"))
        assert [two[key] for key in ("loss", "grad_norm", "tokens")] == pytest.approx(
            [one[key] for key in ("loss", "grad_norm", "tokens")], rel=1e-4, abs=1e-5
        )
    assert identical(weights(alone / f"parts-{mode}/final"), weights(alone / f"whole-{mode}/final"))


def disturb_runs(folder):
    """In one process, which makes the imports for all the trainers that it forks."""
    import grpo  # noqa: F401

    log.plot_curves = lambda *_: None
    for script in ("sft", "grpo"):
        for disturb in (kill_often, interrupt_often):
            (own := folder / script / disturb.__name__).mkdir(parents=True)
            rows_file(own)
            disturb(own, script)


@pytest.fixture(scope="module")
def disturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disturbed")
    return folder, finish(launch(__file__, ["disturb", folder]))


def kill_often(folder, script):
    """Fork a trainer, SIGKILL it at a random moment, and resume it; 20 times. Forking spares each its imports."""
    rng, run, in_a_save = random.Random(0), folder / "killed", 0
    flags = ["--max_steps", 60, "--save_steps", 2, "--save_total_limit", 2, "--resume", "--max_completion_length", 3]

    def start(output):
        if not (pid := os.fork()):
            __import__(script).main(arguments(script, folder / "rows.jsonl", output, *flags))
            os._exit(0)
        return pid

    def written():
        return (run / "metrics.jsonl").stat().st_mtime_ns if (run / "metrics.jsonl").exists() else 0

    def wait_for(condition):
        while not condition():
            assert os.waitpid(pid, os.WNOHANG) == (0, 0), "the run ended before it was killed"
            time.sleep(0.001)

    assert os.waitpid(start(folder / "unbroken"), 0)[1] == 0
    for kill in range(20):
        before, pid = written(), start(run)
        for _ in range(rng.randint(1, 4)):  # the log is written at the start, and after each step
            wait_for(lambda: written() != before)  # noqa: B023
            before = written()
        if kill % 2:
            wait_for(lambda: any(run.glob(".partial-new-*")))
        time.sleep(rng.uniform(0, 0.05))
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        in_a_save += any(run.glob(".partial*"))
    assert os.waitpid(start(run), 0)[1] == 0
    (folder / "kills.json").write_text(json.dumps(in_a_save))


@pytest.mark.slow
@pytest.mark.parametrize("script", ["sft", "grpo"])
def test_twenty_kills_end_bit_identical_to_an_unbroken_run(disturbed, script):
    tmp_path = disturbed[0] / script / "kill_often"
    in_a_save = json.loads((tmp_path / "kills.json").read_text())
    print(f"{in_a_save} of 20 kills came during a save")
    assert in_a_save > 0
    assert identical(weights(tmp_path / "killed/final"), weights(tmp_path / "unbroken/final"))
    killed, unbroken = (
        [(line["step"], line["loss"]) for line in metrics(tmp_path / name)] for name in ("killed", "unbroken")
    )
    assert killed == unbroken and len(killed) == 60


def interrupt_often(folder, script):
    """Send Ctrl-C to a trainer's process group, loader workers included, at a random moment; resume; five times."""

    rng, run = random.Random(0), folder / "interrupted"
    flags = ["--max_steps", 40, "--save_steps", 0, "--resume", "--dataloader_num_workers", 2]
    flags += ["--max_completion_length", 3]

    def start(output):
        if not (pid := os.fork()):
            os.setsid()
            try:
                run_main(lambda: __import__(script).main(arguments(script, folder / "rows.jsonl", output, *flags)))
            except SystemExit as ending:
                os._exit(ending.code if isinstance(ending.code, int) else 1)
            os._exit(0)
        return pid

    def steps():
        return (run / "metrics.jsonl").read_text().count("\n") if (run / "metrics.jsonl").exists() else 0

    def interrupt(times):
        before, pid = steps(), start(run)
        while steps() <= before:
            assert os.waitpid(pid, os.WNOHANG) == (0, 0), "the run ended before it was interrupted"
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.2))
        began = time.monotonic()
        for number in range(times):
            time.sleep(number)
            os.killpg(pid, signal.SIGINT)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        print(f"\nended {time.monotonic() - began:.1f} s after Ctrl-C", flush=True)
        return status

    assert os.waitpid(start(folder / "unbroken"), 0)[1] == 0
    for _ in range(5):
        assert interrupt(1) == 130 and latest_complete(run) == steps()
    with pytest.MonkeyPatch.context() as patch:  # a save that would take an hour
        patch.setattr("nanoground.training.checkpoints.save", lambda *_: time.sleep(3600))
        assert interrupt(2) == -signal.SIGINT
    assert os.waitpid(start(run), 0)[1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("script", ["sft", "grpo"])
def test_ctrl_c_saves_exits_with_130_and_resumes_bit_identical(disturbed, script):
    tmp_path, output = disturbed[0] / script / "interrupt_often", disturbed[1]
    print([line for line in output.splitlines() if "after Ctrl-C" in line])
    assert "Traceback" not in output
    assert identical(weights(tmp_path / "interrupted/final"), weights(tmp_path / "unbroken/final"))


if __name__ == "__main__":
    {"cases": run_modes, "disturb": disturb_runs}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
