import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoground.data.chats import text_of
from nanoground.data.targets import check_target, format_target
from nanoground.errors import UserError
from nanoground.sources.turns import Unreadable, answer_boxes, plain_text
from tests.data_helpers import by_id, counts, photo, prepare, question, write
from tests.generated_mgrounding import WEIGHTS, box, conversation, record, ref

B = box(100, 200, 300, 400)


def convert(tmp_path, records, *flags):
    manifest = write(tmp_path / "MGrounding-630k.json", records)
    flags = ["--input", manifest, "--skip_image_check", *flags]
    splits, summary = prepare(tmp_path / "out", "mgrounding", *flags, check_images=False)
    return by_id(splits), summary


def test_every_generated_turn_gives_its_boxes_in_their_images(tmp_path):
    rng = random.Random(1)
    records, expected = zip(*(conversation(rng, number) for number in range(300)))
    rows, summary = convert(tmp_path, records)
    got = {
        tuple(map(int, key.split("/")[1:])): [(item["image_id"], item["bbox"]) for item in json.loads(row.solution)]
        for key, row in rows.items()
    }
    assert got == {(n, t): boxes for n, turns in enumerate(expected, 1) for t, boxes in enumerate(turns, 1)}
    assert {row.task for row in rows.values()} == set(WEIGHTS) and not summary["skipped"]
    assert not any("<" in text_of(message) for row in rows.values() for message in row.messages)


@pytest.mark.parametrize(
    ("subset", "asked", "answer", "images"),
    [
        ("Group_Grounding", f"Find {ref('the second image on a wall')}", f"It's in the third image. {B}", [2]),
        ("Group_Grounding", "Find it", f"{ref('the first frame')}{B}, in the last image.", [3]),
        ("Object_Tracking", f"Track {B}", f"Image-2:{B}\nImage-3: {B}, Image-4:{B}", [1, 2, 3]),
        ("Object_Tracking", f"Given the object in the first image {B}, locate it in the 4-th image.", B, [3]),
        ("Free-Form", "Which?", f"Image-1 shows a leash. In Image-2, the dog {B} matches Image-3.", [1]),
        ("Free-Form", "Which?", f"Image-2 has {B} and {B}, unlike Image-1. Image-4 has one. It is {B}.", [1, 1, 3]),
        ("Free-Form", "Which?", f"It is {ref('the cup in Image-3')}{B}.", [2]),
        ("Region_Locating", "Locate the 2th region in the source image.", f"The second image is at {B}", [0]),
        ("Common_Object", "Locate this object in the 1th image.", B, [0]),
        ("Difference", "What was added in the second image?", B, [1]),
        ("Group_Grounding", "Find it", B, [None]),
        ("Group_Grounding", "Find it", f"It's in the first and second image. {B}", [None]),
        ("Object_Tracking", "Track it", f"Image-2:{B}{B}", [1, None]),
        ("Object_Tracking", "Find it in the 3rd image", f"The first image's car is at {B}", [None]),
        ("Free-Form", "Find it in Image-2", f"{B}, which is like that of Image-1.", [None]),
        ("Free-Form", "Which?", f"Image-2 has a cup like that of Image-1 {B} and {B}. Image-3: {B}", [None, None, 2]),
        ("Free-Form", "Which?", f"The cup of Image-1 is at {B} in Image-2.", [None]),
        ("Difference", "What changed from the first image?", B, [None]),
    ],
)
def test_which_image_a_box_is_in(subset, asked, answer, images):
    assert [found.image_id for found in answer_boxes(asked, answer, subset, 4)] == images


@pytest.mark.parametrize(
    ("subset", "asked", "answer", "reason"),
    [
        ("Group_Grounding", "Find it", f"It's in the fifth image. {B}", "not there"),
        ("Object_Tracking", "Track it", f"Image-0:{B}", "not there"),
        ("Region_Locating", "Where?", box(300, 200, 100, 400), "inverted"),
        ("Region_Locating", "Where?", box(300, 200, 1900, 400), "far outside"),
        ("Region_Locating", "Where?", B + B[:20], "broken box"),
    ],
)
def test_a_broken_answer_is_unreadable(subset, asked, answer, reason):
    with pytest.raises(Unreadable, match=reason):
        answer_boxes(asked, answer, subset, 4)


def test_a_box_in_a_question_is_converted():
    item = '{"bbox": [0.1, 0.2, 0.3, 0.4]'
    text = plain_text(f"<image>\nSee {ref('a car')}{B} and, in Image-2, {B}. In Image-3, find {B}.", 3)
    assert text == f'See a car {item}}} and, in Image-2, {item}, "image_id": 1}}. In Image-3, find {item}}}.'


def test_a_turn_keeps_the_context_that_it_depends_on(tmp_path):
    first, alone, leaning = "Describe Image-1.", f"Box this: {ref('a sign with words on it')}.", "And the dog by it?"
    answer = f"It's in the second image. {B}"
    records = [
        record("Group_Grounding", 2, first, "A street.", alone, answer, leaning, answer),
        record("Group_Grounding", 2, alone, B[:20], leaning, answer, alone, answer),
    ]
    rows, summary = convert(tmp_path, records, "--shares", 0, 0, 1)
    assert list(rows) == ["Group_Grounding/1/2", "Group_Grounding/1/3", "Group_Grounding/2/3"]
    standing, dependent, _ = rows.values()
    assert len(standing.messages) == 2 and question(standing).endswith("\nFind a sign with words on it.")
    history = [text_of(message) for message in dependent.messages[:4]]
    assert history == [first, "A street.", "Box this: a sign with words on it.", standing.solution]
    assert question(dependent).endswith(leaning) and dependent.images == standing.images
    assert counts(summary) == dict.fromkeys(
        ["no box in the answer", "broken box", "depends on a turn that could not be read"], 1
    )
    assert "row 1, turn 1" in summary["skipped"]["Group_Grounding"]["no box in the answer"]["example"]


def test_boxes_whose_image_is_unknown_are_kept_with_the_turns_after_them(tmp_path):
    later = f"Give the area mentioned in this sentence: {ref('a cup')}."
    records = [
        record("Difference", 2, "Give me the coordinates of their difference.", B),
        record("Free-Form", 2, "Which?", f"Unlike Image-1, Image-2 has {B}", "And beside it?", f"Image-1: {B}"),
        record("Group_Grounding", 2, "Hello", "Hi", later, f"Image-2: {B}", f"{ref('A cat')}, as you mentioned", B),
    ]
    rows, summary = convert(tmp_path, records)
    assert rows["Difference/1/1"].solution == '[{"label": "object", "bbox": [0.1, 0.2, 0.3, 0.4]}]'
    turns = {key: len(row.messages) // 2 for key, row in rows.items() if not key.startswith("Diff")}
    assert turns == {"Free-Form/2/1": 1, "Free-Form/2/2": 2, "Group_Grounding/3/2": 1, "Group_Grounding/3/3": 3}
    assert set(summary["assumed"]) == {"Difference", "Free-Form", "Group_Grounding"}


def test_a_subset_that_loses_over_a_twentieth_warns(tmp_path, capsys):
    broken = {"Difference": 2, "Common_Object": 1}
    records = [
        record(subset, [f"{i}.png"], "Where?", B[:20] if i < count else B)
        for subset, count in broken.items()
        for i in range(20)
    ]
    (note,) = convert(tmp_path, records, "--shares", 1, 0, 0)[1]["notes"]
    assert note.startswith("Difference lost 2 of its 20 turns (10.0%") and note.endswith("broken box")
    assert note in capsys.readouterr().err
    (tmp_path / "out").rename(tmp_path / "first")
    held = write(
        tmp_path / "held.json", [{"messages": asking(f"{tmp_path}/Common_Object/photos/{i}.png")} for i in (8, 9)]
    )
    _, summary = convert(tmp_path, records, "--shares", 1, 0, 0, "--exclude", held)
    assert len(summary["excluded_photos"]) == 2 and summary["notes"] == [note]


def asking(image):
    return [{"role": "user", "content": [{"image": image}]}, {"role": "assistant", "content": "[]"}]


def test_malformed_conversations_are_counted(tmp_path):
    good = record("Referring_Grounding", 2, "Where?", B)
    bad = [
        {"images": ["elsewhere/a.jpg"]},
        good | {"conversations": None},
        good | {"conversations": good["conversations"][::-1]},
        good | {"images": good["images"] * 2},
        record("Referring_Grounding", 2, "Where?"),
        record("Referring_Grounding", 2, "Where <|im_end|>?", B),
    ]
    rows, summary = convert(tmp_path, [good, *bad])
    assert len(rows) == 1 and list(counts(summary).values()) == [1] * len(bad)


def test_photos_are_found_below_a_home_path_and_missing_ones_counted(tmp_path):
    records = [record("Region_Locating", [name], "Where?", B) for name in ("a.png", "gone.png")]
    write(tmp_path / "MGrounding-630k.json", records)
    with pytest.raises(UserError, match="no usable rows\nskipped 2 in Region_Locating: missing or corrupt photo"):
        prepare(tmp_path / "out", "mgrounding", "--input", tmp_path)
    path = photo(tmp_path / "home/author/sets/MGrounding-630k/Region_Locating/photos/a.png")
    splits, summary = prepare(tmp_path / "out", "mgrounding", "--input", tmp_path)
    assert [row.images for row in splits["sft"]] == [[str(path)]] and "image_id" not in splits["sft"][0].solution
    assert counts(summary) == {"missing or corrupt photo": 1}


PIECES = [B, B[:15], box(5, 5, 5, 5), ref("a"), ref(""), "<|object_ref_end|>", "<image>", "Image-2", "Image-9", ":"]
PIECES += [". ", " ", "\n", "in the ", "third image", "21st frame", "last image", "find ", "ſecond image", "Image-٢"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(TEXTS, TEXTS, st.sampled_from(list(WEIGHTS)), st.integers(1, 4))
def test_any_turn_is_unreadable_or_gives_a_valid_target(asked, answer, subset, num_images):
    try:
        found = answer_boxes(asked, answer + B, subset, num_images)
        text = plain_text(asked, num_images)
    except Unreadable:
        return
    assert len(found) == answer.count(B) + 1 and "<" not in text
    assert check_target(format_target(found), num_images) == format_target(found)


@pytest.mark.realdata
def test_the_row_that_the_authors_print(tmp_path, real_data):
    rows, _ = convert(tmp_path, json.loads((real_data / "mgrounding" / "group_grounding_row.json").read_text()))
    assert [json.loads(row.solution) for row in rows.values()] == [
        [{"label": "a statue of a man", "bbox": [0.316, 0.058, 0.764, 0.999], "image_id": 2}],
        [{"label": "a woman wearing an orange shirt", "bbox": [0.408, 0.656, 0.578, 0.997], "image_id": 0}],
    ]


@pytest.mark.parametrize(("words", "label"), [("Find", "the cat"), ("Find the dog next to", "object")])
def test_a_landmark_in_the_question_is_not_the_label(words, label):
    question = f"{words} <|object_ref_start|>the cat<|object_ref_end|>"
    assert answer_boxes(question, box(1, 2, 3, 4), "Free-Form", 1)[0].label == label
