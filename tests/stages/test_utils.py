import itertools
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import utils

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
A, B = [0.1, 0.2, 0.4, 0.6], [0.6, 0.5, 0.9, 0.9]
F1_REWARDS = [utils.iou_f1_reward, utils.ciou_f1_reward, utils.labeled_ciou_f1_reward]


def answer(*boxes, label="cat", **more):
    return json.dumps([{"label": label, "bbox": box, **more} for box in boxes])


def one(reward, completion, solution):
    (value,) = reward(completions=[completion], solution=[solution], prompts=["ignored"], trainer_state=None)
    return value


edges = st.lists(st.integers(0, 1000), min_size=2, max_size=2, unique=True).map(sorted)
boxes = st.tuples(edges, edges).map(lambda xy: [xy[i % 2][i // 2] / 1000 for i in range(4)])
leaves = st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=4)
items = leaves | st.fixed_dictionaries(
    {}, optional={"label": leaves, "image_id": leaves, "bbox": boxes | leaves | st.lists(leaves, max_size=5)}
)


def test_ciou_follows_the_formula():
    # Below IoU 0.5 the aspect term is off: IoU 1/7, centres 0.1·√2 apart, diagonal 0.3·√2.
    assert utils.ciou([0, 0, 0.2, 0.2], [0.1, 0.1, 0.3, 0.3]) == pytest.approx(1 / 7 - 1 / 9)
    assert utils.ciou([0, 0, 1, 1], [0, 0, 1, 0.4]) == pytest.approx(0.4 - 0.09 / 2)
    v = 4 / math.pi**2 * (math.atan(1) - math.atan(1 / 0.8)) ** 2
    assert utils.ciou([0, 0, 1, 1], [0, 0, 1, 0.8]) == pytest.approx(0.8 - 0.01 / 2 - v / (0.2 + v) * v, abs=1e-12)


@pytest.mark.parametrize(
    "gamed",
    [
        answer(A, A),
        answer(A, *([x / 4, y / 4, x / 4 + 0.25, y / 4 + 0.25] for x in range(4) for y in range(4))),
        answer([0, 0, 1, 1]),
        answer(A)[:-1] + ', 1, null, "x", {}]',
        answer(A).replace("0.4", "9" * 400),
        answer(A).replace("0.4", "9" * 5000),
        answer(A).replace("0.4", "NaN"),
        answer(A).replace("0.4", "1e999"),
        answer([False, False, True, True]),
        answer([0.4, 0.6, 0.1, 0.2]),
        answer([0, 0, 1e-200, 1e-200]),
        answer([str(v) for v in A]),
        f"```{answer(B)}``` ```{answer(A)}```",
        "[]",
        "[" * 100_000,
    ],
    ids=lambda text: text[-30:],
)
@pytest.mark.parametrize("reward", F1_REWARDS)
def test_gaming_scores_well_below_the_right_answer(reward, gamed):
    assert one(reward, answer(A), answer(A)) == 1
    assert 0 <= one(reward, gamed, answer(A)) < 0.7


@pytest.mark.parametrize("reward", F1_REWARDS)
def test_only_an_empty_array_answers_an_empty_target(reward):
    completions = ["[]", "```json\n[]\n```", "", "none", "[1]", "[[]]", "{}", answer(A)]
    assert reward(completions, ["[]"] * 8) == [1, 1, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("wrap", ["```json\n%s\n```", "Here:\n```\n%s\n```\nDone.", "```JSON %s```", "```json\n%s"])
def test_a_fence_earns_the_box_reward_but_not_the_format(wrap):
    assert one(utils.ciou_f1_reward, wrap % answer(A), answer(A)) == 1
    assert one(utils.format_reward, wrap % answer(A), answer(A)) == 0


def test_format_needs_a_label_and_a_valid_box_in_every_item():
    good = [answer(A, B), f" {answer(A)}\n", "[]", answer(A, label="```[]```")]
    bad = [answer(A, label=3), answer(A, [0, 0, 2, 1]), answer(A) + ".", answer(A)[1:-1], json.dumps([{"bbox": A}])]
    assert utils.format_reward(good + bad) == [1] * 4 + [0] * 5


@pytest.mark.parametrize(
    ("given_id", "wanted", "expected"), [(1, 1, 1), (0, 1, 0), (None, 0, 0), (True, 1, 0), (2, None, 1)]
)
def test_a_box_must_be_in_the_targets_image(given_id, wanted, expected):
    assert one(utils.iou_f1_reward, answer(A, image_id=given_id), answer(A, image_id=wanted)) == expected


def test_labels_count_only_in_the_labeled_reward():
    assert one(utils.ciou_f1_reward, answer(A, label="dog"), answer(A)) == 1
    assert one(utils.labeled_ciou_f1_reward, answer(A, label="dog"), answer(A)) == 0
    assert one(utils.labeled_ciou_f1_reward, answer(A, label=" CAT "), answer(A)) == 1


def test_classes_that_differ_only_in_case_stay_apart():
    white, black = answer(A, label="K"), answer(A, label="k")
    rewards = utils.labeled_ciou_f1_reward([black, white, black], [white] * 3, class_names=[["K", "k"]] * 2 + [["K"]])
    assert rewards == [0, 1, 1]
    right, swapped = (json.dumps([{"label": a, "bbox": A}, {"label": b, "bbox": B}]) for a, b in ("Kk", "kK"))
    assert utils.labeled_ciou_f1_reward([right, swapped], [right] * 2) == [1, 0]


def test_a_label_names_the_class_of_its_own_spelling_or_else_the_first_of_another_case():
    classes = ["Straße", "K", "k", "red Car", "Red car"]
    labels = ["STRASSE", " k ", "K", "RED CAR", "Red car", "red", 7, None]
    expected = ["Straße", "k", "K", "red Car", "Red car", None, None, None]
    assert [utils.find_class(label, classes) for label in labels] == expected


@pytest.mark.parametrize(
    ("completion", "solution", "expected"),
    [
        (answer([0.2, 0.3, 0.21, 0.31], label="any words"), answer(A), 1),
        (answer([0, 0, 0.7, 1]), answer(A), 1),
        (answer([0.1, 0.1, 0.2, 0.2]), answer([0.05, 0.05, 0.15, 0.15]), 1),  # on the corner
        (answer([0.3, 0.2, 0.52, 0.6]), answer(A), 0),  # it overlaps, but its centre is right of the target
        (answer([0.1, 0.5, 0.4, 0.72]), answer(A), 0),
        (answer(A, B), answer(A), 1),
        (answer(B, A), answer(A), 0),
        (answer([0.4, 0.6, 0.1, 0.2], A), answer(A), 0),
        (answer(A, image_id=0), answer(A, image_id=1), 0),
        (answer(B), answer(A, B), 1),
        (answer([0, 0.8, 0.1, 0.9]), answer(A, B), 0),
        ("[]", answer(A), 0),
        ("[]", "[]", 1),
        (answer(A), "[]", 0),
        ("nothing", "[]", 0),
    ],
)
def test_a_click_is_the_centre_of_the_first_box(completion, solution, expected):
    assert one(utils.BOX_REWARDS["click"], completion, solution) == expected


@seeded
@given(st.lists(boxes, min_size=1, max_size=4), st.lists(boxes, min_size=1, max_size=4))
def test_the_matching_is_the_best_of_all(predicted, targets):
    few, many = sorted([predicted, targets], key=len)
    best = max(sum(max(0, utils.ciou(a, b)) for a, b in zip(few, order)) for order in itertools.permutations(many))
    expected = 2 * best / (len(predicted) + len(targets))
    assert one(utils.ciou_f1_reward, answer(*predicted), answer(*targets)) == pytest.approx(expected)


@seeded
@given(st.text() | st.lists(items, max_size=4).map(json.dumps), st.integers(0, 200), st.lists(boxes, max_size=2))
def test_no_text_raises_or_leaves_the_range(text, cut, targets):
    for reward in utils.BOX_REWARDS.values():
        values = reward([text, text[:cut], f"```{text}"], [answer(*targets)] * 3)
        assert all(type(value) is float and 0 <= value <= 1 for value in values)


@seeded
@given(st.lists(boxes, max_size=4), st.text(), st.sampled_from([None, 2]))
def test_any_written_answer_parses_back(targets, label, indent):
    written = [{"label": label, "bbox": box} for box in targets]
    assert utils.parse_boxes(json.dumps(written, indent=indent, ensure_ascii=False)) == written


def test_image_tokens_are_reconciled_tile_by_tile():
    def check(runs, shapes):
        return utils.reconcile_image_tokens([t for run in runs for t in [1] + [9] * run] + [2], shapes, 9)

    shapes = [(4, 4), (4, 6), (5, 3)]  # 4, 6 and 2 features
    assert check([], []) is None
    assert check([4, 6, 2], shapes) is None
    assert check([10, 2], shapes) is None
    assert "11 image placeholders" in check([4, 5, 2], shapes) and "12 features" in check([4, 5, 2], shapes)
    assert "[6, 4, 2]" in check([6, 4, 2], shapes)
    assert "0 features" in check([1], [])
    assert utils.reconcile_image_tokens([9] * 16, [(4, 4)], 9, downsample_factor=1) is None
