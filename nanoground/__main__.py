"""Runs a script as a command, from any folder: `nanoground grpo ...`, or `accelerate launch -m nanoground grpo ...`."""

import runpy
import sys

from nanoground.utils import STAGES

STAGE_COMMANDS = ("prepare_data", "prepare_evals", "sft", "grpo", "evaluate", "predict", "export")  # the root scripts
TOOL_COMMANDS = ("finetune", "compare_runs", "grpo_or_sft")  # in scripts/; pyproject.toml ships them by name
COMMANDS = (*STAGE_COMMANDS, *TOOL_COMMANDS)


def main() -> None:
    """Runs the script that the first argument names, as if it had been started with the other arguments."""
    usage = "usage: nanoground {" + ",".join(COMMANDS) + "} [flags]; each command has its own --help"
    if sys.argv[1:] in (["-h"], ["--help"]):
        print(usage)
        return
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(usage)
    command = sys.argv.pop(1)
    folder = STAGES if command in STAGE_COMMANDS else STAGES / "scripts"
    sys.path.insert(0, str(STAGES))  # so that a script can import the root scripts, as it does in a checkout
    runpy.run_path(str(folder / f"{command}.py"), run_name="__main__")


if __name__ == "__main__":
    main()
