"""A query is asked as the model was taught: the training rows, the checkpoint, the new question and the model card."""

import json
import re
import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest
from PIL import Image

import sft
from nanoground.data import phrasings
from nanoground.data.classes import is_tiled
from nanoground.data.examples import Example, to_row
from nanoground.data.rows import write_rows
from nanoground.data.targets import Box, format_target
from nanoground.data.wording import NativePrompt, query_of, wording_of
from nanoground.errors import UserError
from nanoground.model.settings import Settings
from tests.train_helpers import photo, rows_file, train

BOX = (0.1, 0.2, 0.5, 0.75)
TEXTS = ["click the Save button", "Find the exit", "Where is {label}?", "close this `window`.", "关闭窗口"]
NATIVE = NativePrompt("Boxes for {label}!", "bbox", ("label", "bbox"))


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setattr("nanoground.training.log.plot_curves", lambda *_: None)


def own_words(text, boxes=(BOX,), image="a.png", **options):
    answer = [Box(text, box) for box in boxes]
    return to_row(Example(text, phrasings.OWN_WORDS_TASK, [image], answer, text, text), **options)


def free_words(question, label="object", image="a.png", **options):
    return to_row(Example(question, "", [image], [Box(label, BOX)], question=question), **options)


def built_in(label, task="voc", **options):
    return to_row(Example(label, task, ["a.png"], [Box(label, BOX)], label), **options)


def flags(folder, **given):
    return SimpleNamespace(**{"model": str(folder), "native_prompt": None, "tile_size": None} | given)


def taught(folder, rows, **given):
    """The settings of a checkpoint that was trained on these rows, saved and read again."""
    Settings.of(flags(folder, **given), rows, NATIVE).save(folder)
    return Settings.of(flags(folder), native=NATIVE)


@pytest.mark.parametrize("make_row", [own_words, free_words])
@pytest.mark.parametrize("options", [{}, {"format_hint": False, "question_first": True}])
def test_what_stood_in_the_rows_is_what_a_user_types(tmp_path, make_row, options):
    rows = [make_row(text, **options) for text in TEXTS]
    settings = taught(tmp_path, rows)
    for text in [*TEXTS, "a new instruction"]:
        assert settings.question_row("0", ["a.png"], text).prompt == make_row(text, **options).prompt
    assert settings.example_row("a.png").prompt == rows[0].prompt
    assert sorted(settings.classes) == (sorted(TEXTS) if make_row is own_words else [])


def test_a_table_with_one_text_or_mostly_empty_answers_is_still_in_own_words():
    for rows in ([own_words("Find the exit")] * 3, [own_words(text, boxes=()) for text in TEXTS]):
        for hint in (True, False):
            wording = replace(wording_of(rows), format_hint=hint)
            assert wording.own_words and wording.ask == "class" and not wording.has_own_template
            assert query_of(wording.row("0", ["a.png"], "Find the exit")) == "Find the exit"


@pytest.mark.parametrize("text", TEXTS)
def test_a_native_prompt_asks_for_the_whole_text_in_training_and_afterwards(tmp_path, text):
    settings = taught(tmp_path, [own_words(text) for text in TEXTS], native_prompt=True)
    rows = [own_words(text), own_words(text, boxes=()), settings.question_row("0", ["a.png"], text)]
    assert {settings.prompt_text(row) for row in rows} == {f"Boxes for {text}!"}


@pytest.mark.parametrize("native_prompt", [False, True])
@pytest.mark.parametrize(("question", "classes"), [(None, ["object"]), (None, []), ("{label}", TEXTS)])
def test_an_earlier_releases_checkpoint_in_free_words_gets_the_query_alone(tmp_path, question, classes, native_prompt):
    stored = {"format_version": 1, "box_format": "bbox", "box_decimals": 2, "system_prompt": "", "tile_size": 0}
    stored |= {"image_splitting": False, "max_completion_length": 256, "format_hint": False, "question_first": False}
    stored |= {"question": question, "ask": "class", "system": "", "objects": "", "classes": classes}
    (tmp_path / "nanoground.json").write_text(json.dumps(stored | {"native_prompt": native_prompt}))
    settings = Settings.of(flags(tmp_path), native=NATIVE)  # its training left such questions out of the native prompt
    assert settings.prompt_text(settings.question_row("0", ["a.png"], TEXTS[0])) == TEXTS[0]


def test_a_class_goes_into_a_template_in_the_spelling_that_was_taught(tmp_path):
    def asked(settings, query):
        return settings.prompt_text(settings.question_row("0", ["a.png"], query))

    assert asked(Settings(format_hint=False), "the cat") == "Find the cat"  # an untuned model
    assert asked(taught(tmp_path, [built_in("WBC", format_hint=False)]), " wbc") == "Find WBC"
    rows = [free_words(f"Box the {name}, please", name, format_hint=False) for name in ("cat", "dog")]
    settings = taught(tmp_path, rows)
    assert asked(settings, "owl") == "Box the owl, please" and settings.example_row("a.png").prompt == rows[0].prompt
    varied = [free_words(f"{verb} the cat", "cat", format_hint=False) for verb in ("Box", "Show", "Mark")]
    settings = taught(tmp_path, varied)
    assert (asked(settings, "cat"), asked(settings, "Show the cat")) == ("Find cat", "Show the cat")


def test_a_data_row_is_asked_as_a_user_would_ask_for_it(tmp_path):
    def asked(settings, row):
        query = settings.query_in(row)
        return settings.prompt_text(row if query is None else settings.question_row(row.id, row.images, query, row))

    plain = {"format_hint": False}
    rows = [own_words("click Save", **plain), own_words("Find it", boxes=(), **plain), built_in("cat", **plain)]
    assert [asked(Settings(**plain), row) for row in rows] == ["click Save", "Find it", "Find cat"]
    by_class = taught(tmp_path, [built_in("dog", **plain)])
    assert [asked(by_class, row) for row in rows] == ["Find click Save", "Find Find it", "Find cat"]
    native = replace(by_class, native_prompt=True)
    assert [asked(native, row) for row in rows] == ["Boxes for click Save!", "Boxes for Find it!", "Boxes for cat!"]
    by_table = taught(tmp_path, [own_words(text, **plain) for text in TEXTS])
    assert [asked(by_table, row) for row in rows] == ["click Save", "Find it", "cat"]
    by_chats = taught(tmp_path, [free_words(text, **plain) for text in TEXTS])
    assert [asked(by_chats, row) for row in rows] == ["click Save", "Find it", "Find cat"]


def test_tiles_are_for_classes_and_not_for_own_words(tmp_path):
    by_class = taught(tmp_path, [built_in("cat")], tile_size=64)
    assert by_class.tile_size == 64 and is_tiled(by_class.question_row("0", ["a.png"], "cat"))
    assert not is_tiled(by_class.question_row("0", ["a.png"], "cat", like=built_in("cat", task="refcoco")))
    by_table = taught(tmp_path, [own_words("click Save")])
    assert by_table.tile_size == 0 and not is_tiled(by_table.question_row("0", ["a.png"], "click Save"))
    assert Settings.of(flags(tmp_path, tile_size=0)).own_words
    with pytest.raises(UserError, match="--tile_size is only for classes"):
        Settings.of(flags(tmp_path, tile_size=64))


@pytest.mark.parametrize(("make_row", "size", "side"), [(own_words, (3840, 2160), 20), (free_words, (900, 1600), 30)])
def test_the_advice_on_tiny_targets_works_for_rows_that_tiles_do_not_suit(tmp_path, make_row, size, side):
    Image.new("RGB", size).save(image := tmp_path / "screen.png")
    row = make_row("open the menu", image=str(image))
    row.messages[-1]["content"][0]["text"] = format_target(
        [Box("open the menu", (0, 0, side / size[0], side / size[1]))]
    )
    data = rows_file(tmp_path, [row])
    with pytest.raises(UserError, match="raise --max_image_tokens instead"):
        train("sft", data, tmp_path / "tiles", "--tile_size", 256)
    with pytest.raises(UserError, match="too small to learn") as refusal:
        train("sft", data, tmp_path / "refused")
    advice = re.search(r"Give (--\w+) (\d+)", str(refusal.value)).groups()
    (step,) = train("sft", data, tmp_path / "run", "--max_steps", 1, *advice)
    assert step["loss"] > 0 and not step["dropped_rows"]


@pytest.mark.parametrize("script", ["sft", "grpo"])
def test_both_trainers_take_own_words_with_augmentation_and_a_native_prompt(tmp_path, script):
    texts = ["close this window", "the red one", "the second tab"]
    rows = [own_words(text, image=photo(tmp_path, text)) for text in texts[:2]]
    rows.append(own_words(texts[2], boxes=(), image=photo(tmp_path, "tabs")))
    options = ["--native_prompt", "--image_transforms", "crop", "flip", "colour", "--reward", "click"]
    (step,) = train(script, rows_file(tmp_path, rows), tmp_path / "run", "--max_steps", 1, *options)
    assert [step[f"transforms/no_{kind}"] for kind in ("crop", "flip", "colour")] == [1, 1, 1]
    assert script == "sft" or step["reward/click"] == 0
    assert "Detect all instances of: close this window. " in (tmp_path / "run/final/README.md").read_text()


@pytest.mark.parametrize("make_row", [own_words, free_words])
def test_the_card_shows_a_real_question_and_a_command_that_repeats_the_run(tmp_path, make_row):
    Image.new("RGB", (64, 64)).save(image := tmp_path / "a.png")
    texts = ["""-say "it's ``` $HOME" here""", *TEXTS]
    write_rows(tmp_path / "rows.jsonl", [make_row(text, image=str(image), format_hint=False) for text in texts])
    run = tmp_path / "run"
    sft.main(f"--model random:lfm2-vl-tiny --data {tmp_path}/rows.jsonl --output_dir {run} --max_steps 1".split())

    card = (run / "final/README.md").read_text()
    training, program, labelling = (code for _, code in re.findall(r"^(`{3,})\w+\n(.*?)\n\1$", card, re.M | re.S))
    namespace = {"image": None}
    exec(re.search(r"^messages = .*?^]", program, re.M | re.S)[0], namespace)
    assert namespace["messages"][0]["content"][1]["text"] == texts[0]
    assert shlex.split(labelling)[-1] == f"--query={texts[0]}" and "Find object" not in card
    again = vars(sft.build_parser().parse_args(shlex.split(training)[3:]))
    assert json.loads(json.dumps(again, default=str)) == json.loads((run / "run.json").read_text())["flags"]
