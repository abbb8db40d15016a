"""Runs the root scripts as the stages of a longer job, such as finetune, and skips those that are already done.

Each stage writes into a folder of its own, inside the job's folder. stages.json, beside those folders, records the
inputs that each was started with. A folder with other inputs is never deleted: it moves into a new `earlier-*` folder,
with its record, and it moves back if those inputs are asked for again.
"""

import hashlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from nanoground.data.rows import read_rows
from nanoground.errors import UserError
from nanoground.parser import Args, check_flags
from nanoground.reading import read_json, sha256
from nanoground.rewards.user_files import reward_file
from nanoground.rewards.weighted import Rewards
from nanoground.sources.photo_index import files_under
from nanoground.training.origin import as_stored
from nanoground.writing import write_json

RECORD = "stages.json"
TRAINERS = ("sft.py", "grpo.py")
PATH_FLAGS = ("model", "data", "eval_data", "baseline", "images")  # these count by the contents of what they name
# These flags change speed, memory, logs or checks. A finished stage stays valid whatever they are.
# fmt: off
NEUTRAL_FLAGS = (
    "output_dir", "resume", "save_steps", "save_minutes", "save_total_limit", "wandb_project", "log_completions_steps",
    "gradient_checkpointing", "compile", "fsdp", "fsdp_offload", "max_tokens_per_batch", "logprob_path",
    "dataloader_num_workers", "skip_image_check", "max_skipped_steps", "max_logprob_gap",
    "rollout", "rollout_batch_size", "vllm_gpu_memory_utilization", "vllm_sleep",
    "vllm_server_base_url", "vllm_server_timeout", "vllm_server_retries", "judge_concurrency", "judge_key_env",
    "eval_devices", "eval_sbatch_args",
)
# fmt: on

Inputs = dict[str, Any]  # a stage's flags by name, with a digest in the place of each file or folder


def flags_from(*variables: str) -> list[str]:
    """Returns the words of these environment variables, split as a shell would split them."""
    words = []
    for variable in variables:
        try:
            words += shlex.split(os.environ.get(variable, ""))
        except ValueError as error:
            raise UserError(f"{variable} cannot be split into flags: {error}") from None
    return words


def run_script(script: ModuleType, words: Sequence[str | Path]) -> None:
    """Runs a root script in a new process. If it fails, this process exits with the same status."""
    # Ctrl-C reaches the script too, and this process must wait while it saves.
    previous_handler = signal.signal(signal.SIGINT, lambda *_: None)
    status = subprocess.run([sys.executable, str(script.__file__), *words]).returncode
    signal.signal(signal.SIGINT, previous_handler)
    if status:
        sys.exit(status)


def claim(job_folder: Path) -> None:
    """Makes a new or empty folder a job's own, by giving it a stages.json. Refuses a folder with other files in it."""
    if (job_folder / RECORD).exists():
        return
    if any(job_folder.glob("[!.]*")):
        raise UserError(f"{job_folder} is not empty, and has no {RECORD} of this script. Choose a new folder")
    write_json(job_folder / RECORD, {})


class Stage:
    """One call of sft.py, grpo.py, evaluate.py or predict.py. Building it checks its flags, and touches no folder."""

    def __init__(self, script: ModuleType, folder: Path, words: Sequence[str | Path]):
        """`script` is the imported root script, `folder` its --output_dir, and `words` the rest of its flags."""
        self.script = script
        self.script_name = Path(str(script.__file__)).name
        self.folder = folder
        self.words = words

        parser = script.build_parser()
        parser.prog = self.script_name  # so that an error names the script that refuses the flag
        self.args: Args = parser.parse_args([*map(str, words), "--output_dir", str(folder)])
        check_flags(self.args)
        self.rewards: list[str] = vars(self.args).get("reward") or []  # predict.py has no such flag
        self._check_rewards()

    def run(self) -> None:
        """Runs the script, unless it has finished on the same inputs before. A stopped trainer is resumed."""
        print(f"\n== {self.script_name}", flush=True)
        inputs = self._inputs()
        if self.folder.exists() and not self._can_keep(self.folder, inputs):
            reason = self._difference(self.folder, inputs) or "was not finished"
            print(f"{self.folder} {reason}, and is now {_set_aside(self.folder)}", flush=True)
        _record(self.folder, inputs)
        if not self.folder.exists():
            self._bring_back(inputs)
        if self._is_finished(self.folder):
            print(f"done before: {self.folder}", flush=True)
            return

        final = self.folder / "final"
        if final.exists():  # best/ was deleted; a trainer writes it again from its checkpoints only if final/ is gone
            moved = final.rename(_new_earlier_folder(self.folder.parent) / f"{self.folder.name}-final")
            print(f"{self.folder} has no best/, so its run is resumed; {final} is now {moved}", flush=True)
        run_script(self.script, [*self.words, "--output_dir", self.folder])
        if not self._is_finished(self.folder):  # a trainer that SIGTERM stops exits with 0
            raise UserError(f"{self.script_name} was stopped; the same command continues")

    def _check_rewards(self) -> None:
        """Refuses an unknown reward or a missing reward file. A file is not imported, since it may load a model."""
        built_in = []
        for reward in self.rewards:
            file = reward_file(reward)
            if file is None:
                built_in.append(reward)
            elif not file.is_file():
                raise UserError(f"--reward {reward}: {file} is not an existing .py file")
        if built_in:
            Rewards(self.args.replace(reward=built_in))

    def _reward_files(self) -> list[Path]:
        """Returns the files of the rewards that are given as file.py::function."""
        return [file for file in map(reward_file, self.rewards) if file]

    def _inputs(self) -> Inputs:
        """Returns all that the stage's result depends on: the values of its flags, and the files that they name."""
        inputs = {name: value for name, value in as_stored(vars(self.args)).items() if name not in NEUTRAL_FLAGS}
        for name in PATH_FLAGS:
            value = vars(self.args).get(name)
            if value:
                paths = value if isinstance(value, list) else [value]
                inputs[name] = [_identify(path) for path in paths]
        if self.rewards:
            inputs["reward"] = inputs["reward"] + [sha256(file) for file in self._reward_files()]
        return inputs

    def _difference(self, folder: Path, inputs: Inputs) -> str | None:
        """Returns in words how the inputs that `folder` was started with differ from these, or None if they do not."""
        recorded = _read_record(folder.parent).get(folder.name)
        if not isinstance(recorded, dict):
            return None if recorded == self._digest_in_version_0_2() else "had other inputs"
        # A flag that only one of the two has came or went with an upgrade, and changes nothing at its default.
        changed = [f"--{name}" for name in inputs if name in recorded and recorded[name] != inputs[name]]
        changed += [f"--{name}" for name in inputs if name not in recorded and self._is_in_words(name)]
        return f"had another {', '.join(changed)}" if changed else None

    def _is_in_words(self, name: str) -> bool:
        """Returns whether the stage's command line spells out the flag of this name."""
        return any(str(word).partition("=")[0] in (f"--{name}", f"--no-{name}") for word in self.words)

    def _digest_in_version_0_2(self) -> str:
        """Returns what version 0.2 recorded for this stage: one digest of the command's words and their files."""
        parts = [word for word in self.words if isinstance(word, str)]
        paths = [word for word in self.words if isinstance(word, Path)]
        for path in paths + self._reward_files():
            parts += _file_hashes(path)
        return _digest(parts)

    def _is_finished(self, folder: Path) -> bool:
        """Returns whether `folder` holds what the later stages read from this one."""
        if self.script_name in TRAINERS:
            return (folder / ("best" if self.args.eval_data else "final")).exists()
        if self.script_name == "evaluate.py":
            return (folder / "scores.json").exists() and (folder / "predictions.jsonl").exists()
        summary = folder / "summary.json"
        return summary.exists() and read_json(summary)["complete"]

    def _can_keep(self, folder: Path, inputs: Inputs) -> bool:
        """Returns whether `folder` was started with these inputs, and is finished or can be resumed."""
        if self._difference(folder, inputs):
            return False
        return self.script_name in TRAINERS or self._is_finished(folder)

    def _bring_back(self, inputs: Inputs) -> None:
        """Moves back a folder that was set aside, if there is one with these inputs."""
        for earlier in self.folder.parent.glob(f"earlier-*/{self.folder.name}"):
            if self._can_keep(earlier, inputs):
                earlier.rename(self.folder)
                print(f"{earlier} had these inputs, and is {self.folder} again", flush=True)
                (earlier.parent / RECORD).unlink()
                if not any(earlier.parent.iterdir()):
                    earlier.parent.rmdir()
                return


def _read_record(parent: Path) -> dict[str, Any]:
    """Returns the recorded inputs of the stages' folders in `parent`, by the folders' names."""
    return read_json(parent / RECORD) if (parent / RECORD).exists() else {}


def _record(folder: Path, inputs: Any) -> None:
    """Writes a stage's inputs into the stages.json beside its folder."""
    write_json(folder.parent / RECORD, _read_record(folder.parent) | {folder.name: inputs})


def _new_earlier_folder(job_folder: Path) -> Path:
    """Makes an empty `earlier-*` folder with a new name, and returns it."""
    return job_folder / Path(tempfile.mkdtemp(prefix="earlier-", dir=job_folder)).name


def _set_aside(folder: Path) -> Path:
    """Moves a stage's folder, with its recorded inputs, into a new `earlier-*` folder, and returns its new path."""
    new_path = _new_earlier_folder(folder.parent) / folder.name
    _record(new_path, _read_record(folder.parent).get(folder.name))
    return folder.rename(new_path)


def _identify(path: str | Path) -> str:
    """Returns a digest of a file's or a folder's contents. Anything else, such as a hub name, is returned as it is."""
    return _digest(_file_hashes(Path(path))) if os.path.exists(path) else str(path)


def _file_hashes(path: Path) -> list[str]:
    """Returns the relative name and the hash of each file at `path`. A file of rows brings its photos and labels."""
    files = files_under(path, [""]) if path.is_dir() else [path]
    files = [file for file in files if file.name != "README.md"]  # a model's card is the user's to edit
    if path.suffix == ".parquet":
        photos = {Path(image) for row in read_rows(path, check_images=False) for image in row.images}
        files += [path.with_suffix(".labels.json"), *sorted(photos)]
    return [f"{os.path.relpath(file, path)} {sha256(file)}" for file in files if file.is_file()]


def _digest(parts: list[str]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
