"""One side's turn in the benchmark, in a process of its own."""

import json
import os
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch.optim.optimizer import register_optimizer_step_post_hook

import grpo
import sft
from nanoground.data.rows import batched, read_rows
from nanoground.model.distributed import World
from nanoground.model.logprobs import stock_batch
from nanoground.model.policy import load_policy
from nanoground.model.samples import Sampling
from nanoground.model.saving import save_model
from nanoground.rollout.engine import Engine
from nanoground.rollout.transformers_engine import TransformersEngine
from nanoground.rollout.vllm_engine import VllmEngine, engine_options
from nanoground.training.metrics import METRICS, peak_memory, read_metrics
from scripts.benchmark.box_model import make_box_model

PROMPT_LENGTH, BETA, LEARNING_RATE = 1280, 0.01, 1e-6
ON_GPU = torch.cuda.is_available()


@dataclass
class Work:
    model: str
    data: str
    batch: int  # prompts a step
    generations: int  # 0 for SFT
    steps: int
    vllm: bool
    length: int = 36  # the most tokens of a completion
    micro_batch: int = 0  # TRL's rows in one
    profile: str = ""  # a file for the profile of one more step


def checksum(completions: list[Any], **_: Any) -> list[float]:
    """A reward that costs nothing, and has a spread in every group, so that no work is skipped."""
    return [zlib.crc32(str(completion).encode()) / 2**32 for completion in completions]


def export(work: Work, scratch: Path) -> dict[str, Any]:
    """Save the model beside the rows. All sides load that one folder, which holds the image settings too."""
    folder = Path(work.data).with_name("model")
    model = make_box_model(scratch, int(work.model[6:])) if work.model.startswith("boxes:") else work.model
    args = sft.build_parser().parse_args([f"--model={model}", "--precision=fp32", "--data=", "--output_dir="])
    save_model(load_policy(args, World()), folder)
    return {"folder": str(folder)}


def ours(work: Work, folder: Path) -> dict[str, Any]:
    flags: list[Any] = ["--model", work.model, "--data", work.data, "--output_dir", folder / "run", "--save_steps", 0]
    flags += ["--max_steps", work.steps + bool(work.profile), "--learning_rate", LEARNING_RATE]
    if work.generations:
        flags += ["--prompts_per_step", work.batch, "--num_generations", work.generations, "--beta", BETA]
        flags += ["--max_completion_length", work.length, "--no-mask_truncated_completions"]
        flags += ["--reward", f"{__file__}::checksum", "--rollout", "vllm" if work.vllm else "transformers"]
        flags += ["--max_prompt_length", PROMPT_LENGTH]
    else:
        flags += ["--batch_size", work.batch]
    with _profiling(work) if work.profile else nullcontext():
        (grpo if work.generations else sft).main([str(flag) for flag in flags])
    lines = list(read_metrics(folder / "run" / METRICS))[1 : work.steps]
    times = {key: [line[key] for line in lines] for key in lines[0] if key.startswith("time/")}
    length = lines[-1].get("completions/mean_length") or lines[-1]["tokens"] / work.batch
    return times | {"peak_gb": lines[-1]["memory/peak_gb"], "length": length}


@contextmanager
def _profiling(work: Work) -> Iterator[None]:
    """From the last timed step's update to the next one's. Recording starts in that step's last phase."""
    profiler, updates = torch.profiler.profile(), []

    def after_update(*_: Any) -> None:
        updates.append(1)
        if len(updates) == work.steps:
            profiler.start()
        elif len(updates) > work.steps:
            profiler.stop()

    with register_optimizer_step_post_hook(after_update):
        yield
    key = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
    Path(work.profile).write_text(profiler.key_averages().table(sort_by=key, row_limit=40))


def label(work: Work, _: Path) -> dict[str, Any]:
    """Each way's seconds to a photo's first token, and for each further one. They take turns, on new photos.

    They sample: a greedy model that never saw real boxes repeats its numbers, and those could be drafted too.
    """
    flags = [f"--model={work.model}", f"--max_completion_length={work.length}", f"--max_prompt_length={PROMPT_LENGTH}"]
    args = grpo.build_parser().parse_args([*flags, "--data=", "--output_dir="])
    policy = load_policy(args, World())
    stock = hf.AutoModelForImageTextToText.from_pretrained(work.model, dtype=policy.dtype).to(policy.world.device)

    def generate(prompt: Any, length: int) -> list[int]:
        inputs = stock_batch(policy.family, [prompt], [[]], stock.device)
        return stock.generate(**inputs, max_new_tokens=length, do_sample=True, top_k=0)[0, len(prompt.ids) :].tolist()

    def through(engine: Engine, prompt: Any, length: int) -> list[int]:
        return engine.generate([prompt], Sampling(length, temperature=1.0))[0].ids

    ways: dict[str, Any] = {"ours": partial(through, TransformersEngine(policy, args)), "stock generate": generate}
    ways |= {"vLLM": partial(through, VllmEngine(policy, args, work.length))} if work.vllm else {}
    results: dict[str, Any] = {name: [] for name in ways}
    for pair in batched(list[Any](policy.encoder.encode_all(read_rows(work.data))), 2):
        for name, way in ways.items():
            seconds = []
            for prompt, length in zip(pair, (1, work.length)):
                began = time.perf_counter()
                ids = way(replace(prompt, seed=len(results[name])), length)
                seconds.append(time.perf_counter() - began)
            each = (seconds[1] - seconds[0]) / max(1, len(ids) - 1)
            results[name].append({"first": seconds[0], "each": each, "text": policy.encoder.tokenizer.decode(ids)})
    return {name: own[1:] for name, own in results.items()}


def trl(work: Work, folder: Path) -> dict[str, Any]:
    import datasets
    from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

    device, ends, peaks = torch.device("cuda" if ON_GPU else "cpu"), [], []

    class Clock(hf.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if ON_GPU:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())
            peaks.append(peak_memory(device) / 1e9)

    records = []
    for row in read_rows(work.data):
        record = {"images": row.images, "prompt": [{"role": "user", "content": row.prompt[0]["content"][-1]["text"]}]}
        answer = {} if work.generations else {"completion": [{"role": "assistant", "content": row.solution}]}
        records.append(record | answer)
    data = datasets.Dataset.from_list(records).cast_column("images", datasets.List(datasets.Image()))
    settings = {
        "output_dir": str(folder / "run"),
        "model_init_kwargs": {"dtype": "float32"},
        "use_cpu": not ON_GPU,
        "bf16": ON_GPU,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "learning_rate": LEARNING_RATE,
        "max_steps": work.steps,
        "per_device_train_batch_size": work.micro_batch,
        "gradient_accumulation_steps": work.batch * max(1, work.generations) // work.micro_batch,
        "save_strategy": "no",
        "logging_steps": 1,
        "report_to": "none",
    }
    if work.generations:
        if work.vllm:
            engine_options(on_cpu=False)  # for the environment that it sets
            os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
            settings |= {"use_vllm": True, "vllm_mode": "colocate", "vllm_gpu_memory_utilization": 0.25}
            settings["vllm_importance_sampling_mode"] = "token_truncate"
            settings["vllm_max_model_length"] = PROMPT_LENGTH + work.length
        config = GRPOConfig(
            **settings,
            num_generations=work.generations,
            max_completion_length=work.length,
            beta=BETA,
            use_bias_correction_kl=False,
        )
        trainer = GRPOTrainer(work.model, checksum, config, data, callbacks=[Clock()])
    else:
        config = SFTConfig(**settings, max_length=None)
        trainer = SFTTrainer(work.model, config, train_dataset=data, callbacks=[Clock()])
    trainer.train()
    log = trainer.state.log_history[-2]
    length = log.get("completions/mean_length") or len(trainer.processing_class.tokenizer.encode(row.solution)) + 1
    return {"time/step": [b - a for a, b in zip(ends, ends[1:])], "peak_gb": peaks[-1], "length": length}


if __name__ == "__main__":
    side, work, folder = sys.argv[1], Work(**json.loads(sys.argv[2])), Path(sys.argv[3])
    result = {"export": export, "ours": ours, "label": label, "trl": trl}[side](work, folder)
    (folder / "result.json").write_text(json.dumps(result))
