import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from nanoground.data.rows import Row
from nanoground.errors import UserError
from nanoground.parser import Parser
from nanoground.rewards.weighted import Rewards, add_reward_flags
from tests.stages.test_utils import A, B, answer

ROOTS = (r"2\sqrt{3} units", "2*sqrt(3)", "2√3", r"The answer is 2 \sqrt{3} cm.")


def build(*argv, default=()):
    parser = Parser("")
    add_reward_flags(parser)
    return Rewards(parser.parse_args(argv), default)


def row(solution, **columns):
    messages = [
        {"role": "user", "content": [{"type": "image", "image": "/a.png"}, {"type": "text", "text": "How many?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": solution}]},
    ]
    return Row("7", messages, "count", columns, "rows.jsonl, row 8")


def test_the_default_is_weighted_and_any_flag_replaces_it():
    default = ("format:0.1", "ciou_f1:1.0")
    totals, each = build(default=default)([answer(A), answer(B), f"```{answer(A)}```"], [row(answer(A))] * 3)
    assert totals == [1.1, 0.1, 1.0] and each == {"format": [1, 1, 0], "ciou_f1": [1, 0, 1]}
    flags = ["--reward", "iou_f1_reward:-2", "exact_match", "--reward", "format"]
    assert build(*flags, default=default).names == ["iou_f1", "exact_match", "format"]


def asked(question, *labelled):
    one = row(json.dumps([{"label": label, "bbox": box} for label, box in labelled]))
    one.messages[0]["content"][1]["text"] = question
    return one


LEFT, RIGHT = [0, 0, 0.4, 0.4], [0.5, 0.5, 1, 1]


@pytest.mark.parametrize("names", [("cat", "dog"), ("K", "k")])
def test_labels_count_by_default_where_a_question_asks_for_several_classes(names):
    first, second = names
    rows = [
        asked(f"Find every object ({first}, {second})", (first, LEFT), (second, RIGHT)),
        asked("Find it", (first, LEFT)),
    ]
    swapped = [asked("", (second, LEFT), (first, RIGHT)).solution, asked("", (second, LEFT)).solution]
    rewards = build(default=["auto_ciou_f1:2"])
    rewards.check(rows)
    assert rewards([one.solution for one in rows], rows)[0] == [2, 2]
    assert rewards(swapped, rows) == ([0, 2], {"ciou_f1": [None, 1], "labeled_ciou_f1": [0, None]})
    assert rewards(swapped[1:], rows[1:])[1] == {"ciou_f1": [1]}
    assert build("--reward", "ciou_f1")(swapped, rows)[0] == [1, 1]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--reward", "cio"], "Choose from format"),
        (["--reward", "format:much"], "not a weight"),
        (["--reward", "format:nan"], "not a weight"),
        (["--reward", "format", "format_reward:2"], "twice"),
        (["--reward", "absent.py::fn"], "absent.py is not"),
        (["--reward", "judge"], "--judge_url"),
        (["--reward", "judge", "--judge_url", "v1", "--judge_model", "m"], "must begin with http"),
        (["--think_tag", "answer"], "two different"),
    ],
)
def test_bad_flags_fail_early(argv, message):
    with pytest.raises(UserError, match=message):
        build(*argv)


def test_a_users_function_gets_the_rows_columns(own):
    rewards = build("--reward", own("seen = {}\ndef fn(**given):\n seen.update(given)\n return [2, None]") + ":0.25")
    rewards.check([row("3", hard=True), row("3", elsewhere=1)])
    totals, each = rewards(["a", "b"], [row("3", hard=True), replace(row("4"), id="8")])
    assert totals[0] == 0.5 and math.isnan(totals[1]) and each == {"fn": [2, None]}
    assert sys.modules["mine"].seen == {
        "completions": ["a", "b"],
        "solution": ["3", "4"],
        "prompts": ["How many?"] * 2,
        "id": ["7", "8"],
        "task": ["count"] * 2,
        "images": [["/a.png"]] * 2,
        "hard": [True, None],
        "elsewhere": [None, None],
    }


def test_a_file_may_share_its_name_with_another_module(own):
    spec = own("import numpy\ndef fn(completions): return numpy.array([len(c) for c in completions])", "math")
    assert build("--reward", spec)(["abc"], [row("3")])[0] == [3]
    assert sys.modules["math"] is math


def test_each_file_imports_its_own_utils_or_else_ours(own):
    own("WORTH = 2", "a/utils"), own("WORTH = 30", "b/utils"), own("raise SystemExit", "b/numpy")
    specs = [
        own("from utils import format_reward as fn", "plain"),
        own("from utils import WORTH\ndef early(completions): return [WORTH]", "a/mine").replace("::fn", "::early"),
        own("import numpy\ndef late(completions):\n import utils\n return [utils.WORTH]", "b/mine")[:-2] + "late",
    ]
    assert build("--reward", *specs, "format")(["[]"], [row("[]")])[0] == [1 + 2 + 30 + 1]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def fn(**k): return [1 / 0]", r"reward fn raised ZeroDivisionError.*mine.py, line 1"),
        ("def fn(**k): return [1, 2]", "reward fn returned 2 values for 1"),
        ("def fn(**k): return 1", "reward fn must return a list"),
        ("def fn(**k): return [float('nan')]", "reward fn returned nan for rows.jsonl, row 8"),
        ("def fn(**k): return ['1']", "reward fn returned '1'"),
        ("def fn(completions, level): return [1]", "reward fn needs 'level'"),
        ("def other(): pass", "it has: other"),
        ("def fn(:", "SyntaxError"),
        ("def fn(**k): return {0: 1}", "reward fn must return a list"),
    ],
)
def test_a_broken_reward_is_named(own, source, message):
    with pytest.raises(UserError, match=message):
        rewards = build("--reward", own(source))
        rewards.check([row("3")])
        rewards(["3"], [row("3")])


def test_box_rewards_do_not_apply_to_text(capsys):
    rows = [row(answer(A)), row("3")]
    with pytest.raises(UserError, match="row 8: the answer '3' is not a JSON array of boxes"):
        build("--reward", "ciou_f1", "tag_format").check(rows)
    with pytest.raises(UserError, match="not a JSON array"):
        build("--reward", "ciou_f1", "exact_match").check([row("[1, 2]")])
    mixed = build("--reward", "ciou_f1", "exact_match")
    mixed.check(rows)
    assert "1 of 2 answers are not boxes" in capsys.readouterr().err
    assert mixed([answer(A), "3"], rows) == ([2, 1], {"ciou_f1": [1, None], "exact_match": [1, 1]})


def test_tag_format_rises_tag_by_tag():
    ladder = ["3", "<think>3", "<think></think>3", "<think></think><answer>3", "<answer>3</answer><think></think>"]
    ladder.append("<think>two\nand one</think>\n<answer>3</answer>")
    flawed = ["<think></think><answer></answer>", "<think></think><answer>3</answer>!", ladder[-1] * 2]
    totals = build("--reward", "tag_format")(ladder + flawed, [row("3")] * 9)[0]
    assert totals == [0, 0.125, 0.25, 0.375, 0.5, 1, 0.5, 0.5, 0]
    assert build("--reward", "tag_format", "--think_tag", "")(["<answer>3</answer>"], [row("3")])[0] == [1]


def test_boxes_are_read_from_the_answer_tag():
    rewards = build("--reward", "tag_format", "format", "iou_f1", "--think_tag", "why", "--answer_tag", "<box>")
    texts = [f"<why>```{answer(B)}```</why><box>{answer(A)}</box>", f"<why>```{answer(A)}```</why>"]
    assert rewards(texts, [row(answer(A))] * 2)[0] == [3, 0.25]
    assert rewards.answer(texts[0], row(answer(A))) == answer(A)
    tagged, plain = f"<answer>{answer(A)}</answer>", build("--reward", "format")
    assert [plain.answer(tagged, row(solution)) for solution in (answer(A), tagged)] == [tagged, answer(A)]
    assert plain([tagged] * 2, [row(answer(A)), row(tagged)])[0] == [0, 1]


def test_exact_match_takes_one_guess():
    texts = [" Red  car.", "<think>blue</think><answer>red car</answer>", "a red car", ""]
    texts.append("<answer>red car</answer><answer>bus</answer>")
    assert build("--reward", "exact_match")(texts, [row("<answer>red car</answer>")] * 5)[0] == [1, 1, 0, 0, 0]


def test_math_compares_values():
    cases = [
        (r"\frac{1}{2}", "<answer>0.5</answer>", 1),
        (r"2\sqrt{3}", r"So it is \boxed{\sqrt{12}}.", 1),
        (r"2\sqrt{3}", "2", 0),
        ("12", "The answer is 12.", 1),
        ("12", "", 0),
        ("12", "12 square units", 1),
        ("2", r"\sqrt{4} equals 2", 1),
        *((r"2\sqrt{3}", text, 1) for text in ROOTS),
        *(("2", text, 0) for text in ROOTS),
        (r"6\pi", r"6\pi square units", 1),
        ("6", r"6\pi square units", 0),
        ("a triangle", "12", None),
    ]
    rewards, (solutions, texts, expected) = build("--reward", "math"), zip(*cases)
    assert rewards(list(texts), [row(text) for text in solutions])[1]["math"] == list(expected)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(rewards, ["1+1"], [row("2")]).result()[0] == [1]
