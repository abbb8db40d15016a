import json

import pytest

from nanoground.data import phrasings
from nanoground.data.classes import declared_classes, target_labels
from nanoground.data.examples import Example, to_row
from nanoground.data.rows import Row
from nanoground.data.targets import Box
from nanoground.data.wording import Classes, NativePrompt, Wording, query_of, wording_of

BOX = (0.1, 0.2, 0.5, 0.75)


def ours(label, wording=0, asked=None, **options):
    return to_row(Example("0", "", ["a.png"], [Box(label, BOX)], asked or label), wording, **options)


def theirs(question, *labels, format_hint=False):
    return to_row(Example("0", "", ["a.png"], [Box(one, BOX) for one in labels], question=question), 0, format_hint)


@pytest.mark.parametrize("label", ["cat", "the 2nd {one} (left)", "is it a cat?", 'a "b" \\1'])
def test_what_is_asked_is_read_back_from_every_wording(label):
    count = len(phrasings.QUESTIONS) * len(phrasings.FORMAT_HINTS)
    assert {query_of(ours(label, wording)) for wording in range(count)} == {label}
    assert query_of(ours(label, format_hint=False)) == label


@pytest.mark.parametrize("format_hint", [True, False])
@pytest.mark.parametrize("question_first", [True, False])
def test_a_new_question_is_worded_as_the_test_rows_are(format_hint, question_first):
    options = {"format_hint": format_hint, "question_first": question_first}
    wording = wording_of([ours("cat", number, **options) for number in range(40)])
    assert wording == Wording(format_hint, question_first)
    assert wording.row("0", ["a.png"], "dog").prompt == ours("dog", **options).prompt


def test_a_question_of_the_users_own_is_remembered_only_if_most_rows_share_it():
    rows = [theirs(f"Find the {name} in this {{catalogue}}, please", name) for name in ("cat", "dog")]
    wording = wording_of([*rows, theirs("Anything?")])
    assert (wording.question, wording.ask) == ("Find the {label} in this {catalogue}, please", "class")
    assert wording.row("0", ["a.png"], "dog").prompt == rows[1].prompt
    one_for_all = wording_of([theirs("Detect the pets", "cat", "dog"), theirs("Detect the pets", "cat")])
    assert (one_for_all.question, one_for_all.ask) == ("Detect the pets", "all")
    assert wording_of([theirs(f"Which is number {n}?", "cat") for n in range(3)]).question is None
    assert wording_of([ours("cat", asked=phrasings.all_objects(["cat", "dog"]))]).ask == "all"


@pytest.mark.parametrize("format_hint", [True, False])
@pytest.mark.parametrize(
    ("rows", "question", "ask"),
    [
        (
            [("Detect all objects.", "cat"), ("Detect all objects.", "dog"), ("Detect all objects.",)],
            "Detect all objects.",
            "all",
        ),
        (
            [("List each hat and vest", "hat")] * 3 + [("List each hat and vest", "vest")],
            "List each hat and vest",
            "all",
        ),
        ([("Detect all Cars", "car")] * 3 + [("Detect all dogs", "dog")], "Detect all {label}s", "class"),
        ([("请框出图中的汽车", "汽车")] * 3 + [("请框出图中的狗", "狗")], "请框出图中的{label}", "class"),
        ([("Where is it?", "cat")] * 2, "Where is it?", "all"),
        ([("Who purrs?", "cat")] * 3 + [("Who barks?", "dog")], None, "class"),
    ],
)
def test_a_question_for_all_classes_is_told_from_one_for_each(rows, question, ask, format_hint):
    wording = wording_of([theirs(*one, format_hint=format_hint) for one in rows])
    assert (wording.question, wording.ask, wording.format_hint) == (question, ask, format_hint)


def test_each_difference_from_the_taught_wording_is_named():
    taught = Wording(False, True, "Box the {label}", "all", "Be brief")
    assert taught.differences(taught) == [] and Wording().differences(Wording(question=None)) == []
    assert Wording(objects="every object (a)").differences(Wording(objects="every object (a, b)"))
    said = "; ".join(Wording().differences(taught))
    assert all(words in said for words in ("after the image", "a format hint", "--ask class", "Box the", "system"))


def test_a_native_prompt_takes_only_our_questions_apart_and_orders_the_keys():
    native = NativePrompt("Boxes for {label}", "bbox_2d", ("image_id", "bbox", "label"), "The format")
    system, user, answer = Row("0", native.reword(ours("a {label}", 5, question_first=True))).messages
    assert system["content"][0]["text"] == "The format"
    assert user["content"] == [{"type": "image", "image": "a.png"}, {"type": "text", "text": "Boxes for a {label}"}]
    assert answer["content"][0]["text"] == json.dumps([{"image_id": 0, "bbox": BOX, "label": "a {label}"}])
    own = theirs("Find the cat left of the dog", "cat")
    assert native.reword(own) == own.messages


def test_classes_come_in_the_data_sets_order_and_referring_expressions_are_none(tmp_path):
    rows = [ours("dog"), ours("cat")]
    (tmp_path / "summary.json").write_text(json.dumps({"classes": ["dog", "emu", "cat"], "splits": {"sft": {}}}))
    assert declared_classes(tmp_path / "sft.parquet") == ["dog", "emu", "cat"]
    assert declared_classes(tmp_path / "other.parquet") == [] and target_labels(rows) == ["cat", "dog"]
    assert declared_classes(None, phrasings.all_objects(["dog", "cat (big)"])) == ["dog", "cat (big)"]
    assert target_labels([ours(f"the cat number {n}") for n in range(101)]) is None


def test_a_text_question_that_begins_like_ours_is_not_taken_apart():
    row = Wording(format_hint=False).row("0", ["a.png"], "the value of x", answer="3")
    assert query_of(row) is None and NativePrompt("Box {label}", "bbox", ()).reword(row) == row.messages


def test_which_rows_ask_for_several_classes():
    listed = [ours("K", asked=phrasings.all_objects(names)) for names in (["K", "k"], ["K"])]
    assert [Classes([]).asks_for_several(row) for row in (*listed, ours("K"))] == [True, False, False]
    assert Classes([]).names_for(listed[0]) == {"K", "k"}

    cats, dogs, both = (theirs("Detect the pets", *labels) for labels in (["cat"], ["dog"], ["cat", "dog"]))
    assert Classes([cats, dogs]).asks_for_several(cats) and not Classes([cats]).asks_for_several(cats)
    assert Classes([]).asks_for_several(both)
    two_images = Wording(question="Find what they share").row("0", ["a.png", "b.png"], "", both.solution)
    assert not Classes([two_images]).asks_for_several(two_images)
    assert not Classes([theirs("Describe", f"a{n}", f"b{n}") for n in range(60)]).asks_for_several(both)
