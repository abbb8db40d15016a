"""The flags of a resumed run: which keep their stored values, and which may not change at all."""

import os
from pathlib import Path
from typing import Any

from nanoground.errors import UserError
from nanoground.model.policy import DEFAULT_TOKEN_BUDGET
from nanoground.model.settings import read_versioned
from nanoground.parser import Args
from nanoground.redact import MASK
from nanoground.training.origin import as_stored
from nanoground.training.plan import SAVE_MINUTES

RECORD = "run.json"
Record = dict[str, Any]  # its content

# A change of one of these would make the rest of a run something else than its beginning.
FIXED_FLAGS = (
    *("seed", "batch_size", "questions_per_photo", "prompts_per_step", "num_generations"),
    *("lora_rank", "lora_alpha", "lora_vision", "load_in_4bit", "freeze", "box_format", "box_decimals"),
    *("system_prompt", "image_splitting", "min_image_tokens", "max_image_tokens", "native_prompt"),
    *("image_transforms", "image_transforms_strength", "dynamic_sampling", "tile_size"),
)
NEVER_RESTORED = ("resume", "output_dir")  # they say which run is meant
COMPARED_BY_CONTENT = ("data", "model")  # so they may move
# How a run went whose run.json is older than the flag.
IF_UNRECORDED: dict[str, Any] = {
    "image_transforms": [],
    "dynamic_sampling": 0,
    "native_prompt": None,
    "tile_size": None,
    "include_trained": True,
    "save_minutes": 0,
    "min_steps": 0,
}


def stored_record(args: Args) -> Record | None:
    """Reads the run.json of the run that --resume continues, with an old version's flags translated.

    Returns None for a new run.
    """
    path = Path(args.output_dir) / RECORD
    if not (args.resume and path.exists()):
        return None
    record = read_versioned(path)
    if "defaults" not in record:
        record["flags"] = _migrated_flags(record["flags"], record["stage"])
    return record


def _migrated_flags(stored: dict[str, Any], stage: str) -> dict[str, Any]:
    """Translates the flags in a run.json of version 0.1 or 0.2 into those that give the same run today."""
    flags = IF_UNRECORDED | stored
    if flags["rollout"] == "paged":
        flags["rollout"] = "transformers"
    if stage == "grpo" and not flags["reward"]:
        flags["reward"] = ["format:0.1", "ciou_f1:1.0"]
    if flags["max_image_tokens"] is None:
        flags["max_image_tokens"] = 0  # these releases left the limit to the model's processor
    # These two values stood for an unset flag.
    if flags["max_tokens_per_batch"] == DEFAULT_TOKEN_BUDGET:
        flags["max_tokens_per_batch"] = None
    if flags["save_steps"] and flags["save_minutes"] == SAVE_MINUTES:
        flags["save_minutes"] = None
    return flags


def script_defaults(args: Args) -> dict[str, Any]:
    """Returns the script's defaults in the form in which run.json stores them."""
    return as_stored(args.parser.defaults())


def typed_flags(args: Args, record: Record | None) -> set[str]:
    """Returns the flags that were typed in any attempt at this run. Editing a default does not change those.

    An older run.json does not list them. There, each value that differs from the script's default counts as typed.
    """
    if record is None:
        return args.typed
    if "typed" in record:
        return args.typed | set(record["typed"])
    defaults = script_defaults(args)
    return args.typed | {name for name, value in record["flags"].items() if value != defaults.get(name, value)}


def with_stored_flags(args: Args) -> Args:
    """Returns the flags with which a run goes on under --resume, and prints the stored values that it restores.

    A stored value stays, unless its flag is typed again, or it came from a default that has since been edited.
    A new --epochs also cancels a stored --max_steps. A flag that was stored with its secret masked must be typed
    again, unless it is a URL.
    """
    record = stored_record(args)
    if record is None:
        return args
    given_anew = args.typed | _edited_defaults(args, record)
    if "epochs" in args.typed:
        given_anew.add("max_steps")  # a stored one would override the new epochs

    current = as_stored(vars(args))
    restored = {}
    for name, value in record["flags"].items():
        if name in current and name not in given_anew and name not in NEVER_RESTORED and value != current[name]:
            restored[name] = value
    for name, value in restored.items():
        if MASK in str(value) and not name.endswith("_url"):  # a URL's client asks for it, if it is used at all
            raise UserError(f"cannot resume {args.output_dir}: --{name} held a secret, so give it again")

    if restored and os.environ.get("RANK", "0") == "0":
        listed = ", ".join(f"--{name} {value}" for name, value in restored.items())
        print(f"keeping the run's stored values in place of the script's defaults: {listed}", flush=True)
    return args.replace(**restored)


def _edited_defaults(args: Args, record: Record) -> set[str]:
    """Returns the flags whose stored values came from a default that the script no longer has."""
    old_defaults = record.get("defaults", {})
    new_defaults = script_defaults(args)
    edited = {name for name, default in old_defaults.items() if new_defaults.get(name, default) != default}
    return edited - typed_flags(args, record)


def changed_flags(record: Record, flags: dict[str, Any]) -> dict[str, str]:
    """Describes, by flag, how these flags differ from those in the record.

    It leaves out --resume, --output_dir, --data and --model, and any flag that the record lacks.
    """
    before = as_stored(record["flags"])
    changes = {}
    for name, value in as_stored(flags).items():
        if name not in (*NEVER_RESTORED, *COMPARED_BY_CONTENT) and before.get(name, value) != value:
            changes[name] = f"--{name} was {before[name]} and is {value}"
    return changes
