import json
from unittest.mock import Mock

import pytest
from huggingface_hub import constants
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError

from nanoground.data.model_files import model_file
from nanoground.errors import UserError
from tests.data_helpers import write

COMMIT = "a" * 40


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The hub's cache of owner/model, with the hub out of reach."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    write(tmp_path / "models--owner--model/refs/main", COMMIT)
    write(tmp_path / f"models--owner--model/snapshots/{COMMIT}/config.json", {"model_type": "lfm2_vl"})
    return tmp_path / f"models--owner--model/snapshots/{COMMIT}"


def test_someone_elses_cached_model_has_none_of_our_files(cached):
    write(cached / "README.md", "A model that nanoground can fine-tune.")
    assert model_file("owner/model", "nanoground.json") is model_file("owner/model", "trained_photos.npy") is None


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", json.dumps({"model_type": "lfm2_vl", "nanoground": True})),
        ("nanoground.json", json.dumps({"format_version": 1})),
        ("README.md", "---\ntags: [nanoground]\n---"),
    ],
)
def test_a_file_of_our_checkpoint_is_absent_only_if_the_hub_has_said_so(cached, name, content):
    write(cached / name, content)
    assert model_file("owner/model", name) == cached / name
    with pytest.raises(UserError, match="owner/model: .* trained_photos.npy is not in the cache"):
        model_file("owner/model", "trained_photos.npy")
    write(cached.parent.parent / f".no_exist/{COMMIT}/trained_photos.npy", "")
    assert model_file("owner/model", "trained_photos.npy") is None


def test_a_file_that_the_hub_refuses_is_not_taken_for_none(monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=EntryNotFoundError("no such file")))
    assert model_file("owner/model", "trained_photos.npy") is None
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=GatedRepoError("log in", response=Mock())))
    with pytest.raises(UserError, match="owner/model: the hub refused its trained_photos.npy. log in"):
        model_file("owner/model", "trained_photos.npy")
