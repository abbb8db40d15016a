"""Checks that this machine's GPUs can hold the full recipe, before its download of 140 GB.

    python -m scripts.recipe_check [the flags that recipe.sh gives to both trainers]

GRPO is the larger stage, and every GPU holds a whole copy of it. By the estimate in nanoground/model/memory.py,
LFM2.5-VL-1.6B needs 33 GB for its weights, their gradients, Adam's moments and the reference model, and 18 GB for the
activations of a row with 8 photos. These must fit into 70% of a GPU, since vLLM takes 25% and 5% is not usable.
"""

import sys

import torch

import grpo
from nanoground.errors import UserError, run_main
from nanoground.parser import Args, check_flags

PUBLISHED_MODEL = "LiquidAI/LFM2.5-VL-1.6B"
NEEDED_GB = 73  # (33 + 18) / 0.7


def saves_memory(args: Args) -> bool:
    """Says whether GRPO with these flags may need less memory than the published recipe, so that NEEDED_GB is void."""
    smaller_model = args.model != PUBLISHED_MODEL or args.lora_rank or args.freeze or args.fsdp or args.beta == 0
    fewer_activations = args.gradient_checkpointing or args.max_image_tokens or args.max_prompt_length < 2048
    engine_elsewhere = args.vllm_sleep or args.rollout in ("vllm-server", "transformers")
    smaller_engine = args.vllm_gpu_memory_utilization < 0.25
    return bool(smaller_model or fewer_activations or engine_elsewhere or smaller_engine)


def main(argv: list[str]) -> None:
    """Raises if a flag is wrong, if PyTorch sees no GPU, or if a GPU is too small for the published recipe."""
    args = grpo.build_parser().parse_args(["--data", "unused", "--output_dir", "unused", *argv])
    check_flags(args)
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    if not gpus:
        raise UserError(
            f"the recipe needs a GPU, and PyTorch {torch.__version__} sees none. Nothing was downloaded.\n"
            "On a CPU, run scripts/quickstart.sh. GPU_CHECK=0 skips this check."
        )

    smallest = min(gpus, key=lambda gpu: gpu.total_memory)
    size = f"{smallest.name} has {smallest.total_memory / 1e9:.0f} GB"
    if saves_memory(args):
        print(f"{size}. These are not the published settings, so only the trainers can estimate whether they fit.")
    elif smallest.total_memory < NEEDED_GB * 1e9:
        raise UserError(
            f"the recipe needs about {NEEDED_GB} GB on each GPU, and the {size}. Nothing was downloaded.\n"
            "Add --lora_rank 16 --gradient_checkpointing, or on several GPUs --fsdp; docs/training.md says what fits. "
            "GPU_CHECK=0 skips this check."
        )
    else:
        print(f"{size}, and the recipe needs about {NEEDED_GB} GB.")


if __name__ == "__main__":
    run_main(lambda: main(sys.argv[1:]))
