"""Prepares items ahead of time, in worker processes."""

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
    """Yields `dataset[key]` for each key, prepared by worker processes that end with the generator or the program."""
    keys = iter(keys)
    first_keys = list(islice(keys, workers + 1))
    workers = max(0, len(first_keys) - 1)  # few keys need few workers, and a single key needs none
    stop_receiver, stop_sender = Pipe(duplex=False)
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=chain(first_keys, keys),
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,  # the dataset holds open files, and cannot be pickled
        collate_fn=_as_is,
        worker_init_fn=partial(_start_worker, stop_receiver),
    )
    items: Any = iter(loader)

    def stop() -> None:
        if workers and not stop_sender.closed:
            with stop_sender:
                stop_sender.send(None)  # torch would let the workers finish their items, which may take minutes
            items._shutdown_workers()

    atexit.register(stop)  # the program may never finish this generator
    try:
        yield from items
    finally:
        atexit.unregister(stop)
        stop()


def _as_is(item: Any) -> Any:
    return item


def _start_worker(stop_receiver: Connection, worker_id: int) -> None:
    """Sets up a worker process: it uses one thread, ignores stop signals, and ends when its parent does."""
    # With more threads a forked process hangs. torch's loader sets this too, by a name that vLLM's CPU build disables.
    set_num_threads(1)
    # SLURM and Ctrl-C signal every process of a job. A worker must live on while the trainer ends its step.
    for signal_number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=[os.getppid(), stop_receiver], daemon=True).start()


def _exit_with_parent(parent_pid: int, stop_receiver: Connection) -> None:
    """Ends this worker as soon as its parent dies, or sends anything to `stop_receiver`.

    If the trainer were killed, a worker would wait for ever to hand over its last item, and hold the GPU's memory.
    """
    while os.getppid() == parent_pid and not stop_receiver.poll(0.5):
        pass
    os._exit(0)
