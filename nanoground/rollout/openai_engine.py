"""Greedy answers from an OpenAI-compatible server, such as llama-server. The policy words, resizes and reads."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from nanoground.data.images import data_url
from nanoground.errors import UserError
from nanoground.model.policy import Policy
from nanoground.model.samples import EncodedImage, Prompt, Sample, Sampling
from nanoground.rewards.endpoints import CallFailed, named_failures, openai_client
from nanoground.rollout.engine import Engine

KEY_ENV = "SERVER_API_KEY"
IN_FLIGHT, TIMEOUT, RETRIES = 4, 600, 5  # llama-server has four slots, and answers 503 while it loads


def request_messages(messages: list[dict], urls: list[str]) -> list[dict]:
    """A chat without its last answer, as the API takes it."""
    images = ({"type": "image_url", "image_url": {"url": url}} for url in urls)
    return [
        {"role": turn["role"], "content": [next(images) if one["type"] == "image" else one for one in turn["content"]]}
        for turn in messages[:-1]
    ]


class OpenAIEngine(Engine):
    def __init__(self, policy: Policy):
        super().__init__(policy)
        self.client = openai_client(policy.args.server_url, "--server_url", KEY_ENV, TIMEOUT, RETRIES)
        self.create = partial(self.client.chat.completions.create, model=policy.args.server_model, temperature=0)

    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[Sample]:
        with ThreadPoolExecutor(IN_FLIGHT) as pool:
            return list(pool.map(lambda prompt: self._ask(prompt, sampling), prompts))

    def _url(self, image: EncodedImage) -> str:
        """At the size of training, since a server resizes by rules of its own."""
        assert image.pil
        size = self.policy.family.target_size(image.pil.size)
        return data_url(self.policy.encoder.resize(image.pil, *size) if size else image.pil)

    def _ask(self, prompt: Prompt, sampling: Sampling) -> Sample:
        encoder, where = self.policy.encoder, " ".join([prompt.row.where, *prompt.row.images])
        chat = encoder.as_asked(prompt.row, [image.size for image in prompt.images])
        messages = request_messages(chat, list(map(self._url, prompt.images)))
        try:
            with named_failures(self.client, KEY_ENV):
                reply = self.create(messages=messages, max_tokens=sampling.max_tokens, logprobs=True, top_logprobs=1)
                choice, length = reply.choices[0], reply.usage.prompt_tokens
                tokens = [(bytes(one.bytes), one.logprob) for one in choice.logprobs and choice.logprobs.content or ()]
                text = b"".join(piece for piece, _ in tokens) or choice.message.content.encode()  # with the reasoning
        except CallFailed as failure:
            raise UserError(f"{where}: --server_url gave no answer ({failure})") from None
        if length != len(prompt.ids):
            raise UserError(
                f"{where}: the server made a prompt of {length} tokens, and training one of {len(prompt.ids)}. Start "
                "it as the exported README.md says. llama.cpp also tiles a photo that stays over 1,024 pixels long"
            )
        # The API has no token ids, so each log-prob goes to our token at its place in the text.
        ours = encoder.tokenizer(text.decode(errors="replace"), add_special_tokens=False)
        ids, start = ours.input_ids, 0
        if not ids or (choice.finish_reason == "stop" and ids[-1] not in encoder.stop_ids):
            ids.append(encoder.stop_ids[0])
        logprobs = [0.0] * len(ids)
        for piece, logprob in tokens:
            place = ours.char_to_token(len(text[:start].decode(errors="ignore")))
            logprobs[-1 if place is None else place] += logprob
            start += len(piece)
        end = next((n for n in range(1, len(ids)) if sampling.loops(ids[:n])), None)  # where our engines stop
        return self.sample(prompt, ids[:end], logprobs[:end] if tokens else None)
