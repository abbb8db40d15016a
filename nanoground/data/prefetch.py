"""Preparing items ahead of time, in worker processes."""

import atexit
import os
import signal
import threading
from collections.abc import Generator, Iterable
from functools import partial
from itertools import chain, islice
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from torch import set_num_threads
from torch.utils.data import DataLoader


def prefetch(dataset: Any, keys: Iterable[Any], workers: int) -> Generator[Any, None, None]:
    """dataset[key] for each key, prepared in worker processes. They end with the generator, or with the program."""
    first = list(islice(keys := iter(keys), workers + 1))
    workers = max(0, len(first) - 1)
    told, tell = Pipe(duplex=False)
    options: dict[str, Any] = {"collate_fn": _as_is, "worker_init_fn": partial(_start_worker, told)}
    items: Any = iter(DataLoader(dataset, None, sampler=chain(first, keys), num_workers=workers, **options))

    def stop() -> None:
        if workers and not tell.closed:
            with tell:
                tell.send(None)  # torch would wait for the items that they are at, which may take minutes
            items._shutdown_workers()

    atexit.register(stop)  # for a generator that its program never finishes
    try:
        yield from items
    finally:
        atexit.unregister(stop)
        stop()


def _as_is(item: Any) -> Any:
    return item


def _start_worker(told: Connection, _: int) -> None:
    # With more threads a forked process hangs. torch's loader sets this too, by a name that vLLM's CPU build disables.
    set_num_threads(1)
    # SLURM and Ctrl-C signal every process of a job. A worker must live on while the trainer ends its step.
    for stop in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(stop, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=[os.getppid(), told], daemon=True).start()


def _end_with(trainer: int, told: Connection) -> None:
    """Were the trainer killed, a worker would wait for ever to hand over its last item, and hold the GPU's memory."""
    while os.getppid() == trainer and not told.poll(0.5):
        pass
    os._exit(0)
