"""Image-text models of any other family."""

from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from nanoground.data.images import load_image
from nanoground.data.rows import Row
from nanoground.errors import UserError
from nanoground.model import saving
from nanoground.model.families import registry
from nanoground.model.samples import Sample, Sampling
from nanoground.rollout.sampler import Sampler
from tests.model.other_models import OTHER_MODELS, gemma4, llava, save_model, template
from tests.train_helpers import (
    encode,
    engine_gap,
    gap,
    logprobs,
    make_engine,
    make_policy,
    mixed_rows,
    photo,
    row,
    rows_file,
    train,
    turn,
)


@pytest.fixture(scope="module", params=OTHER_MODELS)
def model(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp(request.param), *OTHER_MODELS[request.param]())


def test_it_takes_two_steps_of_each_stage_and_then_scores_as_stock_transformers_does(tmp_path, model, capsys):
    data, rows, final = rows_file(tmp_path), mixed_rows(tmp_path), tmp_path / "grpo/final"
    lines = train("sft", data, tmp_path / "sft", "--max_steps", 2, model=model)
    assert "plain path" in capsys.readouterr().out
    lines += train("grpo", data, tmp_path / "grpo", "--max_steps", 2, "--top_p", 0.9, model=tmp_path / "sft/final")
    assert len(lines) == 4 and all(line["grad_norm"] > 1e-4 and not line["dropped_rows"] for line in lines)
    assert all(line["rollout/logprob_gap"] < 1e-4 for line in lines[2:])

    policy, processor = make_policy(final), hf.AutoProcessor.from_pretrained(final)
    stock, report = hf.AutoModelForImageTextToText.from_pretrained(final, output_loading_info=True)
    assert not any(report.values())
    expected = []
    for one in rows:
        text = processor.apply_chat_template(one.prompt, add_generation_prompt=True) + "7<|im_end|>"
        images = [[load_image(path) for path in one.images]] if one.images else None
        inputs = processor(images=images, text=[text], return_tensors="pt")
        ids = inputs["input_ids"][0, -2:].tolist()
        expected.append(stock(**inputs).logits[0, -3:-1].log_softmax(-1)[range(2), ids].detach())
    assert gap(logprobs(policy, [Sample(prompt, ids) for prompt in encode(policy, rows)]), expected) < 1e-4

    prompts = encode(policy, [row(name, photo(tmp_path, name), "Find it") for name in "ab"])
    a, b = logprobs(policy, [Sample(prompt, prompt.answer) for prompt in prompts])
    assert gap([a], [b]) > 1e-3


def test_sampled_placeholders_are_the_same_to_the_engine_and_the_trainer(tmp_path, model, monkeypatch):
    policy = make_policy(model)
    special = [i for i in policy.encoder.tokenizer.added_tokens_decoder if i not in policy.encoder.stop_ids]

    def steer(_, logits, places):
        token = special[len(places[0][0].ids)]
        return torch.tensor([[token, logits[0].log_softmax(-1)[token]]])

    monkeypatch.setattr(Sampler, "pick", steer)
    special.append(40)
    samples = make_engine(policy).generate(encode(policy, mixed_rows(tmp_path)[:1]), Sampling(len(special)))
    assert policy.encoder.image_id in samples[0].ids and engine_gap(policy, samples) < 1e-4


def test_both_answers_of_two_turns_are_scored(tmp_path, model):
    policy = make_policy(model)
    chat = [turn("user", photo(tmp_path, "a"), "one?"), turn("assistant", "first <image>")]
    chat += [turn("user", "and", photo(tmp_path, "b")), turn("assistant", "second")]
    (prompt,) = encode(policy, [Row("0", chat)])
    scored = policy.encoder.tokenizer.decode([prompt.ids[at] for at in prompt.earlier_answers] + prompt.answer)
    assert scored.replace("\u200b", "") == "first <image><|im_end|>second<|im_end|>"


def test_an_audio_tower_does_not_train(tmp_path):
    config, processor = gemma4()
    config.audio_config = hf.Gemma4AudioConfig(hidden_size=32, num_hidden_layers=1, output_proj_dims=32)
    folder = save_model(tmp_path / "model", config, processor)
    for flags in ([], ["--lora_rank", 2]):
        policy = make_policy(folder, *flags)
        assert any("audio" in name for name, _ in policy.named_parameters())
        assert not [name for name in policy.trainable_parameters() if "audio" in name]
    assert policy.family.part_of("model.embed_vision.embedding_projection.weight") == "projector"


def test_what_cannot_work_is_refused_before_the_first_step(tmp_path, monkeypatch):
    data, (config, processor) = rows_file(tmp_path), llava()

    def refused(match, *flags):
        with pytest.raises(UserError, match=match):
            make_policy(save_model(tmp_path / "model", config, processor), *flags, rows=mixed_rows(tmp_path))

    for flags in (["--image_splitting"], ["--max_image_tokens", 4]):
        refused("apply to llava", *flags)
    processor.patch_size = 16
    refused("llava cannot run on the plain path: ValueError: Image features and image tokens do not match")
    with pytest.raises(UserError, match="cannot run on the plain path"):
        train("sft", data, tmp_path / "run", model=tmp_path / "model")
    assert not (tmp_path / "run/final").exists()
    processor.chat_template = template("")
    refused("the chat template did not place the row's 1 images")
    processor.chat_template = "{{ raise_exception('no chats') }}"
    refused("chat template fails on this chat: .*no chats")

    def lacking(*_, **__):
        raise ImportError("Package `num2words` is required to run SmolVLM processor.")

    monkeypatch.setattr(hf.AutoProcessor, "from_pretrained", lacking)
    refused("cannot load the model .*num2words")
    hf.T5Config().save_pretrained(tmp_path / "t5")
    with pytest.raises(UserError, match="encoder-decoder"):
        make_policy(tmp_path / "t5")


def test_a_model_that_is_blind_is_named_and_an_image_that_its_processor_refuses_drops_the_row(tmp_path, capsys):
    folder = save_model(tmp_path / "model", *gemma4())
    policy = make_policy(folder, rows=mixed_rows(tmp_path))
    assert "do not change with the photo" not in capsys.readouterr().err
    policy.model.model.embed_vision.embedding_projection.weight.data.zero_()
    saving.save_model(policy, folder)
    policy = make_policy(folder, rows=mixed_rows(tmp_path))
    assert "do not change with the photo" in capsys.readouterr().err
    policy.family.image_processor.max_soft_tokens = 3
    dropped, kept = policy.encoder.encode_all(mixed_rows(tmp_path)[2:4])
    assert "row large" in dropped and "max_soft_tokens" in dropped and kept.row.id == "none"


def test_on_a_transformers_that_lacks_a_family_the_message_names_the_version(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "hf", SimpleNamespace(__version__="5.19.0"))
    monkeypatch.setattr(registry, "TOO_NEW", ("lfm3",))
    (tmp_path / "config.json").write_text('{"model_type": "lfm3_vl"}')
    for name in (tmp_path, "random:lfm3-vl-2b"):
        with pytest.raises(UserError, match="needs transformers 5.23 or newer, and this is 5.19.0: pip install"):
            make_policy(name)
