"""Other trainers' rows."""

import base64
import io
import json
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import prepare_data
from nanoground.data.chats import text_of
from nanoground.data.examples import Tally, to_row
from nanoground.data.images import load_image
from nanoground.data.phrasings import format_hint
from nanoground.data.rows import read_rows
from nanoground.errors import UserError
from nanoground.sources import chats
from tests.data_helpers import boxes, counts, detailed, go_offline, photo, prepare, question, write

TARGET = '[{"label": "cat", "bbox": [0.1, 0.2, 0.5, 0.8]}]'
PIXELS = [10, 10, 50, 40]


def read(file, tally, *flags):
    args = prepare_data.parse_args(["--source", "chats", "--input", str(file), "--output", "unused", *flags])
    return list(chats.read(args, file.parent, tally))


def png():
    Image.linear_gradient("L").resize((100, 50)).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def url(data):
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(data).decode()}}


def chat(asked="<image>Find cat", answer=TARGET):
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]


def row(asked="<image>Find cat", answer=TARGET, **columns):
    return {"messages": chat(asked, answer), "images": ["a.png"]} | columns


FIND = {"type": "text", "text": "Find cat"}
EMBEDDED = {"bytes": png(), "path": "gone.png"}
LAYOUTS = {
    "llama_factory": (row(), None),
    "alpaca": ({"instruction": "<image>Find cat", "input": "", "output": TARGET, "images": ["a.png"]}, None),
    "llava": (
        {
            "image": "a.png",
            "conversations": [{"from": "human", "value": "<image>\nFind cat"}, {"from": "gpt", "value": TARGET}],
        },
        None,
    ),
    "openai_data": ({"messages": chat([url(png()), FIND])}, None),
    "openai_path": ({"messages": chat([{"type": "input_image", "image_url": "a.png"}, FIND])}, None),
    "qwen": (
        {
            "messages": chat(
                [{"image": "a.png"}, FIND], '```json\n[{"bbox_2d": [100, 200, 500, 800], "label": "cat"}]\n```'
            )
        },
        "thousandths",
    ),
    "swift": (row("<image>Find <ref-object>", "<bbox>", objects={"ref": ["cat"], "bbox": [PIXELS]}), "pixels"),
    "swift_json": (
        row(
            answer='[{"bbox_2d": <bbox>, "label": "<ref-object>"}]',
            objects={"ref": ["cat"], "bbox": [PIXELS], "bbox_type": ["real"]},
        ),
        None,
    ),
    "swift_2": (
        {
            "query": "<image>Find <ref-object>",
            "response": "<bbox>",
            "images": ["a.png"],
            "objects": json.dumps([{"caption": "cat", "bbox": PIXELS, "bbox_type": "real", "image": 0}]),
        },
        None,
    ),
    "vlm_r1": ({"image": "a.png", "problem": "Find cat", "solution": PIXELS, "normal_caption": "cat"}, "pixels"),
    "trl_messages": (row([{"type": "image"}, FIND], [{"type": "text", "text": TARGET}], images=[EMBEDDED]), None),
    "trl_completion": ({"prompt": chat("Find cat")[:1], "completion": chat()[1:], "images": [EMBEDDED]}, None),
    "trl_solution": ({"prompt": "Find cat", "solution": json.loads(TARGET), "image": EMBEDDED}, None),
}


@pytest.fixture
def save(tmp_path):
    write(tmp_path / "a.png", png())

    def save(*records):
        return write(tmp_path / "in.jsonl", "\n".join(map(json.dumps, records)))

    return save


@pytest.fixture
def convert(save, tmp_path_factory):
    def convert(*records, flags=()):
        flags = ["--input", save(*records), "--shares", 0, 0, 1, "--no-format_hint", *flags]
        splits, summary = prepare(tmp_path_factory.mktemp("out"), "chats", *flags)
        return splits["test"], summary

    return convert


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_trainer_names_the_command_that_gives_the_same_pixels_and_box(tmp_path, monkeypatch, save, name):
    monkeypatch.chdir(tmp_path)
    record, scale = LAYOUTS[name]
    if name.startswith("trl"):
        pq.write_table(pa.Table.from_pylist([record]), file := tmp_path / "my rows.parquet")
    else:
        file = write(tmp_path / "my rows.json", [record]) if name == "llava" else save(record)
    with pytest.raises(UserError) as refusal:
        read_rows(file)
    (command,) = (shlex.split(line)[2:] for line in str(refusal.value).splitlines() if "prepare_data.py" in line)
    if scale:
        with pytest.raises(UserError, match="row 1: .*outside 0-1; give --boxes_in"):
            prepare_data.main(command)
    prepare_data.main([*command, "--no-format_hint", *(["--boxes_in", scale] if scale else [])])
    (one,) = read_rows(f"{command[-1]}/sft.parquet")
    assert (question(one), one.solution) == ("Find cat", TARGET) and one.prompt[0]["content"][0]["type"] == "image"
    assert [load_image(path) for path in one.images] == [load_image(tmp_path / "a.png")]


def test_a_slip_in_a_row_of_ours_names_no_converter(save):
    with pytest.raises(UserError, match="message is empty$"):
        read_rows(save({"messages": chat("Find cat", " ")}))


def test_a_data_url_may_be_longer_than_a_row(save, convert):
    record = {"messages": chat([url(png() + bytes(800_000)), FIND])}
    with pytest.raises(UserError, match="(?s)local file.*--source chats"):
        read_rows(save(record))
    assert convert(record)[0][0].solution == TARGET


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ('{"bbox_2d": [100, 200, 500, 800], "label": "cat"}', TARGET),
        ("[{'label': 'cat', 'bbox': [100, 200, 500, 800]}]", TARGET),
        (" (100, 200, 500, 800)", TARGET),
        ("[100, 200, 500, 800].", TARGET),
        ("(100,200),(500,800)", TARGET),
        ("[100, 200, 500, 800]\n[100, 200, 500, 800]", f"{TARGET[:-1]}, {TARGET[1:]}"),
        ("[[100, 200, 500, 800]]", TARGET),
        (["100", "200", "500", "800"], TARGET),
        ('It is here: ```json\n[{"bbox_2d": [100, 200, 500, 800]}]\n```', TARGET),
        (
            "<|object_ref_start|>dog<|object_ref_end|><|box_start|>(100,200),(500,800)<|box_end|>",
            TARGET.replace("cat", "dog"),
        ),
        ("<ref>cat</ref><box>[[100, 200, 500, 800]]</box>", TARGET),
        ("<think>Hm.</think><answer> [100, 200, 500, 800] </answer>", f"<think>Hm.</think><answer>{TARGET}</answer>"),
        ('<think>{"bbox_2d": [0, 0, 500, 500]}</think>\n[]', '<think>{"bbox": [0.0, 0.0, 0.5, 0.5]}</think>\n[]'),
        ("```json\n[]\n```", "[]"),
        ("```python\nprint(3)\n```", None),
        ("Roughly [100, 200, 500, 800].", 'Roughly {"bbox": [0.1, 0.2, 0.5, 0.8]}.'),
        ("100, 200, 500, 800", TARGET),
        ('{"bbox": "100,200,500,800", "label": ""}', TARGET),
        ("<answer>[{'Position':[100,200,500,800]}]</answer>", f"<answer>{TARGET}</answer>"),
        ('[{"box_2d": [200, 100, 800, 500], "name": "cat"}]', TARGET),
        ('{"points": 5, "position": 2}', None),
    ],
)
def test_an_answer_in_any_notation_becomes_our_array(convert, answer, expected):
    asked = "<image>Give the region this sentence describes: cat."
    (one,), summary = convert(row(asked, answer), flags=["--boxes_in", "thousandths"])
    assert one.solution == (expected or answer)
    assert bool(counts(summary)) == ("It is here" in answer) and not summary["assumed"]


def test_a_whole_conversation_is_carried_over(tmp_path, save):
    photo(tmp_path / "b.png", size=(200, 100))
    messages = [
        *chat("Before: <image> After: <image> What is <bbox>?", "A cat."),
        *chat("And the <ref-object>?", "<bbox><bbox>"),
    ]
    messages[1] |= {"loss": False, "name": "bot"}
    messages[3] |= {"reasoning_content": "It moved."}
    objects = {"ref": ["dog"], "bbox": [PIXELS] * 3, "image_id": [0, 1, 0]}
    record = {"id": 7, "task": "pets", "system": "Be brief.", "images": ["a.png", "b.png"], "level": 2}
    file, tally = save(record | {"messages": messages, "objects": objects}), Tally()
    (example,) = read(file, tally, "--boxes_in", "pixels")
    one = to_row(example)
    assert (one.id, one.task, one.columns) == ("7", "pets", {"level": 2})
    assert text_of(one.messages[0]) == "Be brief." and one.messages[2]["weight"] == 0
    assert [part.get("text") or part["image"] for part in one.messages[1]["content"]] == [
        "Before:",
        str(tmp_path / "a.png"),
        "After:",
        str(tmp_path / "b.png"),
        'What is {"bbox": [0.1, 0.2, 0.5, 0.8], "image_id": 0}?',
    ]
    assert question(one) == f"{format_hint(0, True)}\nAnd the dog?"
    assert json.loads(one.solution) == [
        {"label": "dog", "bbox": [0.05, 0.1, 0.25, 0.4], "image_id": 1},
        {"label": "dog", "bbox": [0.1, 0.2, 0.5, 0.8], "image_id": 0},
    ]
    assert one.messages[-1]["reasoning_content"] == "It moved."
    assert list(tally.counts["skipped"]["chats"]) == ["key 'name' of a message or its part"]


def test_the_wording_flags_apply_and_a_hint_is_never_doubled(convert):
    hinted = f"{format_hint(3, False)}\nFind cat"
    records = row(), row(hinted), row("How many?", "<think>One, two.</think>2")
    rows, _ = convert(*records, flags=["--format_hint", "--question_first", "--answer_tag", "a"])
    asked = [one.prompt[0]["content"][0]["text"] for one in rows]
    assert asked == [f"{format_hint(0, False)}\nFind cat", hinted, "How many?"]
    assert [one.solution for one in rows[1:]] == [f"<a>{TARGET}</a>", "<think>One, two.</think><a>2</a>"]


def test_what_rows_cannot_hold_is_counted(convert):
    records = [row(id="x", level=1, solution="cat"), row(id="x", level="high", meta={}, big=2**70), row(kto_tag=False)]
    rows, summary = convert(*records)
    assert {one.id: one.columns for one in rows} == {
        "x": {"level": 1, "source_solution": "cat"},
        "x/1": {"level": None, "source_solution": None},
    }
    assert sum(counts(summary).values()) == 4 and sum(counts(summary, "mended").values()) == 2
    assert convert(records[0], flags=["--keep_columns", "level"])[0][0].columns == {"level": 1}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (row("<image><image>Find cat"), "for 2 image.*has 1 beside it"),
        (row(images=[]), "for 1 image.*has 0 beside it"),
        (row("Find cat", images=None, scan="a.png"), "column 'scan' holds an image"),
        (row(images=["b.png"]), "b.png is missing"),
        (row(images=["https://a.example/a.png"]), "Nothing is downloaded"),
        (row(images=["data:image/png;base64,AAAA"]), "embedded image is corrupt"),
        (row(videos=["a.mp4"]), 'it has "videos"'),
        (row(messages=[{"role": "tool", "content": "3"}, *chat()]), "role 'tool'"),
        (row(messages=chat()[:1], chosen="a", rejected="b"), "there is no answer"),
        ({"text": "hello"}, "none of the columns"),
        (row(answer=TARGET[:-1] + ', {"bbox": [0.1'), "not a valid JSON list"),
        (row(answer="[0.5, 0.5, 0.2, 0.2]"), "has no area"),
        (row(answer="<bbox>"), "more placeholders"),
        (row(answer="<bbox>", objects={"bbox": [[0, 0, 1, 1]] * 2}), "no placeholder takes"),
        (row(answer="<bbox>", objects={"bbox": [[0.5, 0.5]]}), "a box is four numbers"),
        (row(answer="\ud83d"), "surrogate"),
    ],
)
def test_a_bad_row_is_named_or_counted(convert, record, message):
    with pytest.raises(UserError, match=f"in.jsonl, row 2: .*{message}"):
        convert(row(), record)
    rows, summary = convert(row(), record, flags=["--skip_bad"])
    assert len(rows) == 1 and counts(summary) == {"unreadable row": 1}


def test_a_question_with_no_text_is_announced(convert):
    assert counts(convert(row(None))[1], "assumed") == {"a question with no text is its images alone": 1}


def test_a_scale_or_frame_that_does_not_fit_is_named(tmp_path, convert):
    for answer in (TARGET, "[100, 200, 500, 800]"):
        with pytest.raises(UserError, match="--boxes_in"):
            convert(row(answer=answer), flags=["--boxes_in", "pixels"])
    resized = row(answer="[20, 20, 100, 80]", width=200, height=100)
    assert boxes(convert(resized, flags=["--boxes_in", "pixels"])[0][0]) == [[0.1, 0.2, 0.5, 0.8]]
    with pytest.raises(UserError, match="200×200.*100×50.*--box_frame"):
        convert(resized | {"height": 200}, flags=["--boxes_in", "pixels"])
    photo(tmp_path / "b.png", size=(60, 60))
    with pytest.raises(UserError, match="no image_id, and the images differ"):
        convert(row("Find cat", str(PIXELS), images=["a.png", "b.png"]), flags=["--boxes_in", "pixels"])


def test_a_stale_path_never_takes_another_rows_photo(convert):
    assert sum(counts(convert(row(images=["/old/a.png"]))[1], "mended").values()) == 1
    with pytest.raises(UserError, match="row 2: the image /old/a.png is missing"):
        convert(row(), row(images=["/old/a.png"]))


def test_a_folder_is_read_through_datasets(tmp_path, monkeypatch):
    go_offline(monkeypatch, tmp_path / "cache")
    (tmp_path / "in").mkdir()
    pq.write_table(pa.Table.from_pylist([LAYOUTS["trl_messages"][0]]), tmp_path / "in/test.parquet")
    splits, _ = prepare(tmp_path / "out", "chats", "--input", tmp_path / "in", "--split", "test")
    assert [one.solution for one in splits["sft"]] == [TARGET]


WORDS = st.sampled_from(
    [
        "role",
        "content",
        "from",
        "user",
        "assistant",
        "type",
        "text",
        "image",
        "url",
        "index",
        "bbox",
        "ref",
        "image_id",
        "a.png",
        "<bbox>",
    ]
)
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | WORDS | st.just([0, 0, 1, 1]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck), max_examples=60)
@given(value=ANYTHING)
def test_any_record_is_converted_or_counted(tmp_path, save, value):
    records = [row(value), row(answer=value), row(answer="<bbox>", objects=value), row(answer=[{"bbox": value}])]
    records += [row(**{name: value}) for name in ("messages", "images", "system", "id", "task", "width", "own")]
    records += [{"prompt": value, "solution": value, "history": value}]
    tally = Tally(skip_bad=True)
    examples = read(save(*records), tally)
    refused = [
        tally.counts["skipped"].get("chats", {}).get(why)
        for why in ("unreadable row", "box that does not fit --boxes_in")
    ]
    assert len(examples) + sum(entry["count"] for entry in refused if entry) == len(records)


@pytest.mark.parametrize(
    ("asked", "answer"),
    [("Find <ref-object> and <ref-object>", "<bbox><bbox>"), ("Find all", "<bbox><ref-object><bbox><ref-object>")],
)
def test_a_box_that_could_have_either_of_two_labels_is_refused(convert, asked, answer):
    with pytest.raises(UserError, match="its label is not known"):
        convert(row(f"<image>{asked}", answer, objects={"ref": ["cat", "dog"], "bbox": [[0, 0, 1, 1]] * 2}))


def test_llavas_boxes_are_refused_until_their_frame_is_given(convert):
    record = row("<image>Give the region this sentence describes: cat", "[0.1, 0.35, 0.5, 0.65]")
    with pytest.raises(UserError, match="--boxes_in padded.*--boxes_in unit"):
        convert(record)
    assert boxes(convert(record, flags=["--boxes_in", "unit"])[0][0]) == [[0.1, 0.35, 0.5, 0.65]]
    assert convert(record, flags=["--boxes_in", "padded"])[0][0].solution == TARGET


BOX = "<box>(100,200),(500,800)</box>"


@pytest.mark.parametrize(
    ("texts", "labels"),
    [
        ([f"What is <ref>the cat</ref>{BOX} doing?", "Sleeping.", "And the dog?", BOX], ["object"]),
        (["Is there <ref>a cat</ref>?", "No.", "And a dog?", BOX], ["object"]),
        ([f"Find the dog next to <ref>the cat</ref>{BOX}", BOX], ["object"]),
        (["Find the dog chasing the <ref>cat</ref>", "[100, 200, 500, 800]"], ["object"]),
        (["Find <ref>the cat</ref>'s bowl", BOX], ["object"]),
        (["Find <ref>the dog</ref> left of <ref>the cat</ref>", BOX], ["the dog"]),
        (["Give the box of <ref>the dog</ref>", f"<think>Not <ref>the cat</ref>.</think>{BOX}"], ["the dog"]),
        (["Find the dog", f"Beside <ref>the cat</ref> sits a dog {BOX}"], ["object"]),
        (["Find all", f"The <ref>cat</ref> is at {BOX} and {BOX}. <ref>dog</ref>{BOX}"], ["cat", "cat", "dog"]),
    ],
)
def test_a_label_comes_only_from_the_reference_that_the_answer_is_to(convert, texts, labels):
    messages = [message for pair in zip(texts[::2], texts[1::2]) for message in chat(*pair)]
    (one,), _ = convert(row(messages=messages), flags=["--boxes_in", "thousandths"])
    assert [box["label"] for box in json.loads(one.solution.rpartition("</think>")[2])] == labels


def test_a_caption_labels_only_its_own_turn(convert):
    messages = chat("Find the cat", "[0.1, 0.2, 0.5, 0.8]") + chat("Find the dog", "[0.1, 0.2, 0.5, 0.8]")
    (one,), _ = convert(row(messages=messages, normal_caption="cat"))
    assert [text_of(message) for message in one.messages[1::2]] == [TARGET, TARGET.replace("cat", "object")]


@pytest.mark.parametrize("scale", ["unit", "pixels"])
def test_paligemmas_tokens_have_a_scale_of_their_own(convert, scale):
    suffix = "<loc0256><loc0128><loc0768><loc0512> cat ; <loc0000><loc0000><loc0512><loc1023> red car"
    records = [{"image": "a.png", "prefix": "detect cat", "suffix": text} for text in (suffix, "")]
    (one, none), _ = convert(*records, flags=["--boxes_in", scale])
    assert none.solution == "[]"
    assert json.loads(one.solution) == [
        {"label": "cat", "bbox": [0.125, 0.25, 0.5, 0.75]},
        {"label": "red car", "bbox": [0, 0, 0.999, 0.5]},
    ]


@pytest.mark.parametrize(
    ("asked", "answer", "flags"),
    [
        ("Find cat", '[{"bbox": [0.1, 0.2, 0.5, 0.8], "parts": [{"bbox": [10, 10, 20, 20]}]}]', []),
        ("Find cat", '[{"bbox_2d": [0.1, 0.2, 0.5, 0.8], "point_2d": [100, 100]}]', []),
        ("Find cat", '[{"point_2d": [20, 30], "label": "cat"}]', []),
        ("Find cat", '{"objects": [{"xywh": [10, 10, 40, 30]}]}', []),
        ("Find cat", '{"xmin": 10, "ymin": 10, "xmax": 50, "ymax": 40}', []),
        ("Find cat", '<point x="20.5" y="30.1" alt="cat">cat</point>', []),
        ("Find cat", "cat<loc_100><loc_200><loc_500><loc_800>", []),
        ("Find cat", "<loc0256><loc0128><loc0768><loc0512><seg012> cat", []),
        ("Point at the cats", "[[0.1, 0.2], [0.5, 0.8]]", []),
        ("Find cat", "click(x=20, y=30)", []),
        ("Find cat", "<answer>(20, 30)</answer>", []),
        ("Find cat", "It is at (20, 30).", ["--boxes_in", "pixels"]),
        ("Find cat", "It is at [50, 40, 10, 10].", ["--boxes_in", "pixels"]),
        ("Find cat", "Its outline is [[1, 2], [30, 40], [50, 45]].", ["--boxes_in", "pixels"]),
        ("What is at (20, 30)?", "A cat.", ["--boxes_in", "pixels"]),
    ],
)
def test_coordinates_that_cannot_be_converted_are_refused(convert, asked, answer, flags):
    with pytest.raises(UserError, match="row 1: the coordinates at .* cannot be converted"):
        convert(row(asked, answer), flags=flags)


def test_numbers_that_are_no_coordinates_stay(convert):
    geometry = row("How far apart are (1, 2), (4, 6)?", "From (1, 2) it is 5.")
    assert convert(geometry)[0][0].solution == "From (1, 2) it is 5."
    chart = row("List the bars", "They are [10, 20, 30, 40].")
    with pytest.raises(UserError, match="give --boxes_in pixels, thousandths or none"):
        convert(chart)
    assert convert(chart, flags=["--boxes_in", "none"])[0][0].solution == "They are [10, 20, 30, 40]."


def test_our_format_follows_a_prompts_own(convert):
    asked = (
        "Find the category 'cat' in this image of size (100, 50). Write <|box_start|>(x1,y1),(x2,y2)<|box_end|> in "
        '[0, 1000], from (0, 0) to (1000, 1000), or {"bbox_2d": [0, 0, 0, 0]} for none.'
    )
    (one,), _ = convert(row(asked, "[100, 200, 500, 800]"), flags=["--boxes_in", "thousandths", "--format_hint"])
    assert (text_of(one.prompt[0]), one.solution) == (f"{asked}\n{format_hint(2, False)}", TARGET)


def test_a_named_column_is_kept_though_the_chat_is_made_of_it(convert):
    record = {"image": "a.png", "question": "How many?", "answer": "3"}
    (one,), _ = convert(record, flags=["--keep_columns", "answer", "question"])
    assert (one.solution, one.columns) == ("3", {"question": "How many?", "answer": "3"})


def test_photos_under_another_folder_get_the_command_that_finds_them(tmp_path, monkeypatch, save):
    monkeypatch.chdir(tmp_path)
    path = photo(tmp_path / "my photos" / "train" / "b.png")
    file = save({"messages": chat([{"type": "image", "image": "train/b.png"}, FIND])})
    with pytest.raises(UserError, match="is missing. Give --images '.*/my photos'"):
        prepare(tmp_path / "out", "chats", "--input", file)
    with pytest.raises(UserError, match="b.png is missing") as refusal:
        read_rows(file)
    (command,) = (shlex.split(line)[2:] for line in str(refusal.value).splitlines() if "prepare_data.py" in line)
    prepare_data.main(command)
    assert read_rows(f"{command[-1]}/sft.parquet")[0].images == [str(path)]


@pytest.mark.parametrize("name", ["{0}_jpg.rf.{1:032x}.png", "clip_{0}_frame_{1}.png"])
def test_embedded_copies_or_frames_stay_in_one_split(tmp_path, name):
    images = [detailed(tmp_path / name.format(i // 4, i), i // 4 if "frame" in name else i) for i in range(24)]
    for i, path in enumerate(images):  # A square moves over each scene, so that no two frames are copies.
        image = Image.open(path).convert("RGB")
        image.paste("white", (i % 4 * 50, 60, i % 4 * 50 + 40, 100))
        image.save(path)
    records = [row(images=[{"bytes": path.read_bytes(), "path": f"../{path.name}"}]) for path in images]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "rows.parquet")
    splits, _ = prepare(tmp_path / "out", "chats", "--input", tmp_path / "rows.parquet", "--shares", 1, 0, 1)
    sft, test = ({int(one.id) // 4 for one in splits[split]} for split in ("sft", "test"))
    assert sft and test and not sft & test


def test_one_placeholder_of_ms_swift_may_stand_for_several_boxes(tmp_path, convert):
    photo(tmp_path / "b.png", size=(200, 100))
    objects = [
        {"caption": "cat", "bbox": [PIXELS, [50, 0, 100, 25]], "bbox_type": "real", "image": 0},
        {"caption": "dog", "bbox": [[20, 10, 60, 50]], "bbox_type": "real", "image": 1},
    ]
    record = {"query": "Find them", "response": "<ref-object><bbox><ref-object><bbox>", "images": ["a.png", "b.png"]}
    (several,), _ = convert(record | {"objects": objects})
    assert json.loads(several.solution) == [
        {"label": "cat", "bbox": [0.1, 0.2, 0.5, 0.8], "image_id": 0},
        {"label": "cat", "bbox": [0.5, 0, 1, 0.5], "image_id": 0},
        {"label": "dog", "bbox": [0.1, 0.1, 0.3, 0.5], "image_id": 1},
    ]
    (asked,), _ = convert(row("What is in <bbox>?", "<ref-object>", objects=objects[:1]))
    assert question(asked) == 'What is in {"bbox": [0.1, 0.2, 0.5, 0.8]} {"bbox": [0.5, 0.0, 1.0, 0.5]}?'
    with pytest.raises(UserError, match="has room for one box, not 2"):
        convert(row(answer='[{"bbox_2d": <bbox>, "label": "<ref-object>"}]', objects=objects[:1]))
