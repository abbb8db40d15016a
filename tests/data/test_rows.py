import json
import pickle
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoground.data import rows as rows_module
from nanoground.data.chats import normalise_chat
from nanoground.data.phrasings import FORMAT_HINTS, QUESTIONS, format_hint, question
from nanoground.data.rows import data_hashes, read_rows, write_rows
from nanoground.data.targets import Box, check_target, format_target
from nanoground.errors import UserError
from tests.data_helpers import photo, write

TARGET = '[{"label": "cat", "bbox": [0.1, 0.2, 0.5, 1.0]}]'


def record(answer=TARGET, image="photos/a.jpg", **columns):
    content = [{"type": "text", "text": "Find cat"}, {"type": "image", "image": image}]
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": answer}], **columns}


@pytest.fixture
def load(tmp_path):
    photo(tmp_path / "photos" / "a.jpg")

    def load(*records, **options):
        return read_rows(write(tmp_path / "rows.jsonl", "\n".join(map(json.dumps, records))), **options)

    return load


def test_a_row_has_its_parts_in_order_and_its_own_columns(load, tmp_path):
    first, second = load(record(), record(id=7.0, task="pets", level=3))
    assert (first.id, first.task, first.columns, first.solution) == ("0", "", {}, TARGET)
    assert (second.id, second.task, second.columns) == ("7", "pets", {"level": 3})
    assert second.where == f"{tmp_path}/rows.jsonl, row 2"
    image = {"type": "image", "image": str(tmp_path / "photos" / "a.jpg")}
    assert first.prompt == [{"role": "user", "content": [{"type": "text", "text": "Find cat"}, image]}]


@pytest.mark.parametrize("as_text", [True, False])
def test_leap_finetune_rows_load_as_they_are(load, tmp_path, as_text):
    messages = record([{"type": "text", "text": TARGET}], image=str(tmp_path / "photos" / "a.jpg"))["messages"]
    pq.write_table(pa.table({"messages": [json.dumps(messages) if as_text else messages] * 2}), tmp_path / "t.parquet")
    assert [(row.id, row.messages) for row in read_rows(tmp_path / "t.parquet")] == [("0", messages), ("1", messages)]


@pytest.mark.parametrize(
    "image", ["photos\\a.jpg", "photos/A.JPG", " photos/a.jpg", "/gone/for/good/photos/a.jpg", "C:\\me\\photos\\a.jpg"]
)
def test_stale_and_windows_paths_find_the_photo(load, tmp_path, image):
    rows = load(record(image=image))
    assert rows[0].images == [str(tmp_path / "photos" / "a.jpg")]
    assert data_hashes(rows) == data_hashes(load(record()))


@pytest.mark.parametrize(
    ("names", "found"),
    [
        (["old/photos/a.jpg", "photos/a.jpg"], [False, True]),
        (["/north/photos/a.jpg", "/south/photos/a.jpg"], [False, False]),
        (["/old/photos/a.jpg", "\\old\\photos\\A.JPG"], [True, True]),
    ],
)
def test_a_stale_path_never_takes_a_photo_that_fits_another_row(load, tmp_path, names, found):
    rows = load(*(record(image=name) for name in names), check_images=False)
    assert [row.images == [str(tmp_path / "photos" / "a.jpg")] for row in rows] == found


def test_paths_that_are_right_cost_no_pass_over_the_file(load, tmp_path, monkeypatch):
    rows = load(record(), record(image=f"../{tmp_path.name}/photos/a.jpg"), check_images=False)
    monkeypatch.setattr(rows.finder, "all_names", lambda: pytest.fail("all rows were read again"))
    assert rows[0].images == rows[1].images == [str(tmp_path / "photos" / "a.jpg")]


def test_photos_found_by_the_end_of_their_paths_are_announced(load, capsys):
    load(record(image="photos\\a.jpg"))
    assert not capsys.readouterr().err
    load(record(image="/old/photos/a.jpg"))
    assert "by the end of their paths (/old/photos/a.jpg is" in capsys.readouterr().err


def test_moved_rows_prefer_their_own_photos_to_those_of_their_new_home(load, tmp_path):
    own = photo(tmp_path / "far" / "set" / "photos" / "a.jpg", seed=1)
    write(tmp_path / "summary.json", {"photo_folder": str(own.parent)})
    assert load(record(image="../set/photos/a.jpg"))[0].images == [str(own)]


def text_only(text="Find cat", **extra):
    return [{"role": "user", "content": text, **extra}, {"role": "assistant", "content": TARGET}]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": text_only(), "images": ["photos/a.jpg"]}, 'column "images"'),
        ({"messages": text_only(), "image": "0001"}, 'column "image"'),
        ({"messages": text_only(), "scan": {"path": "photos/a.jpg"}}, 'column "scan"'),
        ({"messages": text_only("<image>Find cat"), "img": "photos/a.jpg"}, "no image.*\nThis converts"),
        ({"messages": text_only("Find cat in <image>")}, "holds <image>, but the row has no image"),
        ({"messages": text_only(images=["photos/a.jpg"])}, 'a message has the key "images"'),
        (
            {"messages": text_only([{"type": "text", "text": "Find", "image": "a.jpg"}])},
            'text part has the key "image"',
        ),
        ({"messages": text_only([{"type": "image_url", "image_url": {"url": "https://a.example/a"}}])}, "image_url"),
        ({"conversations": [], "picture": "photos/a.jpg"}, 'no "messages" column.*picture'),
        (record(images=["photos/a.jpg", "photos/b.jpg"]), 'column "images"'),
    ],
)
def test_an_image_that_the_model_would_not_see_is_refused_by_name(load, row, message):
    with pytest.raises(UserError, match=f"row 2: .*{message}"):
        load(record(), row)


def test_columns_that_lose_no_image_are_the_users_own(load, tmp_path):
    rows = [record(image_name="a.jpg", images=["a.jpg"]), {"messages": text_only(), "images": [], "id": "b.jpg"}]
    write(tmp_path / "summary.json", {"settings": {"keep_columns": ["scan"]}})
    assert len(load(*rows, {"messages": text_only(), "scan": "c.png"})) == 3


def test_parquet_with_a_lost_column_or_a_changed_byte_is_refused(load, tmp_path):
    messages, image = [json.dumps(text_only())], [{"bytes": (tmp_path / "photos" / "a.jpg").read_bytes()}]
    for names, message in ((["messages", "frame"], 'column "frame"'), (["messages"] * 2, "two columns are named")):
        pq.write_table(pa.table([messages, image], names=names), tmp_path / "t.parquet")
        with pytest.raises(UserError, match=message):
            read_rows(tmp_path / "t.parquet")
    write_rows(tmp_path / "t.parquet", load(record(id="Qz7-Xw9")))
    write(tmp_path / "t.parquet", (tmp_path / "t.parquet").read_bytes().replace(b"Qz7", b"Qz8"))
    with pytest.raises(UserError, match="parquet file is damaged"):
        read_rows(tmp_path / "t.parquet")


def test_arrow_is_never_handed_a_python_file(load, tmp_path, monkeypatch):
    """Its threads would need the GIL to let go of one, which aborts an interpreter that is exiting."""
    sources, real = [], pq.ParquetFile
    monkeypatch.setattr(pq, "ParquetFile", lambda source, **options: sources.append(source) or real(source, **options))
    write_rows(tmp_path / "t.parquet", load(record()))
    assert [type(source) for source in sources] == [pa.BufferReader]


def test_a_missing_photo_is_not_replaced_by_its_namesake(load, tmp_path):
    photo(tmp_path / "b.jpg")
    with pytest.raises(UserError, match="row 1: the image .*photos/b.jpg is missing"):
        load(record(image="photos/b.jpg"))
    assert len(load(record(image="photos/b.jpg"), check_images=False)) == 1


@pytest.mark.parametrize(
    "answer",
    [
        '[{"label": "cat", "bbox": ["0.1", "0,2", " 0.5", "1"]}]',
        '[{"label": "cat", "bbox": [0.1, 0.2, 0.5, 1.02], "image_id": null}]',
        TARGET[1:-1],
        json.loads(TARGET),
    ],
)
def test_harmless_slips_in_a_target_are_mended(load, answer):
    assert load(record(answer))[0].solution == TARGET


@pytest.mark.parametrize(
    "answer", ["3", "[]", "[0, 500]", '{"label": "cat"}', "<think>a bbox: no</think><answer>3</answer>", "[see] above"]
)
def test_other_answers_pass_untouched(load, answer):
    assert load(record(answer))[0].solution == answer


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"text": "hello"}, 'no "messages" column'),
        (record(id="0"), "duplicate id '0', which row 1"),
        ({"messages": "[{"}, "not valid JSON"),
        ({"messages": record()["messages"][:1]}, "last message must be the assistant's"),
        (record(" "), "assistant's message is empty"),
        (record("\ud800"), "surrogate"),
        (record(image="data:image/png;base64,AAAA"), "path of a local file"),
        (record(TARGET[:-5]), "target is not valid JSON"),
        (record('[{"label": "cat"}]'), "target's item"),
        (record(TARGET.replace("0.1, ", "")), "four numbers"),
        (record(TARGET.replace("0.1", "NaN")), "expected a number"),
        (record(TARGET.replace("0.1", "9" * 400)), "expected a number"),
        (record(TARGET.replace("0.1", "0.7")), "has no area"),
        (record(TARGET.replace("1.0", "1.5")), "far outside"),
        (record(TARGET.replace("}", ', "image_id": 1}')), "image_id is 1, but the row has 1"),
        (record(TARGET.replace("bbox", "bbox_2d")), 'uses "bbox_2d".*\nThis converts'),
        (record('[{"label": "cat", "bbox": [10, 20, 300, 400]}]'), "as pixels or 0-1000 do"),
        (record('<answer>[{"label": "cat", "bbox": [10, 20, 300, 400]}]</answer>'), "as pixels or 0-1000 do"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(load, bad, message):
    with pytest.raises(UserError, match=f"rows.jsonl, row 2: .*{message}"):
        load(record(), bad)


def test_an_empty_file_and_a_truncated_photo_are_refused(load, tmp_path):
    with pytest.raises(UserError, match="the file is empty"):
        load()
    write(tmp_path / "cut.jpg", photo(tmp_path / "cut.jpg", size=(400, 400)).read_bytes()[:2000])
    with pytest.raises(UserError, match="row 41: the image .*cut.jpg is corrupt"):
        load(*[record()] * 40, record(image="cut.jpg"))


def test_a_photo_check_that_runs_out_of_time_says_so(load, monkeypatch, capsys):
    monkeypatch.setattr(rows_module, "IMAGE_CHECK_SECONDS", -1)
    assert len(load(*[record()] * 40, record(image="missing.jpg"))) == 41
    assert "of 32 of 41 rows" in capsys.readouterr().err


def test_many_rows_are_small_when_pickled_and_safe_to_change(load):
    rows = load(*[record(id=f"row-{i}") for i in range(1000)])
    data = pickle.dumps(rows)
    assert len(data) < 60 * len(rows)
    rows[5].messages[0]["content"].clear()
    assert list(pickle.loads(data)) == rows[:] and rows[-1].id == "row-999" and rows[5].images


@pytest.mark.parametrize("name", ["rows.parquet", "rows.jsonl"])
def test_written_rows_survive_a_move_with_their_hash(tmp_path, name):
    photo(tmp_path / "old" / "photos" / "a.jpg")
    source = read_rows(write(tmp_path / "old" / "in.json", [record(), record(task="t", choices=["a", "b"])]))
    write_rows(tmp_path / "old" / "out" / name, source)
    (tmp_path / "old").rename(tmp_path / "new")
    moved = read_rows(tmp_path / "new" / "out" / name)
    assert moved[1].images == [str(tmp_path / "new" / "photos" / "a.jpg")]
    assert moved[1].columns == {"choices": ["a", "b"]}
    assert data_hashes(moved) == data_hashes(source) == data_hashes(list(moved))
    changed = [replace(moved[0], id="x"), replace(moved[0], columns={"a": 1}), replace(moved[0], messages=[])]
    assert len({data_hashes([row])["data_hash"] for row in [moved[0], *changed]}) == 4


def test_reasoning_has_a_hash_of_its_own(load):
    row = load(record())[0]
    reasoned = replace(row, messages=[row.messages[0], row.messages[1] | {"reasoning_content": "It has whiskers."}])
    assert (
        data_hashes([reasoned])["data_hash"] == data_hashes([row])["data_hash"]
        and "reasoning_content" in reasoned.messages[1]
    )
    assert data_hashes([reasoned])["reasoning_hash"] != data_hashes([row])["reasoning_hash"]


def test_a_column_that_appears_late_is_kept(load, tmp_path):
    row = load(record())[0]
    write_rows(
        tmp_path / "o.parquet", [replace(row, id=str(i), columns={"a": i} if i > 4096 else {}) for i in range(4098)]
    )
    assert [row.columns for row in read_rows(tmp_path / "o.parquet", False)[-2:]] == [{"a": None}, {"a": 4097}]


def test_the_phrasings_are_distinct_and_no_hint_holds_another():
    assert len({question(i, "a {cat}") for i in range(len(QUESTIONS))}) == 17
    hints = [format_hint(i, several) for i in range(len(FORMAT_HINTS)) for several in (False, True)]
    assert len(hints) == 16 and all(sum(hint in other for other in hints) == 1 for hint in hints)


EDGES = st.lists(st.integers(0, 10_000), min_size=2, max_size=2, unique=True).map(sorted)
WORDS = st.sampled_from(["role", "content", "type", "text", "image", "user", "assistant", "bbox", "label", "image_id"])
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(), EDGES, EDGES, st.sampled_from([None, 0, 2]))
def test_whatever_we_write_is_accepted_unchanged(label, xs, ys, image_id):
    text = format_target([Box(label, tuple(v / 10_000 for v in (xs[0], ys[0], xs[1], ys[1])), image_id)])
    assert check_target(text, 3) == text


@settings(derandomize=True, deadline=None, database=None)
@given(ANYTHING, ANYTHING)
def test_any_chat_is_normalised_or_refused(content, value):
    item = json.loads(TARGET)[0]
    for answer in (value, json.dumps([item | {"bbox": value}]), json.dumps([item | {"image_id": value}])):
        for user in ("Find", content):
            try:
                chat = normalise_chat([{"role": "user", "content": user}, {"role": "assistant", "content": answer}])
            except UserError:
                continue
            assert normalise_chat(chat) == chat
