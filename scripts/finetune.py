"""One round, from a labelled export to labelled new photos, on one GPU. docs/your-photos.md walks through two.

    scripts/finetune.sh runs/round-1 new-photos --source yolo --input cones

The same command continues what was stopped, and redoes each stage whose flags, labels, photos or model have changed.
MODEL names the starting model, such as the last round's best/. SKIP_GRPO=1 ends with SFT. LORA_RANK=0 trains all
weights. SFT_FLAGS and GRPO_FLAGS add flags to one trainer, TRAIN_FLAGS to both, and FLAGS to all that run the model.
"""

import hashlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from nanoground.data.rows import read_rows
from nanoground.errors import UserError, run_main
from nanoground.reading import read_json, sha256
from nanoground.sources.photo_index import files_under
from nanoground.writing import locked, write_json

RECORD = "stages.json"  # the digest of what each stage was started with
LAST_FILE = {"sft.py": "final", "grpo.py": "final", "evaluate.py": "scores.json", "predict.py": "summary.json"}


def extra(*variables: str) -> list[str]:
    return [word for variable in variables for word in shlex.split(os.environ.get(variable, ""))]


def run(script: str, *words: str | Path) -> None:
    previous = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the script too, which needs time to save
    status = subprocess.run([sys.executable, Path(__file__).parents[1] / script, *words]).returncode
    signal.signal(signal.SIGINT, previous)
    if status:
        sys.exit(status)


def digest(*words: str | Path) -> str:
    """Of a command. A Path counts by its contents, rows with their photos and labels; and so does a reward's file."""
    parts = [word for word in words if isinstance(word, str)]
    rewards = [Path(found[1]) for word in parts if (found := re.match(r"(?:--reward=)?(?:trl:)?(.*\.py)::", word))]
    for path in [word for word in words if isinstance(word, Path)] + rewards:
        files = [file for file in files_under(path, [""]) if file.name != "README.md"] if path.is_dir() else [path]
        if path.suffix == ".parquet":
            files += path.parent.glob(f"{path.stem}.labels.json")
            files += sorted({Path(image) for row in read_rows(path, check_images=False) for image in row.images})
        parts += [f"{os.path.relpath(file, path)} {sha256(file)}" for file in files if file.is_file()]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def claim(out: Path) -> None:
    if not (out / RECORD).exists():
        if any(out.glob("[!.]*")):
            raise UserError(f"{out} is not empty, and has no {RECORD} of this script. Choose a new folder")
        write_json(out / RECORD, {})


def is_done(folder: Path, script: str) -> bool:
    return (last := folder / LAST_FILE[script]).exists() and (script != "predict.py" or read_json(last)["complete"])


def stage(folder: Path, script: str, *words: str | Path) -> None:
    """Run a script, unless it has finished on the same inputs. What is in its way is moved, never deleted."""
    print(f"\n== {script}", flush=True)
    record, inputs = read_json(folder.parent / RECORD), digest(*words)
    if (same := record.get(folder.name) == inputs) and is_done(folder, script):
        return print(f"done before: {folder}")
    if folder.exists() and not (same and "--resume" in words):
        aside = folder.rename(Path(tempfile.mkdtemp(prefix="earlier-", dir=folder.parent)) / folder.name)
        print(f"{folder} {'was stopped' if same else 'had other inputs'}, and is now {aside}", flush=True)
    write_json(folder.parent / RECORD, record | {folder.name: inputs})
    run(script, *words, "--output_dir", folder)
    if not is_done(folder, script):  # a trainer that SIGTERM stops exits with 0
        raise UserError(f"{script} was stopped; the same command continues")


def convert(data: Path, flags: list[str]) -> dict:
    """Every time, since only the converter knows which files an export holds. Returns the splits' summary."""
    print("\n== prepare_data.py", flush=True)
    shutil.rmtree(new := data.with_name("data.partial"), ignore_errors=True)
    run("prepare_data.py", "--shares", "90", "0", "10", "--val_share", "0.1", "--val_as_test", *flags, "--output", new)
    shutil.rmtree(data, ignore_errors=True)
    return read_json(new.rename(data) / "summary.json")["splits"]


def train(out: Path, name: str, model: str | Path, rows: Path) -> Path:
    """Train, and score the best step on the validation photos. Returns that model."""
    given, val = extra("FLAGS", "TRAIN_FLAGS", f"{name.upper()}_FLAGS"), out / "data/val.parquet"
    # Only crops: in a mirror, a letter or an arrow may be of another class.
    flags = ["--resume", "--image_transforms", "crop", "--image_transforms_strength", "0.3"]
    flags += ["--prompts_per_step", "8", "--num_generations", "8"] if name == "grpo" else []
    if not Path(model, "nanoground.json").exists():  # or else it keeps the prompt and the boxes that it has learnt
        flags += [] if os.environ.get("MODEL") else ["--native_prompt"]
        flags += [] if any(word.startswith("--box_") for word in given) else ["--box_decimals", "3"]
    if (rank := os.environ.get("LORA_RANK") or "16") != "0":
        flags += ["--lora_rank", rank, "--lora_vision", "--learning_rate", "2e-4" if name == "sft" else "1e-5"]
    stage(out / name, f"{name}.py", "--model", model, "--data", rows, "--eval_data", val, *flags, *given)
    baseline: list[str | Path] = ["--baseline", out / "val-sft"] if name == "grpo" else []
    stage(out / f"val-{name}", "evaluate.py", "--model", out / name / "best", "--data", val, *baseline, *extra("FLAGS"))
    return out / name / "best"


def main(out: Path, photos: Path, flags: list[str]) -> None:
    start, data = os.environ.get("MODEL") or "LiquidAI/LFM2.5-VL-450M", out / "data"
    if not photos.exists():
        raise UserError(f"{photos}: no such photo or folder")
    for given in (photos, Path(start), *(Path(flag.rpartition("=")[2]) for flag in flags)):
        if given.exists() and given.resolve().is_relative_to(out.resolve()):
            raise UserError(f"{given} is inside {out}, which this round may write anew. Give each round its own folder")
    if out.resolve().is_relative_to(photos.resolve()):
        raise UserError(f"{out} is inside {photos}, so its pictures would be labelled too. Choose another folder")
    claim(out)

    with locked(out / ".lock", wait=False):
        splits = convert(data, flags)
        if not splits.get("val", {}).get("rows"):
            raise UserError("no photo could be held out to choose the model by. Add other scenes, or a val split")
        best = train(out, "sft", Path(start) if os.path.isdir(start) else start, data / "sft.parquet")
        if os.environ.get("SKIP_GRPO", "") in ("", "0"):  # its start is a candidate, so on val it hands on no worse
            best = train(out, "grpo", best, data / ("grpo.parquet" if splits["grpo"]["rows"] else "sft.parquet"))
        if splits["test"]["rows"]:
            stage(out / "test", "evaluate.py", "--model", best, "--data", data / "test.parquet", *extra("FLAGS"))
        best_f1 = read_json(out / f"val-{best.parent.name}/scores.json")["val"].get("best_f1")
        words = ["--min_score", str(best_f1["min_score"] if best_f1 else 0), "--yolo", *extra("FLAGS")]
        stage(out / "labelled", "predict.py", "--model", best, "--images", photos, *words)
    if splits["test"].get("own") == "val":
        print(f"\nThe export has no test split: {out / 'test'} scores its validation split, which chose nothing")
    print(f"\nThe model is {best}. Its boxes, at the --min_score {words[1]} that val chose, are in {out / 'labelled'}")


if __name__ == "__main__":
    run_main(lambda: main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
