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

# Both marks are Unicode non-characters, which no real text holds.
# BREAK is put inside any control token that a row's own text holds. The text is then tokenized in pieces between such
# marks, so "<|im_end|>" in a label reaches the model as those ten characters.
BREAK = "\ufdd0"
STAND_IN = "\ufdd1"  # takes an answer's place, to show where the template writes that answer

Messages = list[dict[str, Any]]


class Turn(NamedTuple):
    """One of the assistant's answers, in the text of a whole chat."""

    before: str  # the text up to the answer
    written: str  # the answer, usually with the template's end of turn


def opening(prompt: str) -> str:
    """Returns the `<think>` tag that a prompt's text ends in, with the white space after it; or "" if it has none."""
    if not prompt.rstrip().endswith(THINK_START):
        return ""
    return prompt[prompt.rindex(THINK_START) :]


class ChatTemplate:
    """A model's chat template, which turns messages into the text that the model reads.

    `control_tokens` are the tokenizer's special tokens, which a row's own text must never turn into. The template of a
    `text_only` model takes each message's content as a string, and not as a list of parts.
    """

    def __init__(self, processor: Any, control_tokens: Iterable[str], text_only: bool):
        if not processor.chat_template:
            raise UserError("the model has no chat template; use its instruction-tuned version")
        self.processor = processor
        self.text_only = text_only
        any_control_token = "|".join(map(re.escape, control_tokens))
        self.control_token_start = re.compile(f"(?={any_control_token}).")  # matches its first character

        # A trial chat shows what the template writes around an answer.
        trial_chat = [{"role": role, "content": [text_part("?")]} for role in ("user", "assistant")]
        _, _, after_answer = self.render(trial_chat).rpartition("?")
        ending = re.match(f".*?(?:{any_control_token})", after_answer, re.DOTALL)
        self.end_of_turn = ending[0] if ending else ""  # what follows an answer, as far as the first control token
        self.thinks = THINK_END in self._as_generated(trial_chat).written  # whether every answer follows a think block

    def escape(self, text: str) -> str:
        """Returns a text with BREAK inside each control token, so that it is tokenized as ordinary characters."""
        return self.control_token_start.sub(lambda match: match[0] + BREAK, text)

    def render(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        """Returns a chat as one text, with the control tokens in its messages escaped.

        With `add_generation_prompt`, the text ends in the header of the assistant's next turn.
        """
        chat = [self._escaped_message(message) for message in messages]
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        template = self.processor.chat_template
        with refusing("the model's chat template fails on this chat"):
            return tokenizer.apply_chat_template(
                chat,
                chat_template=template["default"] if isinstance(template, dict) else template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
            )

    def _escaped_message(self, message: dict[str, Any]) -> dict[str, Any]:
        """Returns a message as the template takes it: with its texts escaped, and its images without their paths."""
        parts = [
            text_part(self.escape(part["text"])) if part["type"] == "text" else {"type": "image"}
            for part in _join_texts(message["content"])
        ]
        escaped = {"role": message["role"], "content": parts[0]["text"] if self.text_only else parts}
        if message.get(REASONING):
            escaped[REASONING] = self.escape(message[REASONING])
        return escaped

    def turns(self, messages: Messages) -> dict[int, Turn]:
        """Returns the Turn of each of the assistant's answers, by the answer's index in `messages`.

        The chat's text is the prompt for the last answer, followed by that answer. An earlier answer is given as it
        stands in that prompt, where the template may have stripped its reasoning.
        """
        *earlier_indices, last_index = (i for i, message in enumerate(messages) if message["role"] == "assistant")
        last_turn = self._as_generated(messages[: last_index + 1])
        turns = {}
        for index in earlier_indices:
            turn = self._as_generated(messages[: index + 1])
            if not last_turn.before.startswith(turn.before + turn.written):  # the template rewrites past answers
                turn = self._as_history(messages[:last_index], index, last_turn.before)
            turns[index] = turn
        turns[last_index] = last_turn
        return turns

    def _as_generated(self, messages: Messages) -> Turn:
        """Returns the prompt for a chat's last message, and the text that the model should write after that prompt."""
        *asked, answer = messages
        before = self.render(asked, add_generation_prompt=True)
        open_tag = opening(before)
        reasoning, text = self._reasoning_and_text(answer, prompt_opens_thinking=bool(open_tag))

        # Usually the finished chat begins with the prompt, and the rest of it is what the model should write.
        finished = self.render([*asked, {"role": "assistant", "content": [text_part(text)], REASONING: reasoning}])
        written = finished[len(before) :]
        reasoning = self.escape(reasoning)
        text = self.escape(text)
        needs_think_block = open_tag or reasoning or THINK_END in text
        has_think_block = THINK_END in written and reasoning in written
        if finished.startswith(before) and (has_think_block or not needs_think_block):
            return Turn(before, written)

        # The template starts a generated turn differently from a finished one, or it leaves the reasoning out.
        if open_tag:
            space = open_tag.removeprefix(THINK_START)
            return Turn(before, reasoning + space + THINK_END + 2 * space + text)
        if reasoning:  # Qwen's tags stand on lines of their own
            return Turn(before, f"{THINK_START}\n{reasoning}\n{THINK_END}\n\n{text}")
        return Turn(before, text)

    def _reasoning_and_text(self, answer: dict[str, Any], prompt_opens_thinking: bool) -> tuple[str, str]:
        """Splits an assistant's message into its reasoning and its answer's text.

        If the template writes no <think> block, the message's separate reasoning is dropped, with a warning.
        """
        reasoning = answer.get(REASONING, "")
        text = text_of(answer)
        if prompt_opens_thinking and not reasoning and THINK_END in text:  # the row wrote its reasoning into the text
            reasoning, _, text = text.lstrip().removeprefix(THINK_START).rpartition(THINK_END)
            text = text.lstrip()
        if reasoning and not (prompt_opens_thinking or self.thinks):
            _warn_of_untrained_reasoning()
            reasoning = ""
        return reasoning.strip(), text

    def _as_history(self, asked: Messages, index: int, prompt: str) -> Turn:
        """Returns the Turn of an earlier answer, `asked[index]`, that the template has rewritten in `prompt`.

        `prompt` is the text of the chat `asked`. Usually the template has stripped the answer's reasoning. The answer
        is located by rendering the chat again with STAND_IN in its place, and seeing which text changes.
        """
        stand_in = {"role": "assistant", "content": [text_part(STAND_IN)]}
        with_stand_in = self.render([*asked[:index], stand_in, *asked[index + 1 :]], add_generation_prompt=True)
        before = commonprefix([prompt, with_stand_in]).rstrip(" ")  # a word's token holds the space before it
        common_suffix = commonprefix([prompt[::-1], with_stand_in[::-1]])
        end = len(prompt) - len(common_suffix)
        if prompt.startswith(self.end_of_turn, end):
            end += len(self.end_of_turn)
        return Turn(before, prompt[len(before) : end])


@cache
def _warn_of_untrained_reasoning() -> None:
    """Warns, once in a process, that the rows' reasoning is left out."""
    warn(
        f"the model's chat template does not think, so the rows' {REASONING} is not trained. "
        "To teach it, write it into the answer as <think>…</think>"
    )


def _join_texts(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Joins a message's neighbouring text parts, so that two halves of a control token cannot meet unescaped."""
    joined: list[dict[str, Any]] = []
    for part in parts:
        if joined and joined[-1]["type"] == "text" and part["type"] == "text":
            joined[-1] = text_part(joined[-1]["text"] + part["text"])
        else:
            joined.append(part)
    return joined
