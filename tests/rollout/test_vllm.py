"""Real vLLM: in the training process, as a server, and as a stock reader of our checkpoints.

An engine cannot be started twice in one process, so each check is a process of its own. They are forked from one that
has made the imports.
"""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from transformers import AutoModelForImageTextToText

from nanoground.data.images import load_image
from nanoground.model.random_models import config_and_processor
from nanoground.model.samples import Sample, Sampling
from nanoground.model.saving import save_model
from tests.model.test_image_limit import published
from tests.train_helpers import (
    LFM2,
    QWEN,
    QWEN3,
    ROOT,
    SMOL,
    arguments,
    encode,
    engine_gap,
    finish,
    free_port,
    launch,
    make_engine,
    make_policy,
    metrics,
    mixed_rows,
    perturb,
    photo,
    row,
    rows_file,
    train,
)

pytestmark = pytest.mark.vllm
REAL = "HuggingFaceTB/SmolVLM-256M-Instruct"
WARPED = Sampling(5, n=2, temperature=1.3, top_p=0.8, top_k=50, repetition_penalty=1.2)


@pytest.fixture(scope="module")
def in_a_process():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.rollout.preload", __name__])

    def call(function, *arguments):
        with ProcessPoolExecutor(1, context) as pool:
            print(result := pool.submit(function, *arguments).result(timeout=900))
        return result

    return call


def follow_updates(folder, model, *flags):
    """The largest log-prob gap at the start, with stale weights, and after each update."""
    policy = make_policy(model, "--max_prompt_length", 2048, *flags)
    sizes = {"a": (723, 723), "b": (725, 725), "c": (1600, 900)}
    a, b, c = (photo(folder, name, size) for name, size in sizes.items())
    rows = [
        row("0", a, "Find it"),
        row("1", b, "Find it"),
        row("2", "Is", c, "in", a, "<image>?"),
        row("3", "No photo"),
    ]
    prompts, engine = encode(policy, rows[:1] if model == REAL else rows), make_engine(policy, "--rollout", "vllm")

    def measure():
        return engine_gap(policy, engine.generate(prompts, WARPED))

    def change(parts, by):
        perturb((p for name, p in policy.trainable_parameters().items() if policy.family.part_of(name) in parts), by)

    by = 0.003 if model == REAL else 0.05
    gaps = {"start": measure()}
    change(["vision"], by)
    gaps["stale"] = measure()
    engine.load_weights(policy)
    gaps["vision"] = measure()
    change(["projector", "embeddings", "language"], by)
    engine.load_weights(policy)
    gaps["all"] = measure()

    # The same engine, fed by a LoRA policy.
    policy = make_policy(model, "--lora_rank", 4, "--lora_vision", *flags)
    for name, parts in (("lora vision", ["vision"]), ("lora all", ["projector", "language"])):
        change(parts, by)
        engine.load_weights(policy)
        gaps[name] = measure()
    return gaps


@pytest.mark.parametrize(
    "argv",
    [
        [LFM2],
        [LFM2, "--image_splitting"],
        [SMOL, "--image_splitting", "--max_image_tokens", 4],
        [QWEN],
        [QWEN3],
        pytest.param([REAL], marks=pytest.mark.realdata),
    ],
    ids=["lfm2", "lfm2-tiled", "smolvlm-tiled", "qwen", "qwen3", "real-smolvlm"],
)
def test_vllm_builds_the_trainers_prompts_and_follows_its_weights(in_a_process, tmp_path, argv):
    gaps = in_a_process(follow_updates, tmp_path, *argv)
    assert gaps.pop("stale") > 1e-2
    assert max(gaps.values()) < 1e-3


def gap_on_a_large_photo(folder):
    policy = make_policy(published(folder, QWEN3))
    (prompt,) = encode(policy, [row("0", photo(folder, "large", (1600, 1200)), "Find it")])
    prompt.images[0].pil = load_image(prompt.images[0].path)  # so that vLLM must scale it down by itself
    samples = make_engine(policy, "--rollout", "vllm").generate([prompt], Sampling(2))
    return len(prompt.slots), engine_gap(policy, samples)


def test_vllm_keeps_to_the_default_limit_of_image_tokens(in_a_process, tmp_path):
    image_tokens, gap = in_a_process(gap_on_a_large_photo, tmp_path)
    assert 900 < image_tokens <= 1024 and gap < 1e-3


def count_work(folder, model):
    """What vLLM computes for four prompts with eight completions of one token each."""
    policy = make_policy(model, "--max_prompt_length", 512, "--max_image_tokens", 256)
    prompts = encode(policy, [row(name, photo(folder, name, (576, 416)), "Find it") for name in "abcd"])
    engine = make_engine(policy, "--rollout", "vllm")
    work = {"prompt": len(prompts[0].ids), "tokens": 0, "images": 0, "steps": 0}

    def count(kind, amount):
        return lambda *arguments: work.update({kind: work[kind] + amount(arguments[-1])})

    def watch(model):
        model.vision_tower.register_forward_hook(count("images", lambda _: 1))
        model.language_model.model.layers[0].feed_forward.register_forward_hook(count("tokens", len))
        model.language_model.model.layers[0].feed_forward.register_forward_hook(count("steps", lambda _: 1))

    engine.llm.apply_model(watch)
    engine.generate(prompts, Sampling(1, n=8, temperature=1.0))
    return work


def test_vllm_encodes_and_prefills_once_for_a_group(in_a_process, tmp_path):
    work = in_a_process(count_work, tmp_path, LFM2)
    assert work["images"] == 1 and work["steps"] <= 8 + 1  # neither grows with the number of prompts
    assert work["tokens"] <= 4 * (
        work["prompt"] + 7 * 32
    )  # each sibling repeats what follows the last whole cache block


def load_in_stock_vllm(folder, final):
    from nanoground.rollout.vllm_engine import engine_options

    options = engine_options(on_cpu=True)
    from PIL import Image
    from vllm import LLM, SamplingParams

    policy, image = make_policy(final), photo(folder, "large", (1600, 900))
    llm = LLM(str(final), dtype="float32", max_model_len=1024, limit_mm_per_prompt={"image": 1, "video": 0}, **options)
    (prompt,) = encode(policy, [row("0", image, "Find it")])
    text = policy.encoder.tokenizer.decode(prompt.unexpanded_ids)
    (output,) = llm.generate(
        {"prompt": text, "multi_modal_data": {"image": Image.open(image)}}, SamplingParams(max_tokens=5, logprobs=0)
    )
    answer = output.outputs[0]
    return engine_gap(
        policy,
        [Sample(prompt, list(answer.token_ids), [top[i].logprob for i, top in zip(answer.token_ids, answer.logprobs)])],
    )


@pytest.mark.parametrize(("model", "flags"), [(LFM2, []), (SMOL, ["--max_image_tokens", 1])])
def test_stock_vllm_loads_a_final_model(in_a_process, tmp_path, model, flags):
    train("sft", rows_file(tmp_path), tmp_path / "run", "--max_steps", 1, *flags, model=model)
    assert in_a_process(load_in_stock_vllm, tmp_path, tmp_path / "run/final") < 1e-3


def test_stock_vllm_loads_a_final_qwen3_vl_with_a_tied_head_as_the_2b_has(in_a_process, tmp_path):
    config, processor = config_and_processor(QWEN3)
    config.tie_word_embeddings, config.text_config.initializer_range = True, 0.1
    for part in (AutoModelForImageTextToText.from_config(config), processor):
        part.save_pretrained(tmp_path / "tied")
    flags = ["--max_steps", 1, "--max_image_tokens", 20]
    train("sft", rows_file(tmp_path), tmp_path / "run", *flags, model=tmp_path / "tied")
    assert in_a_process(load_in_stock_vllm, tmp_path, tmp_path / "run/final") < 1e-3


def test_two_sharded_processes_train_with_an_engine_each_and_evaluate_agrees(tmp_path):
    data, run = rows_file(tmp_path), tmp_path / "run"
    flags = ["--max_steps", 3, "--rollout", "auto", "--fsdp", "--eval_data", data, "--max_prompt_length", 512]
    flags += ["--image_transforms", "crop", "flip", "colour", "--dynamic_sampling"]
    assert "rollouts: vllm (" in finish(launch("grpo.py", arguments("grpo", data, run, *flags), processes=2))
    assert json.loads((run / "run.json").read_text())["processes"] == 2
    assert all(line["rollout/logprob_gap"] < 1e-3 < line["grad_norm"] for line in metrics(run))
    assert metrics(run)[-1]["eval/rows/n"] == 5

    for rollout in ("vllm", "transformers"):
        argv = ["--model", run / "final", "--data", data, "--output_dir", tmp_path / rollout, "--rollout", rollout]
        finish(
            launch(
                "evaluate.py", [*argv, "--include_trained", "--max_completion_length", 6, "--max_prompt_length", 512]
            )
        )
    assert (tmp_path / "vllm/predictions.jsonl").read_text() == (
        tmp_path / "transformers/predictions.jsonl"
    ).read_text()


def test_a_server_is_trained_against_and_its_death_leaves_a_resumable_run(tmp_path):
    data, run, port = rows_file(tmp_path, mixed_rows(tmp_path)), tmp_path / "run", free_port()
    save_model(make_policy(QWEN), tmp_path / "start")  # untied: the CPU build cannot reload a tied head from files
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    command = [
        ROOT / "scripts/vllm_serve.sh",
        tmp_path / "start",
        "--port",
        port,
        "--enforce-eager",
        "--dtype",
        "float32",
    ]
    command += ["--max-model-len", 512, "--limit-mm-per-prompt", '{"video": 0}']
    with open(tmp_path / "server.log", "w") as log:
        server = subprocess.Popen(
            list(map(str, command)), env=environment, stdout=log, stderr=log, start_new_session=True
        )
    flags = [
        "--rollout",
        "vllm-server",
        "--vllm_server_base_url",
        f"http://127.0.0.1:{port}",
        "--vllm_server_retries",
        1,
    ]
    flags += [
        "--vllm_server_timeout",
        400,
        "--max_steps",
        1000,
        "--save_steps",
        2,
        "--resume",
        "--lr_scheduler_type",
        "constant",
        "--warmup_ratio",
        0,
    ]
    try:
        trainer = launch("grpo.py", arguments("grpo", data, run, *flags, model=tmp_path / "start"))
        while not (run / "checkpoint-4").exists() and trainer.poll() is None and server.poll() is None:
            time.sleep(0.1)
    finally:
        if server.poll() is not None:
            trainer.kill()
            pytest.fail((tmp_path / "server.log").read_text()[-3000:])
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    output = finish(trainer, code=1)
    assert " failed on /" in output and "--resume" in output and "Traceback" not in output, (
        output + (tmp_path / "server.log").read_text()
    )
    lines = metrics(run)
    assert len(lines) >= 4 and all(line["rollout/logprob_gap"] < 1e-3 < line["grad_norm"] for line in lines)
    resumed = train("grpo", data, run, "--max_steps", len(lines) + 1, "--resume", model=tmp_path / "start")
    assert resumed[:4] == lines[:4] and len(resumed) == len(lines) + 1
