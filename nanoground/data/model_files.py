"""Finds the files that this project keeps beside a model's weights, in a folder or on the hub."""

from pathlib import Path

from nanoground.errors import UserError

# A model is one of our checkpoints if one of these files holds its text. Stock transformers caches only the first.
_SIGNS = {"config.json": '"nanoground"', "nanoground.json": "format_version", "README.md": "tags: [nanoground]"}


def model_file(model: str, name: str) -> Path | None:
    """Returns the path of a model's file, which is fetched if the model is on the hub; or None if it has no such file.

    Raises if the hub refuses the request. Also raises if the hub is out of reach and the model is one of ours, since
    its cached weights would otherwise load without their settings or their record of trained photos.
    """
    if Path(model).is_dir() or model.startswith("random:"):
        path = Path(model) / name
        return path if path.is_file() else None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(model, name))
    except errors.LocalEntryNotFoundError:  # the hub is out of reach, and the file is not in the cache
        is_known_to_be_absent = try_to_load_from_cache(model, name) is not None
        if is_known_to_be_absent or not _is_our_checkpoint(model):
            return None
        raise UserError(
            f"cannot load the model {model}: it was trained with nanoground, but its {name} is not in the cache, and "
            "the hub cannot be reached. Run this once with a network, or give --model a folder with all its files."
        ) from None
    except (errors.EntryNotFoundError, errors.HFValidationError):  # the latter is a path, which loading will refuse
        return None
    except errors.HfHubHTTPError as error:
        raise UserError(f"cannot load the model {model}: the hub refused its {name}. {error}") from None


def _is_our_checkpoint(model: str) -> bool:
    """Tells from the cached files of a hub model whether this project trained it."""
    from huggingface_hub import try_to_load_from_cache

    for name, sign in _SIGNS.items():
        path = try_to_load_from_cache(model, name)
        if isinstance(path, str) and sign.encode() in Path(path).read_bytes():
            return True
    return False
