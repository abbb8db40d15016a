"""The machinery behind the stage scripts. docs/code.md is its map."""

from nanoground.api import load_detector as load_detector
