"""Fresh augmentation: a rectangle is drawn, the photo is transformed, and its box must be found on it."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw

from nanoground.data import phrasings
from nanoground.data.augment import with_copies
from nanoground.data.examples import Example, Tally, to_row
from nanoground.data.images import load_image
from nanoground.data.targets import Box, format_target
from nanoground.data.transform_rules import boxes_in, ruled_out, texts_of
from nanoground.data.transforms import WHOLE, Transforms, View, move_boxes
from nanoground.evaluation.tiles import cover
from tests.train_helpers import row, turn

ALL, GEOMETRY = {"crop", "flip", "colour"}, {"crop", "flip"}
MARKS = {"cat": (200, 0, 0), "dog": (0, 200, 0), "owl": (0, 0, 200)}  # each in a channel of its own
CAT = '[{"label": "cat", "bbox": [0.1, 0.2, 0.5, 0.75]}]'


def marked(path, rng, labels, image_id=None):
    """A photo with a rectangle for each label, each in a band of its own; and their boxes."""
    width, height = rng.randint(90, 160), rng.randint(90, 160)
    image, boxes, band = Image.new("RGB", (width, height)), [], height // len(labels)
    for number, label in enumerate(labels):
        w, h = rng.randint(12, 40), rng.randint(12, 28)
        x, y = rng.choice([0, width - w, rng.randint(0, width - w)]), number * band + rng.randint(0, band - h)
        ImageDraw.Draw(image).rectangle((x, y, x + w - 1, y + h - 1), MARKS[label])
        boxes.append(Box(label, (x / width, y / height, (x + w) / width, (y + h) / height), image_id))
    exif = Image.Exif()
    if rng.random() < 0.3:  # stored sideways, as by a phone
        image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
    image.save(path, exif=exif)
    return str(path), boxes


def mark_in(image, label):
    """In 0-1; None if nothing of it is left."""
    pixels, channel = np.asarray(image).astype(int), list(MARKS).index(label)
    lead = pixels[..., channel] - np.delete(pixels, channel, -1).max(-1)
    ys, xs = np.nonzero(lead > max(10, lead.max() / 2))
    return np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]) / (image.size * 2) if len(xs) else None


def views_of(rows, step, kinds=ALL, strength=1.0, seed=0, photos=None):
    transforms = Transforms(kinds, strength, seed)
    return transforms.views(rows, step, photos or {path for one in rows for path in one.images})


def boxes_on_their_marks(one, views):
    """The moved row's boxes, after checking each against the pixels."""
    images = [views[path].show(image := load_image(path), image.size) for path in one.images]
    assert [image.size for image in images] == [load_image(path).size for path in one.images]
    boxes = [box for text in texts_of(move_boxes(one, views).messages) for box, _, _ in boxes_in(text)]
    for box in boxes:
        image = images[box.get("image_id", 0)]
        assert np.abs((mark_in(image, box["label"]) - box["bbox"]) * (image.size * 2)).max() <= 1.5
    return boxes


@pytest.mark.parametrize("case", ["one image", "several images", "two rows on one photo", "a box in the question"])
def test_the_box_is_on_the_mark_and_a_referring_question_keeps_all_of_it(tmp_path, case):
    seen = []
    for seed in range(40):
        rng = random.Random(seed)
        path, (cat, dog) = marked(tmp_path / f"{seed}.png", rng, ["cat", "dog"])
        rows, count = [row("cat", path, "Find the cat", answer=format_target([cat]))], 1
        if case == "several images":
            other, (owl,) = marked(tmp_path / f"{seed}b.png", rng, ["owl"], image_id=1)
            answer = format_target([cat._replace(image_id=0), owl])
            rows, count = [row("both", path, other, "Find the pets", answer=answer)], 2
        elif case == "two rows on one photo":
            rows.append(row("dog", path, "Find the dog", answer=f"<answer>{format_target([dog])}</answer>"))
        elif case == "a box in the question":
            question = f"What does {json.dumps(dog.as_dict())} chase?"
            rows, count = [row("cat", path, question, answer=format_target([cat]))], 2
        views = views_of(rows, rng.randint(1, 1000), seed=seed)
        for one in rows:
            assert len(boxes_on_their_marks(one, views)) == count
        left, top, right, bottom = np.add(views[path].window, [-1e-4, -1e-4, 1e-4, 1e-4])  # rows hold 4 decimals
        assert left <= cat.bbox[0] and top <= cat.bbox[1] and cat.bbox[2] <= right and cat.bbox[3] <= bottom
        seen.append(views[path])
    assert 10 < sum(view.flip for view in seen) < 30 and all(view.colour for view in seen)
    assert sum(view.window != WHOLE for view in seen) > 20


def test_a_detection_row_loses_just_the_boxes_that_are_mostly_cut_off(tmp_path):
    counts, clipped = [], 0
    for seed in range(60):
        path, boxes = marked(tmp_path / f"{seed}.png", random.Random(seed), list(MARKS))
        one = to_row(Example("0", "voc", [path], boxes, label="pets"))
        views = views_of([one], seed, GEOMETRY)
        kept = [box["label"] for box in boxes_on_their_marks(one, views)]
        assert [box["label"] for box in json.loads(move_boxes(one, views).solution)] == kept
        photo = load_image(path)
        crop = np.asarray(photo.crop(tuple(np.round(np.multiply(views[path].window, photo.size * 2)))))
        shares = (crop > 0).sum((0, 1)) / (np.asarray(photo) > 0).sum((0, 1))
        assert all((label in kept) == (share > 0.5) for label, share in zip(MARKS, shares) if abs(share - 0.5) > 0.01)
        counts.append(len(kept))
        clipped += ((shares > 0.5) & (shares < 1)).sum()
    assert set(counts) == {1, 2, 3} and clipped > 5


@pytest.mark.parametrize(
    ("size", "side", "box"),
    [
        ((4000, 3000), 640, (1900, 100, 2000, 2900)),  # a pole
        ((3000, 1000), 256, (35, 500, 2890, 512)),  # a wire
        ((2000, 2000), 500, (260, 385, 1530, 1240)),  # larger than a tile both ways
    ],
)
def test_the_pieces_that_tiles_are_taught_cover_a_long_object(size, side, box):
    width, height = size
    taught = np.zeros((height, width), bool)
    for x1, y1, x2, y2 in cover(size, side):
        view = View(tuple(np.divide((x1, y1, x2, y2), size * 2)), tile=(side, side))
        if piece := view.move(np.divide(box, size * 2)):
            left, top, right, bottom = np.round(np.multiply(piece, side) + (x1, y1, x1, y1)).astype(int)
            taught[top:bottom, left:right] = True
    left, top, right, bottom = box
    assert taught[top:bottom, left:right].all() and taught.sum() == (right - left) * (bottom - top)


def test_a_tile_is_not_taught_a_sliver_that_its_neighbour_sees():
    view = View((0.0, 0.0, 0.5, 0.5), tile=(500, 500))
    assert view.move((0.49, 0.1, 0.55, 0.2)) is None and view.move((0.48, 0.1, 0.55, 0.2))
    assert view.move((0.1, 0.41, 0.12, 1.0)) is None and view.move((0.1, 0.39, 0.12, 1.0))
    assert view.move((0.6, 0.0, 0.62, 1.0)) is None


def test_training_tiles_show_a_pole_from_end_to_end(tmp_path):
    Image.new("L", (1000, 750)).save(path := str(tmp_path / "pole.png"))
    pole = to_row(Example("0", "voc", [path], [Box("pole", (0.475, 0.03, 0.5, 0.97))], label="pole"))
    views = [Transforms((), 0, seed=0).views([pole], step, [path], tile_size=160) for step in range(200)]
    tops = [view[path].window[1] for view in views if move_boxes(pole, view).solution != "[]"]
    assert len(tops) > 80 and min(np.histogram(tops, bins=4, range=(0, 0.79))[0]) > 15


def test_our_answers_still_run_from_left_to_right_and_others_keep_their_order_and_spelling():
    boxes, mirror = [Box("é", (0.1, 0, 0.2, 1)), Box("é", (0.5, 0, 0.7, 1))], {"a.png": View(flip=True)}
    flipped = [Box("é", (0.3, 0.0, 0.5, 1.0)), Box("é", (0.8, 0.0, 0.9, 1.0))]
    ours = to_row(Example("0", "voc", ["a.png"], boxes, label="é"), answer_tag="a")
    assert move_boxes(ours, mirror).solution == f"<a>{format_target(flipped)}</a>"
    theirs = row("0", "a.png", "The nearest first", answer=format_target(boxes).replace("}, ", "},\n"))
    assert move_boxes(theirs, mirror).solution == format_target(flipped[::-1]).replace("}, ", "},\n")
    assert move_boxes(theirs, {"a.png": View()}).messages == theirs.messages


def test_a_draw_depends_on_seed_step_and_photo_alone(tmp_path):
    (tmp_path / "moved").mkdir()
    rows = []
    for name in "ab":
        path, boxes = marked(tmp_path / f"{name}.png", random.Random(0), ["cat"])
        rows.append(row(name, path, "Find the cat", answer=format_target(boxes)))
    (a,), (b,), moved = rows[0].images, rows[1].images, shutil.copy(tmp_path / "a.png", tmp_path / "moved")
    view = views_of(rows, 1)[a]
    assert view == views_of(rows[:1], 1)[a] == views_of(rows[::-1], 1, photos=[a])[a]
    assert view == views_of([row("a", moved, "Find the cat", answer=rows[0].solution)], 1)[moved]
    assert len({view, views_of(rows, 1)[b], views_of(rows, 2)[a], views_of(rows, 1, seed=1)[a]}) == 4
    assert views_of(rows, 1, {"crop"})[a] == View(view.window)
    for strength, least in ((0, 1), (0.5, 0.65), (1, 0.3)):
        windows = np.array([views_of(rows, step, strength=strength)[a].window for step in range(60)])
        assert least <= (windows[:, 2:] - windows[:, :2]).min() < least + 0.1


def test_a_row_rules_a_transform_out_for_its_photo_and_no_other(tmp_path):
    a, b = (marked(tmp_path / f"{name}.png", random.Random(0), ["cat"])[0] for name in "ab")
    rows = [row("0", a, "Find it"), row("1", a, "Find the leftCat", answer=CAT), row("2", b, "Find it", answer=CAT)]
    views = [views_of(rows, step) for step in range(20)]
    assert not any(view[a].flip or view[a].colour for view in views) and any(view[a].window != WHOLE for view in views)
    assert any(view[b].flip for view in views) and move_boxes(rows[0], views[0]).withheld == {"flip", "colour"}
    toy = row("0", a, b, "Find the toy of the first image in the second", answer=CAT[:-2] + ', "image_id": 1}]')
    assert [{views_of([toy], step)[path].window for step in range(9)} == {WHOLE} for path in (a, b)] == [True, False]


@pytest.mark.parametrize(
    ("parts", "answer", "kinds"),
    [
        (["Find the upright cat that hundreds predicted, in 0-1 or [0, 1]"], CAT, set()),
        (["Find the cat"], "```json\n[]\n```", set()),
        *(([f"Find {name}"], CAT, {"flip"}) for name in ("the LEFT cat", "noleftturn", "LEDRight", "ｌｅｆｔ")),
        (["Find it"], CAT.replace("cat", "\\u006ceft_ear"), {"flip"}),
        *(([f"Find {name}"], CAT, {"colour"}) for name in ("RED", "carRed", "redcar", "darkblue", "a_grey_1", "tan")),
        (["Find it"], f"<think>It is pinkish.</think><answer>{CAT}</answer>", ALL),
        (["Find the cat in the middle"], CAT, {"crop"}),
        (["Find the second cat from the right"], CAT, GEOMETRY),
        *(
            ([f"Find what is at {place}"], CAT, GEOMETRY)
            for place in ("(120,40)", "x=12", "0.3 across", '{"bbox": [10, 20, 30, 40]}', '{"point": [0.5, 1]}')
        ),
        (["Find it"], CAT.replace("}", ', "point": [0.2, 0.3]}'), GEOMETRY),
        (["b.png", "Find the cat"], CAT, GEOMETRY),
        (["b.png", "What is the difference?"], CAT[:-2] + ', "image_id": 1}]', ALL),
        (["How many cats?"], "3", ALL),
    ],
)
def test_what_a_row_rules_out(parts, answer, kinds):
    assert ruled_out(row("0", "a.png", *parts, answer=answer)).keys() == kinds


def in_own_words(text, path="a.png", boxes=((0.1, 0.2, 0.3, 0.4),)):
    return Example("0", phrasings.OWN_WORDS_TASK, [path], [Box(text, box) for box in boxes], text, text)


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        *((text, set()) for text in ("click the Save button", "close this window", "the largest dog", "stop the car")),
        ("the red one", {"colour"}),
        *((text, GEOMETRY) for text in ("top left", "man on the right", "the cup left of the plate")),
        *((text, GEOMETRY) for text in ("the second tab", "open the 3rd file", "LAST row", "the westmost pier")),
        *((text, {"crop"}) for text in ("the icon at the bottom", "the cup next to the laptop", "field below Name")),
        ("the second blue link", ALL),
    ],
)
@pytest.mark.parametrize("boxes", [[(0.1, 0.2, 0.3, 0.4)], []])
def test_what_a_text_in_own_words_rules_out(text, kinds, boxes):
    assert ruled_out(to_row(in_own_words(text, boxes=boxes))).keys() == kinds


def test_a_class_may_be_named_like_an_order_or_a_place():
    assert not ruled_out(to_row(Example("0", "coco", ["a.png"], [], label="first aid kit, tank top")))


@pytest.mark.parametrize(
    ("text", "copies"),
    [("the red roof", 7), ("the top shelf", 1), ("the tallest tree", 1), ("the 2nd door", 0), ("top left", 0)],
)
def test_prepared_copies_keep_a_text_in_own_words_true(tmp_path, text, copies):
    path, _ = marked(tmp_path / "a.png", random.Random(0), ["cat"])
    tally = Tally()
    _, *made = with_copies([in_own_words(text, path)], "turns", tmp_path / "copies", tally)
    skipped = tally.counts["skipped"].get(phrasings.OWN_WORDS_TASK, {})
    assert len(made) == copies == 7 - sum(entry["count"] for entry in skipped.values())
    assert all(copy.question == text for copy in made) and (copies != 1 or made[0].id == "0/flip")


def test_earlier_turns_and_the_columns_that_a_reward_reads_count_too():
    one = row("0", "a.png", "Find the cat", answer=CAT)
    earlier = [turn("user", "How many?"), turn("assistant", "2")]
    assert ruled_out(replace(one, messages=earlier + one.messages)).keys() == ALL
    reasoned = [*one.prompt, one.messages[-1] | {"reasoning_content": "It is in the upper half."}]
    assert ruled_out(replace(one, messages=reasoned)).keys() == ALL
    boxes = {"box": [1, 2, 3, 4], "text": CAT, "point": {"x": 0.5, "y": 0.1}, "xmin": 7, "quoted": ["0.1", "0.2"]}
    one = replace(one, columns=boxes | {"difficulty": 0.5, "day": "2024-01-05", "x1": None})
    assert not ruled_out(one, ["difficulty", "day", "x1"])
    assert all(ruled_out(one, [name]).keys() == GEOMETRY for name in boxes)


def test_none_of_our_wordings_rules_anything_out():
    for wording in range(len(phrasings.QUESTIONS) * len(phrasings.FORMAT_HINTS)):
        for images in (["a.png"], ["a.png", "b.png"]):
            boxes = [Box("cat", (0.1, 0.2, 0.3, 0.4), 1 if len(images) > 1 else None)]
            assert not ruled_out(to_row(Example("0", "refer", images, boxes, label="cat"), wording))
    assert not ruled_out(to_row(Example("0", "yolo", ["a.png"], [], label=phrasings.all_objects(["7", "8", "edge"]))))
