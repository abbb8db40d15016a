"""Flags that steer the machinery. The hyperparameters of the algorithms stand in sft.py and grpo.py."""

import math
import re
import shlex
from argparse import ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable
from typing import Any

from nanoground.parser import Parser

BOX_FORMATS = ("bbox", "bbox_2d", "pixels")
PARTS = ("vision", "projector", "embeddings", "language")
IMAGE_TRANSFORMS = ("crop", "flip", "colour")
# An on/off flag that also has a --no- form, with which a resumed run can turn it off again.
SWITCH: dict[str, Any] = {"action": BooleanOptionalAction, "default": False}


def bounded(kind: type, low: float, high: float = math.inf, *, above: bool = False) -> Callable[[str], Any]:
    """Returns an argparse type for a finite number from `low` to `high`. With `above`, `low` itself is refused."""
    allowed = f"above {low}" if above else f"at least {low}"
    if high < math.inf:
        allowed += f" and at most {high}"

    def number(text: str) -> Any:
        value = kind(text)
        high_enough = value > low if above else value >= low
        if not (math.isfinite(value) and high_enough and value <= high):
            raise ArgumentTypeError(f"must be {allowed}, not {text}")
        return value

    return number


COUNT = bounded(int, 1)
NATURAL = bounded(int, 0)
POSITIVE = bounded(float, 0, above=True)
NON_NEGATIVE = bounded(float, 0)
SHARE = bounded(float, 0, 1)
POSITIVE_SHARE = bounded(float, 0, 1, above=True)
ADAM_BETA = bounded(float, 0, 0.999999)


def shell_words(text: str) -> str:
    """Checks, as an argparse type, that a shell could split the text into words."""
    shlex.split(text)  # argparse reports the ValueError of an open quote
    return text


def devices(text: str) -> str:
    """Checks, as an argparse type, that the text is "cpu" or a value for CUDA_VISIBLE_DEVICES."""
    gpu = r"([0-9]+|(GPU|MIG)-[\w/-]+)"
    if not re.fullmatch(rf"cpu|{gpu}(,{gpu})*", text):
        raise ArgumentTypeError(f"must be cpu, or GPUs as in CUDA_VISIBLE_DEVICES, such as 7; not {text!r}")
    return text


# fmt: off
def add_model_flags(parser: Parser) -> None:
    """Adds the flags that say how a model sees photos, how it writes boxes, and how it is run."""
    add, more = parser.group("the model (unset: as the checkpoint was trained)")
    add("--tile_size", type=NATURAL, metavar="PIXELS", help="show detection photos in squares of this side; 0: whole")
    add("--max_image_tokens", type=NATURAL, help="larger images are scaled down; 0: only to the processor's limit")
    more("--min_image_tokens", type=COUNT, help="smaller images are scaled up")
    more("--image_splitting", action=BooleanOptionalAction, help="cut large images into tiles (default: one tile)")
    more("--box_format", choices=BOX_FORMATS, help="bbox: 0-1 (default); bbox_2d: 0-1000; pixels: of the resized image")
    more("--box_decimals", type=bounded(int, 1, 8), help="digits after the point in the bbox format (default 4)")
    more("--system_prompt", help="opens every row that has no system message of its own")
    more("--native_prompt", action=BooleanOptionalAction,
         help="reword our questions into the prompt and box format that the model's makers taught it")
    parser.refuse(lambda a: (a.min_image_tokens or 0) > (a.max_image_tokens or math.inf),
                  "--min_image_tokens is above --max_image_tokens")
    parser.refuse(lambda a: a.box_decimals and a.box_format not in (None, "bbox"),
                  "--box_decimals is for --box_format bbox; the other formats hold whole numbers")

    _, more = parser.group("compute")
    more("--precision", choices=("auto", "fp32", "bf16", "fp16"), default="auto",
         help="of the arithmetic; trained weights stay fp32. auto: bf16 on a GPU that has it, else fp16; fp32 on a CPU")
    more("--max_tokens_per_batch", type=COUNT,
         help="tokens in a micro-batch; changes only memory and speed. Unset: 2,048, or as many as fit a trainer")
    more("--max_prompt_length", type=COUNT, default=8192, help="longer prompts are dropped and counted, never cut")
    more("--logprob_path", choices=("tree", "plain"), default="tree", help="the token tree, or padded rows")
    more("--dataloader_num_workers", type=NATURAL, help="processes that prepare images (default: 4 on a GPU, else 1)")


def add_rollout_flags(parser: Parser, engines: tuple[str, ...] = ("vllm", "transformers")) -> None:
    """Adds the flags that choose and size the engine that generates completions."""
    add, more = parser.group("rollout engine")
    add("--rollout", choices=("auto", *engines), default="auto", metavar="ENGINE",
        help=f"{', '.join(engines)}; or auto, which takes vLLM where it can run")
    more("--rollout_batch_size", type=COUNT, default=256, help="sequences that one process decodes at a time")
    more("--max_logprob_gap", type=POSITIVE, default=0.1,
         help="mean |trainer - engine| log-prob above which the first step stops the run, and later steps warn")
    more("--vllm_gpu_memory_utilization", type=POSITIVE_SHARE, default=0.25, help="vLLM's share of each GPU")
    if "vllm-server" in engines:  # in a trainer
        more("--vllm_sleep", **SWITCH, help="free vLLM's GPU memory during the training pass")
        more("--vllm_server_base_url", default="http://127.0.0.1:8000", help="where scripts/vllm_serve.sh listens")
        more("--vllm_server_timeout", type=POSITIVE, default=600, help="seconds to wait for its start or its answer")
        more("--vllm_server_retries", type=NATURAL, default=3, help="further tries of a request that failed")
        parser.refuse(lambda a: a.vllm_sleep and a.rollout not in ("auto", "vllm"), "--vllm_sleep needs --rollout vllm")
    else:
        parser.set_defaults(vllm_sleep=False)


def add_training_machinery(parser: Parser) -> None:
    """Adds the flags that both trainers share, and that are not hyperparameters of the algorithm."""
    add, more = parser.group("augmentation")
    add("--image_transforms", nargs="+", choices=IMAGE_TRANSFORMS, default=[], metavar="KIND",
        type=lambda kind: kind.replace("color", "colour"),
        help="crop, flip, colour: drawn anew at each step, where they keep a row true")
    more("--image_transforms_strength", type=SHARE, default=0.5,
         help="from 0 to 1. At 1 a crop cuts up to 70%% of each side, and colours change by up to 60%%")
    parser.refuse(lambda a: a.image_transforms_strength != 0.5 and not a.image_transforms,
                  "--image_transforms_strength needs --image_transforms")

    add_model_flags(parser)
    add_rollout_flags(parser, ("vllm", "vllm-server", "transformers"))

    add, more = parser.group("what is trained, and where it lives")
    add("--lora_rank", type=NATURAL, default=0, help="train LoRA adapters on the language model's linear layers")
    more("--lora_alpha", type=POSITIVE, help="the adapters' scale is alpha / rank (default: twice the rank)")
    more("--lora_vision", action="store_true", help="adapters on the vision tower and the projector too")
    more("--load_in_4bit", action="store_true", help="QLoRA: hold the frozen language model in NF4")
    more("--freeze", nargs="+", choices=PARTS, default=[], help="parts that do not train")
    add("--gradient_checkpointing", **SWITCH, help="recompute to save memory")
    more("--compile", **SWITCH, help="torch.compile the layers; the first steps take minutes")
    more("--fsdp", **SWITCH, help="shard weights, gradients and optimizer over the processes (FSDP2)")
    more("--fsdp_offload", **SWITCH, help="with --fsdp: keep those, and the reference, in CPU memory")
    parser.refuse(lambda a: a.fsdp_offload and not a.fsdp, "--fsdp_offload needs --fsdp")

    add, more = parser.group("checkpoints, evaluation and logs")
    add("--resume", action="store_true", help="continue from the newest complete checkpoint, or start if there is none")
    more("--save_steps", type=NATURAL, default=4000, help="steps between checkpoints; 0 is never")
    more("--save_minutes", type=NON_NEGATIVE,
         help="also save once the last save is this old; 0 is never. Unset: 15, or never with --save_steps 0")
    more("--save_total_limit", type=COUNT, default=3, help="newest checkpoints kept; the best by evaluation stays too")
    more("--max_skipped_steps", type=COUNT, default=10, help="non-finite gradients in a row that stop the run")
    more("--skip_image_check", **SWITCH, help="do not open the photos before training")
    add("--wandb_project", help="also log to this Weights & Biases project")
    add("--eval_data", nargs="+", default=[], metavar="FILE", help="rows to score; the first file chooses best/")
    add("--eval_steps", type=COUNT, help="steps between evaluations. Unset: 1,000, or a tenth of a shorter run")
    more("--eval_on_start", action=BooleanOptionalAction, default=True, help="step 0 may then be the best")
    more("--include_trained", **SWITCH, help="also score the --eval_data rows whose photos the model trains on")
    more("--metric_for_best_model", help="a metric of the first file, such as click. Unset: iou_f1, or else reward")
    more("--eval_mode", choices=("sync", "sidecar", "reserved"), default="sync",
         help="sync: training pauses. sidecar: a SLURM job each time, or off a cluster a local process. "
              "reserved: one lasting worker on a device that does not train")
    more("--eval_overlap", choices=("skip", "queue"), default="skip",
         help="when one is due and the one before still runs; the last step's always waits its turn")
    more("--eval_max_failures", type=COUNT, default=3, help="failures in a row that turn background evaluation off")
    more("--eval_timeout", type=POSITIVE, default=14400, help="seconds until one has failed, SLURM's queue included")
    more("--eval_sbatch_args", type=shell_words, metavar="ARGS",
         help="for the sidecar's sbatch, joined with =: --eval_sbatch_args='--partition=short --mem=64G'")
    more("--eval_devices", type=devices, metavar="IDS",
         help="the local worker's CUDA_VISIBLE_DEVICES, or cpu (default: the first GPU that does not train)")
    parser.refuse(lambda a: not a.eval_data and (a.metric_for_best_model or a.eval_mode != "sync"),
                  "each of --metric_for_best_model and --eval_mode needs --eval_data")
    parser.refuse(lambda a: a.eval_mode == "sync" and (a.eval_overlap == "queue" or a.eval_devices),
                  "each of --eval_overlap and --eval_devices needs --eval_mode sidecar or reserved")
    parser.refuse(lambda a: a.eval_sbatch_args is not None and (a.eval_mode != "sidecar" or a.eval_devices),
                  "--eval_sbatch_args is for --eval_mode sidecar, without --eval_devices")
# fmt: on
