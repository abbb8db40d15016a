"""The manual: its links lead somewhere, its commands parse, and those that need no GPU or download run."""

import inspect
import json
import re
import shlex
import shutil
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

import evaluate
import export
import grpo
import predict
import prepare_data
import prepare_evals
import sft
from nanoground.data.rows import read_rows, write_rows
from nanoground.parser import check_flags
from tests.data_helpers import photo, voc_xml, write
from tests.train_helpers import LFM2, ROOT, metrics

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
STAGES = {stage.__name__: stage for stage in (prepare_data, prepare_evals, sft, grpo, evaluate, predict, export)}


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    """The page's calls of a stage, as (its module, its flags). Dots stand for the required flags."""
    for line in "".join(blocks(page, "bash|sh")).replace("\\\n", " ").splitlines():
        if call := re.search(rf"\b({'|'.join(STAGES)})\.(?:py|sh) (.*)", line):
            flags = re.sub(r"^(…|\.\.\.)", "--data data/grpo.parquet --output_dir runs/more", call[2])
            yield STAGES[call[1]], shlex.split(flags, comments=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_scripts_exist_and_flags_parse(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    for script in re.findall(r"\b(?:scripts|tests|nanoground)/[\w/]+\.(?:sh|py)\b", text):
        assert (ROOT / script).is_file()
    for stage, flags in commands(page):
        stage.parse_args(flags) if hasattr(stage, "parse_args") else check_flags(stage.build_parser().parse_args(flags))


def test_the_code_that_is_quoted_is_the_scripts_own():
    quoted = {}
    for page in PAGES:
        for block in blocks(page, "python"):
            if found := re.match(r"# (sft|grpo)\.py: (\w+)\n", block):
                source = inspect.getsource(vars(STAGES[found[1]])[found[2]])
                body, code = textwrap.dedent(source.rpartition('"""\n')[2]).lstrip("\n"), block[found.end() :]
                assert body.endswith(code) if page.name == "README.md" else body == code, found[0]
                quoted.setdefault(page.name, []).append(found[2])
    assert quoted["README.md"] == ["grpo_loss"] and len(set(quoted["algorithm.md"])) == 7


def test_the_commands_from_labels_to_scores_run_as_written(tmp_path, monkeypatch):
    """Only the model, and the lengths of the runs, are made smaller."""
    monkeypatch.chdir(tmp_path)
    for number in range(12):
        photo(tmp_path / f"BCCD/JPEGImages/{number}.jpg", number)
        write(tmp_path / f"BCCD/Annotations/{number}.xml", voc_xml(f"{number}.jpg", [("WBC", (10, 5, 40, 20))]))
    stage, flags = next(commands("docs/data.md"))
    stage.main(flags)
    shutil.copytree("data/wbc", "data", dirs_exist_ok=True)

    short = ["--max_completion_length", "8", "--rollout", "transformers"]
    training = [*short, "--max_steps", "1", "--dataloader_num_workers", "0"]
    cut = ["--no-mask_truncated_completions"]  # random weights never end an answer
    for stage, flags in commands("docs/training.md"):
        stage.main(["--model", LFM2, *flags, *training, *cut * (stage is grpo)])
    assert len(metrics("runs/sft")) == len(metrics("runs/grpo")) == 1

    for stage in ("sft", "grpo"):  # these runs had no --eval_data
        shutil.copytree(f"runs/{stage}/final", f"runs/{stage}/best")
    photo(tmp_path / "street.jpg")
    for stage, flags in commands("docs/evaluation.md"):
        if "--predictions" in flags:
            shutil.copy("eval/sft/predictions.jsonl", "answers.jsonl")
        stage.main(flags if "--predictions" in flags else [*flags, *short])
    scores = {path.parent.name: json.loads(path.read_text()) for path in tmp_path.glob("eval/*/scores.json")}
    assert scores.keys() == {"sft", "grpo", "labels", "theirs"} and "baseline" in scores["grpo"]["test"]

    write(tmp_path / "my_rewards.py", blocks("docs/rewards.md", "python")[0])
    rows = [replace(row, columns={"difficulty": "easy"}) for row in read_rows("data/grpo.parquet")]
    Path("data/grpo.parquet").unlink()
    write_rows(Path("data/grpo.parquet"), rows)
    (flags,) = (flags for _, flags in commands("docs/rewards.md") if "my_rewards.py" in " ".join(flags))
    grpo.main(["--model", LFM2, *flags, *training, *cut])
    assert "reward/brevity" in metrics("runs/more")[0]
