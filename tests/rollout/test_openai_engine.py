"""--server_url against a stand-in for the server. tests/stages/test_llama_cpp.py has the real one."""

import base64
import io
import json
import math
from dataclasses import replace

import pytest
from PIL import Image

import evaluate
from nanoground import load_detector
from nanoground.errors import UserError
from nanoground.model.samples import Sampling
from nanoground.rollout.openai_engine import OpenAIEngine
from tests.rewards.servers import PAGE, serve
from tests.train_helpers import BOX, LFM2, encode, photo, row, rows_file


def reply(pieces, prompt_tokens, finish="stop", logprobs=True):
    tokens = [{"token": "?", "bytes": list(piece), "logprob": -0.25, "top_logprobs": []} for piece in pieces]
    message = {"role": "assistant", "content": b"".join(pieces).decode()}
    choice = {"message": message, "finish_reason": finish, "logprobs": {"content": tokens} if logprobs else None}
    return {"choices": [choice], "usage": {"prompt_tokens": prompt_tokens}}


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The server, a policy that is to ask it, and a prompt."""
    monkeypatch.setenv("SERVER_URL", "")  # the client sets it
    with serve(None, monkeypatch) as server:
        policy = load_detector(LFM2, server_url=server.url, server_model="mine", native_prompt=False).predictor.policy
        server.rows = [row("wide", photo(tmp_path, "wide", (640, 480)), "Find red circle")]
        (server.prompt,), server.policy = encode(policy, server.rows), policy
        yield server


def answer(server, pieces, sampling=None, **options):
    server.respond = lambda *_: (200, reply(pieces, len(server.prompt.ids), **options))
    return OpenAIEngine(server.policy).generate([server.prompt], sampling or Sampling(400))[0]


@pytest.mark.parametrize("end", [[], [b""], [b"<|im_end|>"]])
def test_an_answer_keeps_its_text_and_each_log_prob_its_place(served, end):
    pieces = [b"caf", b"\xc3", b"\xa9", b" red", b"12", *end]
    sample, tokenizer = answer(served, pieces), served.policy.encoder.tokenizer
    assert served.policy.encoder.decode(sample) == "café red12" and not sample.truncated
    assert sum(sample.logprobs) == -0.25 * len(pieces)
    own = dict(zip(tokenizer.convert_ids_to_tokens(sample.ids), sample.logprobs))
    assert (own["Ġred"], own["1"], own["2"], own["<|im_end|>"]) == (-0.25, -0.25, 0, -0.25 * len(end))


def test_the_request_is_greedy_with_the_photo_at_its_size_in_training(served):
    answer(served, [b"[]"])
    ((path, key, body),) = served.calls
    assert (path, key, body["model"], body["temperature"]) == ("/chat/completions", "Bearer none", "mine", 0)
    ((image, text),) = (message["content"] for message in body["messages"])
    assert Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].partition(",")[2]))).size == (160, 96)
    assert text == {"type": "text", "text": "Find red circle"}


def test_cut_looping_empty_and_unscored_answers(served):
    assert answer(served, [b"[1"], finish="length").truncated
    assert served.policy.encoder.decode(answer(served, [])) == ""
    looped = answer(served, [b"0123456789"] * 9, Sampling(400, end_loops=True))
    assert looped.truncated and len(looped.ids) == len(looped.logprobs) == 40
    unscored = answer(served, [BOX.encode()], logprobs=False)
    assert served.policy.encoder.decode(unscored) == BOX and math.isnan(sum(unscored.logprobs))


def score(server, folder, *flags, rows=None):
    data = rows_file(folder, rows or server.rows)
    evaluate.main(
        [
            "--model",
            LFM2,
            "--no-native_prompt",
            "--no-reword",
            "--data",
            data,
            "--output_dir",
            str(folder / "out"),
            *flags,
        ]
    )


def test_the_servers_answers_are_scored_and_no_secret_is_kept(served, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SERVER_API_KEY", "hunter2")
    served.respond = lambda *_: (200, reply([BOX.encode()], len(served.prompt.ids)))
    score(served, tmp_path, "--server_url", f"{served.url}/v1?key=hunter3")
    assert json.loads((tmp_path / "out/scores.json").read_text())["rows"]["iou_f1"] == 1
    assert served.calls[0][:2] == ("/v1/chat/completions?key=hunter3", "Bearer hunter2")
    printed = "".join(capsys.readouterr())
    assert "its weights are others" in printed
    assert "hunter" not in printed + "".join(path.read_text() for path in (tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ((200, reply([b"[]"], 999)), "wide.png: the server made a prompt of 999 tokens"),
        ((401, "bad key hunter3"), r"HTTP 401: check the key in \$SERVER_API_KEY"),
        ((500, "no mmproj for hunter3"), "HTTP 500: no mmproj"),
        ((200, PAGE), "not this API's"),
    ],
)
def test_a_failure_stops_the_run_and_is_no_wrong_answer(served, response, cause, tmp_path):
    served.respond = lambda *_: response
    with pytest.raises(UserError, match=cause) as error:
        score(served, tmp_path, "--server_url", f"{served.url}?key=hunter3")
    assert "hunter" not in str(error.value) and not (tmp_path / "out").exists()


def test_nothing_is_answered_by_the_local_weights(served, tmp_path):
    rows = [replace(row("0", "Which?", answer="a"), columns={"choices": ["a", "b"]})]
    with pytest.raises(UserError, match="--multiple_choice generate"):
        score(served, tmp_path, "--server_url", served.url, rows=rows)
    with pytest.raises(UserError, match="takes no --rollout"):
        score(served, tmp_path, "--server_url", served.url, "--rollout", "transformers", rows=rows)
