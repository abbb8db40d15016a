"""Takes the answers from an OpenAI-compatible server, such as llama-server or vLLM, in place of local weights."""

import multiprocessing
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nanoground.data.box_formats import BoxFormat
from nanoground.data.rows import Row
from nanoground.errors import UserError, warn
from nanoground.evaluation.answers import Completion
from nanoground.evaluation.ballots import voted_answer
from nanoground.evaluation.chat_client import ChatClient, Reply
from nanoground.evaluation.confidence import FOUR_NUMBERS, text_scores
from nanoground.evaluation.grading import wants_boxes
from nanoground.evaluation.parts import Answer, Part, PhotoReader, join_parts, split_rows
from nanoground.evaluation.predictor import CHECKED_ROWS, CHECKED_TOKENS, Predictor
from nanoground.evaluation.server_requests import KnownModel, Request, UnknownModel
from nanoground.evaluation.vote import TEMPERATURE
from nanoground.parser import Args
from nanoground.redact import without_secrets
from nanoground.rewards.endpoints import CallFailed
from nanoground.rewards.sampled import Sampled
from nanoground.rewards.text import THINK_END, THINK_START

IN_FLIGHT = 4  # requests at a time; llama-server has four slots

Outcome = tuple[Request, list[Reply]] | UserError  # a request with its replies, or why no request could be made


class ServerPredictor(Predictor):
    """The model at --server_url. A --model says only how to word the questions and size the photos."""

    def __init__(self, args: Args, longest_target: int = 0):
        self.client = ChatClient(args.server_url, args.server_model, args.server_timeout)
        self.requests = KnownModel(args) if args.model else UnknownModel(args)
        super().__init__(args, self.requests.settings, self.requests.may_think, longest_target)
        self.url: str = without_secrets(args.server_url)
        self.model_name: str | None = args.server_model or None  # until a reply gives the server's own name for it
        self.logprob_gap: float | None = None
        # Only a checkpoint of ours is small enough to be loaded for a comparison, and nothing is downloaded for it.
        self.wants_comparison = self.settings.tuned and any(Path(args.model).glob("model*.safetensors"))

    @property
    def name(self) -> str:
        return f"{self.model_name or 'the model'} at {self.url}"

    @property
    def answered_by(self) -> dict[str, Any]:
        server = {"model": self.model_name, "server_url": self.url, "logprob_gap": self.logprob_gap}
        return super().answered_by | server

    def prompt_of(self, row: Row) -> str:
        return self.requests.prompt_of(row)

    def option_logprobs(self, rows: Sequence[Row], options: list[list[str]]) -> list[list[float]]:
        raise UserError("a server gives no log-probs of options; give --multiple_choice generate")

    def stream(self, rows: Sequence[Row], upside_down: bool = False) -> Iterator[Answer]:
        if self.wants_comparison:
            self.wants_comparison = False
            self._compare_with_weights(rows)
        return join_parts(self._answer_parts(rows, upside_down), rows, self.settings, self.reader)

    def _answer_parts(self, rows: Sequence[Row], upside_down: bool) -> Iterator[tuple[Part, Answer]]:
        """Yields each part of the rows with its answer, and shows a progress bar."""
        parts = split_rows(rows, range(len(rows)), self.settings.tile_size)
        with tqdm(desc="answers", total=len(rows), leave=False, delay=2, disable=None) as bar:
            for part, outcome in self._ask(rows, parts, self.max_completion_length, self.args.samples, upside_down):
                yield part, outcome if isinstance(outcome, UserError) else self._to_answer(*outcome)
                bar.update(part.is_last)

    def _ask(
        self, rows: Sequence[Row], parts: Iterator[Part], max_tokens: int, num_samples: int, upside_down: bool = False
    ) -> Iterator[tuple[Part, Outcome]]:
        """Sends a request for each part, a few at a time, and yields the replies in the parts' order."""
        photos = PhotoReader(upside_down)
        pending: deque[tuple[Part, tuple[Request, AsyncResult] | UserError]] = deque()
        # Nothing waits for this pool's threads, unlike a ThreadPoolExecutor's. So Ctrl-C works while a server hangs.
        with ThreadPool(IN_FLIGHT) as pool:
            while True:
                for part in islice(parts, 2 * IN_FLIGHT - len(pending)):
                    try:
                        request = self.requests.request(rows[part.row_number], photos, part.tile)
                    except UserError as error:
                        pending.append((part, error))
                        continue
                    future_replies = pool.apply_async(self._send, (request, max_tokens, num_samples))
                    pending.append((part, (request, future_replies)))
                if not pending:
                    return
                part, sent = pending.popleft()
                yield part, sent if isinstance(sent, UserError) else self._wait_for(*sent)

    def _send(self, request: Request, max_tokens: int, num_samples: int) -> list[Reply]:
        """Returns `num_samples` sampled replies if that is over 1 and the row wants boxes; else one greedy reply."""
        if num_samples > 1 and wants_boxes(request.row, self.reader.tags):
            return self.client.sample(request.messages, max_tokens, num_samples, TEMPERATURE)
        return [self.client.ask(request.messages, max_tokens)]

    def _wait_for(self, request: Request, future_replies: AsyncResult) -> tuple[Request, list[Reply]]:
        """Waits for a request's replies, and returns them with the request. It notes the server's name for the model.

        Raises if the server fails or times out, since that must not count as a wrong answer. It also raises if the
        server's prompt has another number of tokens than training's.
        """
        where = ", ".join([request.row.where, *request.row.images])
        timeout = self.args.server_timeout
        try:
            replies: list[Reply] = future_replies.get(timeout * self.args.samples)  # they may come one at a time
        except multiprocessing.TimeoutError:
            raise UserError(f"{where}: --server_url gave no answer within --server_timeout {timeout:g} s") from None
        except CallFailed as failure:
            raise UserError(f"{where}: --server_url gave no answer ({failure})") from None
        reply = replies[0]
        if request.prompt and reply.prompt_length and reply.prompt_length != len(request.prompt.ids):
            raise UserError(
                f"{where}: the server made a prompt of {reply.prompt_length} tokens, and training one of "
                f"{len(request.prompt.ids)}. If it runs another model than {self.args.model}, leave out --model. "
                "Otherwise start it as the exported README.md says; llama.cpp may also tile a photo that stays over "
                "1,024 pixels long"
            )
        self.model_name = reply.model or self.model_name
        return request, replies

    def _to_answer(self, request: Request, replies: list[Reply]) -> Completion:
        """Returns the one greedy reply as an answer, or the vote of several samples."""
        completions = [self._to_completion(request, reply) for reply in replies]
        if len(completions) == 1:
            return completions[0]
        return voted_answer(completions, request.row, self.settings, self.reader)

    def _to_completion(self, request: Request, reply: Reply) -> Completion:
        """Returns a reply as a local engine's answer: its reasoning in tags, its boxes in 0-1, and their scores."""
        text = reply.content
        if reply.reasoning:
            text = THINK_START + reply.reasoning + THINK_END + text
        elif request.prompt and (THINK_END in text or reply.truncated):
            text = request.prompt.opening + text  # a chat template may have opened the reasoning
        thinking = bool(reply.reasoning or (request.prompt and request.prompt.thinking))
        boxes = BoxFormat(self.settings.box_format)
        text = boxes.to_unit(text.strip(), request.sizes)

        tokens_hide_boxes = FOUR_NUMBERS.search(text) and not FOUR_NUMBERS.search("".join(reply.tokens))
        has_scores = request.sizes and reply.tokens and not tokens_hide_boxes
        scores = text_scores(text, reply.tokens, reply.logprobs) if has_scores else None
        return Completion(Sampled(text, thinking=thinking), reply.truncated, boxes.scales(request.sizes), scores)

    def _compare_with_weights(self, rows: Sequence[Row]) -> None:
        """Measures how far the server's log-probs are from those of --model's weights, and warns if that is far."""
        from nanoground.evaluation.inference import gap_to_replies  # imports torch

        parts = islice(split_rows(rows, range(len(rows)), self.settings.tile_size), CHECKED_ROWS)
        scored_replies = []
        for _, outcome in self._ask(rows, parts, min(CHECKED_TOKENS, self.max_completion_length), num_samples=1):
            if not isinstance(outcome, UserError):
                request, (reply,) = outcome
                if request.prompt and reply.tokens:
                    scored_replies.append((request.prompt, reply))
        gap = gap_to_replies(self.args, self.settings, scored_replies) if scored_replies else None
        if gap is not None and gap > self.args.max_logprob_gap:
            warn(f"the server's log-probs are {gap:.2f} from --model's: its weights are others, or coarsely quantized")
        self.logprob_gap = gap
