"""Asks an OpenAI-compatible server for the answer to a chat, and reads its reply."""

import codecs
import json
import math
from typing import Any, NamedTuple

from nanoground.rewards.endpoints import CallFailed, named_failures, openai_client

KEY_ENV = "SERVER_API_KEY"
RETRIES = 5  # llama-server answers 503 while it loads
REFUSALS_OF_N = (400, 422, 500)  # servers answer any of these to a request for more choices than they can give


class Reply(NamedTuple):
    """What a server answered. The API lets it leave out nearly everything."""

    content: str
    reasoning: str  # of a thinking model, if the server gives it apart from the content
    truncated: bool
    tokens: list[str]  # empty if the server gave no log-probs
    logprobs: list[float]  # one for each token
    prompt_length: int | None  # in tokens
    model: str | None  # the server's own name for it


class ChatClient:
    """The client of --server_url. Several threads may ask through it at once."""

    def __init__(self, url: str, model: str, timeout: float):
        self.client = openai_client(url, "--server_url", KEY_ENV, timeout, RETRIES)
        self.model = model
        self.takes_logprobs = True  # until the server refuses a request only because it asks for them
        self.takes_n = True  # until it refuses one only because it asks for several choices

    def ask(self, messages: list[dict], max_tokens: int) -> Reply:
        """Returns the greedy answer to a chat, with log-probs if the server has them. Raises CallFailed if it fails."""
        request = {"model": self.model, "messages": messages, "max_tokens": max_tokens, "temperature": 0}
        if self.takes_logprobs:
            try:
                return self._post(request | {"logprobs": True, "top_logprobs": 1})[0]
            except CallFailed as failure:
                if failure.status != 400:
                    raise
        reply = self._post(request)[0]
        self.takes_logprobs = False
        return reply

    def sample(self, messages: list[dict], max_tokens: int, n: int, temperature: float) -> list[Reply]:
        """Returns `n` sampled answers to a chat. A server that gives fewer at a time is asked again for the rest.

        No seed is sent, since the requests would then all get the same answer.
        """
        request = {"model": self.model, "messages": messages, "max_tokens": max_tokens, "temperature": temperature}
        replies: list[Reply] = []
        while len(replies) < n:
            replies += self._post_for_choices(request, n - len(replies))
        return replies[:n]

    def _post_for_choices(self, request: dict, n: int) -> list[Reply]:
        """Asks for `n` choices in one request. Once the server has refused that, it asks for a single choice."""
        if self.takes_n:
            try:
                return self._post(request | {"n": n})
            except CallFailed as failure:
                if failure.status not in REFUSALS_OF_N:
                    raise
        replies = self._post(request)
        self.takes_n = False
        return replies

    def _post(self, request: dict) -> list[Reply]:
        with named_failures(self.client, KEY_ENV):
            return read_replies(json.loads(self.client.post("/chat/completions", body=request, cast_to=str)))


def request_messages(messages: list[dict], urls: list[str]) -> list[dict]:
    """Returns a row's messages as the API takes them: without the last answer, and with a URL for each image."""
    images = ({"type": "image_url", "image_url": {"url": url}} for url in urls)
    turns = []
    for turn in messages[:-1]:
        content = [next(images) if part["type"] == "image" else part for part in turn["content"]]
        turns.append({"role": turn["role"], "content": content})
    return turns


def read_replies(body: Any) -> list[Reply]:
    """Reads each choice in a chat completion's JSON. Raises CallFailed, naming a field that is missing or wrong."""
    choices = _field(body, "choices", list)
    if not choices:
        raise CallFailed('the reply has no "choices"', 200)
    return [_read_choice(choice, body) for choice in choices]


def _read_choice(choice: Any, body: dict) -> Reply:
    """Reads one choice, together with what the chat completion's `body` says of them all."""
    message = _field(choice, "message", dict)
    if message is None:
        raise CallFailed('the reply\'s choice has no "message"', 200)
    tokens, logprobs = _read_logprobs(_field(choice, "logprobs", dict))
    return Reply(
        content=_field(message, "content", str) or "",
        reasoning=_field(message, "reasoning_content", str) or _field(message, "reasoning", str) or "",
        truncated=_field(choice, "finish_reason", str) in ("length", "content_filter"),
        tokens=tokens,
        logprobs=logprobs,
        prompt_length=_field(_field(body, "usage", dict), "prompt_tokens", int),
        model=_field(body, "model", str),
    )


def _read_logprobs(choice_logprobs: dict | None) -> tuple[list[str], list[float]]:
    """Returns the text and the log-prob of each token, or two empty lists unless every token has a log-prob."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a character may span several tokens
    tokens = []
    logprobs = []
    for entry in _field(choice_logprobs, "content", list) or ():
        logprob = _field(entry, "logprob", int | float)
        if logprob is None or math.isnan(logprob):
            return [], []
        token_bytes = _field(entry, "bytes", list)
        tokens.append(decoder.decode(bytes(token_bytes)) if token_bytes else _field(entry, "token", str) or "")
        logprobs.append(logprob)
    return tokens, logprobs


def _field(parent: Any, name: str, kind: Any) -> Any:
    """Returns a field of a JSON object, or None if it is absent or null. Raises if it is of another type."""
    value = parent.get(name) if isinstance(parent, dict) else None
    if value is not None and not isinstance(value, kind):
        raise CallFailed(f'the reply\'s "{name}" is of the wrong type, {type(value).__name__}', 200)
    return value
