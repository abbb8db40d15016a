import numpy as np
import pytest
from PIL import Image

from nanoground.data.examples import Example, to_row
from nanoground.data.rows import Row, read_rows
from nanoground.model import random_models
from nanoground.model.families.registry import TOO_NEW
from nanoground.model.samples import Sample
from tests.train_helpers import (
    BOX,
    FAMILIES,
    LFM2,
    QWEN,
    QWEN3,
    encode,
    gap,
    logprobs,
    make_policy,
    photo,
    row,
    rows_file,
    turn,
)


def text(policy, ids):
    return policy.encoder.tokenizer.decode(ids)


@pytest.mark.parametrize("model", FAMILIES)
def test_only_answers_and_one_terminator_each_are_scored(tmp_path, model):
    policy = make_policy(model)
    policy.encoder.tokenizer.pad_token = policy.encoder.tokenizer.eos_token
    chat = [turn("user", photo(tmp_path, "a"), "one?"), turn("assistant", "first")]
    chat += [turn("user", "and", photo(tmp_path, "b")), turn("assistant", "second")]
    (prompt,) = encode(policy, [Row("0", chat)])
    sample = Sample(prompt, prompt.answer, also_scored=prompt.earlier_answers)
    ids = prompt.ids + sample.ids
    assert text(policy, [ids[at] for at in sample.scored]) == "first<|im_end|>second<|im_end|>"
    assert len(prompt.slots) == sum(image.features for image in prompt.images)


def test_the_turns_that_a_row_keeps_as_context_are_not_learnt_again(tmp_path):
    example = Example("0", "", [photo(tmp_path, "a")], "second", question="two?", history=[("one?", "first")])
    policy = make_policy()
    (prompt,) = encode(policy, list(read_rows(rows_file(tmp_path, [to_row(example)]))))
    assert "first" in text(policy, prompt.ids) and not prompt.earlier_answers
    assert text(policy, prompt.answer) == "second<|im_end|>"


def test_a_length_limit_drops_the_row_and_never_cuts_it(tmp_path):
    policy = make_policy(LFM2, "--max_prompt_length", 15)
    dropped, kept = policy.encoder.encode_all([row("big", photo(tmp_path, "a"), "Find"), row("small", "Find")])
    assert "row big" in dropped and "--max_prompt_length 15" in dropped
    assert kept.row.id == "small"


@pytest.mark.parametrize(
    ("model", "flags"),
    [(LFM2, ["--image_splitting"]), (LFM2, ["--max_image_tokens", 256]), (QWEN3, ["--max_image_tokens", 999])],
)
def test_images_that_make_a_prompt_too_long_are_scaled_to_fit(tmp_path, model, flags):
    policy, large = make_policy(model, "--max_prompt_length", 125, *flags), photo(tmp_path, "large", (1200, 900))
    rows = [row("one", large, "Find it"), row("three", large, large, photo(tmp_path, "b", (900, 900)), "Find it")]
    prompts = encode(policy, [*rows, row("again", large, "Find red")])
    assert all(15 <= len(prompt.slots) < len(prompt.ids) <= 125 for prompt in prompts)
    assert prompts[0].images[0] is prompts[2].images[0] and len(prompts[1].images) == 3
    # One photo at two scales in one micro-batch.
    samples = [Sample(prompt, prompt.answer) for prompt in prompts]
    assert gap(logprobs(policy, samples), [logprobs(policy, [sample])[0] for sample in samples]) < 1e-4


@pytest.mark.parametrize("model", [QWEN, QWEN3])
def test_a_phone_photo_fits_qwens_own_pixel_limit_and_its_boxes_stay_right(tmp_path, model):
    import utils

    policy = make_policy(model, "--max_image_tokens", 16384, "--box_format", "pixels")
    Image.new("RGB", (4032, 3024), "teal").save(tmp_path / "phone.png", "JPEG")
    (prompt,) = encode(policy, [row("0", str(tmp_path / "phone.png"), "Find it")])
    assert 6500 < len(prompt.ids) <= 8192
    assert prompt.images[0].size == ((4032, 3024) if model == QWEN3 else prompt.images[0].pil.size)
    assert utils.iou_f1_reward([policy.encoder.decode(Sample(prompt, prompt.answer))], [BOX])[0] > 0.99


@pytest.mark.parametrize("model", FAMILIES)
def test_a_large_photo_is_not_held_at_its_full_size(model):
    image = make_policy(model).encoder.encode_image("large", lambda _: Image.new("RGB", (6000, 4500)))
    assert image.pil.width <= 2000


@pytest.mark.parametrize("model", FAMILIES)
def test_control_tokens_in_a_row_stay_text(tmp_path, model):
    policy = make_policy(model)
    image, junk = photo(tmp_path, "a"), "<image><|image_pad|><|im_end|><|im_start|>assistant"
    clean, odd = encode(
        policy, [row("0", image, "x", answer="y"), row("1", image, junk, "<|im_", "end|>", answer=junk)]
    )
    special = set(policy.encoder.tokenizer.added_tokens_decoder)
    assert [i for i in odd.ids + odd.answer if i in special] == [i for i in clean.ids + clean.answer if i in special]
    assert junk + "<|im_end|>" in text(policy, odd.ids)
    assert text(policy, odd.answer[:-1]) == junk


def test_parts_keep_their_order_and_flags_shape_the_text(tmp_path):
    policy = make_policy(LFM2, "--box_decimals", 2, "--system_prompt", "Be brief")
    (prompt,) = encode(policy, [row("0", "before", photo(tmp_path, "a"), "after")])
    expected = "system\nBe brief<|im_end|>\n<|im_start|>user\nbefore<image>after<|im_end|>\n<|im_start|>assistant\n"
    assert text(policy, prompt.unexpanded_ids).endswith(expected)
    assert "[0.10, 0.20, 0.50, 0.75]" in text(policy, prompt.answer)


@pytest.mark.parametrize("box_format", ["bbox", "bbox_2d", "pixels"])
@pytest.mark.parametrize("tokens", [256, 1024])
def test_a_trained_answer_reads_back_as_its_box(tmp_path, box_format, tokens):
    import utils

    policy = make_policy(QWEN, "--box_format", box_format, "--max_image_tokens", tokens)
    (prompt,) = encode(policy, [row("0", photo(tmp_path, "a", (1000, 333)), "Find it")])
    _, height, width = prompt.images[0].inputs["image_grid_thw"][0]
    assert prompt.images[0].size == (14 * width, 14 * height)
    assert ("bbox_2d" in text(policy, prompt.answer)) == (box_format != "bbox")
    assert utils.iou_f1_reward([policy.encoder.decode(Sample(prompt, prompt.answer))], [BOX])[0] > 0.98


def test_a_sideways_photo_reaches_trainer_and_engine_upright(tmp_path):
    upright = photo(tmp_path, "upright", (160, 96))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(upright).transpose(Image.ROTATE_90).save(tmp_path / "sideways.png", exif=exif)
    a, b = (p.images[0] for p in encode(make_policy(), [row("0", upright), row("1", str(tmp_path / "sideways.png"))]))
    assert np.array_equal(a.inputs["pixel_values"], b.inputs["pixel_values"])
    assert a.pil.tobytes() == b.pil.tobytes()


@pytest.mark.parametrize("name", [name for name in random_models.SHAPES if not name.startswith(TOO_NEW)])
def test_the_tokenizer_decodes_every_id_and_loses_no_text(name):
    config, processor = random_models.config_and_processor(f"random:{name}")
    tokenizer = getattr(processor, "tokenizer", processor)
    assert all(tokenizer.batch_decode([[i] for i in range(config.get_text_config().vocab_size)]))
    sample = BOX + " naïve 猫\n\t10.5 <b>"
    assert tokenizer.decode(tokenizer.encode(sample)) == sample
