import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import utils
from nanoground.evaluation.answers import CAUSES, AnswerReader, Completion, explain
from nanoground.rewards.text import Tags
from tests.stages.test_utils import A, B, seeded

ONE, TWO = (json.dumps({"label": "cat", "bbox": box}) for box in (A, B))
STRICT, LENIENT = (AnswerReader(Tags(), lenient) for lenient in (False, True))


@pytest.mark.parametrize(
    ("text", "cause", "boxes"),
    [
        (f"{ONE}\n{TWO}", "single_object", [A, B]),
        (f'{{"objects": [{ONE}, {TWO}]}}', "single_object", [A, B]),
        (f"See [the photo]: it's here [{ONE}]", "text_before", [A]),
        (f"The first is {ONE}, and that's the other: {TWO}.", "text_before", [A, B]),
        (f"The box is {A}.", "text_before", [A]),
        ("There is none: []", "text_before", []),
        (f"[{ONE}] as {B} is a dog [sic]", "text_after", [A]),
        (f"[{ONE}]\n[{TWO}]", "text_after", [A, B]),
        ("[]<|im_end|>", "text_after", []),
        (f"```json\n[{ONE},\n{TWO},\n]\n```", "invalid_json", [A, B]),
        (f"[{ONE} {TWO}]", "invalid_json", [A, B]),
        (f"[{{bbox: {tuple(A)}}}]", "invalid_json", [A]),
        (f'[{ONE}, {{"bbox": [0.1, 0.1, 0.2, 0.9', "cut_off", [A]),
        (f'<think>{TWO}?</think><answer>[{{"bbox": {A}, "lab', "cut_off", [A]),
        (json.dumps([f"[{ONE}]"]), "text_in_list", [A]),
        (f"[{A}, {B}]", "bare_numbers", [A, B]),
    ],
)
def test_lenient_reads_every_whole_box_in_order(text, cause, boxes):
    assert STRICT.read(text).unreadable == cause and "--lenient" in explain(cause, lenient=False)
    reading = LENIENT.read(text)
    assert [item["bbox"] for item in reading.items] == boxes and (reading.unreadable, reading.repaired) == (None, cause)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" ", "empty"),
        ("I see no cat [sorry].", "no_boxes"),
        ("[", "cut_off"),
        ('[{"bbox": [0.1, 0.2, 0.3, 0.4', "cut_off"),
        (Completion(f"<think>Perhaps [{ONE}], or", truncated=True), "cut_off"),
        ("[" * 3000 + "]", "cut_off"),
        (f'{{"xywh": {A}}}', "single_object"),
        ('[{"bbox": [0.5, 0.5, 0.2, 0.9]}, 7]', "invalid_boxes"),
        ('[{"bbox": [1.01, 0.5, 1.05, 0.9]}]', "invalid_boxes"),
        ('[{"bbox": [NaN, 0, 1, 1]}]', "invalid_boxes"),
        ('[{"bbox": [-0.2, 0, 1, 1]}]', "out_of_range"),
    ],
    ids=lambda value: value[:40],
)
def test_no_box_and_no_empty_array_is_invented(text, cause):
    for reader in (STRICT, LENIENT):
        reading = reader.read(text)
        assert (reading.unreadable, reading.repaired, reading.clipped) == (cause, None, 0) and reading.items != []


def test_a_repair_shows_the_next_cause_and_uses_each_images_scale():
    text = "[{'bbox_2d': [20, 20, 80, 60], 'image_id': 1}, {'bbox_2d': [0, 0, 1002, 500], 'image_id': 0}]"
    assert LENIENT.read(text).unreadable == "bbox_2d_key"
    reading = LENIENT.read(pickle.loads(pickle.dumps(Completion(text, box_scales=[(1000, 500), (200, 100)]))))
    assert [item["bbox"] for item in reading.items] == [A, [0, 0, 1, 1]] and reading.clipped == 1


PIECES = [ONE, str(A), *"[]{}(),:'\"\\\n ", '"bbox"', '"bbox_2d"', "```", "1e999", "-", "null", "/*", "<answer>", "a"]


@seeded
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=25).map("".join))
def test_no_text_raises_and_lenient_changes_only_what_is_unreadable(text):
    strict, lenient = (reader.read(Completion(text, box_scales=[(9, 9)])) for reader in (STRICT, LENIENT))
    assert lenient == strict or strict.unreadable in CAUSES
    assert lenient.unreadable or lenient.items == [] or any(map(utils.valid_box, lenient.items))
