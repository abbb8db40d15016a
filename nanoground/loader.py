"""Which rows a step sees, which process gets each, and preparing them ahead of time.

A step's rows and seeds follow from the seed and the step's number alone, so a resumed run needs no other state.
"""

import math
import signal
from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
from torch import set_num_threads
from torch.utils.data import DataLoader, Dataset

from nanoground.errors import UserError
from nanoground.images import image_size
from nanoground.policy import Policy
from nanoground.prompts import Encoder
from nanoground.rows import Row, as_written, batched
from nanoground.samples import Prompt


class Schedule:
    """Batches of row numbers. An epoch is a new shuffle, and its last batch may be short."""

    def __init__(self, rows: Sequence[Row], batch_size: int, seed: int, together: int = 1):
        self.length, self.batch_size, self.seed, self.together = len(rows), batch_size, seed, together
        self.steps_per_epoch = math.ceil(len(rows) / batch_size)
        self.photos = np.arange(len(rows))  # equal for rows on the same photos
        if together > 1:
            first: dict[tuple[str, ...], int] = {}
            for i, row in enumerate(as_written(rows)):
                self.photos[i] = first.setdefault(tuple(row.images), i) if row.images else i
        self.epoch, self.order = 0, self._shuffle(0)

    def _shuffle(self, epoch: int) -> np.ndarray:
        """A shuffle in which up to `together` rows on the same photos stand side by side, to share their prefix."""
        rng = np.random.default_rng([self.seed, epoch])
        order = rng.permutation(self.length)
        order = order[np.argsort(self.photos[order], kind="stable")]
        photos = self.photos[order]
        bundle = np.cumsum((np.arange(self.length) - np.searchsorted(photos, photos)) % self.together == 0) - 1
        return order[np.argsort(rng.permutation(bundle[-1] + 1)[bundle], kind="stable")]

    def __getitem__(self, step: int) -> list[int]:
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        if epoch != self.epoch:
            self.epoch, self.order = epoch, self._shuffle(epoch)
        return self.order[batch * self.batch_size : (batch + 1) * self.batch_size].tolist()


def balance(rows: Sequence[Row], encoder: Encoder, processes: int) -> list[list[int]]:
    """Deal rows out, the costliest first, each to the process with the fewest tokens so far."""
    if processes == 1:
        return [list(range(len(rows)))]

    def tokens(bundle: list[int]) -> int:
        texts = [part.get("text", "") for i in bundle for message in rows[i].messages for part in message["content"]]
        try:
            images = sum(encoder.family.estimate_tokens(image_size(path)) for path in rows[bundle[0]].images)
        except (UserError, ValueError):  # the encoder will drop it, and say why
            images = 0
        return images + len(encoder.tokenizer.encode("".join(texts), add_special_tokens=False))

    on_photos = defaultdict(list)
    for i, row in enumerate(rows):
        on_photos[tuple(row.images) or i].append(i)
    bundles = [part for same in on_photos.values() for part in batched(same, max(1, len(rows) // processes))]
    shares: list[list[int]] = [[] for _ in range(processes)]
    loads = [0] * processes
    for cost, bundle in sorted(((tokens(bundle), bundle) for bundle in bundles), reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest] += bundle
        loads[lightest] += cost
    return [sorted(share) for share in shares]


class Steps(Dataset):
    """steps[n]: this process's prompts at step n, and why any of its rows were dropped."""

    def __init__(self, rows: Sequence[Row], schedule: Schedule, policy: Policy):
        self.rows, self.schedule, self.encoder = rows, schedule, policy.encoder
        self.rank, self.processes = policy.world.rank, policy.world.size
        self.pixels_for_engine = hasattr(policy.args, "num_generations")

    def __getitem__(self, step: int) -> tuple[list[Prompt], list[str]]:
        rows = [self.rows[i] for i in self.schedule[step]]
        mine = balance(rows, self.encoder, self.processes)[self.rank]
        seeds = np.random.default_rng([self.schedule.seed, step, 1]).integers(2**62, size=len(rows)).tolist()
        results = self.encoder.encode_all([rows[i] for i in mine], self.pixels_for_engine)
        for i, result in zip(mine, results):
            if isinstance(result, Prompt):
                result.seed = seeds[i]
        return [r for r in results if isinstance(r, Prompt)], [r for r in results if isinstance(r, str)]


def prefetch(dataset: Any, keys: Sequence[Any], policy: Policy) -> Generator[Any, None, None]:
    """dataset[key] for each key, prepared in worker processes. Close the generator to end them."""
    workers = policy.args.dataloader_num_workers
    if workers is None:
        workers = 4 if policy.world.device.type == "cuda" else 1
    workers = min(workers, max(0, len(keys) - 1))
    loader = DataLoader(
        dataset, None, sampler=keys, num_workers=workers, collate_fn=_as_is, worker_init_fn=_start_worker
    )
    items: Any = iter(loader)
    try:
        yield from items
    finally:
        if workers:
            items._shutdown_workers()


def _as_is(item: Any) -> Any:
    return item


def _start_worker(_: int) -> None:
    # With more threads a forked process hangs. torch's loader sets this too, by a name that vLLM's CPU build disables.
    set_num_threads(1)
    # SLURM signals every process of a job. A worker must live on while the trainer ends its step and saves.
    for stop in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(stop, signal.SIG_IGN)
