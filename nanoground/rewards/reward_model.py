"""A sequence-classification model as a reward, scored as TRL scores it."""

import math
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from nanoground.data.chats import text_of
from nanoground.errors import UserError, warn

TOKENS_PER_BATCH = 8192  # padding included


class RewardModel:
    """Nothing is imported or read until it is needed: `check` reads all but the weights."""

    def __init__(self, name: str) -> None:
        path = Path(name).expanduser()
        self.name = str(path) if path.exists() else name
        if (path / "adapter_config.json").is_file():
            raise self._refusal("it is an adapter; merge it into its base model")
        is_path = path.exists() or name.count("/") > 1 or ("/" in name and path.parent.is_dir())
        if not name or (is_path and not (path / "config.json").is_file()):
            raise self._refusal("it is not a folder with a config.json")
        self.warned = os.environ.get("RANK", "0") != "0"  # one process says it for all

    def check(self) -> None:
        labels, classes = self.config.num_labels, self.config.architectures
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
        """In the checkpoint's own dtype, on the GPU that accelerate made this process's current one."""
        import torch

        self.check()
        model, report = self._read("AutoModelForSequenceClassification", output_loading_info=True, use_kernels=False)
        if report["missing_keys"]:  # transformers would fill them with random numbers
            raise self._refusal(f"it lacks {', '.join(sorted(report['missing_keys'])[:3])}")
        text = model.config.get_text_config()
        text.pad_token_id, text.use_cache = self.tokenizer.pad_token_id, False  # it scores the last token before a pad
        return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()

    @cached_property
    def reads_parts(self) -> bool:
        """Given a list of parts, a template that is made for strings fails, or prints the list, or drops it."""
        chat = [{"role": role, "content": f"the {role}'s text"} for role in ("user", "assistant")]
        parts = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in chat]
        try:
            return self._render(parts) == self._render(chat)
        except Exception:  # a template is a program, and may raise anything
            return False

    def __call__(self, prompts: list[list[dict]], completions: list[list[dict]], id: list[str]) -> list[float]:
        import torch

        model, chats = self.model, [prompt + completion for prompt, completion in zip(prompts, completions)]
        if not self.warned and any(isinstance(prompt[0]["content"], list) for prompt in prompts):
            self.warned = True
            warn(f"the reward model {self.name} reads the text alone, and sees no image")
        for message in () if self.reads_parts else (m for chat in chats for m in chat if type(m["content"]) is list):
            message["content"] = text_of(message)
        texts = list(map(self._render, chats))
        lengths = [len(ids) for ids in self.tokenizer(texts, add_special_tokens=False)["input_ids"]]
        order = sorted(range(len(texts)), key=lambda i: -lengths[i])
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", math.inf)
        if lengths[order[0]] > limit:
            raise UserError(
                f"the reward model {self.name} reads {limit:,} tokens, but the row {id[order[0]]!r} with its "
                f"completion has {lengths[order[0]]:,}. Shorten the row, or lower --max_completion_length"
            )
        scores: dict[int, float] = {}
        while order:
            size = max(1, TOKENS_PER_BATCH // lengths[order[0]])
            batch, order = order[:size], order[size:]
            options = {"padding": True, "padding_side": "right", "add_special_tokens": False, "return_tensors": "pt"}
            inputs = self.tokenizer([texts[i] for i in batch], **options).to(model.device)
            with torch.inference_mode():
                scores.update(zip(batch, model(**inputs).logits[:, 0].tolist()))
        return [scores[i] for i in range(len(texts))]

    def _render(self, chat: list[dict]) -> str:
        return self.tokenizer.apply_chat_template(chat, tokenize=False)

    def _read(self, auto_class: str, **options: Any) -> Any:
        import transformers
        from safetensors import SafetensorError

        try:
            return getattr(transformers, auto_class).from_pretrained(self.name, trust_remote_code=False, **options)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise self._refusal(str(error).strip().partition("\n")[0]) from None

    def _refusal(self, cause: str) -> UserError:
        return UserError(f"cannot use the reward model {self.name!r}: {cause}")
