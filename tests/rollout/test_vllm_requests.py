"""What the engine sends to vLLM on a GPU, as a recorder in vLLM's place sees it."""

import os
import sys
from itertools import count
from types import SimpleNamespace

import torch

from nanoground.model.samples import Sampling
from tests.train_helpers import encode, make_engine, make_policy, mixed_rows


class Recorder:
    def __init__(self, folder, **options):
        self.options, self.environment, self.calls, self.requests = options, dict(os.environ), [], []
        self.renderer = self.llm_engine = self
        self.request_counter = count()

    def __getattr__(self, name):
        return lambda *values, **named: self.calls.append((name, *values, *named.get("tags", ()))) or True

    def render_cmpl(self, prompts):
        self.calls.append(("render", len(prompts)))
        return prompts

    def add_request(self, _, prompt, parameters):
        self.requests.append((prompt, parameters))

    def wait_for_completion(self, **_):
        for prompt, parameters in self.requests:  # each answers with its seed
            top = {parameters["seed"]: SimpleNamespace(logprob=-1.0)}
            completion = SimpleNamespace(token_ids=list(top), logprobs=[top])
            ids = self.expanded[tuple(prompt["prompt_token_ids"])]
            self.outputs.append(SimpleNamespace(prompt_token_ids=ids, outputs=[completion]))
        return self.outputs


def test_on_a_gpu_each_groups_first_request_leads_and_completion_i_has_seed_plus_i(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=Recorder, SamplingParams=dict))
    kinds = SimpleNamespace(RequestOutputKind=SimpleNamespace(FINAL_ONLY="final"), RepetitionDetectionParams=dict)
    monkeypatch.setitem(sys.modules, "vllm.sampling_params", kinds)
    monkeypatch.setattr("nanoground.rollout.start._vllm_unsupported_reason", lambda *_: None)
    policy = make_policy()
    policy.world.device = torch.device("cuda")
    engine, prompts = make_engine(policy, "--rollout", "vllm", "--vllm_sleep"), encode(policy, mixed_rows(tmp_path)[:3])
    llm = engine.llm
    llm.expanded, llm.outputs = {tuple(prompt.unexpanded_ids): prompt.ids for prompt in prompts}, []
    samples = engine.generate(prompts, Sampling(5, n=2, temperature=1.0))

    assert [(one["seed"], one["n"]) for _, one in llm.requests] == [(seed, 1) for seed in (0, 100, 200, 1, 101, 201)]
    assert [(sample.prompt, sample.ids) for sample in samples] == [(p, [p.seed + i]) for p in prompts for i in (0, 1)]
    assert llm.calls == [
        ("sleep",),
        ("wake_up", "weights"),
        ("collective_rpc", "reload_weights"),
        ("wake_up", "kv_cache"),
        ("reset_prefix_cache",),
        ("reset_encoder_cache",),
        ("render", 3),
    ]
    assert llm.environment["VLLM_USE_FLASHINFER_SAMPLER"] == "0" and llm.options["logprobs_mode"] == "raw_logprobs"
