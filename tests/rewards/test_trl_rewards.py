"""Rewards that were written for TRL, apart from any model."""

import copy
import math
import sys

import numpy as np
import pytest
from PIL import Image

from nanoground.data.rows import Row
from nanoground.errors import UserError
from nanoground.rewards.sampled import Exchange, Sampled
from tests.rewards.test_rewards import build, row

SPY = "seen = {}\ndef fn(**given):\n seen.update(given)\n return [0] * len(given['completions'])"


def sampled(text, ids, its_row):
    return Sampled(text, Exchange(its_row.messages, text, ids))


def test_trls_own_rewards_run_unchanged(own):
    source = """
from trl.rewards import accuracy_reward, get_repetition_penalty_reward, get_soft_overlong_punishment
from trl.rewards import reasoning_accuracy_reward, think_format_reward
repeats, long = get_repetition_penalty_reward(2), get_soft_overlong_punishment(6, 4)
"""
    file = own(source).removesuffix("fn")
    names = ["think_format_reward", "accuracy_reward", "reasoning_accuracy_reward", "repeats", "long:2"]
    rewards, rows = build("--reward", *(f"trl:{file}{name}" for name in names)), [row("$3$"), row("$3$"), row("none")]
    rewards.check(rows)
    texts, ids = [r"<think>so</think>\boxed{3}", r"\boxed{3}", "<think></think>3"], [[1, 2], [5, 5, 5], [1, 2, 3, 4]]
    totals, each = rewards(list(map(sampled, texts, ids, rows)), rows)
    assert totals == [3, 0, 0] and each == {
        "think_format_reward": [1, 0, 1],
        "accuracy_reward": [1, 1, None],
        "reasoning_accuracy_reward": [1, 0, None],
        "repeats": [0, -0.5, 0],
        "long": [0, -0.25, -0.5],
    }
    columns = rewards.logged.columns(3)
    assert columns["logged/solution"] == ["$3$", "$3$", "none"] and columns["gold_parsed"][2] == "[unparseable]"
    assert columns["reasoning_accuracy_reward/gold_parsed"][1] == "[incomplete reasoning]"


def test_a_chat_without_images_holds_strings_and_a_column_of_solutions_wins(own):
    turns = [("system", "Be brief"), ("user", "1?"), ("assistant", "1"), ("user", "2?"), ("assistant", "It is 2")]
    messages = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    build("--reward", "trl:" + own(SPY))(["two", ""], [Row("a", messages, columns={"solution": "2"}), row("3")])
    seen = sys.modules["mine"].seen
    assert seen["prompts"][0] == [{"role": role, "content": text} for role, text in turns[:-1]]
    assert seen["solution"] == ["2", "3"] and seen["images"][0] == [] and seen["image"][0] is None


def test_a_photo_is_read_when_a_reward_looks(own, tmp_path):
    one = row("3")
    one.messages[0]["content"][0]["image"] = str(tmp_path / "late.png")
    rewards = build("--reward", "trl:" + own(SPY))
    for look in (
        lambda image: image.size,
        lambda image: np.asarray(image).shape[1::-1],
        lambda i: copy.deepcopy(i).size,
    ):
        (tmp_path / "late.png").unlink(missing_ok=True)
        rewards(["3"], [one])
        image = sys.modules["mine"].seen["image"][0]
        with pytest.raises(UserError, match="late.png is missing"):
            look(image)
        Image.new("RGB", (4, 2), "red").save(tmp_path / "late.png")
        assert look(image) == (4, 2) and image.resize((1, 1)).getpixel((0, 0)) == (255, 0, 0)
        assert isinstance(image, Image.Image) and not hasattr(image, "nothing")


def test_async_rewards_run_side_by_side_on_one_lasting_loop(own):
    source = """
import asyncio
both = asyncio.Barrier(2)
async def fn(completions, **given):
    await asyncio.wait_for(both.wait(), 600)
    return [len(one[0]["content"]) for one in completions]
class Other:
    async def __call__(self, **given):
        return [10 * value for value in await fn(**given)]
other = Other()
"""
    spec = "trl:" + own(source)
    rewards = build("--reward", spec, "exact_match", spec.removesuffix("fn") + "other")
    for text, expected in (("3", [1, 1, 10]), ("four", [4, 0, 40])):
        each = rewards([text], [row("3")])[1]
        assert list(each.items()) == [(name, [value]) for name, value in zip(rewards.names, expected)]


def test_nan_is_none_as_in_trl_and_no_batch_is_empty(own):
    source = "def fn(completions, **_):\n completions[0]\n return (x for x in [float('nan'), True, None])"
    rewards = build("--reward", "trl:" + own(source))
    totals, each = rewards(["a"] * 3, [row("3")] * 3)
    assert each == {"fn": [None, 1, None]} and math.isnan(totals[0])
    assert rewards([], []) == ([], {"fn": []})


def test_what_is_logged_is_of_the_last_batch_and_spares_the_trainers_names(own, capsys):
    source = """
import numpy as np
def fn(completions, log_metric, log_extra, **_):
    for number, _ in enumerate(completions):
        log_metric(name="hits", value=np.float32(number))
        log_extra(column="number", values=[np.int64(number)])
    log_metric("time/judge", 2)
    log_extra("reward", np.array([np.nan, 1]))
    log_extra("short", [1])
    return [0, 0]
"""
    rewards = build("--reward", "trl:" + own(source))
    for _ in range(2):
        rewards(["a", "b"], [row("3")] * 2)
        assert rewards.logged.metrics == {"hits": [0, 1], "logged/time/judge": [2]}
        assert rewards.logged.columns(2) == {"number": [0, 1], "logged/reward": [None, 1]}
    assert capsys.readouterr().err.count("fn logged 1 values of 'short' for 2 completions") == 1


@pytest.mark.parametrize(
    ("prefix", "source", "message"),
    [
        ("trl:", "async def fn(**k): return [1 / 0]", r"reward fn raised ZeroDivisionError.*mine.py, line 1"),
        ("trl:", "async def fn(**k): raise SystemExit(3)", "reward fn raised SystemExit: 3"),
        ("trl:", "async def fn(**k): return []", "returned 0 values for 1"),
        ("trl:", "def fn(**k): return [float('inf')]", "returned inf for rows.jsonl, row 8"),
        ("trl:", "def fn(level, **k): return [1]", "needs 'level'"),
        ("trl:", "def fn(completion_ids, **k): return [*map(len, completion_ids)]", "completion_ids is None.*--predic"),
        ("trl:", "def fn(trainer_state): return [trainer_state.global_step]", "trainer_state is None: no training run"),
        ("", "def fn(completion_ids): pass", "needs 'completion_ids'.*name it as trl:"),
        ("", "def fn(completions): return [completions[0][0]['content']]", "name it as trl:"),
        ("trl:", None, "write trl:file.py::function"),
    ],
)
def test_a_reward_that_cannot_run_is_refused_with_the_cause(own, prefix, source, message):
    with pytest.raises(UserError, match=message):
        rewards = build("--reward", prefix + (own(source) if source else "accuracy_reward"))
        rewards.check([row("3")])
        rewards(["3"], [row("3")])
