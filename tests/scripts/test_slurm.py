"""The launchers and the sidecar under a real SLURM of one node, on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

import evaluate
import prepare_data
from nanoground.training.eval_jobs import SlurmJob
from nanoground.training.eval_queue import EvalQueue
from tests.training.test_background_eval import CHECKSUM_REWARD, TINY, lines_of, stage, talkative_model, until

pytestmark = pytest.mark.slurm
ROOT = Path(__file__).parents[2]

# The two nodes with GPUs are down, so their jobs are accepted and never start. They stand first: SLURM takes any
# name for a lone node called localhost.
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
NodeName=gpu1 NodeAddr=127.0.0.1 Port={ports[2]} CPUs=64 RealMemory=999999 Gres=gpu:8 State=DOWN
NodeName=gpu2 NodeAddr=127.0.0.1 Port={ports[3]} CPUs=64 RealMemory=999999 Gres=gpu:8 State=DOWN
NodeName=localhost NodeAddr=127.0.0.1 CPUs=32 RealMemory=200000 State=UNKNOWN
PartitionName=gpus Nodes=gpu[1-2]
PartitionName=train Nodes=localhost Default=YES
PartitionName=eval Nodes=localhost
"""

# A training step's reward waits until the test allows that step, or a signal has come.
GATE = """
import os, select, signal
from pathlib import Path

HERE = Path(__file__).parent

def gate(completions):
    if "RANK" in os.environ:
        step = 1 + (HERE / "run" / "metrics.jsonl").read_text().count('"loss"')
        signals, wakeup = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wakeup)
        (HERE / f"at-{os.environ['RANK']}").write_text(str(step))
        while step > int((HERE / "allowed").read_text() or 0) and not select.select([signals], [], [], 0.1)[0]:
            pass
    return [0.0] * len(completions)
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=60, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def jobs(*selection):
    return run("squeue", "--noheader", "--format=%i", *selection).split()


def state(job):
    return run("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")


@pytest.fixture(scope="module")
def cluster():
    missing = [name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name)]
    assert not missing and os.geteuid() == 0, "run as root, after: apt-get install munge slurmctld slurmd slurm-client"
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short enough for a socket's name
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
            patch.delenv(name)
        patch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        with ExitStack() as held:
            ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(4)]
        (home / "slurm.conf").write_text(CONFIG.format(home=home, ports=ports))
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (home / "key").write_bytes(os.urandom(64))
        (home / "key").chmod(0o600)
        (home / "spool").mkdir()
        home.chmod(0o755)

        def daemon(*command):
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL))
            stack.callback(process.terminate)

        files = [f"--{name}-file={home / name}" for name in ("key", "pid", "seed")]
        daemon("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        until((home / "munge.socket").exists)
        daemon("slurmctld", "-D")
        daemon("slurmd", "-D", "-N", "localhost")
        until(lambda: "idle" in subprocess.run(["sinfo", "-h"], capture_output=True, text=True, timeout=60).stdout)
        try:
            yield
        finally:
            run("scancel", "--user=root")
            until(lambda: not jobs())


def test_the_launcher_survives_a_cancelled_sidecar_a_requeue_and_its_time_limit(cluster, tmp_path):
    work = tmp_path / 'it\'s 100% a "path"'
    scenes = ["--source", "synthetic", "--num_scenes", "40", "--no-format_hint"]
    prepare_data.main([*scenes, "--output", str(work / "data")])
    (work / "rewards.py").write_text(CHECKSUM_REWARD + GATE)
    out, log, test_rows = work / "run", tmp_path / "job.log", work / "data" / "test.parquet"
    checksum = f"{work}/rewards.py::checksum"

    def train_until(step):
        """Let the steps before `step` through, and wait until both processes stand in it."""
        (work / "allowed").write_text(str(step - 1))
        marks = [work / f"at-{rank}" for rank in (0, 1)]

        def there():
            assert state(job) not in ("FAILED", "COMPLETED"), log.read_text()
            return all(mark.exists() and mark.read_text() == str(step) for mark in marks)

        until(there, pause=0.5)

    run("scontrol", "update", "PartitionName=eval", "State=DOWN")  # sidecars stay pending
    job = run(
        *("sbatch", "--parsable", "--ntasks-per-node=2", "--gpus-per-node=0", "--cpus-per-task=1", f"--output={log}"),
        *(ROOT / "scripts/slurm/grpo.sh", *TINY, talkative_model(work)),
        *("--data", work / "data/grpo.parquet", "--output_dir", out),
        *("--reward", checksum, f"{work}/rewards.py::gate", "--max_steps", 6, "--save_steps", 3),
        *("--save_total_limit", 9, "--eval_data", test_rows, "--eval_steps", 3, "--eval_on_start"),
        *("--eval_mode", "sidecar", "--eval_overlap", "queue", "--eval_sbatch_args=--partition=eval"),
        cwd=work,
        env=os.environ | {"PYTHON": sys.executable, "NANOGROUND_DIR": str(ROOT), "OMP_NUM_THREADS": "1"},
    )

    # The baseline's sidecar is cancelled, and the next one is submitted all the same.
    train_until(1)
    (baseline,) = until(lambda: jobs("--partition=eval"))
    assert "NumTasks=1 " in run("scontrol", "show", "job", baseline)
    run("scancel", baseline)

    def watching_it():
        commands = (process.info["cmdline"] or [""] for process in psutil.process_iter(["cmdline"]))
        return any(command[0] == "sbatch" and str(out) in command[-1] for command in commands)

    until(lambda: not watching_it())
    train_until(4)
    (sidecar,) = until(lambda: jobs("--partition=eval"))
    assert sidecar != baseline and lines_of(out)[0]["eval/failed"] == 1

    # The trainer is requeued. It saves, and the sidecar ends while it is away.
    run("scontrol", "requeuehold", job)
    run("scontrol", "update", "PartitionName=eval", "State=UP")
    until(lambda: state(job) == "PENDING" and not jobs("--partition=eval"), pause=0.5)
    assert state(sidecar) == "COMPLETED", (out / "eval/step-3.log").read_text()
    assert (out / "checkpoint-4").is_dir(), log.read_text()
    assert not list(out.glob("eval/staged/*/weights"))
    run("scontrol", "release", job)

    # Its time limit comes within the launcher's ten minutes: it saves and requeues itself.
    train_until(5)
    run("scontrol", "update", f"JobId={job}", "TimeLimit=10")
    until(lambda: state(job) != "RUNNING", pause=0.5)
    run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    train_until(6)
    (work / "allowed").write_text("6")
    until(lambda: state(job) not in ("RUNNING", "COMPLETING"), pause=0.5)

    assert state(job) == "COMPLETED" and (out / "final").is_dir(), log.read_text()
    assert re.findall(r"resuming from checkpoint-(\d+)", log.read_text()) == ["4", "5"]
    assert json.loads((out / "run.json").read_text())["processes"] == 2
    lines = lines_of(out)
    assert [json.loads(line)["step"] for line in (out / "metrics.jsonl").read_text().splitlines()] == list(range(7))
    scored = {step: line["eval/test/reward"] for step, line in lines.items() if "eval/test/reward" in line}
    # The resumed run has made up for the cancelled evaluation, on the starting weights.
    assert list(scored) == [0, 3, 6] and len(set(scored.values())) == 3
    for step, model in ((0, work / "start"), (3, out / "checkpoint-3")):
        evaluate.main(
            [f"--model={model}", f"--data={test_rows}", f"--output_dir={work}/again-{step}", f"--reward={checksum}"]
            + ["--rollout=transformers", "--max_completion_length=6", "--dataloader_num_workers=0", "--no-reword"]
            + ["--no-native_prompt"]
        )
        assert scored[step] == json.loads((work / f"again-{step}/scores.json").read_text())["test"]["reward"]
    assert not list(out.glob("eval/staged/*"))


@pytest.mark.parametrize(
    "event, outcome",
    [(["scancel", "--signal=USR1"], "PENDING"), (["scancel"], "CANCELLED"), (["scancel", "--signal=HUP"], "FAILED")],
)
def test_only_a_trainer_that_saved_and_was_not_cancelled_is_requeued(cluster, tmp_path, event, outcome):
    trainer = tmp_path / "python"
    trainer.write_text("#!/bin/sh\ntrap 'touch saved; exit 0' TERM USR1\ntouch up\nwhile :; do sleep 0.1; done\n")
    trainer.chmod(0o755)
    job = run(
        *("sbatch", "--parsable", "--ntasks-per-node=1", "--gpus-per-node=0"),
        *(ROOT / "scripts/slurm/sft.sh", "--output_dir=run"),
        cwd=tmp_path,
        env=os.environ | {"PYTHON": str(trainer), "NANOGROUND_DIR": str(ROOT)},
    )
    until((tmp_path / "up").exists)
    run(*event, job)
    assert until(lambda: (now := state(job)) not in ("RUNNING", "COMPLETING") and now, pause=0.2) == outcome
    assert (tmp_path / "saved").exists() == (outcome != "FAILED")
    run("scancel", job)
    until(lambda: not jobs())


def test_jobs_of_an_earlier_attempt_are_cancelled_and_a_refused_job_leaves_its_reason(cluster, tmp_path):
    args = Namespace(output_dir=tmp_path, eval_overlap="skip", eval_max_failures=3, eval_timeout=600)
    earlier = EvalQueue(args, SlurmJob(["true"], "--hold", on_gpu=False, timeout=600))
    stage(earlier, 8)
    (job,) = until(jobs)
    earlier.close()
    time.sleep(0.5)
    assert state(job) == "PENDING"

    queue = EvalQueue(args, SlurmJob(["true"], "--partition=nowhere", on_gpu=False, timeout=600))
    queue.resume(4)
    until(lambda: state(job) == "CANCELLED")
    stage(queue, 6)
    assert until(queue.collect) == {6: {"eval/skipped": 0, "eval/failed": 1}}
    assert "invalid partition" in (tmp_path / "eval/step-6.log").read_text().lower()
    assert not list(tmp_path.glob("eval/staged/*"))


@pytest.mark.parametrize("variables, training", [({"NODES": "2"}, 16), ({"GPUS_PER_NODE": "1"}, 1)])
def test_the_recipe_asks_for_no_gpu_beyond_those_that_train(cluster, tmp_path, variables, training):
    run(
        ROOT / "scripts/recipe.sh",
        "--slurm",
        "out",
        cwd=tmp_path,
        env=os.environ | variables | {"SBATCH_PARTITION": "gpus"},
    )
    asked = {}
    try:
        for job in sorted(jobs(), key=int):
            fields = run("scontrol", "show", "job", job)
            each, nodes = re.search(r"TresPerNode=\S*gpu:(\d+)", fields), re.search(r"NumNodes=(\d+)", fields)
            asked[job] = int(each[1]) * int(nodes[1]) if each else 0
            assert len(asked) == 1 or "Dependency=afterok" in fields  # so they never run side by side
    finally:
        run("scancel", *jobs())
    until(lambda: not jobs())
    assert list(asked.values()) == [0, training, training, 1, 1]
