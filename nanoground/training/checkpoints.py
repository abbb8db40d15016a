"""Checkpoints: a policy and its optimizer, published complete or not at all, and restored on any number of processes.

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

STATE, MOMENTS = "state.json", "optimizer.safetensors"
CARD = "README.md"  # the user's to edit, so it has no checksum
PARTIAL = ".partial"  # begins the names of folders being written, and of folders being removed
NOTHING_DELETED = "Nothing was deleted. Restore it from a copy, or start again in a new --output_dir."


def save(folder: Path, policy: TrainablePolicy, optimizer: Optimizer) -> None:
    save_model(policy, folder, merged=False)
    named = (
        (f"{kind}/{name}", full_tensor(value))
        for name, parameter in policy.trainable_parameters().items()
        for kind, value in sorted(optimizer.state[parameter].items())
    )
    moments = collect(policy, named)
    policy.world.on_main(lambda: write_tensors(folder, lambda: save_file(moments, folder / MOMENTS)))


def restore(folder: Path, policy: TrainablePolicy, optimizer: Optimizer) -> dict[str, Any]:
    """Bring the starting policy, and its new optimizer, to where the checkpoint was. Returns its state."""
    tensors = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    for name, parameter in policy.trainable_parameters().items():
        weight = distribute_like(tensors[(policy.adapters or policy.family).stored_name(name)], parameter)
        with torch.no_grad():
            local_shard(parameter).copy_(local_shard(weight))
        if f"step/{name}" in tensors:
            state = {kind: distribute_like(tensors[f"{kind}/{name}"], parameter) for kind in ("exp_avg", "exp_avg_sq")}
            state["step"] = tensors[f"step/{name}"].to(local_shard(parameter).device, copy=True)
            optimizer.state[parameter] = state
    return read_versioned(folder / STATE)


@contextmanager
def publishing(folder: Path, world: World, state: dict[str, Any]) -> Iterator[Path]:
    """A hidden folder to fill, which then becomes `folder`."""
    partial = folder.with_name(f"{PARTIAL}-new-{folder.name}")
    try:
        yield partial
        world.on_main(lambda: checked_write(folder, lambda: publish(partial, folder, state)))
    finally:
        if world.is_main:
            shutil.rmtree(partial, ignore_errors=True)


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


def _checksums(folder: Path, names: Collection[str]) -> dict[str, str]:
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(names, pool.map(sha256, [folder / name for name in names])))


def publish(partial: Path, folder: Path, state: dict[str, Any]) -> None:
    """Flush a hidden folder to the disk, and only then give it its name."""
    files = [path for path in partial.rglob("*") if path.is_file()]
    sizes = {path.relative_to(partial).as_posix(): path.stat().st_size for path in files if path.name != CARD}
    write_versioned(partial / STATE, state | {"files": sizes, "sha256": _checksums(partial, sizes)})
    for path in (*files, partial / STATE, partial):
        _sync(path)
    remove(folder)
    partial.rename(folder)
    _sync(folder.parent)


def saved_steps(run_folder: Path) -> list[int]:
    names = (re.fullmatch(r"checkpoint-([0-9]+)", path.name) for path in run_folder.glob("checkpoint-*"))
    return sorted(int(name[1]) for name in names if name)


def find_damage(folder: Path) -> str | None:
    """What is wrong with a saved folder, as after a copy that was cut short. Some hold sizes and no checksums."""
    try:
        state = read_versioned(folder / STATE)
        sizes, checksums = dict(state["files"]), dict(state.get("sha256", {}))
    except NewerFormat:
        raise
    except (UserError, KeyError, TypeError, ValueError):
        return f"{STATE} is damaged or missing"
    for name, size in sizes.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return f"{name} is cut short or missing"
    found = _checksums(folder, sizes) if checksums else {}
    return next((f"{name} does not match its checksum" for name in found if found[name] != checksums.get(name)), None)


def latest_complete(run_folder: Path) -> int:
    """The step to resume from; 0 if there is no checkpoint. Where all are damaged, starting afresh would lose them."""
    problems: list[str] = []
    for step in reversed(saved_steps(run_folder)):
        if not (problem := find_damage(run_folder / f"checkpoint-{step}")):
            for earlier in problems:
                warn(f"passing over {earlier}")
            return step
        problems.append(f"{run_folder / f'checkpoint-{step}'}: {problem}")
    if problems:
        raise UserError("\n".join(["cannot resume: no checkpoint is complete.", *problems, NOTHING_DELETED]))
    return 0


def prune(run_folder: Path, step: int, limit: int, keep: Collection[int | None]) -> None:
    """Of the checkpoints up to `step`, keep the newest `limit` and those in `keep`."""
    for saved in [saved for saved in saved_steps(run_folder) if saved <= step][:-limit]:
        if saved not in keep:
            remove(run_folder / f"checkpoint-{saved}")
