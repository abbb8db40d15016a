"""The machinery behind the stage scripts."""
