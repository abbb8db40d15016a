import os
from pathlib import Path

import pytest

os.environ["USE_HUB_KERNELS"] = "0"  # the stock models that we compare with fetch nothing
LONGEST_FIRST = [
    "test_vllm",
    "test_processes",
    "test_commands",
    "test_slurm",
    "test_llama_cpp",
    "test_training",
    "test_lora",
]


def pytest_collection_modifyitems(items):
    """So that neither process is left alone with a long file at the end."""
    places = {name: place for place, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets. A test that asks for it fails where it is missing; it never skips."""
    folder = Path(os.environ.get("NANOGROUND_DATA", ""))
    assert (folder / "bccd").is_dir(), "set NANOGROUND_DATA to the folder that holds bccd/, coco/ and refcoco/"
    return folder.resolve()
