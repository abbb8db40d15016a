"""Exits with 0 if this interpreter has what a script needs, in versions that pyproject.toml accepts.

python scripts/ready.py [MODULE ...]      modules that are needed beside those of training
"""

import sys
import tomllib
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

TRAINING = ("torch", "torchvision", "transformers", "accelerate", "scipy", "pyarrow", "PIL", "packaging")


def ready(modules: list[str]) -> bool:
    """Returns whether these modules and those of training are installed, in versions that pyproject.toml accepts."""
    needed = (*TRAINING, *modules)
    if not all(find_spec(module) for module in needed):
        return False
    from packaging.requirements import Requirement  # only now is it known to be installed

    pyproject = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    for dependency in pyproject["project"]["dependencies"]:
        requirement = Requirement(dependency)
        if requirement.name not in needed:
            continue
        if not requirement.specifier.contains(metadata.version(requirement.name), prereleases=True):
            return False
    return True


if __name__ == "__main__":
    sys.exit(0 if ready(sys.argv[1:]) else 1)
