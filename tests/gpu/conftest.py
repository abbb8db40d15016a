import gc

import pytest

from nanoground.model.families import base
from nanoground.training import log
from tests.gpu import simulator


@pytest.fixture
def card(monkeypatch):
    """The simulated GPU, as an A100 on which nothing has been counted."""
    assert simulator.card.process, "start pytest with -p tests.gpu.simulator"
    for name in ("size", "capability", "storage", "waits", "attention", "peak"):
        monkeypatch.setattr(simulator.card, name, vars(simulator.Card())[name])
    base._statistics.cache_clear()  # a test at real shapes leaves tensors without values
    gc.collect()  # or earlier tests' tensors count as held, and are freed at any moment
    monkeypatch.setattr(log, "plot_curves", lambda *_: None)
    return simulator.card
