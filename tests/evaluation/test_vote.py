"""The vote on written samples: its properties on seeded scenes, and its rules one by one."""

import json
from dataclasses import replace

import numpy as np
import pytest

from nanoground.evaluation import tiles
from nanoground.evaluation.answers import AnswerReader, Completion
from nanoground.evaluation.ballots import class_reader, voted_answer
from nanoground.model.settings import Settings
from nanoground.rewards.text import Tags
from nanoground.utils import iou, valid_box
from tests.train_helpers import row

READER = AnswerReader(Tags(), lenient=False)
ANY_CLASS = row("0", "a.png", "Detect all objects", answer="[]")
SEEDS = range(25)
A, B, C = [0.1, 0.1, 0.3, 0.3], [0.5, 0.5, 0.7, 0.7], [0.1, 0.6, 0.3, 0.9]


def item(box, label="cat", **more):
    return {"label": label, "bbox": [float(edge) for edge in box], **more}


def sample(*boxes):
    return Completion(json.dumps([box if isinstance(box, dict) else item(box) for box in boxes]))


def cut(*boxes, looped=False):
    return Completion(sample(*boxes)[:-1] + ', {"label": "cat", "bbox": [0.', truncated=True, looped=looped)


def voted(*samples, question=ANY_CLASS, settings=None):
    return voted_answer(samples, question, settings or Settings(), READER)


def boxes_of(answer):
    return [entry["bbox"] for entry in json.loads(answer)]


def scene(rng):
    """Up to six objects of two classes, which may overlap, but not so much that one is a repeat of another."""
    items = []
    for _ in range(rng.integers(7)):
        corner = rng.uniform(0.1, 0.5, 2)
        box = np.append(corner, corner + rng.uniform(0.15, 0.4, 2)).round(2)
        if all(iou(box, other["bbox"]) < 0.7 for other in items):
            items.append(item(box, str(rng.choice(["cat", "dog"]))))
    return items


def noisy_samples(rng):
    """Eight samples that miss, invent, shift and shuffle boxes. Two decimals make ties common."""
    objects = scene(rng)
    samples = []
    for _ in range(8):
        seen = [entry for entry in objects if rng.random() < 0.7] + scene(rng)[: rng.integers(2)]
        shifted = [item((entry["bbox"] + rng.uniform(-0.03, 0.03, 4)).round(2), entry["label"]) for entry in seen]
        write = cut if shifted and rng.random() < 0.2 else sample
        samples.append(write(*rng.permutation(shifted)))
    return samples


@pytest.mark.parametrize("seed", SEEDS)
def test_equal_samples_give_that_answer_back(seed):
    rng = np.random.default_rng(seed)
    objects = scene(rng)
    answer = voted(*[sample(*objects)] * int(rng.integers(2, 10)))
    assert answer == sample(*objects) and answer.scores == [1] * len(objects)
    assert not (answer.weaker or answer.truncated or answer.faulty_samples)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_order_of_the_samples_changes_nothing(seed):
    rng = np.random.default_rng(seed)
    samples = [*noisy_samples(rng), Completion("no idea")]
    answer = voted(*samples)
    for _ in range(4):
        again = voted(*(samples[number] for number in rng.permutation(len(samples))))
        assert (again, vars(again)) == (answer, vars(answer))
    assert answer.scores == sorted(answer.scores, reverse=True)
    assert all(0 < score <= 1 for score in [*answer.scores, *(entry["score"] for entry in answer.weaker)])
    assert all(map(valid_box, [*json.loads(answer), *answer.weaker]))


@pytest.mark.parametrize("seed", SEEDS)
def test_two_touching_objects_stay_two(seed):
    rng = np.random.default_rng(seed)
    left = np.array([0.2, 0.2, 0.5, 0.5])
    right = left + np.array([1, 0, 1, 0]) * rng.uniform(0.08, 0.3)  # from an IoU of 0.58 down to a shared edge
    samples = [sample(*(rng.permutation([left, right]) + rng.uniform(-0.01, 0.01, (2, 4)))) for _ in range(8)]
    answer = voted(*samples)
    assert np.allclose(sorted(boxes_of(answer)), [left, right], atol=0.01) and not answer.weaker


@pytest.mark.parametrize("seed", SEEDS)
def test_an_unreadable_sample_has_no_vote(seed):
    samples = noisy_samples(np.random.default_rng(seed))
    answer = voted(*samples)
    junk = [Completion(text) for text in ("", "It is a cat.", '[{"bbox": [0.5, 0.5, 0.1, 0.1]}]', "[1, 2]")]
    with_junk = voted(*samples, *junk * 3)
    assert sorted(boxes_of(with_junk)) == sorted(boxes_of(answer)) and len(with_junk.weaker) == len(answer.weaker)
    assert with_junk.faulty_samples == answer.faulty_samples + 12


def test_unreadable_samples_lower_a_score_only_where_they_are_most_of_the_samples():
    junk = Completion("It is a cat.")
    assert voted(*[sample(A)] * 4, *[junk] * 4).scores == [1]
    lone = voted(sample(A), *[junk] * 7)
    assert (boxes_of(lone), lone.scores) == ([A], [0.25])


def test_a_box_is_the_mean_and_its_score_the_sum_of_ious_over_the_voters():
    answer = voted(sample([0, 0, 0.4, 1], B), sample([0, 0, 0.6, 1]), sample(), sample())
    assert boxes_of(answer) == [[0, 0, 0.5, 1]]
    assert answer.scores == [pytest.approx((0.4 / 0.5 + 0.5 / 0.6) / 4, abs=1e-6)]
    assert answer.weaker == [item(B, score=0.25)]


def test_the_best_box_stands_in_only_where_most_samples_gave_one_and_none_agree():
    answer = voted(sample(B), sample(A), sample(A), sample(C), sample())
    assert (boxes_of(answer), answer.scores, len(answer.weaker)) == ([A], [0.4], 2)
    answer = voted(sample(A), sample(B), sample(), sample())
    assert (answer, answer.scores, len(answer.weaker)) == ("[]", [], 2)


def test_a_cut_sample_votes_on_the_boxes_that_it_reached_and_on_no_others():
    answer = voted(sample(A, B), sample(A, B), sample(A), cut(A), cut(A), cut(A))
    assert (boxes_of(answer), answer.scores) == ([A, B], [1, pytest.approx(2 / 3, abs=1e-6)])
    assert (answer.truncated, answer.faulty_samples) == (False, 3)

    answer = voted(cut(A, C), cut(A, B), cut(A, B), cut(A, B))  # the others wrote another box in C's place
    assert (boxes_of(answer), answer.weaker) == ([A, B], [item(C, score=0.25)])


def test_a_fault_of_most_samples_is_the_answers_fault():
    assert voted(cut(A), cut(A), sample(A)).truncated
    looped = voted(cut(A, A, A, looped=True), cut(A, A, looped=True))
    assert (boxes_of(looped), looped.truncated, looped.looped) == ([A], True, True)
    started = Completion('[{"label": "cat", "bbox": [0.', truncated=True)
    assert voted(started, started, sample()).truncated  # or the photo would be exported as background

    with_invalid = sample(A, [0.5, 0.5, 0.1, 0.1])
    assert READER.read(voted(with_invalid, with_invalid, sample(A))).invalid == 1
    assert READER.read(voted(with_invalid, sample(A), sample(A))).invalid == 0
    assert READER.read(voted(Completion("A cat."), Completion("A dog."))).unreadable == "no_boxes"


def test_boxes_join_only_within_a_class_and_an_image():
    answer = voted(sample(item(A, "cat")), sample(item(A, " Cat")), sample(item(A, "cat")), sample(item(A, "dog")))
    assert (json.loads(answer), answer.scores) == ([item(A, "cat")], [0.75])
    assert answer.weaker == [item(A, "dog", score=0.25)]
    letters = Settings(classes=["K", "k"])
    assert len(json.loads(voted(sample(item(A, "K")), sample(item(A, "k")), settings=letters))) == 2

    first, second = item(A, image_id=0), item(A, image_id=1)
    answer = voted(sample(first), sample(second), sample(second), question=row("0", "a.png", "b.png", "Where?"))
    assert json.loads(answer) == [second] and answer.weaker[0]["image_id"] == 0


def test_the_boxes_for_one_query_join_whatever_the_samples_call_them():
    question = row("0", "a.png", "Find person", answer="[]")
    samples = [sample(item(A, label)) for label in ("man", "person", "person", "walker")]
    answer = voted(*samples, question=question)
    assert (json.loads(answer), answer.scores) == ([item(A, "person")], [1])
    assert voted(*samples, question=question, settings=replace(Settings(), ask="all")).scores == [0.5]


def test_boxes_in_reasoning_have_no_vote():
    thought = Completion(f"<think>perhaps {sample(B)}</think><answer>{sample(A)}</answer>")
    assert voted(thought, thought) == sample(A)


def test_tiles_keep_their_weaker_boxes_unless_another_tile_has_the_object_in_its_answer():
    left, right = (0, 0, 100, 100), (60, 0, 160, 100)
    shared_in_left, shared_in_right = [0.7, 0.1, 0.9, 0.3], [0.1, 0.1, 0.32, 0.3]
    answers = {
        left: voted(sample(shared_in_left), sample(shared_in_left), sample(), Completion("?")),
        right: voted(sample(shared_in_right), sample(B), sample(), sample()),
    }
    joined = tiles.join(answers, READER)
    assert boxes_of(joined) == [[70 / 160, 0.1, 90 / 160, 0.3]] and joined.faulty_samples == 1
    assert joined.weaker == [item([110 / 160, 0.5, 130 / 160, 0.7], score=0.25)]


@pytest.mark.parametrize(
    "question, other_label, objects",
    [("Find red car", "car", 1), ("Detect all objects", "Red car", 1), ("Detect all objects", "bus", 2)],
)
def test_tiles_join_an_object_by_the_same_rule_on_labels(question, other_label, objects):
    left, right = item([0.5, 0.1, 1.0, 0.3], "red car"), item([0.0, 0.1, 0.5, 0.3], other_label)
    answers = {(0, 0, 100, 100): sample(left), (60, 0, 160, 100): sample(right)}
    class_of = class_reader(row("0", "a.png", question, answer="[]"), Settings())
    assert len(boxes_of(tiles.join(answers, READER, class_of))) == objects
