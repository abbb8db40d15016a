import json
from pathlib import Path

import pytest

from nanoground.data.rows import read_rows
from nanoground.evaluation.grading import metric_names, score
from nanoground.evaluation.scores import DETECTION_METRICS
from tests.rewards.test_rewards import build
from tests.stages.test_evaluate import in_scratch, record, run  # noqa: F401
from tests.stages.test_utils import A, B, answer

PETS = json.dumps([{"label": "cat", "bbox": A}, {"label": "dog", "bbox": B}])
ONE, TWO, NONE = record("one", answer(A)), record("two", answer(A, B)), record("none", "[]")
TEXT, CHOICE = record("text", "3", []), record("choice", "b", [], choices=["a", "b"])
FILES = {
    "one target": ([ONE], []),
    "no row with one target": ([TWO, NONE], ["format:0.1", "auto_ciou_f1"]),
    "several classes": ([record("pets", PETS, question="Find every object (cat, dog)")], ["auto_ciou_f1"]),
    "migbench": ([record("a", answer(A), task="diff", benchmark="migbench")], ["iou_f1"]),
    "text": ([TEXT], []),
    "choices": ([CHOICE], ["tag_format"]),
    "mixed": ([ONE, TEXT], ["ciou_f1", "own.py::length"]),
    "mixed, with no reward": ([TWO, TEXT], []),
}


@pytest.mark.parametrize("right", [True, False])
@pytest.mark.parametrize(("records", "reward_names"), FILES.values(), ids=FILES)
def test_the_metric_names_are_known_before_any_answer(records, reward_names, right):
    Path("own.py").write_text("def length(completions): return [len(text) for text in completions]")
    flags = ["--reward", *reward_names] if reward_names else []
    given = {line["id"]: line["messages"][-1]["content"] if right else "?" for line in records}
    scores = run(records, given, *flags)
    rows, rewards = read_rows("test.jsonl", check_images=False), build(*flags)
    rewards.check(rows)

    names = metric_names(rows, rewards)
    assert {"n", *names} == score(rows, list(given.values()), rewards).keys()
    numbers = {name for name, value in scores.items() if isinstance(value, int | float)}
    assert numbers - {"n", "photos", "missing", "dropped", "format_version", *DETECTION_METRICS} == set(names)


def test_no_reward_is_called_for_its_name():
    Path("own.py").write_text("def costly(completions): raise KeyError('called')")
    run([ONE], {"one": "[]"})
    rows = read_rows("test.jsonl", check_images=False)
    assert "reward/costly" in metric_names(rows, build("--reward", "own.py::costly"))
