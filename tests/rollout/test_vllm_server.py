"""The client of a vLLM server, against a stand-in. test_vllm.py trains against the real one."""

import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from nanoground.errors import UserError
from nanoground.model.samples import Sampling
from nanoground.rollout.vllm_server import ServerEngine
from tests.rewards.servers import PAGE, serve
from tests.train_helpers import ROOT

GENERATE = "/inference/v1/generate"
CHOICE = {"index": 0, "token_ids": [5, 7], "logprobs": {"content": [{"logprob": -1.0}, {"logprob": -2.0}]}}
ROUTES = {
    "/health": (200, ""),
    "/collective_rpc": (200, {"results": [None]}),
    "/reset_prefix_cache": (200, {"success": True}),
    "/reset_encoder_cache": (200, ""),
    GENERATE: (200, {"prompt_token_ids": [1, 2], "choices": [CHOICE]}),
}
PROMPT = SimpleNamespace(ids=[1, 2], unexpanded_ids=[1, 2], images=[])


@pytest.fixture
def server(monkeypatch):
    """`server.first[route]` holds the replies that come before the right ones."""

    def respond(path, body):
        path = path.removeprefix(server.url)  # a proxy is sent the whole URL
        return server.first[path].pop(0) if server.first.get(path) else ROUTES.get(path, (404, {"detail": "Not Found"}))

    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with serve(respond, monkeypatch) as server:
        server.first = {}
        yield server


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr("nanoground.rollout.vllm_server.save_model", lambda policy, folder, dtype: None)

    def start(url, timeout=60, retries=1):
        world = SimpleNamespace(on_main=lambda work: work(), is_main=True)
        encoder = SimpleNamespace(stop_ids=[7])
        policy = SimpleNamespace(world=world, encoder=encoder, dtype=None)
        flags = {"vllm_server_base_url": url, "vllm_server_timeout": timeout, "vllm_server_retries": retries}
        return ServerEngine(policy, SimpleNamespace(**flags, output_dir=tmp_path, rollout_batch_size=4))

    return start


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/"])
def test_the_url_may_end_as_for_openais_client_and_the_key_is_sent(server, start, monkeypatch, ending):
    monkeypatch.setenv("VLLM_API_KEY", "key-for-this-test")
    (sample,) = start(server.url + ending).generate([PROMPT], Sampling(4))
    assert (sample.ids, sample.logprobs, sample.truncated) == ([5, 7], [-1, -2], False)
    assert [call[:2] for call in server.calls] == [(route, "Bearer key-for-this-test") for route in ROUTES]


def test_a_server_that_is_starting_is_waited_for(server, start):
    server.first["/health"] = [None, (503, PAGE), (503, PAGE), (200, "OK")]
    start(server.url)
    assert not server.first["/health"]


@pytest.mark.parametrize(
    ("route", "reply", "cause"),
    [
        ("/health", (401, {}), r"HTTP 401: check the key in \$VLLM_API_KEY"),
        ("/health", (404, {}), "HTTP 404.*\n.*--vllm_server_base_url"),
        ("/collective_rpc", (200, PAGE), "a reply that is not this API's"),
        ("/collective_rpc", (404, {"detail": "Not Found"}), "Not Found.*vllm_serve.sh"),
        (GENERATE, (200, {"error": "no upstream"}), "a reply that is not this API's"),
    ],
)
def test_a_refusal_stops_at_once_with_its_cause(server, start, route, reply, cause):
    server.first[route] = [reply]
    with pytest.raises(UserError, match=cause):
        start(server.url).generate([PROMPT], Sampling(4))


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (None, "RemoteProtocolError"),
        ((502, PAGE), "HTTP 502: an HTML page"),
        ((429, "slow down"), "HTTP 429: slow down"),
        ((200, '{"choices"', 500), "RemoteProtocolError"),
    ],
)
def test_a_failure_is_tried_again_and_then_named(server, start, reply, cause):
    engine = start(server.url)
    server.first[GENERATE] = [reply]
    assert engine.generate([PROMPT], Sampling(4))[0].ids == [5, 7]
    server.first[GENERATE] = [reply] * 2
    with pytest.raises(UserError, match=f"failed on {GENERATE} .*{cause}.*--resume"):
        engine.generate([PROMPT], Sampling(4))


def test_a_proxy_in_the_way_is_named(server, start, monkeypatch):
    monkeypatch.delenv("no_proxy")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(UserError, match="is not up .*through the proxy.*no_proxy"):
            start(server.url, timeout=1e-9)


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "http://", "http://127.0.0.1:port"])
def test_a_bad_url_is_refused(start, url):
    with pytest.raises(UserError, match="--vllm_server_base_url"):
        start(url)


def test_only_the_server_needs_openai(server, start, monkeypatch):
    code = "import sys; sys.modules['openai'] = None; import sft, grpo, nanoground.rollout.start"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(UserError, match="--vllm_server_base_url needs openai"):
        start(server.url)
