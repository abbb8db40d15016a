"""Where a background evaluation runs: in a SLURM job, or in a worker process. No call here waits for one.

An evaluation is a folder. The trainer puts weights/ there, and evaluate.py adds scores/.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any

from nanoground.errors import UserError, warn
from nanoground.flags import add_model_flags, add_rollout_flags
from nanoground.parser import Args, Parser, as_words
from nanoground.rewards.weighted import add_reward_flags
from nanoground.utils import STAGES

WEIGHTS, SCORES = "weights", "scores"

# With these, evaluate.py would try to join the trainer's process group, and sbatch would copy its allocation.
TRAINERS_OWN = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_"),
    *("MASTER_", "TORCHELASTIC_", "ACCELERATE_", "PMI_", "PMIX_", "OMPI_COMM_", "MV2_COMM_"),
    *("SLURM_", "SLURMD_", "SRUN_", "SBATCH_"),
)
CLUSTERS_OWN = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS")


def environment() -> dict[str, str]:
    kept = (name for name in os.environ if name in CLUSTERS_OWN or not name.startswith(TRAINERS_OWN))
    return {name: os.environ[name] for name in kept} | {"PYTHONUNBUFFERED": "1"}  # a killed job's log is complete


def evaluate_flags(args: Args, default_rewards: Sequence[str] = ()) -> list[str]:
    """The flags with which evaluate.py asks and scores as the run itself would."""
    shared, own = Parser(None), copy(args)
    for add in (add_model_flags, add_rollout_flags, add_reward_flags):
        add(shared)
    own.parser, own.reward = shared, args.reward or list(default_rewards) or None
    if args.rollout.startswith("vllm"):  # the server is the trainer's, and the job's device may not run vLLM
        own.rollout = "auto"
    words = [f"--data={os.path.abspath(path)}" for path in args.eval_data] + ["--no-reword"]
    words += [f"--max_completion_length={args.max_completion_length}", "--multiple_choice=generate", "--no-ask_absent"]
    return words + ["--include_trained"] * args.include_trained + as_words(own, vars(own))


def choose_runner(args: Args, default_rewards: Sequence[str], gpus: int) -> "Runner":
    command = [sys.executable, str(STAGES / "evaluate.py"), *evaluate_flags(args, default_rewards)]
    if args.eval_sbatch_args is not None and not shutil.which("sbatch"):
        raise UserError("--eval_sbatch_args: there is no sbatch on the PATH")
    # An sbatch on the PATH is not enough: many workstations have the client and no cluster.
    on_cluster = (args.eval_sbatch_args is not None or "SLURM_JOB_ID" in os.environ) and shutil.which("sbatch")
    if on_cluster and args.eval_mode == "sidecar" and args.eval_devices is None:
        return SlurmJob(command, args.eval_sbatch_args or "", gpus > 0, args.eval_timeout)
    return Worker(command, worker_devices(args, gpus), lasting=args.eval_mode == "reserved")


def worker_devices(args: Args, gpus: int) -> str:
    """CUDA_VISIBLE_DEVICES for a worker on this node, where the trainer sees `gpus` GPUs and uses the first ones."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = [name.strip() for name in listed.split(",")][:gpus] if listed else [str(i) for i in range(gpus)]
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    training, spare = visible[:processes], visible[processes:]
    chosen = (spare or training)[:1] if args.eval_devices is None else args.eval_devices.split(",")
    if args.eval_mode == "reserved" and (taken := [name for name in chosen if name in training]):
        raise UserError(
            f"--eval_mode reserved needs a device kept out of training, but GPU {taken[0]} trains. "
            "Launch fewer processes than there are GPUs, or name another device with --eval_devices"
        )
    return "" if chosen == ["cpu"] else ",".join(chosen)


class Runner:
    """Runs one evaluation at a time, through a process that lives at least as long as it does."""

    process: subprocess.Popen | None = None
    place: str

    def start(self, folder: Path, log: Path) -> None:
        raise NotImplementedError

    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def release(self) -> None:
        """The scores have come."""
        self.close()

    def abort(self, folder: Path) -> None:
        self.close()

    def close(self) -> None:
        if process := self.process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver is left behind
                process.wait(0.1)
            if process.stdin:
                process.stdin.close()
        self.process = None

    def _spawn(self, command: Sequence[str], log: Path, **options: Any) -> None:
        with open(log, "ab") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True, **options)


class Worker(Runner):
    """`evaluate.py --worker` on this node. A lasting one serves every evaluation, and is started anew if it dies."""

    def __init__(self, command: list[str], devices: str, lasting: bool):
        self.command, self.devices, self.lasting = command, devices, lasting
        self.place = f"a {'lasting' if lasting else 'local'} process on {f'GPU {devices}' if devices else 'the CPU'}"

    def start(self, folder: Path, log: Path) -> None:
        if not self.running():
            self.close()
            variables = environment() | {"CUDA_VISIBLE_DEVICES": self.devices}
            self._spawn([*self.command, "--worker"], log, env=variables, stdin=subprocess.PIPE, bufsize=0)
        assert self.process and self.process.stdin
        self.process.stdin.write(json.dumps([os.getpid(), str(folder), str(log)]).encode() + b"\n")

    def release(self) -> None:
        if not self.lasting:
            self.close()


class SlurmJob(Runner):
    """A job for each evaluation. `sbatch --wait` ends when the job does, however it does, so nothing asks squeue.

    Closing leaves the job to finish, and a resumed run finds its scores.
    """

    place = "SLURM jobs"

    def __init__(self, command: list[str], sbatch_args: str, on_gpu: bool, timeout: float):
        own = shlex.split(sbatch_args)
        defaults = ["--nodes=1", "--ntasks=1", f"--time={int(timeout // 60) + 1}"]
        if on_gpu:  # sbatch refuses two ways of asking for one thing, so a default gives way to any of its kind
            kinds = {"--gpus=1": ("--gres", "--gpus", "-G"), "--cpus-per-task=8": ("--cpus",), "--mem=64G": ("--mem",)}
            defaults += [default for default, kind in kinds.items() if not any(arg.startswith(kind) for arg in own)]
        self.command, self.sbatch_args = command, defaults + own

    def start(self, folder: Path, log: Path) -> None:
        lines = [
            ["rm", "-rf", str(folder / SCORES)],  # SLURM may run the job a second time
            [*self.command, f"--model={folder / WEIGHTS}", f"--output_dir={folder / SCORES}"],
            ["rm", "-rf", str(folder / WEIGHTS)],  # the trainer may be gone
        ]
        (folder / "job.sh").write_text("#!/bin/sh\nset -e\n" + "".join(f"{shlex.join(line)}\n" for line in lines))
        fixed = [f"--job-name={_job_name(folder)}", f"--output={str(log).replace('%', '%%')}", "--open-mode=append"]
        variables = {name: value for name, value in environment().items() if name != "CUDA_VISIBLE_DEVICES"}
        command = ["sbatch", *self.sbatch_args, *fixed, "--wait", str(folder / "job.sh")]
        self._spawn(command, log, env=variables, stdin=subprocess.DEVNULL)

    def abort(self, folder: Path) -> None:
        self.close()
        cancel_job(folder)


def _job_name(folder: Path) -> str:
    return f"nanoground-eval-{folder.name}"  # the folder's name has a random part, so no other job has this one


def cancel_job(folder: Path) -> None:
    """Cancel the SLURM job of this evaluation, if it had one."""
    if (folder / "job.sh").exists():
        (folder / "job.sh").unlink()
        try:
            quiet: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            subprocess.Popen(["scancel", f"--name={_job_name(folder)}"], env=environment(), **quiet)
        except OSError as error:
            warn(f"cannot cancel the SLURM job {_job_name(folder)}: {error}")


# ---- The worker's side


def worker_requests() -> Iterator[tuple[str, Path]]:
    """The weights and the output folder of each evaluation that `Worker.start` names on stdin.

    Output goes to that evaluation's log. An error ends the process, which the trainer sees.
    """
    for number, line in enumerate(sys.stdin):
        trainer, folder, log = json.loads(line)
        if number == 0:
            threading.Thread(target=_end_with, args=[trainer], daemon=True).start()
        with open(log, "ab") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
        yield str(Path(folder) / WEIGHTS), Path(folder) / SCORES


def _end_with(trainer: int) -> None:
    """A trainer that is killed cannot end its worker, which would go on holding a GPU."""
    while os.getppid() == trainer:
        time.sleep(0.5)
    os.killpg(os.getpid(), signal.SIGKILL)
