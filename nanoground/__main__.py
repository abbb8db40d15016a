"""`nanoground grpo ...` and `accelerate launch -m nanoground grpo ...`: the stage scripts, from any folder."""

import runpy
import sys

from nanoground.utils import STAGES

NAMES = ("prepare_data", "prepare_evals", "sft", "grpo", "evaluate", "predict", "export")


def main() -> None:
    usage = f"usage: nanoground {{{','.join(NAMES)}}} [flags]; each stage has its own --help"
    if sys.argv[1:] in (["-h"], ["--help"]):
        print(usage)
        return
    if len(sys.argv) < 2 or sys.argv[1] not in NAMES:
        sys.exit(usage)
    sys.path.insert(0, str(STAGES))
    runpy.run_path(str(STAGES / f"{sys.argv.pop(1)}.py"), run_name="__main__")


if __name__ == "__main__":
    main()
