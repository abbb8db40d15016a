"""A checkpoint's files: published complete or not at all, checked for damage, and restored on any number of processes.

checkpoint-N/ is a model folder (with LoRA, an adapter folder) plus optimizer.safetensors and state.json.
"""

import os
import re
import shutil
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.optim import Optimizer

from nanoground.errors import UserError, warn
from nanoground.model.distributed import World, distribute_like, full_tensor, local_shard
from nanoground.model.saving import collect, save_model, write_tensors
from nanoground.model.settings import NewerFormat, read_versioned, write_versioned
from nanoground.model.trainable import TrainablePolicy
from nanoground.reading import sha256
from nanoground.writing import checked_write

STATE = "state.json"
MOMENTS = "optimizer.safetensors"
CARD = "README.md"  # the user may edit it, so it has no checksum
PARTIAL = ".partial"  # begins the names of folders that are being written or removed
NOTHING_DELETED = "Nothing was deleted. Restore it from a copy, or start again in a new --output_dir."


def save(folder: Path, policy: TrainablePolicy, optimizer: Optimizer) -> None:
    """Writes the policy's weights and Adam's state into a folder. Every process must make this call."""
    save_model(policy, folder, merged=False)
    named_moments = (
        (f"{kind}/{name}", full_tensor(value))
        for name, parameter in policy.trainable_parameters().items()
        for kind, value in sorted(optimizer.state[parameter].items())
    )
    moments = collect(policy, named_moments)
    policy.world.on_main(lambda: write_tensors(folder, lambda: save_file(moments, folder / MOMENTS)))


def restore(folder: Path, policy: TrainablePolicy, optimizer: Optimizer) -> dict[str, Any]:
    """Loads a checkpoint's weights into the policy, and Adam's state into the optimizer. Returns its state.json."""
    tensors: dict[str, torch.Tensor] = {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)
    stored_name = (policy.adapters or policy.family).stored_name
    for name, parameter in policy.trainable_parameters().items():
        weight = distribute_like(tensors[stored_name(name)], parameter)
        with torch.no_grad():
            local_shard(parameter).copy_(local_shard(weight))
        if f"step/{name}" in tensors:  # Adam has no state before its first update
            optimizer.state[parameter] = {
                "exp_avg": distribute_like(tensors[f"exp_avg/{name}"], parameter),
                "exp_avg_sq": distribute_like(tensors[f"exp_avg_sq/{name}"], parameter),
                "step": tensors[f"step/{name}"].to(local_shard(parameter).device, copy=True),
            }
    return read_versioned(folder / STATE)


@contextmanager
def publishing(folder: Path, world: World, state: dict[str, Any]) -> Iterator[Path]:
    """Yields a hidden folder to fill. If the block succeeds, it is published as `folder`. If not, it is deleted."""
    partial = folder.with_name(f"{PARTIAL}-new-{folder.name}")
    try:
        yield partial
        world.on_main(lambda: checked_write(folder, lambda: publish(partial, folder, state)))
    finally:
        if world.is_main:
            shutil.rmtree(partial, ignore_errors=True)


def publish(partial: Path, folder: Path, state: dict[str, Any]) -> None:
    """Renames the hidden folder `partial` to `folder`, replacing any folder of that name.

    First it adds state.json, which holds `state` and the files' sizes and checksums, and flushes all to the disk.
    """
    files = [path for path in partial.rglob("*") if path.is_file()]
    sizes = {path.relative_to(partial).as_posix(): path.stat().st_size for path in files if path.name != CARD}
    write_versioned(partial / STATE, state | {"files": sizes, "sha256": _checksums(partial, sizes)})
    for path in (*files, partial / STATE, partial):
        _flush_to_disk(path)
    remove(folder)
    partial.rename(folder)
    _flush_to_disk(folder.parent)


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksums(folder: Path, names: Collection[str]) -> dict[str, str]:
    """Returns the SHA-256 of each named file in the folder."""
    with ThreadPoolExecutor(4) as pool:
        checksums = pool.map(sha256, [folder / name for name in names])
        return dict(zip(names, checksums))


def remove(folder: Path) -> None:
    """Deletes a folder, if it exists. It is renamed first, so that a kill cannot leave half of it under its name."""
    if folder.exists():
        hidden = folder.rename(folder.with_name(f"{PARTIAL}-{folder.name}"))
        shutil.rmtree(hidden)


def saved_steps(run_folder: Path) -> list[int]:
    """Returns the steps of which a run has a checkpoint, in order."""
    matches = [re.fullmatch(r"checkpoint-([0-9]+)", path.name) for path in run_folder.glob("checkpoint-*")]
    return sorted(int(match[1]) for match in matches if match)


def find_damage(folder: Path) -> str | None:
    """Checks a saved folder against the sizes and checksums in its state.json. Returns what is wrong, or None."""
    try:
        state = read_versioned(folder / STATE)
        sizes = dict(state["files"])
        checksums = dict(state.get("sha256", {}))  # the oldest checkpoints have none
    except NewerFormat:
        raise
    except (UserError, KeyError, TypeError, ValueError):
        return f"{STATE} is damaged or missing"
    for name, size in sizes.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return f"{name} is cut short or missing"
    if checksums:
        for name, checksum in _checksums(folder, sizes).items():
            if checksum != checksums.get(name):
                return f"{name} does not match its checksum"
    return None


def latest_complete(run_folder: Path) -> int:
    """Returns the step of the newest undamaged checkpoint, or 0 if the run has no checkpoint.

    Raises if all are damaged, since starting afresh would overwrite them.
    """
    problems: list[str] = []
    for step in reversed(saved_steps(run_folder)):
        checkpoint = run_folder / f"checkpoint-{step}"
        damage = find_damage(checkpoint)
        if not damage:
            for problem in problems:
                warn(f"passing over {problem}")
            return step
        problems.append(f"{checkpoint}: {damage}")
    if problems:
        raise UserError("\n".join(["cannot resume: no checkpoint is complete.", *problems, NOTHING_DELETED]))
    return 0


def prune(run_folder: Path, step: int, limit: int, keep: Collection[int]) -> None:
    """Deletes the checkpoints up to `step`, except the newest `limit` of them and those in `keep`."""
    steps_so_far = [saved for saved in saved_steps(run_folder) if saved <= step]
    for old_step in steps_so_far[:-limit]:
        if old_step not in keep:
            remove(run_folder / f"checkpoint-{old_step}")
