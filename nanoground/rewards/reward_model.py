"""Scores completions with a sequence-classification model, in the way that TRL does."""

import math
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from nanoground.data.chats import text_of, text_part
from nanoground.errors import UserError, warn

TOKENS_PER_BATCH = 8192  # padding included


class RewardModel:
    """The reward `model:NAME`. Its config, its tokenizer and its weights are each loaded at their first use."""

    def __init__(self, name: str) -> None:
        path = Path(name).expanduser()
        self.name = str(path) if path.exists() else name
        if (path / "adapter_config.json").is_file():
            raise self._refusal("it is an adapter; merge it into its base model")
        is_path = path.exists() or name.count("/") > 1 or ("/" in name and path.parent.is_dir())
        if not name or (is_path and not (path / "config.json").is_file()):
            raise self._refusal("it is not a folder with a config.json")
        self.warned = os.environ.get("RANK", "0") != "0"  # only the main process warns

    def check(self) -> None:
        """Refuses a model that cannot give a chat one score. It does not load the weights."""
        labels = self.config.num_labels
        classes = self.config.architectures
        if classes and not any(name.endswith("ForSequenceClassification") for name in classes):
            raise self._refusal(f"it is a {classes[0]}, not a model for sequence classification")
        if labels != 1:
            raise self._refusal(f"it gives {labels} scores for a text, and a reward is one")
        if not self.tokenizer.chat_template:
            raise self._refusal("its tokenizer has no chat template")

    @cached_property
    def config(self) -> Any:
        return self._read("AutoConfig")

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._read("AutoTokenizer")
        if tokenizer.pad_token_id is None:
            tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    @cached_property
    def model(self) -> Any:
        """The loaded model, in the checkpoint's own dtype, on this process's GPU if it has one."""
        import torch

        self.check()
        model, report = self._read("AutoModelForSequenceClassification", output_loading_info=True, use_kernels=False)
        if report["missing_keys"]:  # transformers would fill them with random numbers
            raise self._refusal(f"it lacks {', '.join(sorted(report['missing_keys'])[:3])}")
        text_config = model.config.get_text_config()
        text_config.pad_token_id = self.tokenizer.pad_token_id  # the model scores the last token before the padding
        text_config.use_cache = False
        return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()

    @cached_property
    def reads_parts(self) -> bool:
        """Whether the chat template understands a `content` that is a list of parts.

        A template that is made for strings fails on such a list, or prints it, or drops it.
        """
        chat = [{"role": role, "content": f"the {role}'s text"} for role in ("user", "assistant")]
        parts = [message | {"content": [text_part(message["content"])]} for message in chat]
        try:
            return self._render(parts) == self._render(chat)
        except Exception:  # a template is a program, and may raise anything
            return False

    def __call__(self, prompts: list[list[dict]], completions: list[list[dict]], id: list[str]) -> list[float]:
        """Returns the model's score for each prompt followed by its completion. The model sees no image.

        `id` names the rows in errors.
        """
        model = self.model
        if not self.warned and any(isinstance(prompt[0]["content"], list) for prompt in prompts):
            self.warned = True
            warn(f"the reward model {self.name} reads the text alone, and sees no image")
        chats = [prompt + completion for prompt, completion in zip(prompts, completions)]
        if not self.reads_parts:
            chats = [list(map(_with_text_content, chat)) for chat in chats]
        texts = list(map(self._render, chats))

        lengths = [len(ids) for ids in self.tokenizer(texts, add_special_tokens=False)["input_ids"]]
        waiting = sorted(range(len(texts)), key=lambda index: -lengths[index])  # like lengths need little padding
        self._check_length(lengths[waiting[0]], row_id=id[waiting[0]])
        scores: dict[int, float] = {}
        while waiting:
            batch_size = max(1, TOKENS_PER_BATCH // lengths[waiting[0]])
            batch, waiting = waiting[:batch_size], waiting[batch_size:]
            scores.update(zip(batch, self._score(model, [texts[index] for index in batch])))
        return [scores[index] for index in range(len(texts))]

    def _check_length(self, tokens: int, row_id: str) -> None:
        """Refuses a chat that has more tokens than the model has positions, rather than cut it."""
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", math.inf)  # not every model has one
        if tokens > limit:
            raise UserError(
                f"the reward model {self.name} reads {limit:,} tokens, but the row {row_id!r} with its "
                f"completion has {tokens:,}. Shorten the row, or lower --max_completion_length"
            )

    def _score(self, model: Any, texts: list[str]) -> list[float]:
        """Returns the score of each rendered chat, from one forward pass."""
        import torch

        inputs = self.tokenizer(
            texts, padding=True, padding_side="right", add_special_tokens=False, return_tensors="pt"
        )
        with torch.inference_mode():
            return model(**inputs.to(model.device)).logits[:, 0].tolist()

    def _render(self, chat: list[dict]) -> str:
        return self.tokenizer.apply_chat_template(chat, tokenize=False)

    def _read(self, auto_class: str, **options: Any) -> Any:
        """Loads a part of the model with the transformers class of this name. It never runs the model's own code."""
        import transformers
        from safetensors import SafetensorError

        try:
            return getattr(transformers, auto_class).from_pretrained(self.name, trust_remote_code=False, **options)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise self._refusal(str(error).strip().partition("\n")[0]) from None

    def _refusal(self, cause: str) -> UserError:
        return UserError(f"cannot use the reward model {self.name!r}: {cause}")


def _with_text_content(message: dict) -> dict:
    """Returns a message whose `content` is a string: of a list of parts, only the text is kept."""
    return message | {"content": text_of(message)} if isinstance(message["content"], list) else message
