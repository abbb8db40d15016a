"""Crowds: cut answers, repeats, and loops."""

import json

import pytest

from nanoground.evaluation.answers import AnswerReader, Completion
from nanoground.evaluation.boxes import detections
from nanoground.model.samples import Sampling
from nanoground.rewards.text import Tags
from tests.train_helpers import LFM2, encode, make_engine, make_policy, photo, row

READER = AnswerReader(Tags(), False)
A, NEAR_A, BESIDE_A = [0.1, 0.1, 0.5, 0.5], [0.1, 0.1, 0.5, 0.52], [0.2, 0.1, 0.6, 0.5]


def item(box, label="cat", **more):
    return {"label": label, "bbox": box, **more}


def detect(text, **known):
    return detections(Completion(text, **known), READER, lambda item: item["label"])


def test_a_repeat_is_dropped_and_counted_but_no_neighbour_and_no_other_class():
    items = [item(A), "junk", item(NEAR_A), item(BESIDE_A), item(A, "Cat"), item(A, image_id=1)]
    reading, repeats = detect(json.dumps(items), scores=[0.2, 0.9, 0.3, 0.4, 0.5], repeats=2)
    assert (reading.items, reading.scores, repeats) == (items[1:], [None, 0.9, 0.3, 0.4, 0.5], 3)
    assert detect(json.dumps(items))[0].items == items[:2] + items[3:]


@pytest.mark.parametrize("start", ["", "```json\n", '<think>not {"bbox": [0, 0, 1, 1]}</think><answer>'])
def test_an_answer_cut_anywhere_keeps_its_whole_boxes_with_their_scores(start):
    items = [item(A), item(BESIDE_A), item(A, "dog")]
    array = json.dumps(items)
    for end in range(len(array)):
        scores = [0.9] * ("think" in start) + [0.1, 0.2, 0.3][: array[:end].count("]")]
        reading, _ = detect(start + array[:end], truncated=True, scores=scores)
        whole = array[:end].count("}")
        assert (reading.items, reading.scores) == (items[:whole] or None, [0.1, 0.2, 0.3][:whole])
        assert bool(reading.unreadable) == (not whole)


def test_boxes_in_unfinished_reasoning_are_no_answer():
    assert detect(f"<think>perhaps {json.dumps(item(A))}, or", truncated=True)[0].unreadable


def test_a_crowd_is_no_loop():
    loops = Sampling(9999, end_loops=True).loops
    grid = [item([x / 10, y / 10, (x + 1) / 10, (y + 1) / 10]) for x in range(10) for y in range(4)]
    crowd = list(json.dumps(grid).encode())
    assert not any(loops(crowd[:end]) for end in range(len(crowd)))
    for cycle in (grid[:1], grid[:2]):
        assert loops(ids := list(json.dumps(grid + cycle * 5).encode())[:-9]) and not Sampling(9999).loops(ids)


@pytest.mark.parametrize("known_family", [True, False])
def test_the_engine_ends_a_loop_and_changes_nothing_before_it(tmp_path, monkeypatch, known_family):
    policy, sampling = make_policy(LFM2), Sampling(70, end_loops=True)
    prompts = encode(policy, [row(name, photo(tmp_path, name), f"Find {name}") for name in ("a", "cat", "blue")])
    monkeypatch.setattr(policy.family, "on_tree", known_family)
    engine, passes = make_engine(policy), []
    endless = engine.generate(prompts, Sampling(70))
    policy.model.get_output_embeddings().register_forward_hook(lambda _, __, logits: passes.append(len(logits)))
    ended = engine.generate(prompts, sampling)
    for short, long in zip(ended, endless, strict=True):
        assert short.ids == long.ids[: next((n for n in range(70) if sampling.loops(long.ids[:n])), None)]
    assert any(len(one.ids) < 70 and one.truncated for one in ended)
    assert len(passes) <= sum(len(one.ids) for one in ended) < sum(len(one.ids) for one in endless)
