"""Tables with a photo, a text and a box in each line."""

import csv
import json
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prepare_data
import prepare_evals
from nanoground.data.phrasings import OWN_WORDS_TASK, format_hint
from nanoground.data.rows import read_rows
from nanoground.errors import UserError
from nanoground.reading import read_json
from tests.data_helpers import boxes, by_id, counts, go_offline, photo, prepare, question, write

BBOX = [0.1, 0.2, 0.5, 0.8]  # on the photos of 100×50 pixels
PIXELS = ("--boxes_in", "pixels")
XYWH = (*PIXELS, "--box_order", "xywh")
CORNERS = "image,text,x1,y1,x2,y2\n"


@pytest.fixture
def convert(tmp_path, tmp_path_factory, monkeypatch):
    go_offline(monkeypatch, tmp_path / "hf")
    photo(tmp_path / "a.png", 0), photo(tmp_path / "b.png", 1)

    def convert(table, *flags, name="table.csv", source="refer"):
        """The rows in the table's order, and the summary."""
        path = write(tmp_path / name, table) if isinstance(table, str | list) else table
        flags = ["--input", path, "--shares", 0, 0, 1, "--no-format_hint", *flags]
        splits, summary = prepare(tmp_path_factory.mktemp("out"), source, *flags, check_images=False)
        return splits["test"], summary

    return convert


@pytest.mark.parametrize(
    ("table", "flags"),
    [
        (CORNERS + "a.png,save,10,10,50,40", PIXELS),
        ("File Name;Instruction;XMin;XMax;YMin;YMax\na.png;save;0,1;0,5;0,2;0,8", ()),
        ("img\tquery\tleft\ttop\tright\tbottom\na.png\tsave\t100\t200\t500\t800", ("--boxes_in", "thousandths")),
        ('img_filename,instruction,description,bbox\na.png,save,a disk,"[10, 10, 40, 30]"', XYWH),
        ("path,caption,box\na.png,save,[30. 25. 40. 30.]", (*PIXELS, "--box_order", "cxcywh")),
        ("image,text,x,y,width,height\na.png,save,10,10,40,30", XYWH),  # This size is the box's,
        ("filename,width,height,class,xmin,ymin,xmax,ymax\na.png,200,100,save,20,20,100,80", PIXELS),  # and this not.
        ('image,problem,bbox\na.png,"<image>\nsave",<answer>10 10 40 30</answer>', XYWH),
        (
            "pic,say,x2,y2,x1,y1\na.png,save,50,40,10,10",
            (*PIXELS, "--image_column", "pic", "--question_column", "say", "--box_columns", "x2", "y2", "x1", "y1"),
        ),
    ],
)
def test_the_usual_columns_orders_and_scales_give_one_row(tmp_path, convert, table, flags):
    (row,), _ = convert(table, *flags)
    assert (row.images, question(row), row.task) == ([str(tmp_path / "a.png")], "save", OWN_WORDS_TASK)
    assert json.loads(row.solution) == [{"label": "save", "bbox": BBOX}]


@pytest.mark.parametrize("kind", ["json", "jsonl", "parquet", "datasets"])
def test_each_kind_of_table_gives_the_same_rows(tmp_path, convert, kind):
    records = [
        {"image": "a.png", "text": 'Close "this", 5% {now}.', "bbox": [10, 10, 40, 30], "kind": "icon"},
        {"image": "b.png", "text": "a unicorn", "bbox": None, "kind": "text"},
    ]
    table = tmp_path / f"table.{kind}"
    if kind == "json":
        write(table, records)
    elif kind == "jsonl":
        write(table, "\n".join(map(json.dumps, records)))
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), table)
    else:
        import datasets

        embedded = [record | {"image": {"bytes": (tmp_path / record["image"]).read_bytes()}} for record in records]
        datasets.Dataset.from_list(embedded).class_encode_column("kind").save_to_disk(table)
    rows, _ = convert(table, *XYWH)
    assert [(question(row), boxes(row), row.columns) for row in rows] == [
        (records[0]["text"], [BBOX], {"kind": "icon"}),
        ("a unicorn", [], {"kind": "text"}),
    ]


def test_lines_of_one_photo_and_text_join_and_keep_the_columns_that_they_agree_on(convert):
    table = """,image,text,bbox,app,by,task
        0,a.png,the  tabs,60 0 80 10,mail,ann,t1
        1,b.png,the tabs,[],mail,ann,t2
        2,./a.png,the tabs,"[[10, 10, 50, 40], [60, 0, 80, 10]]",mail ,bo,t1
        3,a.png,the tabs,,mail,ann,t1
        4,a.png,The tabs,10 10 50 40,,ann,t3"""
    rows, summary = convert(table, *PIXELS, "--box_order", "xyxy")
    assert [(question(row), boxes(row), row.columns) for row in rows] == [
        ("the tabs", [BBOX, [0.6, 0, 0.8, 0.2]], {"app": "mail", "by": None, "source_task": "t1"}),
        ("the tabs", [], {"app": "mail", "by": "ann", "source_task": "t2"}),
        ("The tabs", [BBOX], {"app": None, "by": "ann", "source_task": "t3"}),
    ]
    assert sorted(counts(summary).values()) == [1, 1, 1] and list(counts(summary, "assumed").values()) == [1]
    rows, _ = convert(table, *PIXELS, "--box_order", "xyxy", "--keep_columns", "app")
    assert rows[0].columns == {"app": "mail"}


def test_the_text_follows_the_hint_and_a_mirrored_copy_is_made_only_where_the_words_stay_true(tmp_path):
    photo(tmp_path / "a.png")
    table = write(tmp_path / "t.csv", CORNERS + "a.png,save,10,10,40,40\na.png,the left tab,0,0,10,10")
    flags = ["--input", table, *PIXELS, "--augment", "flip", "--shares", 1, 0, 0]
    splits, summary = prepare(tmp_path / "out", "refer", *flags)
    asked = [question(row).split("\n") for row in splits["sft"]]
    assert [text for _, text in asked] == ["save", "save", "the left tab"] and "classes" not in summary
    assert {hint for hint, _ in asked} <= {format_hint(index, False) for index in range(8)}
    assert boxes(splits["sft"][1]) == [[0.6, 0.2, 0.9, 0.8]]


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        ("image,text,bbox\na.png,save,10 10 40 30", PIXELS, "Give --box_order xyxy"),
        ("image,text,x,y,w,h\na.png,save,10,10,40,30", PIXELS, "Give --box_order xyxy"),
        ("image,text,x,y,w,h\na.png,save,10,10,40,30", ("--box_order", "xyxy"), "end in a size"),
        (CORNERS + "a.png,save,10,10,50,40", XYWH, "are corners"),
        (CORNERS + "a.png,save,10,10,50,40", (), "row 2: .*give --boxes_in pixels or thousandths"),
        (CORNERS + "a.png,save,0.1,0.2,0.5,0.8", PIXELS, "row 2: .*is in 0-1, not in pixels"),
        (CORNERS + "a.png,save,10,10,50,40", ("--boxes_in", "none"), "does not apply"),
        (CORNERS + "a.png,save,10,10,,40", PIXELS, "row 2: the column 'x2': expected a number"),
        (CORNERS + "a.png,save,1.024,10,1.300,40", PIXELS, "row 2: 1.024 in the column 'x1' could be a whole number"),
        ('image,text,bbox,width,height\na.png,save,1 1 4 3,"2,000",1000', XYWH, "the column 'width': expected"),
        (CORNERS + "a.png,,10,10,50,40", PIXELS, "row 2: the column 'text' must hold text"),
        (CORNERS + ",save,10,10,50,40", PIXELS, "row 2: the column 'image' must hold one photo"),
        (CORNERS + "c.png,save,10,10,50,40", PIXELS, "row 2: the image .*c.png is missing"),
        (CORNERS + "c.png,save,10,10,50,40", (*PIXELS, "--skip_image_check"), "need the columns width and height"),
        (CORNERS + "a.png,save,10,10,50,40", ("--box_columns", "x1", "y1"), "one column .* or four"),
        (CORNERS + "a.png,save,10,10,50,40", ("--keep_columns", "app"), "no column 'app'"),
        ("image,text,bbox\na.png,save,60 10 90 40", XYWH, "far outside 100×50.*read as xywh"),
        ("image,text,bbox\na.png,save,60 10 20 20", (*PIXELS, "--box_order", "xyxy"), "no area.*read as xyxy"),
        ("image,text,bbox\na.png,save,60 10", XYWH, "row 2: a box is four numbers"),
        ("image,text,bbox,width,height\na.png,save,1 1 4 3,50,50", XYWH, "another shape"),
        ("image,text,where\na.png,save,1 1 4 3", XYWH, "--box_columns one or four of: image, text, where"),
        ("image,text,instruction,bbox\na.png,OK,save,1 1 4 3", XYWH, "text and instruction; give --question_column"),
        ("image,text,bbox,other\na.png,save,1 1 4 3,b.png", XYWH, "'other' holds an image"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_cause(convert, table, flags, message):
    with pytest.raises(UserError, match=message):
        convert(table, *flags)


def test_a_missing_key_is_no_empty_box_and_a_bad_line_takes_its_row_along(convert):
    line = {"image": "a.png", "text": "tabs", "bbox": [10, 10, 40, 30]}
    records = [line, {"image": "a.png", "text": "tabs", "bbbox": [0, 0, 5, 5]}, line | {"text": "save"}]
    with pytest.raises(UserError, match="row 2: it has no 'bbox'"):
        convert(records, *XYWH, name="t.json")
    (row,), summary = convert(records, *XYWH, "--skip_bad", name="t.json")
    assert question(row) == "save" and list(counts(summary).values()) == [1]


def test_three_decimals_are_read_where_another_number_shows_a_decimal_point(convert):
    (row,), _ = convert(CORNERS + "a.png,save,1.250,10,50.5,40", *PIXELS)
    assert boxes(row) == [[0.0125, 0.2, 0.505, 0.8]]


def test_the_nan_that_pandas_writes_is_an_empty_cell(convert):
    empty = dict.fromkeys(["x1", "y1", "x2", "y2", "note"], float("nan"))
    (row,), summary = convert([{"image": "a.png", "text": "a unicorn"} | empty], name="t.json")
    assert (row.solution, row.columns, counts(summary)) == ("[]", {}, {})


def test_width_and_height_stand_in_for_a_photo_that_is_not_read(convert):
    (row,), _ = convert(
        "image,text,bbox,width,height\ngone.jpg,save,64 96 256 288,640,480", *XYWH, "--skip_image_check"
    )
    assert boxes(row) == [BBOX]


def test_a_column_of_splits_is_followed(tmp_path, convert):
    def splits_of(first, second, *flags):
        lines = f"image,text,bbox,split\na.png,one,1 1 9 9,{first}\nb.png,two,1 1 9 9,{second}"
        table = write(tmp_path / "t.csv", lines)
        flags = ["--input", table, *XYWH, "--shares", 1, 0, 0, "--no-format_hint", *flags]
        splits, _ = prepare(tmp_path / f"{first}{second}{len(flags)}", "refer", *flags)
        return {question(row): split for split, rows in splits.items() for row in rows}

    assert splits_of("train", "Test") == {"one": "sft", "two": "test"}
    assert (
        splits_of("web", "desktop") == splits_of("train", "testA", "--no-keep_splits") == {"one": "sft", "two": "sft"}
    )
    with pytest.raises(UserError, match="row 3: the column 'split' says 'testA'"):
        splits_of("train", "testA")


@pytest.mark.parametrize(
    "table",
    [
        'image,question,answer\na.png,save,"[10, 10, 50, 40]"\nb.png,a unicorn,[]',
        "image,problem,solution\na.png,save,<answer>10 10 50 40</answer>",
        CORNERS + "a.png,save,10,10,50,40",
        "img_filename,instruction,label,bbox\na.png,save,icon,10 10 50 40",
    ],
)
def test_qa_gives_the_command_that_converts_a_table_of_boxes(convert, table):
    with pytest.raises(UserError) as refusal:
        convert(table, source="qa")
    (command,) = (line for line in str(refusal.value).splitlines() if "prepare_data.py --source refer" in line)
    words = shlex.split(command.replace(" SCALE", " pixels").replace(" ORDER", " xyxy"))
    prepare_data.main([*words[2:], "--shares", "0", "0", "1"])
    row = read_rows(f"{words[-1]}/test.parquet")[0]
    assert json.loads(row.solution) == [{"label": "save", "bbox": BBOX}]


@pytest.mark.parametrize(
    ("table", "flags"),
    [
        ("question,answer\nSort them,1 2 3 4", ()),
        ("image,question,answer\na.png,Sort them,1 2 3 4\nb.png,How many?,4", ()),
        ("image,question,answer\na.png,Sort them,1 2 3 4", ("--answer_is", "text")),
        ('image,question,answer,options\na.png,Sort them,1 2 3 4,"[""1 2 3 4"", ""4 3 2 1""]"', ()),
    ],
)
def test_qa_leaves_other_answers_of_four_numbers_alone(convert, table, flags):
    assert convert(table, *flags, source="qa")[0][0].solution == "1 2 3 4"


def test_qa_reads_questions_that_merely_have_a_box_beside_their_answer(convert):
    assert convert("image,question,answer,bbox\na.png,What is it?,a cat,1 2 3 4", source="qa")[0][0].solution == "a cat"


@pytest.mark.realdata
def test_refcoco_as_a_table_gives_the_benchmarks_boxes(tmp_path, real_data):
    source = real_data / "refcoco/full/refcoco_val.json.gz"
    flags = ["--skip_image_check", "--no-format_hint", "--images", str(tmp_path)]
    prepare_evals.main(["--source", "refcoco", "--input", str(source), "--output", str(tmp_path / "evals"), *flags])
    expected = {}
    for row in read_rows(tmp_path / "evals/refcoco_val.jsonl", check_images=False):
        (box,) = json.loads(row.solution)
        expected.setdefault((row.images[0], box["label"]), set()).add(tuple(box["bbox"]))

    with open(tmp_path / "table.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "text", "bbox", "width", "height"])
        for entry in read_json(source):
            name = entry["img_id"].rpartition("_")[0] + ".jpg"
            writer.writerow([name, entry["sents"], entry["bbox"], entry["width"], entry["height"]])
    flags = ["--input", tmp_path / "table.csv", *XYWH, *flags]
    rows = by_id(prepare(tmp_path / "rows", "refer", *flags, check_images=False)[0]).values()
    assert {(row.images[0], question(row)): set(map(tuple, boxes(row))) for row in rows} == expected
    assert len(rows) == len(expected) > 10_000
