"""The shape of the package: its layers, and what may stand where."""

import ast
import re
from graphlib import TopologicalSorter

import pytest

from tests.train_helpers import ROOT

# A folder imports only from the lines above its own.
LAYERS = [
    {"errors", "flags", "parser", "reading", "redact", "utils", "writing"},
    {"data"},
    {"rewards", "sources"},
    {"model"},
    {"rollout"},
    {"evaluation"},
    {"training"},
    {"api"},
    {"__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
FILES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("nanoground/**/*.py")}
SCRIPTS = sorted(ROOT.glob("*.py"))


def imports(path):
    """Every module that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path}: a relative import"
            for alias in node.names:
                yield full if (full := f"{node.module}.{alias.name}") in FILES else node.module


def test_a_folder_imports_only_those_below_it():
    for name, path in FILES.items():
        own = name.split(".")[1]
        for imported in imports(path):
            assert own == "utils" or imported not in {script.stem for script in SCRIPTS}, f"{name} imports a root file"
            if imported.startswith("nanoground.") and own != "__init__":
                other = imported.split(".")[1]
                assert other == own or LEVEL[other] < max(LEVEL[own], 1), f"{name} imports {imported}"


def test_there_is_no_import_circle_and_the_top_is_tidy():
    TopologicalSorter({name: set(imports(path)) for name, path in FILES.items()}).prepare()
    assert len([path for path in (ROOT / "nanoground").iterdir() if path.is_file()]) <= 10
    folders = {path.parent.name for path in ROOT.glob("nanoground/*/__init__.py")}
    assert folders <= {path.parent.name for path in ROOT.glob("tests/*/test_*.py")}


@pytest.mark.parametrize("script", [path for path in SCRIPTS if path.stem != "utils"], ids=lambda path: path.name)
def test_help_is_short_and_help_all_has_every_flag(script, capsys):
    shown = []
    for flag in ("--help", "--help_all"):
        with pytest.raises(SystemExit):
            __import__(script.stem).main([flag])
        shown.append(capsys.readouterr().out)
    assert len(shown[0].splitlines()) <= 70
    own = re.findall(r'\b(?:add|more|add_argument)\(\s*"(--\w+)"', script.read_text())
    assert own and all(flag in shown[1] for flag in own)


@pytest.mark.parametrize("script", ["sft.py", "grpo.py"])
def test_a_trainer_imports_no_other_root_file_so_that_a_copy_runs_anywhere(script):
    assert not set(imports(ROOT / script)) & {path.stem for path in SCRIPTS}


@pytest.mark.parametrize("script", ["sft.py", "grpo.py"])
def test_the_loop_stands_in_the_script(script):
    steps = ["Accelerator(", "torch.optim.AdamW(", "in folder.steps:", "accelerator.backward(", "clip_grad_norm_("]
    steps += ['group["lr"] =', "optimizer.step()", "step % args.save_steps", "step % plan.eval_steps"]
    places = [(ROOT / script).read_text().index(text) for text in steps]
    assert places == sorted(places)


def test_nothing_writes_to_the_parsed_flags():
    for path in [*SCRIPTS, *FILES.values(), *ROOT.glob("scripts/**/*.py")]:
        if path.name == "parser.py":
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
                owner = ast.unparse(node.value)
                assert not re.fullmatch(r"(vars\()?(\w+\.)*args\)?", owner), f"{path}:{node.lineno}"
