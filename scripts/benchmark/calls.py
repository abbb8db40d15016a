"""Operator calls in one training pass. Their launches bound a GPU's step, and any machine can count them."""

from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText

import grpo
from nanoground.data.rows import read_rows
from nanoground.model.distributed import World
from nanoground.model.families.lfm2 import random_lfm2_vl
from nanoground.model.memory import estimate
from nanoground.model.random_models import config_and_processor
from nanoground.model.trainable import TrainablePolicy
from scripts.benchmark.data import mixed_data
from scripts.benchmark.processes import Result, run_side
from scripts.benchmark.sides import Work

H100 = 85e9  # bytes


def default_budget(data: str) -> int:
    """What grpo.py's defaults choose for LFM2.5-VL-1.6B on one H100, beside vLLM."""
    args = grpo.build_parser().parse_args(
        ["--model=random:lfm2-vl-tiny", "--precision=bf16", "--data=", "--output_dir="]
    )
    policy = TrainablePolicy(args, World(), read_rows(data), with_reference=True)
    with torch.device("meta"):
        policy.model = AutoModelForImageTextToText.from_config(config_and_processor("random:lfm2-vl-1.6b")[0])
    return max(2048, estimate(policy, args.vllm_gpu_memory_utilization * H100).budget(H100))


def count_calls(folder: Path) -> Result:
    """8 prompts with 22 images, 4 completions each. The model has the 1.6B's layers, but thin: no count needs width."""
    config, processor = random_lfm2_vl((32, 4, 1, 16), (8, 16, 27, 1), 48)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")
    work = Work(str(folder / "model"), mixed_data(folder, 8), batch=8, generations=4, steps=1, vllm=False)
    results = {}
    for budget in (2048, default_budget(work.data)):
        results[f"budget {budget}"] = result = run_side("calls", replace(work, budget=budget))
        print(f"  budget {budget}: {result}", flush=True)
    return results
