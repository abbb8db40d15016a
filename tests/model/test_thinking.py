"""Chat templates that think, and rows that hold reasoning."""

import json

import pytest

import evaluate
import grpo
import utils
from nanoground.data.rows import Row, read_rows
from nanoground.data.wording import Wording
from nanoground.errors import UserError
from nanoground.model import chat_template
from nanoground.model.families.registry import family_of
from nanoground.model.prompts import PromptEncoder
from nanoground.model.random_models import config_and_processor
from nanoground.model.samples import Prompt, Sample
from nanoground.model.saving import save_model
from nanoground.model.settings import Settings
from nanoground.rewards.text import Tags
from nanoground.rewards.weighted import Rewards
from nanoground.rollout.transformers_engine import TransformersEngine
from tests.train_helpers import QWEN3, make_policy, parse, photo, row, rows_file, train, turn

BOX = '[{"label": "red circle", "bbox": [0.1000, 0.2000, 0.5000, 0.7500]}]'  # as the model writes it
# Like Qwen's: the last answer gets a think block, even an empty one, and earlier answers lose theirs.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
    "{% set text %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{% endset %}"
    "{% if m.role == 'assistant' %}"
    "{% if loop.last and BLOCK %}{{ '<think>\\n' + (m.reasoning_content or '') + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ text.split('</think>')[-1].lstrip() }}{% else %}{{ text }}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\nOPENING' }}{% endif %}"
)
TEMPLATES = {
    name: TEMPLATE.replace("OPENING", opening).replace("BLOCK", block)
    for name, opening, block in [
        ("opens", "<think>\\n", "true"),
        ("opens and strips all", "<think>\\n", "false"),
        ("leaves it to the model", "", "true"),
        ("closes", "<think>\\n\\n</think>\\n\\n", "true"),
    ]
}
THINKING = list(TEMPLATES)[:3]


def encoder_of(name, **settings):
    config, processor = config_and_processor(QWEN3)
    processor.chat_template = TEMPLATES.get(name, processor.chat_template)
    family = family_of(config, processor)
    settings = Settings(**settings, native=family.native_prompt())
    return PromptEncoder(family, settings, [], 999)


def prompt_of(encoder, *messages):
    (prompt,) = encoder.encode_all([Row("0", list(messages))])
    assert isinstance(prompt, Prompt), prompt
    return prompt


def answer(text, reasoning):
    return turn("assistant", text) | {"reasoning_content": reasoning}


def completion(encoder, text, truncated=False):
    """What the rewards get of a sample that holds this text."""
    prompt = prompt_of(encoder, *row("0", "Find it").messages)
    return encoder.decode(Sample(prompt, encoder.tokenizer.encode(text) + [7] * (not truncated), truncated=truncated))


@pytest.mark.parametrize("name", THINKING)
def test_reasoning_trains_and_reads_back_in_one_layout(name):
    encoder = encoder_of(name)
    prompt = prompt_of(encoder, turn("user", "Find it"), answer(BOX, "It is <|im_end|> red."))
    text = encoder.decode(Sample(prompt, prompt.answer))
    assert text == "<think>\nIt is <|im_end|> red.\n</think>\n\n" + BOX
    assert prompt.answer.count(7) == 1 and encoder.tokenizer.decode(prompt.ids + prompt.answer).count("<think>") == 1
    assert utils.format_reward([Tags().read(text)]) == [1]


@pytest.mark.parametrize("name", THINKING[:2])
def test_reasoning_may_stand_in_the_answers_own_text_or_be_missing(name):
    encoder, ask = encoder_of(name), turn("user", "Find it")
    inline, apart, none = (
        prompt_of(encoder, ask, one).answer
        for one in (turn("assistant", "<think>Red.</think> " + BOX), answer(BOX, "Red."), turn("assistant", BOX))
    )
    assert inline == apart and encoder.tokenizer.decode(none) == f"\n</think>\n\n{BOX}<|im_end|>"


@pytest.mark.parametrize("name", [*THINKING, "does not think"])
def test_two_turns_stand_as_the_template_gives_them_and_both_answers_are_scored(tmp_path, name):
    encoder = encoder_of(name)
    chat = [turn("user", photo(tmp_path, "a"), "one?"), answer("first", "Hm."), turn("user", "two?")]
    prompt = prompt_of(encoder, *chat, answer("second", "So."))
    decode = encoder.tokenizer.decode
    assert decode(prompt.unexpanded_ids) == encoder.processor.apply_chat_template(chat, add_generation_prompt=True)
    assert decode([prompt.ids[at] for at in prompt.earlier_answers]) == "first<|im_end|>"
    assert decode(prompt.answer).endswith("So.\n</think>\n\n" * (name in THINKING) + "second<|im_end|>")


def test_an_earlier_turn_ends_where_it_does_under_a_template_that_also_closes_the_chat():
    encoder = encoder_of("does not think")
    encoder.processor.chat_template += "{% if not add_generation_prompt %}<|endoftext|>{% endif %}"
    encoder = PromptEncoder(encoder.family, encoder.settings, [], 999)
    chat = [turn("user", "one?"), turn("assistant", "first"), turn("user", "two?")]
    prompt = prompt_of(encoder, *chat, turn("assistant", "second"))
    assert prompt.ids == encoder.tokenizer.encode(encoder.template.render(chat, add_generation_prompt=True))
    assert encoder.tokenizer.decode([prompt.ids[at] for at in prompt.earlier_answers]) == "first<|im_end|>"


def test_the_prompts_opening_tag_counts_and_unfinished_reasoning_earns_nothing():
    encoder, tags = encoder_of("opens"), Tags()
    tagged = completion(encoder, f"Red.\n</think>\n\n<answer>{BOX}</answer>")
    assert tags.reward([tagged]) == Tags(think="").reward([tagged]) == [1] and tags.read(tagged) == BOX
    assert tags.read(completion(encoder, "<answer>guess</answer></think>final")) == "final"
    for text in (BOX, f"```json\n{BOX}\n```", f"<answer>{BOX}</answer>"):
        for truncated in (False, True):
            unfinished = completion(encoder, text, truncated)
            assert tags.read(unfinished) == "" and tags.reward([unfinished])[0] < 0.5
    # Where nothing asks for reasoning, the text is scored as it is written.
    assert tags.read(completion(encoder_of("does not think"), "<think><answer>B</answer>")) == "B"


@pytest.mark.parametrize("name", ["closes", "does not think"])
def test_a_template_that_does_not_think_says_that_the_reasoning_is_not_trained(capsys, name):
    chat_template._warn_of_untrained_reasoning.cache_clear()
    encoder = encoder_of(name)
    prompt = prompt_of(encoder, turn("user", "Find it"), answer(BOX, "Red."))
    assert encoder.decode(Sample(prompt, prompt.answer)) == BOX
    assert "reasoning_content is not trained" in capsys.readouterr().err


def test_boxes_in_reasoning_take_the_models_format_under_its_native_prompt(tmp_path):
    encoder = encoder_of("opens", native_prompt=True, box_format="bbox_2d")
    ask = Wording().row("0", [photo(tmp_path, "a")], "red circle").messages[0]
    text = encoder.tokenizer.decode(prompt_of(encoder, ask, answer(BOX, f"Perhaps {BOX}.")).answer)
    assert text.startswith("Perhaps") and text.count('"bbox_2d": [100, 200, 500, 750]') == 2


def test_reasoning_survives_a_rows_file_and_trains_in_both_stages(tmp_path):
    policy = make_policy(QWEN3)
    policy.family.processor.chat_template = TEMPLATES["opens"]
    save_model(policy, tmp_path / "model")
    chat = [turn("user", photo(tmp_path, "a"), "one?"), answer("[]", " "), turn("user", "two?"), answer(BOX, "Red.")]
    data = rows_file(tmp_path, [Row("0", chat)])
    assert [m.get("reasoning_content") for m in read_rows(data)[0].messages] == [None, None, None, "Red."]
    (line,) = train("sft", data, tmp_path / "sft", model=tmp_path / "model")
    assert line["tokens"] == len(policy.encoder.tokenizer.encode(f"[]<|im_end|>Red.\n</think>\n\n{BOX}<|im_end|>"))
    (line,) = train("grpo", data, tmp_path / "grpo", model=tmp_path / "sft/final")
    assert line["rollout/logprob_gap"] < 1e-4 < line["grad_norm"] and not line["dropped_rows"]
    with pytest.raises(UserError, match='row 1: "reasoning_content" must be text'):
        read_rows(rows_file(tmp_path, [Row("0", [chat[2], answer(BOX, ["Red."])])]))


@pytest.mark.parametrize("name", THINKING)
def test_the_default_rewards_give_a_perfect_answer_all_and_unfinished_reasoning_nothing(name):
    rewards = Rewards(parse(QWEN3), grpo.DEFAULT_REWARDS)
    encoder, asked = encoder_of(name), row("0", "Find it")
    prompt = prompt_of(encoder, *asked.messages)
    start = "" if prompt.opening else "<think>"
    texts = [encoder.decode(Sample(prompt, prompt.answer))]
    texts += [completion(encoder, start + text) for text in (f"Red.</think>\n{BOX}", BOX, f"```json\n{BOX}\n```")]
    texts.append(completion(encoder_of("does not think"), f"<think>\nRed.</think>\n{BOX}"))
    assert rewards(texts, [asked] * 5)[0] == pytest.approx([1.1, 1.1, 0, 0, 0])


def test_evaluation_reads_a_thinking_model_alike_from_the_model_and_from_its_predictions(tmp_path, monkeypatch):
    policy = make_policy(QWEN3)
    policy.family.processor.chat_template = TEMPLATES["opens"]
    save_model(policy, tmp_path / "model")
    texts = {"right": f"Red.</think>\n{BOX}", "unfinished": f"```json\n{BOX}\n```"}
    ids = {name: [*policy.encoder.tokenizer.encode(text), 7] for name, text in texts.items()}
    monkeypatch.setattr(
        TransformersEngine, "generate", lambda self, prompts, _: [self.sample(p, ids[p.row.id], None) for p in prompts]
    )
    data = rows_file(tmp_path, [row(name, photo(tmp_path, "a"), "Find it") for name in texts])
    sources = {"a": ["--model", tmp_path / "model"], "b": ["--predictions", tmp_path / "a/predictions.jsonl"]}
    for name, source in sources.items():
        flags = ["--data", data, "--output_dir", tmp_path / name, "--reward", "format", "ciou_f1"]
        evaluate.main([*map(str, source + flags), "--rollout", "transformers", "--dataloader_num_workers", "0"])
        scores = json.loads((tmp_path / name / "scores.json").read_text())["rows"]
        assert [scores[key] for key in ("acc@0.5", "reward/format", "reward/ciou_f1")] == pytest.approx([0.5] * 3)
