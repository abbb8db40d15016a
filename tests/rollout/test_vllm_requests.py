"""What the engine sends to vLLM on a GPU, as a recorder in vLLM's place sees it."""

import atexit
import json
import os
import sys
import tempfile
from itertools import count
from types import SimpleNamespace

import pytest
import torch

import evaluate
import grpo
import predict
import sft
from nanoground.data.rows import write_rows
from nanoground.errors import UserError
from nanoground.model.samples import Sampling
from nanoground.rollout import start
from tests.train_helpers import LFM2, QWEN3, encode, make_engine, make_policy, mixed_rows, photo, row, train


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
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (10, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80e9))
    monkeypatch.setattr(atexit, "register", (at_exit := []).append)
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
    assert llm.options["attention_backend"] == "TRITON_ATTN"
    assert llm.options["kv_cache_memory_bytes"] == 0.25 * 80e9 - 4 * policy.model.num_parameters() - 2e9
    engine.sleep()
    at_exit[-1]()
    assert llm.calls[-2:] == [("sleep",), ("wake_up",)]


class Started(Exception):
    """Carries the arguments that vLLM was started with."""


def refuse_to_start(folder, **options):
    raise Started(options | {"model": folder})


@pytest.mark.parametrize("model", [LFM2, QWEN3])
def test_the_stages_of_a_round_start_vllm_alike_so_that_it_compiles_once(tmp_path, monkeypatch, model):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=refuse_to_start))
    monkeypatch.setattr(start, "_vllm_unsupported_reason", lambda *_: None)

    def arguments_of_vllm(script, *flags):
        with pytest.raises(Started) as started:
            script.main([*map(str, flags), "--rollout", "vllm", "--output_dir", tempfile.mkdtemp(dir=tmp_path)])
        return started.value.args[0]

    def rows_with(boxes):
        answer = json.dumps([{"label": "cat", "bbox": [0.01 * n, 0.1, 0.9, 0.9]} for n in range(boxes)])
        write_rows(path := tmp_path / f"{boxes}.jsonl", [row("0", photo(tmp_path, f"{boxes}"), "Find", answer=answer)])
        return path

    few, many, more, trained = rows_with(1), rows_with(12), rows_with(20), tmp_path / "sft/final"
    train("sft", few, trained.parent, "--max_steps", 0, "--lora_rank", 2, model=model)
    first, *later = [
        arguments_of_vllm(sft, "--model", model, "--data", few, "--eval_data", many, "--lora_rank", 2),
        arguments_of_vllm(evaluate, "--model", trained, "--data", more),
        arguments_of_vllm(grpo, "--model", trained, "--data", many, "--lora_rank", 2),
        arguments_of_vllm(predict, "--model", trained, "--images", tmp_path / "20.png", "--query", "cat"),
    ]
    assert later == [first] * 3

    flags = ["--model", trained, "--data", more, "--max_prompt_length", 100]
    assert arguments_of_vllm(evaluate, *flags, "--max_completion_length", 5000)["max_model_len"] >= 5100
    assert arguments_of_vllm(evaluate, *flags, "--max_image_tokens", 40)["model"] != first["model"]


def fail(*_, **__):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    "known, said",
    [
        ([], "rollouts: transformers (the installed vLLM has no Lfm2VlForConditionalGeneration)"),
        (
            ["Lfm2VlForConditionalGeneration"],
            "rollouts: transformers (vLLM cannot start: RuntimeError: no kernel image)",
        ),
    ],
)
def test_where_vllm_cannot_start_auto_says_why_and_takes_transformers(tmp_path, monkeypatch, capsys, known, said):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    registry = SimpleNamespace(get_supported_archs=lambda: known)
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=fail, ModelRegistry=registry))
    monkeypatch.setattr(start, "_vllm_unsupported_reason", lambda *_: None)
    policy = make_policy()
    assert isinstance(make_engine(policy, "--rollout", "auto"), start.TransformersEngine)
    assert capsys.readouterr().out.splitlines()[-1] == said
    with pytest.raises(RuntimeError, match="no kernel image"):
        make_engine(policy, "--rollout", "vllm")
    with pytest.raises(UserError, match="--vllm_sleep needs vLLM on a GPU"):
        make_engine(policy, "--rollout", "auto", "--vllm_sleep")


@pytest.mark.parametrize(
    "change, reason",
    [
        ({}, None),
        ({"cuda": "12.6"}, "built for CUDA 13, and this torch for 12.6"),
        ({"cuda": "12.9", "vllm": "0.32.0+cu129"}, None),
        ({"compiler": None}, "needs a C compiler and Python.h"),
        ({"header": "other.h"}, "needs a C compiler and Python.h"),
        ({"memory": 8e9}, "--vllm_gpu_memory_utilization 0.25 leaves vLLM no room"),
    ],
)
def test_what_vllm_needs_of_a_gpu_machine_is_checked_before_it_starts(tmp_path, monkeypatch, change, reason):
    machine = {"cuda": "13.0", "vllm": "0.32.0", "compiler": "gcc", "header": "Python.h", "memory": 24e9} | change
    policy = make_policy()
    (tmp_path / machine["header"]).touch()
    monkeypatch.setattr(torch.version, "cuda", machine["cuda"])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=machine["memory"]))
    monkeypatch.setattr(start.metadata, "version", lambda _: machine["vllm"])
    monkeypatch.setattr(start.shutil, "which", lambda _: machine["compiler"])
    monkeypatch.setattr(start.sysconfig, "get_config_var", lambda _: str(tmp_path))
    found = start._gpu_unfit_for_vllm(policy, 0.25)
    assert reason in found if reason else found is None
