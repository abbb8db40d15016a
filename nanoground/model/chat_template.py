"""A chat as text, through the model's own template: where each answer stands in it, and its reasoning."""

import re
from collections.abc import Iterable
from functools import cache
from os.path import commonprefix
from typing import Any, NamedTuple

from nanoground.data.chats import REASONING, text_of, text_part
from nanoground.errors import UserError, warn
from nanoground.model.families.base import refusing
from nanoground.rewards.text import THINK_END, THINK_START

# Unicode non-characters. BREAK is put inside any control token that a row's own text holds; the text is tokenized in
# pieces between such marks, so "<|im_end|>" in a label reaches the model as those ten characters.
BREAK, STAND_IN = "\ufdd0", "\ufdd1"

Messages = list[dict[str, Any]]


class Turn(NamedTuple):
    before: str  # the whole chat up to an answer
    written: str  # the answer, as a rule with the template's end of turn


def opening(prompt: str) -> str:
    """The tag with which a thinking model's prompt ends, and the white space after it; or nothing."""
    return prompt[prompt.rindex(THINK_START) :] if prompt.rstrip().endswith(THINK_START) else ""


class ChatTemplate:
    def __init__(self, processor: Any, control_tokens: Iterable[str], text_only: bool):
        if not processor.chat_template:
            raise UserError("the model has no chat template; use its instruction-tuned version")
        self.processor, self.text_only = processor, text_only
        control = "|".join(map(re.escape, control_tokens))
        self.control = re.compile(f"(?={control}).")
        chat = [{"role": role, "content": [text_part("?")]} for role in ("user", "assistant")]
        ending = re.match(f".*?(?:{control})", self.render(chat).rpartition("?")[2], re.DOTALL)
        self.end_of_turn = ending[0] if ending else ""  # what follows an answer, as far as the first control token
        self.thinks = THINK_END in self._as_generated(chat).written  # whether every answer comes after a think block

    def escape(self, text: str) -> str:
        return self.control.sub(lambda match: match[0] + BREAK, text)

    def render(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        chat = []
        for message in messages:
            parts = [
                text_part(self.escape(part["text"])) if part["type"] == "text" else {"type": "image"}
                for part in _join_texts(message["content"])
            ]
            chat.append({"role": message["role"], "content": parts[0]["text"] if self.text_only else parts})
            if message.get(REASONING):
                chat[-1][REASONING] = self.escape(message[REASONING])
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        template = self.processor.chat_template
        with refusing("the model's chat template fails on this chat"):
            return tokenizer.apply_chat_template(
                chat,
                chat_template=template["default"] if isinstance(template, dict) else template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
            )

    def turns(self, messages: Messages) -> dict[int, Turn]:
        """Each answer, by its message's number. All stand in one text: the prompt for the last, and then the last."""
        *earlier, last = (i for i, message in enumerate(messages) if message["role"] == "assistant")
        final, turns = self._as_generated(messages[: last + 1]), {}
        for number in earlier:
            turn = self._as_generated(messages[: number + 1])
            kept = final.before.startswith(turn.before + turn.written)
            turns[number] = turn if kept else self._as_history(messages[:last], number, final.before)
        return turns | {last: final}

    def _as_generated(self, messages: Messages) -> Turn:
        """The last message, as what the model should write when it is asked."""
        *asked, message = messages
        before = self.render(asked, add_generation_prompt=True)
        opened, reasoning, text = opening(before), message.get(REASONING, ""), text_of(message)
        if opened and not reasoning and THINK_END in text:
            reasoning, _, text = text.lstrip().removeprefix(THINK_START).rpartition(THINK_END)
            text = text.lstrip()
        if reasoning and not (opened or self.thinks):
            _warn_of_untrained_reasoning()
            reasoning = ""
        reasoning = reasoning.strip()
        after = self.render([*asked, {"role": "assistant", "content": [text_part(text)], REASONING: reasoning}])
        reasoning, text, written = self.escape(reasoning), self.escape(text), after[len(before) :]
        reasons = opened or reasoning or THINK_END in text
        if after.startswith(before) and (not reasons or (THINK_END in written and reasoning in written)):
            return Turn(before, written)
        # The template opens a generated turn otherwise than a finished one, or leaves the reasoning out.
        if opened or reasoning:
            gap = opened.removeprefix(THINK_START) if opened else "\n"  # Qwen's tags stand on lines of their own
            text = ("" if opened else THINK_START + gap) + reasoning + gap + THINK_END + 2 * gap + text
        return Turn(before, text)

    def _as_history(self, asked: Messages, number: int, prompt: str) -> Turn:
        """An earlier answer that the template rewrites, as a rule to strip its reasoning: what is left of it."""
        stand_in = {"role": "assistant", "content": [text_part(STAND_IN)]}
        other = self.render([*asked[:number], stand_in, *asked[number + 1 :]], add_generation_prompt=True)
        before = commonprefix([prompt, other]).rstrip(" ")  # a word's token holds the space before it
        end = len(prompt) - len(commonprefix([prompt[::-1], other[::-1]]))
        end += len(self.end_of_turn) if prompt.startswith(self.end_of_turn, end) else 0
        return Turn(before, prompt[len(before) : end])


@cache
def _warn_of_untrained_reasoning() -> None:
    warn(
        f"the model's chat template does not think, so the rows' {REASONING} is not trained. "
        "To teach it, write it into the answer as <think>…</think>"
    )


def _join_texts(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Neighbouring text parts as one, so that two halves of a control token cannot meet in the template."""
    joined: list[dict[str, Any]] = []
    for part in parts:
        if joined and part["type"] == joined[-1]["type"] == "text":
            part = text_part(joined.pop()["text"] + part["text"])
        joined.append(part)
    return joined
