import gzip
import json

import pytest

from nanoground.data.images import load_image
from nanoground.errors import UserError
from tests.data_helpers import by_id, counts, go_offline, photo, prepare, question, write


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    go_offline(monkeypatch, tmp_path / "hf")
    return __import__("datasets")


def convert(tmp_path, source, *flags, out="out"):
    """The rows in the source's order."""
    source = write(tmp_path / "qa.json", source) if isinstance(source, list) else source
    return prepare(tmp_path / out, "qa", "--input", source, "--shares", 0, 1, 0, *flags)[0]["grpo"]


def embedded(tmp_path, seed):
    return {"bytes": photo(tmp_path / f"{seed}.png", seed).read_bytes(), "path": None}


def test_datasets_draws_no_bar_where_the_output_is_no_terminal(tmp_path, datasets, capsys):
    datasets.Dataset.from_list([{"question": "1 + 1?", "answer": "2"}]).to_parquet(tmp_path / "sums/train.parquet")
    datasets.enable_progress_bars()
    capsys.readouterr()
    assert len(convert(tmp_path, tmp_path / "sums")) == 1
    assert "\r" not in capsys.readouterr().err


def test_geometry3k_schema(tmp_path, datasets):
    for split, size in (("train", 3), ("test", 1)):
        rows = [{"images": [embedded(tmp_path, i)], "problem": "<image>Find $x$.", "answer": "2"} for i in range(size)]
        table = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
        table.to_parquet(tmp_path / "geo" / "data" / f"{split}-00000-of-00001.parquet")
    (row,) = convert(tmp_path, tmp_path / "geo", "--split", "test", out="test")
    assert (question(row), row.solution) == ("Find $x$.", "2")
    assert load_image(row.images[0]) == load_image(tmp_path / "0.png")
    rows = convert(tmp_path, tmp_path / "geo", "--exclude", tmp_path / "test" / "grpo.parquet")
    assert [row.id for row in rows] == ["train/1", "train/2"]
    with pytest.raises(UserError, match="no split 'dev'; give --split one of train, test"):
        convert(tmp_path, tmp_path / "geo", "--split", "dev", out="dev")


@pytest.mark.parametrize("source", ["qa", "chats"])
def test_a_tables_own_splits_are_followed(tmp_path, datasets, source):
    own = {"test": [[0, 1]], "train": [[2, 3], [4, 1], [5, 6]], "validation": [[7, 8]], "extra": [[9, 10]]}
    tables = {
        split: datasets.Dataset.from_list(
            [{"images": [embedded(tmp_path, i) for i in pair], "problem": "Same?", "answer": split} for pair in pairs]
        )
        for split, pairs in own.items()
    }
    datasets.DatasetDict(tables).save_to_disk(tmp_path / "set")

    def answers(out, *flags):
        splits, summary = prepare(tmp_path / out, source, "--input", tmp_path / "set", "--shares", 1, 0, 0, *flags)
        return {split: [row.solution for row in rows] for split, rows in splits.items() if rows}, counts(summary)

    found, skipped = answers("own")
    assert found == {"sft": ["train"] * 2, "val": ["validation"], "test": ["test"]} and len(skipped) == 2
    assert skipped["photo that is held out too, or a copy of one"] == 1
    assert answers("train", "--split", "train") == ({"sft": ["train"] * 3}, {})
    assert len(answers("pooled", "--no-keep_splits")[0]["sft"]) == 5


def test_clevr_schema_with_a_photo_that_several_questions_share(tmp_path, datasets):
    rows = [
        {"image": embedded(tmp_path, i % 10), "problem": "How many?", "solution": f"<answer> {i} </answer>"}
        for i in range(25)
    ]
    datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()).to_parquet(tmp_path / "clevr.parquet")
    splits, _ = prepare(tmp_path / "out", "qa", "--input", tmp_path / "clevr.parquet", "--limit", 20)
    assert {key: row.solution for key, row in by_id(splits).items()} == {f"train/{i}": str(i) for i in range(20)}
    assert sum(len({row.images[0] for row in rows}) for rows in splits.values()) == 10  # none is in two


def test_class_labels_are_read_by_name(tmp_path, datasets):
    table = datasets.Dataset.from_list([{"question": "Which?", "choices": ["1", "2"], "answer": 1}])
    table.cast_column("answer", datasets.ClassLabel(names=["A", "B"])).save_to_disk(tmp_path / "saved")
    assert convert(tmp_path, tmp_path / "saved")[0].solution == "2"


def test_text_only_rows_with_named_columns(tmp_path):
    records = [{"q": "1 + 1?", "a": "Add them.\n#### 2", "level": 3}]
    with pytest.raises(UserError, match="no column for the question; give --question_column one of: q, a, level"):
        convert(tmp_path, records)
    flags = ["--question_column", "q", "--answer_column", "a", "--keep_columns", "level"]
    (row,) = convert(tmp_path, records, *flags, "--answer_pattern", "#### (.*)")
    assert (question(row), row.solution, row.images, row.columns) == ("1 + 1?", "2", [], {"level": 3})


def test_a_spreadsheet_with_photo_paths_and_a_column_for_each_option(tmp_path):
    path = photo(tmp_path / "pics" / "a.jpg")
    text = 'My quiz;;\r\nQuestion;Image;A;B;C;Answer\r\n"Which; pet?";pics\\a.JPG;cat;dog;;b\r\n;;;;;\r\n'
    (row,) = convert(tmp_path, write(tmp_path / "qa.csv", text.encode("utf-8-sig")), "--choices_column", "A", "B", "C")
    assert question(row) == "Which; pet?\nOptions:\n- cat\n- dog"
    assert (row.images, row.solution, row.columns) == ([str(path)], "dog", {"choices": ["cat", "dog"]})


@pytest.mark.parametrize("answers", [["x", "z"], ["X.", "Z"], ["A", "(c)"], [0, 2], ["1", "3"]])
def test_the_answer_becomes_the_text_of_its_option(tmp_path, answers):
    records = [{"question": "Which?", "options": ["x", "y", "z"], "answer": answer} for answer in answers]
    assert [row.solution for row in convert(tmp_path, records)] == ["x", "z"]


def test_an_ambiguous_answer_needs_the_flag(tmp_path):
    records = [{"question": "How many?", "choices": [2, 3, 4], "answer": 2}]
    with pytest.raises(UserError, match="text or index or index_from_1; give --answer_is"):
        convert(tmp_path, records)
    assert convert(tmp_path, records, "--answer_is", "index")[0].solution == "4"


def test_placeholders_inside_a_question_keep_their_numbers(tmp_path):
    images = [str(photo(tmp_path / f"{i}.png", i)) for i in range(2)]
    (row,) = convert(tmp_path, [{"question": "Is <image> larger than <image>?", "images": images, "answer": "no"}])
    assert (question(row), row.images) == ("Is (image 1) larger than (image 2)?", images)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"answer": None}, "must hold text"), ({"image": "gone.png"}, "is missing"), ({"answer": "w"}, "is no text of")],
)
def test_a_bad_row_is_named(tmp_path, change, message):
    good = {"question": "Which?", "choices": ["x", "y"], "answer": "x"}
    with pytest.raises(UserError, match=f"qa.json, row 2: .*{message}"):
        convert(tmp_path, [good, good | change])
    assert len(convert(tmp_path, [good, good | change], "--skip_bad")) == 1


ROW = {"question": "Which?", "answer": "x"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer,scan\nWhich?,x,a.png\n", "row 2: the column 'scan' holds an image"),
        ("a.json", [ROW | {"image": "a.png", "image_2": "b.png"}], "the column 'image_2' holds an image"),
        ("a.json", [ROW | {"question": "<image>Which?"}], "row 1: the question has <image> for 1 image"),
        ("a.json", [ROW | {"question": "<image 1> or <image 2>?", "image": "a.png"}], "for 2 image.*has 1"),
        ("a.tsv", "question\tanswer\tanswer\nWhich?\tx\ty\n", "line 1: two columns are named 'answer'"),
        ("a.tsv", 'question\tanswer\nA?\tx\n"Go on\tx\nStop"\ty\n', "a quote opens on line 3 and closes on line 4"),
        ("a.csv", 'question,answer\nA?,"x\nB?,y\nC?,z\n', "row 2: .*end of data.*quotes"),
        ("a.csv", "Spring, 2020\nquestion,answer,level\nA?,x,1\n", "line 1, .'Spring', '2020'.; is that line a title"),
        ("a.csv", "Spring, 2020\nquestion,answer\nA?,x\n", "Spring, 2020. If that line is a title"),
        ("a.csv", "question,answer,options\nA?,x,['x' 'y']\n", "row 2: the options in 'options' must be a list"),
        ("a.json", [ROW, ROW | {"answer": "\udc00 x"}], "row 2: the text holds half of a Unicode surrogate"),
        ("a.parquet", b"PAR1" + bytes(100), "cannot load it"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, datasets, name, content, message):
    photo(tmp_path / "a.png"), photo(tmp_path / "b.png", 1)
    with pytest.raises(UserError, match=message):
        convert(tmp_path, write(tmp_path / name, content))


@pytest.mark.parametrize("value", [2**70, [-(2**63) - 1], "\ud800"])
def test_a_kept_cell_that_parquet_cannot_hold_is_named(tmp_path, value):
    with pytest.raises(UserError, match="qa.json, row 2: the column 'key' holds"):
        convert(tmp_path, [ROW, ROW | {"key": value}], "--keep_columns", "key")


def test_an_image_column_may_appear_late_and_rows_without_one_are_counted(tmp_path):
    path = photo(tmp_path / "a.png")
    file = write(tmp_path / "qa.json", [ROW] * 150 + [ROW | {"image": "a.png", "file_name": "a.png"}])
    splits, summary = prepare(tmp_path / "out", "qa", "--input", file)
    assert by_id(splits)["train/150"].images == [str(path)]
    assert list(counts(summary, "assumed").values()) == [150]


def test_image_column_settles_which_images_are_shown(tmp_path):
    records = [ROW | {"question": "<image>Which?", "scan": str(photo(tmp_path / "a.png")), "mask": "b.png"}]
    assert convert(tmp_path, records, "--image_column", "scan")[0].images == [records[0]["scan"]]
    (row,) = convert(tmp_path, records, "--image_column", "none", "--keep_columns", "scan", out="blind")
    assert (question(row), row.images) == ("Which?", [])


def test_a_gzipped_tsv_from_pandas_with_lists_and_a_line_break(tmp_path):
    paths = [str(photo(tmp_path / f"{i}.png", i)) for i in range(2)]
    options = ["tea", "cafe\u0301"]
    text = f'question\timages\toptions\tanswer\n"Two\nlines?"\t{paths}\t{options}\tcafé\n'
    (row,) = convert(tmp_path, write(tmp_path / "qa.TSV.gz", gzip.compress(text.encode())))
    assert (row.images, row.columns, row.solution) == (paths, {"choices": options}, options[1])
    assert question(row).startswith("Two\nlines?")


def test_a_stale_path_is_counted_and_takes_no_other_rows_photo(tmp_path):
    photo(tmp_path / "a.png"), photo(tmp_path / "b.png", 1)
    lines = [json.dumps(ROW | {"image": name}) for name in ("a.png", "gone/a.png", "gone/b.png")]
    splits, summary = prepare(
        tmp_path / "out", "qa", "--input", write(tmp_path / "qa.jsonl", "\n".join(lines)), "--skip_bad"
    )
    assert sorted(by_id(splits)) == ["train/0", "train/2"]
    assert counts(summary) == {"unreadable row": 1}
    assert counts(summary, "mended") == {"photo found by the end of its path": 1}
