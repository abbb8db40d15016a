import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets. A test that asks for it fails where it is missing; it never skips."""
    folder = Path(os.environ.get("NANOGROUND_DATA", ""))
    assert (folder / "bccd").is_dir(), "set NANOGROUND_DATA to the folder that holds bccd/, coco/ and refcoco/"
    return folder.resolve()
