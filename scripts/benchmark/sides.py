"""Takes one side's turn in the benchmark. processes.py starts this file anew for each turn.

python -m scripts.benchmark.sides {export,ours,label,vote,trl} WORK_AS_JSON FOLDER      writes FOLDER/result.json
"""

import json
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch.optim.optimizer import register_optimizer_step_post_hook

import grpo
import sft
from nanoground.data.rows import Row, batched, read_rows
from nanoground.model.distributed import World
from nanoground.model.logprobs import stock_batch
from nanoground.model.policy import Policy, load_policy
from nanoground.model.samples import Prompt, Sampling
from nanoground.model.saving import save_model
from nanoground.parser import Args
from nanoground.rollout.engine import Engine
from nanoground.rollout.transformers_engine import TransformersEngine
from nanoground.rollout.vllm_engine import VllmEngine, engine_options
from nanoground.training.metrics import METRICS, peak_memory, read_metrics
from scripts.benchmark.box_model import make_box_model

PROMPT_LENGTH = 1280
BETA = 0.01
LEARNING_RATE = 1e-6
WARM_UP_TOKENS = 64
OUR_VOTE = "our samples"
ON_GPU = torch.cuda.is_available()

# Takes a prompt and the most tokens to sample. Returns the sampled ids; of several samples, the longest one's.
Decoder = Callable[[Prompt, int], list[int]]


@dataclass
class Work:
    """What a side is asked to time."""

    model: str
    data: str
    batch: int  # prompts a step
    generations: int  # completions of a prompt; 0 is SFT
    steps: int
    vllm: bool
    length: int = 36  # the most tokens of a completion
    micro_batch: int = 0  # sequences in one of TRL's micro-batches
    profile: str = ""  # a file for the profile of one more step

    @property
    def sequences_per_step(self) -> int:
        """The rows of an SFT step, or the completions of a GRPO step."""
        return self.batch * max(1, self.generations)


def checksum(completions: list[Any], **_: Any) -> list[float]:
    """Returns a hash of each completion as its reward. It varies within every group, so that no work is skipped."""
    return [zlib.crc32(str(completion).encode()) / 2**32 for completion in completions]


def export(work: Work, scratch: Path) -> dict[str, Any]:
    """Saves the model beside the rows, and returns that "folder". All sides load it, with its image settings."""
    model: str | Path = work.model
    if work.model.startswith("boxes:"):
        model = make_box_model(scratch, decimals=int(work.model.removeprefix("boxes:")))
    args = sft.build_parser().parse_args([f"--model={model}", "--precision=fp32", "--data=", "--output_dir="])
    folder = Path(work.data).with_name("model")
    save_model(load_policy(args, World()), folder)
    return {"folder": str(folder)}


# ---- Our trainers


def trainer_flags(work: Work, output_dir: Path) -> list[str]:
    """Returns the command line with which sft.py or grpo.py does this work."""
    steps = work.steps + 1 if work.profile else work.steps
    flags: list[Any] = ["--model", work.model, "--data", work.data, "--output_dir", output_dir, "--save_steps", 0]
    flags += ["--max_steps", steps, "--learning_rate", LEARNING_RATE]
    if work.generations:
        flags += ["--prompts_per_step", work.batch, "--num_generations", work.generations, "--beta", BETA]
        flags += ["--max_completion_length", work.length, "--no-mask_truncated_completions"]
        flags += ["--reward", f"{__file__}::checksum", "--rollout", "vllm" if work.vllm else "transformers"]
        flags += ["--max_prompt_length", PROMPT_LENGTH]
    else:
        flags += ["--batch_size", work.batch]
    return [str(flag) for flag in flags]


def ours(work: Work, folder: Path) -> dict[str, Any]:
    """Runs sft.py or grpo.py, and returns the timed steps' seconds by phase, the peak memory and an answer's length."""
    trainer = grpo if work.generations else sft
    with _profiling(work) if work.profile else nullcontext():
        trainer.main(trainer_flags(work, folder / "run"))
    all_steps = list(read_metrics(folder / "run" / METRICS))
    timed_steps = all_steps[1 : work.steps]  # without the warm-up, and without the profiled step
    times = {key: [step[key] for step in timed_steps] for key in timed_steps[0] if key.startswith("time/")}
    last_step = timed_steps[-1]
    length = last_step.get("completions/mean_length") or last_step["tokens"] / work.batch
    return times | {"peak_gb": last_step["memory/peak_gb"], "length": length}


@contextmanager
def _profiling(work: Work) -> Iterator[None]:
    """Profiles the step after the timed ones, from one optimizer update to the next, into the file `work.profile`."""
    profiler = torch.profiler.profile()
    updates = 0

    def after_update(*_: Any) -> None:
        nonlocal updates
        updates += 1
        if updates == work.steps:
            profiler.start()
        elif updates > work.steps:
            profiler.stop()

    with register_optimizer_step_post_hook(after_update):
        yield
    key = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
    Path(work.profile).write_text(profiler.key_averages().table(sort_by=key, row_limit=40))


# ---- Decoding


def load_for_decoding(work: Work) -> tuple[Policy, Args, list[Any]]:
    """Loads the model for inference, and returns it with its flags and the rows' prompts, each with its own seed."""
    flags = [f"--model={work.model}", f"--max_completion_length={work.length}", f"--max_prompt_length={PROMPT_LENGTH}"]
    args = grpo.build_parser().parse_args([*flags, "--data=", "--output_dir="])
    policy = load_policy(args, World())
    prompts: list[Any] = policy.encoder.encode_all(read_rows(work.data))
    return policy, args, [replace(prompt, seed=seed) for seed, prompt in enumerate(prompts)]


def engine_decoder(engine: Engine, samples: int = 1, temperature: float = 1.0) -> Decoder:
    """Returns a decoder that asks one of our engines, as evaluate.py and predict.py do."""

    def decode(prompt: Prompt, length: int) -> list[int]:
        sampling = Sampling(length, samples, temperature, inference=True)
        return max((sample.ids for sample in engine.generate([prompt], sampling)), key=len)

    return decode


def load_stock_model(policy: Policy, work: Work) -> Any:
    """Returns a copy of the policy's model as transformers loads it, with none of our changes."""
    return hf.AutoModelForImageTextToText.from_pretrained(work.model, dtype=policy.dtype).to(policy.world.device)


def stock_decoder(stock: Any, policy: Policy, samples: int = 1) -> Decoder:
    """Returns a decoder that samples with a stock model's `generate`. The `policy` only lays out its inputs."""

    def decode(prompt: Prompt, length: int) -> list[int]:
        inputs = stock_batch(policy.family, [prompt], [[]], stock.device)
        options = {"do_sample": True, "top_k": 0, "num_return_sequences": samples}
        return stock.generate(**inputs, **options, max_new_tokens=length)[0, len(prompt.ids) :].tolist()

    return decode


def timed(decode: Decoder, prompt: Prompt, length: int) -> tuple[float, list[int]]:
    """Decodes up to `length` tokens, and returns the seconds that it took and the token ids."""
    began = time.perf_counter()
    ids = decode(prompt, length)
    return time.perf_counter() - began, ids


def label(work: Work, _: Path) -> dict[str, Any]:
    """Times each decoder, and returns for each round its seconds to the "first" token and for "each" further one.

    A round has two new photos: one is answered with a single token, and the other in full. The first round is warm-up.
    All decoders sample: a greedy model that never saw real boxes repeats its numbers, which could then be guessed too.
    """
    policy, args, prompts = load_for_decoding(work)
    decoders = {
        "ours": engine_decoder(TransformersEngine(policy, args)),
        "stock generate": stock_decoder(load_stock_model(policy, work), policy),
    }
    if work.vllm:
        decoders["vLLM"] = engine_decoder(VllmEngine(policy, args, work.length))

    timings: dict[str, list[dict]] = {name: [] for name in decoders}
    for first_prompt, second_prompt in batched(prompts, 2):
        for name, decode in decoders.items():
            first_seconds, _ids = timed(decode, first_prompt, 1)
            answer_seconds, ids = timed(decode, second_prompt, work.length)
            token_seconds = (answer_seconds - first_seconds) / max(1, len(ids) - 1)
            text = policy.encoder.tokenizer.decode(ids)
            timings[name].append({"first": first_seconds, "each": token_seconds, "text": text})
    return {name: rounds[1:] for name, rounds in timings.items()}


def vote(work: Work, _: Path) -> dict[str, Any]:
    """Times a vote's samples beside other ways to answer, and returns each round's "seconds" and "tokens" for each.

    A round is the whole answer to one new photo. Before the first, each of our engines answers one photo with up to two
    boxes, from which its drafter learns the form, and stock `generate` writes two tokens.
    """
    policy, args, (warm_up_prompt, *prompts) = load_for_decoding(work)
    stock = load_stock_model(policy, work)
    decoders = {
        OUR_VOTE: engine_decoder(TransformersEngine(policy, args), work.generations),
        "our greedy answer": engine_decoder(TransformersEngine(policy, args), temperature=0),
        "one sample of ours": engine_decoder(TransformersEngine(policy, args)),
    }
    for decode in decoders.values():
        decode(warm_up_prompt, min(work.length, WARM_UP_TOKENS))
    stock_decoder(stock, policy)(warm_up_prompt, 2)
    decoders["stock generate's samples"] = stock_decoder(stock, policy, work.generations)

    timings: dict[str, list[dict]] = {name: [] for name in decoders}
    for prompt in prompts:
        for name, decode in decoders.items():
            seconds, ids = timed(decode, prompt, work.length)
            timings[name].append({"seconds": seconds, "tokens": len(ids)})
    return timings


# ---- TRL's trainers


def trl_dataset(rows: list[Row], with_answers: bool) -> Any:
    """Returns the rows as a `datasets.Dataset` in TRL's conversational format."""
    import datasets

    records = []
    for row in rows:
        question = row.prompt[0]["content"][-1]["text"]
        record = {"images": row.images, "prompt": [{"role": "user", "content": question}]}
        if with_answers:
            record["completion"] = [{"role": "assistant", "content": row.solution}]
        records.append(record)
    return datasets.Dataset.from_list(records).cast_column("images", datasets.List(datasets.Image()))


def trl_trainer(work: Work, dataset: Any, output_dir: Path, callback: Any) -> Any:
    """Returns TRL's SFT or GRPO trainer for this work, with the same objective as ours and its fastest settings."""
    from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

    settings = {
        "output_dir": str(output_dir),
        "model_init_kwargs": {"dtype": "float32"},
        "use_cpu": not ON_GPU,
        "bf16": ON_GPU,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "learning_rate": LEARNING_RATE,
        "max_steps": work.steps,
        "per_device_train_batch_size": work.micro_batch,
        "gradient_accumulation_steps": work.sequences_per_step // work.micro_batch,
        "save_strategy": "no",
        "logging_steps": 1,
        "report_to": "none",
    }
    if not work.generations:
        return SFTTrainer(
            work.model, SFTConfig(**settings, max_length=None), train_dataset=dataset, callbacks=[callback]
        )

    if work.vllm:
        engine_options(on_cpu=False)  # only for the environment variables that it sets
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        settings |= {
            "use_vllm": True,
            "vllm_mode": "colocate",
            "vllm_gpu_memory_utilization": 0.25,
            "vllm_importance_sampling_mode": "token_truncate",
            "vllm_max_model_length": PROMPT_LENGTH + work.length,
        }
    config = GRPOConfig(
        **settings,
        num_generations=work.generations,
        max_completion_length=work.length,
        beta=BETA,
        use_bias_correction_kl=False,
    )
    return GRPOTrainer(work.model, checksum, config, dataset, callbacks=[callback])


def trl(work: Work, folder: Path) -> dict[str, Any]:
    """Runs TRL's trainer, and returns the timed steps' seconds, the peak memory and an answer's length."""
    device = torch.device("cuda" if ON_GPU else "cpu")
    step_ends = []
    peaks_gb = []

    class Clock(hf.TrainerCallback):
        """Notes the time and the peak memory at the end of each step."""

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if ON_GPU:
                torch.cuda.synchronize()
            step_ends.append(time.perf_counter())
            peaks_gb.append(peak_memory(device) / 1e9)

    rows = list(read_rows(work.data))
    trainer = trl_trainer(work, trl_dataset(rows, with_answers=not work.generations), folder / "run", Clock())
    trainer.train()

    last_step = trainer.state.log_history[-2]  # the last entry sums up the whole run
    length = last_step.get("completions/mean_length")
    if not length:  # SFT scores the row's answer, and the token that ends the turn
        length = len(trainer.processing_class.tokenizer.encode(rows[-1].solution)) + 1
    seconds = [end - start for start, end in pairwise(step_ends)]
    return {"time/step": seconds, "peak_gb": peaks_gb[-1], "length": length}


SIDES = {"export": export, "ours": ours, "label": label, "vote": vote, "trl": trl}


def main(side: str, work_as_json: str, folder: str) -> None:
    result = SIDES[side](Work(**json.loads(work_as_json)), Path(folder))
    Path(folder, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
