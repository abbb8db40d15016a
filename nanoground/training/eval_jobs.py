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
from pathlib import Path
from typing import Any

from nanoground.errors import UserError, warn
from nanoground.flags import add_model_flags, add_rollout_flags
from nanoground.parser import Args, Parser, as_words
from nanoground.rewards.weighted import add_reward_flags
from nanoground.utils import STAGES

WEIGHTS = "weights"
SCORES = "scores"

# Environment variables with these prefixes are not passed on, except those in CLUSTERS_OWN.
# With them, evaluate.py would try to join the trainer's process group, and sbatch would copy its allocation.
TRAINERS_OWN = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_"),
    *("MASTER_", "TORCHELASTIC_", "ACCELERATE_", "PMI_", "PMIX_", "OMPI_COMM_", "MV2_COMM_"),
    *("SLURM_", "SLURMD_", "SRUN_", "SBATCH_"),
)
CLUSTERS_OWN = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS")
# The sbatch options of a job where the trainer has GPUs. sbatch refuses two ways of asking for one thing, so an
# option is left out if the user gives one that begins with any of the prefixes beside it.
GPU_JOB_DEFAULTS = {"--gpus=1": ("--gres", "--gpus", "-G"), "--cpus-per-task=8": ("--cpus",), "--mem=64G": ("--mem",)}


def environment() -> dict[str, str]:
    """Returns the environment for a background evaluation: the trainer's, less its process group and its SLURM job."""
    variables = {}
    for name, value in os.environ.items():
        if name in CLUSTERS_OWN or not name.startswith(TRAINERS_OWN):
            variables[name] = value
    variables["PYTHONUNBUFFERED"] = "1"  # so that a killed job's log is complete
    return variables


def evaluate_flags(args: Args, max_completion_length: int) -> list[str]:
    """Returns the flags with which evaluate.py asks and scores as the run would. A vLLM --rollout becomes `auto`."""
    words = [f"--data={os.path.abspath(path)}" for path in args.eval_data]
    words.append(f"--max_completion_length={max_completion_length}")
    words += ["--no-reword", "--multiple_choice=generate", "--no-ask_absent"]
    if args.include_trained:
        words.append("--include_trained")

    shared_parser = Parser(None)  # of the flags that the trainers and evaluate.py both have
    for add_flags in (add_model_flags, add_rollout_flags, add_reward_flags):
        add_flags(shared_parser)
    # A vLLM server is the trainer's alone, and the job's device may not run vLLM at all.
    shared = args.replace(rollout="auto" if args.rollout.startswith("vllm") else args.rollout)
    shared.parser = shared_parser
    return words + as_words(shared, vars(shared))


def choose_runner(args: Args, max_completion_length: int, gpu_count: int) -> "Runner":
    """Returns what runs background evaluations: SLURM jobs, or else a worker process on this node.

    SLURM is chosen for --eval_mode sidecar on a cluster, unless --eval_devices is given.
    """
    command = [sys.executable, str(STAGES / "evaluate.py"), *evaluate_flags(args, max_completion_length)]
    wants_sbatch = args.eval_sbatch_args is not None
    if wants_sbatch and not shutil.which("sbatch"):
        raise UserError("--eval_sbatch_args: there is no sbatch on the PATH")
    # An sbatch on the PATH is not enough: many workstations have the client and no cluster.
    on_cluster = (wants_sbatch or "SLURM_JOB_ID" in os.environ) and shutil.which("sbatch")
    if on_cluster and args.eval_mode == "sidecar" and args.eval_devices is None:
        return SlurmJob(command, args.eval_sbatch_args or "", gpu_count > 0, args.eval_timeout)
    return Worker(command, worker_devices(args, gpu_count), lasting=args.eval_mode == "reserved")


def worker_devices(args: Args, gpus: int) -> str:
    """Returns CUDA_VISIBLE_DEVICES for a local worker: --eval_devices, or else the first GPU that does not train.

    The trainer sees `gpus` GPUs, and its processes use the first ones. If all of them train, the worker shares the
    first, which --eval_mode reserved refuses. An empty result means the CPU.
    """
    visible = [str(number) for number in range(gpus)]
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        visible = [name.strip() for name in listed.split(",")][:gpus]
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    training = visible[:processes]
    spare = visible[processes:]
    chosen = (spare or training)[:1] if args.eval_devices is None else args.eval_devices.split(",")
    taken = [name for name in chosen if name in training]
    if args.eval_mode == "reserved" and taken:
        raise UserError(
            f"--eval_mode reserved needs a device kept out of training, but GPU {taken[0]} trains. "
            "Launch fewer processes than there are GPUs, or name another device with --eval_devices"
        )
    return "" if chosen == ["cpu"] else ",".join(chosen)


class Runner:
    """Runs one evaluation at a time, through a child process that lives at least until that evaluation ends."""

    process: subprocess.Popen | None = None
    place: str  # where evaluations run, in words for a message

    def start(self, folder: Path, log: Path) -> None:
        """Begins to evaluate the weights that are staged in `folder`, with its output going to `log`."""
        raise NotImplementedError

    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def release(self) -> None:
        """Ends the process after an evaluation has delivered its scores, unless the process serves later ones too."""
        self.close()

    def abort(self, folder: Path) -> None:
        """Ends an evaluation that has failed or timed out."""
        self.close()

    def close(self) -> None:
        """Kills the process and its children, if there is one."""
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
    """Runs `evaluate.py --worker` on this node. With `lasting`, one process serves all evaluations, unless it dies."""

    def __init__(self, command: list[str], devices: str, lasting: bool):
        self.command = command
        self.devices = devices
        self.lasting = lasting
        kind = "lasting" if lasting else "local"
        device = f"GPU {devices}" if devices else "the CPU"
        self.place = f"a {kind} process on {device}"

    def start(self, folder: Path, log: Path) -> None:
        if not self.running():
            self.close()
            variables = environment() | {"CUDA_VISIBLE_DEVICES": self.devices}
            self._spawn([*self.command, "--worker"], log, env=variables, stdin=subprocess.PIPE, bufsize=0)
        assert self.process and self.process.stdin
        request = json.dumps([os.getpid(), str(folder), str(log)])
        self.process.stdin.write(request.encode() + b"\n")

    def release(self) -> None:
        if not self.lasting:
            self.close()


class SlurmJob(Runner):
    """Submits a SLURM job for each evaluation.

    `sbatch --wait` ends when the job does, however it does, so nothing has to ask squeue.
    Closing leaves the job to finish, and a resumed run finds its scores.
    """

    place = "SLURM jobs"

    def __init__(self, command: list[str], sbatch_args: str, on_gpu: bool, timeout: float):
        given = shlex.split(sbatch_args)
        defaults = ["--nodes=1", "--ntasks=1", f"--time={int(timeout // 60) + 1}"]
        if on_gpu:
            for default, prefixes in GPU_JOB_DEFAULTS.items():
                if not any(word.startswith(prefixes) for word in given):
                    defaults.append(default)
        self.command = command
        self.sbatch_args = defaults + given

    def start(self, folder: Path, log: Path) -> None:
        lines = [
            ["rm", "-rf", str(folder / SCORES)],  # SLURM may run the job a second time
            [*self.command, f"--model={folder / WEIGHTS}", f"--output_dir={folder / SCORES}"],
            ["rm", "-rf", str(folder / WEIGHTS)],  # the trainer may be gone
        ]
        script = ["#!/bin/sh", "set -e", *map(shlex.join, lines)]
        (folder / "job.sh").write_text("\n".join(script) + "\n")
        log_pattern = str(log).replace("%", "%%")
        fixed = [f"--job-name={_job_name(folder)}", f"--output={log_pattern}", "--open-mode=append"]
        variables = environment()
        variables.pop("CUDA_VISIBLE_DEVICES", None)
        command = ["sbatch", *self.sbatch_args, *fixed, "--wait", str(folder / "job.sh")]
        self._spawn(command, log, env=variables, stdin=subprocess.DEVNULL)

    def abort(self, folder: Path) -> None:
        self.close()
        cancel_job(folder)


def _job_name(folder: Path) -> str:
    return f"nanoground-eval-{folder.name}"  # the folder's name has a random part, so no other job has this one


def cancel_job(folder: Path) -> None:
    """Cancels the SLURM job of this evaluation, if it had one."""
    if (folder / "job.sh").exists():
        (folder / "job.sh").unlink()
        try:
            quiet: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            subprocess.Popen(["scancel", f"--name={_job_name(folder)}"], env=environment(), **quiet)
        except OSError as error:
            warn(f"cannot cancel the SLURM job {_job_name(folder)}: {error}")


# ---- The worker's side


def worker_requests() -> Iterator[tuple[str, Path]]:
    """Yields the weights and the output folder of each evaluation that the trainer sends on stdin.

    It redirects stdout and stderr to that evaluation's log, and has this process killed once the trainer is gone.
    An error in an evaluation ends the process, which is how the trainer learns of it.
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
    """Kills this worker once the trainer is gone. A killed trainer cannot do that, and the worker would hold a GPU."""
    while os.getppid() == trainer:
        time.sleep(0.5)
    os.killpg(os.getpid(), signal.SIGKILL)
