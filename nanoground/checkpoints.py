"""Checkpoints: written whole or not at all, read back on any number of processes, and pruned.

checkpoint-N/ is a model folder (with LoRA, an adapter folder) plus optimizer.safetensors and state.json.
"""

import os
import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from nanoground.errors import UserError, warn
from nanoground.optimizer import Optimizer
from nanoground.parallel import local, placed_like, whole
from nanoground.policy import Policy, writing
from nanoground.settings import read_versioned, write_versioned

STATE, MOMENTS = "state.json", "optimizer.safetensors"
PARTIAL = ".partial"  # the folder being written, and folders being removed


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(folder: Path) -> None:
    """The rename comes first, so that a kill cannot leave half a checkpoint under a checkpoint's name."""
    if folder.exists():
        shutil.rmtree(folder.rename(folder.with_name(f"{PARTIAL}-{folder.name}")))


def _publish(folder: Path, policy: Policy, fill: Callable[[Path], None], state: dict[str, Any]) -> None:
    """Fill a hidden folder, flush it to the disk, and only then give it its name."""
    partial = folder.with_name(PARTIAL)

    def finish() -> None:
        files = [path for path in partial.rglob("*") if path.is_file()]
        sizes = {path.relative_to(partial).as_posix(): path.stat().st_size for path in files}
        write_versioned(partial / STATE, state | {"files": sizes})
        for path in (*files, partial / STATE, partial):
            _sync(path)
        remove(folder)
        partial.rename(folder)
        _sync(folder.parent)

    try:
        fill(partial)
        policy.world.on_main(lambda: writing(folder, finish))
    finally:
        if policy.world.is_main:
            shutil.rmtree(partial, ignore_errors=True)


def save(run_folder: Path, step: int, optimizer: Optimizer) -> None:
    policy = optimizer.policy

    def fill(folder: Path) -> None:
        policy.save(folder, merged=False)
        moments = policy.collect(
            (f"{kind}/{name}", whole(value))
            for name, parameter in optimizer.parameters.items()
            for kind, value in sorted(optimizer.adamw.state[parameter].items())
        )
        policy.world.on_main(lambda: writing(folder, lambda: save_file(moments, folder / MOMENTS)))

    state = {"step": step, "loss_scale": optimizer.scaler.state_dict(), "skipped_in_a_row": optimizer.skipped_in_a_row}
    _publish(run_folder / f"checkpoint-{step}", policy, fill, state)


def save_final(run_folder: Path, step: int, policy: Policy) -> None:
    def fill(folder: Path) -> None:
        policy.save(folder, final=True)
        if policy.adapters:
            policy.save(folder / "adapter", merged=False)

    _publish(run_folder / "final", policy, fill, {"step": step})


def steps_in(run_folder: Path) -> list[int]:
    names = (re.fullmatch(r"checkpoint-([0-9]+)", path.name) for path in run_folder.glob("checkpoint-*"))
    return sorted(int(name[1]) for name in names if name)


def damage(folder: Path) -> str | None:
    """What is wrong with a saved folder, as after a copy that was cut short."""
    try:
        sizes = read_versioned(folder / STATE)["files"]
    except UserError as error:
        if "format version" in str(error):
            raise
        return f"{STATE} is damaged or missing"
    broken = (
        name for name, size in sizes.items() if not (folder / name).is_file() or (folder / name).stat().st_size != size
    )
    return next((f"{name} is cut short or missing" for name in broken), None)


def newest_whole(run_folder: Path) -> int:
    """The step to resume from; 0 if there is no checkpoint."""
    for step in reversed(steps_in(run_folder)):
        if not (problem := damage(run_folder / f"checkpoint-{step}")):
            return step
        warn(f"passing over {run_folder / f'checkpoint-{step}'}: {problem}")
    return 0


def restore(folder: Path, optimizer: Optimizer) -> None:
    """Bring the starting policy, and its new optimizer, to where the checkpoint was."""
    tensors = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    for name, parameter in optimizer.parameters.items():
        with torch.no_grad():
            local(parameter).copy_(local(placed_like(tensors[optimizer.policy.stored_name(name)], parameter)))
        if f"step/{name}" in tensors:
            state = {kind: placed_like(tensors[f"{kind}/{name}"], parameter) for kind in ("exp_avg", "exp_avg_sq")}
            state["step"] = tensors[f"step/{name}"].to(local(parameter).device, copy=True)
            optimizer.adamw.state[parameter] = state
    saved = read_versioned(folder / STATE)
    if saved["loss_scale"]:
        optimizer.scaler.load_state_dict(saved["loss_scale"])
    optimizer.skipped_in_a_row = saved["skipped_in_a_row"]


def prune(run_folder: Path, step: int, limit: int, scores: dict[int, float], awaited: Collection[int]) -> None:
    """Keep the newest `limit` up to `step`, the best by `scores`, and those whose evaluation is `awaited`."""
    steps = [saved for saved in steps_in(run_folder) if saved <= step]
    best = max((saved for saved in steps if saved in scores), key=scores.__getitem__, default=None)
    for saved in steps[:-limit]:
        if saved != best and saved not in awaited:
            remove(run_folder / f"checkpoint-{saved}")
