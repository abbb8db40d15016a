import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import utils
from nanoground.data.box_formats import BoxFormat, qwen_size, with_box_key
from nanoground.data.phrasings import FORMAT_HINTS, format_hint
from nanoground.flags import BOX_FORMATS
from tests.stages.test_utils import A, answer, boxes, items, seeded

SIZES = [(200, 100), (1000, 500)]


def convert(box_format, question="Find it.", solution="[]", sizes=((200, 100),)):
    messages = [
        {"role": "user", "content": [{"type": "image", "image": "/bbox.png"}, {"type": "text", "text": question}]},
        {"role": "assistant", "content": [{"type": "text", "text": solution}]},
    ]
    before = copy.deepcopy(messages)
    user, assistant = box_format.to_model(messages, sizes)
    assert messages == before and user["content"][0] == before[0]["content"][0]
    return user["content"][1]["text"], assistant["content"][0]["text"]


@pytest.mark.parametrize(
    ("box_format", "written"),
    [
        (BoxFormat("bbox", 2), '"bbox": [0.10, 0.20, 0.40, 0.60]'),
        (BoxFormat("bbox_2d"), '"bbox_2d": [100, 200, 400, 600]'),
        (BoxFormat("pixels"), '"bbox_2d": [100, 100, 400, 300]'),
    ],
)
def test_boxes_are_converted_in_questions_and_inside_tags(box_format, written):
    def text(field):
        return '<think>a {"bbox"</think><answer>[{"label": "\\u003c{é", ' + field + ', "image_id": 1}]</answer>'

    question, solution = convert(box_format, f'Is {{"bbox": {A}, "image_id": 1}} red?', text(f'"bbox": {A}'), SIZES)
    assert question == f'Is {{{written}, "image_id": 1}} red?'
    assert solution == text(written)


@pytest.mark.parametrize("name", BOX_FORMATS)
@pytest.mark.parametrize("max_tokens", [256, 1280])
def test_a_box_survives_the_round_trip_on_a_wide_photo(name, max_tokens):
    sizes, target = [qwen_size(1000, 333, max_tokens=max_tokens)], answer([0.1234, 0.2871, 0.6049, 0.9113])
    text = convert(BoxFormat(name), solution=target, sizes=sizes)[1]
    assert utils.iou_f1_reward([BoxFormat(name).to_unit(text, sizes)], [target])[0] > 0.98


@pytest.mark.parametrize("name", BOX_FORMATS)
def test_every_hint_is_swapped(name):
    for index in range(len(FORMAT_HINTS)):
        for several in (False, True):
            question = convert(BoxFormat(name), f"{format_hint(index, several)}\nFind it.")[0]
            assert question == f"{format_hint(index, several, name)}\nFind it."


def test_a_foreign_hint_is_overruled_and_none_is_invented():
    foreign = 'Reply as [{"bbox": [x1, y1, x2, y2]}]. Find it.'
    assert convert(BoxFormat(), foreign)[0] == foreign
    expected = 'Reply as [{"bbox_2d": [x1, y1, x2, y2]}]. Find it.\n' + format_hint(0, False, "bbox_2d")
    assert convert(BoxFormat("bbox_2d"), foreign)[0] == expected
    assert convert(BoxFormat("bbox_2d"), "What is a bbox?", "[1, 2, 3, 4]") == ("What is a bbox?", "[1, 2, 3, 4]")


@pytest.mark.parametrize(
    "wrong",
    [
        answer(A),
        answer(A, extra={"nested": {}}),
        answer(A).replace("bbox", "\\u0062box"),
        answer(A).replace("bbox", "bbox_2d"),
        answer([100, 200, 400, 600]),
    ],
)
@pytest.mark.parametrize("name", ["bbox_2d", "pixels"])
def test_the_wrong_convention_earns_nothing(name, wrong):
    text = BoxFormat(name).to_unit(wrong, SIZES[:1])
    assert [reward([text], [answer(A)]) for reward in utils.BOX_REWARDS.values()] == [[0]] * len(utils.BOX_REWARDS)


def test_fences_and_junk_are_kept():
    written = '```json\n[{"bbox_2d": [20, 20, 80, 60], "label": "cat"}, 7]\n```'
    assert BoxFormat("pixels").to_unit(written, SIZES[:1]) == f'```json\n[{{"bbox": {A}, "label": "cat"}}, 7]\n```'
    no_such_image = '[{"bbox_2d": [20, 20, 80, 60], "image_id": 2}]'
    assert BoxFormat("pixels").to_unit(no_such_image, SIZES) == no_such_image


@seeded
@given(boxes, st.sampled_from(BOX_FORMATS), st.integers(1, 4), st.text())
def test_rounding_leaves_a_valid_box_nearby(box, name, decimals, label):
    box_format = BoxFormat(name, decimals)
    text = box_format.to_unit(convert(box_format, solution=answer(box, label=label))[1], SIZES[:1])
    (item,) = json.loads(text)
    assert utils.format_reward([text]) == [1] and item["label"] == label
    assert item["bbox"] == pytest.approx(box, abs={"bbox": 10**-decimals, "bbox_2d": 0.001, "pixels": 0.01}[name])


@seeded
@given(st.lists(items, max_size=4), st.text(), st.sampled_from(BOX_FORMATS), st.integers(0, 2))
def test_no_completion_raises_or_loses_an_item(written, noise, name, images):
    text = json.dumps(written).replace('"bbox"', '"bbox_2d"')
    assert len(json.loads(BoxFormat(name).to_unit(text, SIZES[:images]))) == len(written)
    assert BoxFormat(name).to_unit(text[: len(text) // 2] + noise + "?", SIZES[:images]).endswith("?")


def test_absurd_json_is_left_as_it_is():
    for text in ('{"a": ' * 1100, '{"bbox_2d": [0, 0, 5, ' + "9" * 400 + "]}"):
        assert BoxFormat("bbox_2d").to_unit(text, []) == text


def test_only_keys_are_renamed_in_broken_json_too():
    text = """[{"label": "bbox", "KEY": [1]}, {'KEY' : [2], "bboxes": 3}, {KEY: [4]}, "{\\"KEY\\": [5]}" the bbox: 6"""
    for old, new in (("bbox", "bbox_2d"), ("bbox_2d", "bbox")):
        assert with_box_key(text.replace("KEY", old), new) == text.replace("KEY", new)


@pytest.mark.slow
def test_qwen_size_is_the_processors():
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    for width, height in [(1000, 333), (640, 480), (30, 45), (14, 700), (5000, 4000)]:
        for most in (64, 16384):
            assert qwen_size(width, height, max_tokens=most) == smart_resize(height, width, 28, 3136, most * 784)[::-1]
