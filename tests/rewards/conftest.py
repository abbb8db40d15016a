import sys

import pytest

import utils


@pytest.fixture
def own(tmp_path, monkeypatch):
    """Writes a reward file, and gives its --reward value."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setitem(sys.modules, "utils", utils)

    def write(source, name="mine"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.py").write_text(source)
        return f"{tmp_path / name}.py::fn"

    yield write
    sys.modules.pop("mine", None)
