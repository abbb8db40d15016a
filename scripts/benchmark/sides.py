"""One side's turn in the benchmark, in a process of its own."""

import json
import os
import sys
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

import grpo
import sft
from nanoground.data.rows import read_rows
from nanoground.model import attention, tree
from nanoground.model.distributed import World
from nanoground.model.policy import Policy, load_policy
from nanoground.model.saving import save_model
from nanoground.rollout.vllm_engine import engine_options
from nanoground.training.metrics import METRICS, peak_memory, read_metrics

PROMPT_LENGTH, LENGTH, BETA, LEARNING_RATE = 1280, 36, 0.01, 1e-6
ON_GPU = torch.cuda.is_available()


@dataclass
class Work:
    model: str
    data: str
    batch: int  # prompts a step
    generations: int  # 0 for SFT
    steps: int
    vllm: bool
    budget: int = 0  # our tokens in a micro-batch, if not the default
    micro_batch: int = 0  # TRL's rows in one
    profile: str = ""  # a file for the profile of one more step


def checksum(completions: list[Any], **_: Any) -> list[float]:
    """A reward that costs nothing, and has a spread in every group, so that no work is skipped."""
    return [zlib.crc32(str(completion).encode()) / 2**32 for completion in completions]


def export(work: Work, _: Path) -> dict[str, Any]:
    """Save the model beside the rows. All sides load that one folder, which holds the image settings too."""
    folder = Path(work.data).with_name("model")
    args = sft.build_parser().parse_args([f"--model={work.model}", "--precision=fp32", "--data=", "--output_dir="])
    save_model(load_policy(args, World()), folder)
    return {"folder": str(folder)}


def _count_first_step(counts: dict[str, float], folder: Path) -> None:
    """During the warm-up step, count the FLOPs of the training pass's linear layers, and what it saves for backward."""
    real = Policy.run

    def run(policy: Any, model: Any, batch: Any) -> Any:
        if (folder / METRICS).stat().st_size or (model is policy.model and not torch.is_grad_enabled()):
            return real(policy, model, batch)
        saved: dict[int, int] = {}

        def multiply(layer: Any, inputs: Any) -> None:
            counts["flops"] += 2 * inputs[0].numel() * layer.out_features * (3 if torch.is_grad_enabled() else 1)

        def keep(tensor: torch.Tensor) -> torch.Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with ExitStack() as hooks, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            for layer in (module for module in model.modules() if isinstance(module, torch.nn.Linear)):
                hooks.enter_context(layer.register_forward_pre_hook(multiply))
            scores = real(policy, model, batch)
        weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
        activations = sum(size for pointer, size in saved.items() if pointer not in weights)
        counts["activation_bytes"] = max(counts["activation_bytes"], activations)
        return scores

    Policy.run = run  # type: ignore[assignment]


def _train(work: Work, folder: Path, *more: Any) -> list[dict[str, Any]]:
    flags: list[Any] = ["--model", work.model, "--data", work.data, "--output_dir", folder / "run", "--save_steps", 0]
    flags += ["--max_steps", work.steps, "--learning_rate", LEARNING_RATE]
    if work.generations:
        flags += ["--prompts_per_step", work.batch, "--num_generations", work.generations, "--beta", BETA]
        flags += ["--max_completion_length", LENGTH, "--no-mask_truncated_completions"]
        flags += ["--reward", f"{__file__}::checksum", "--rollout", "vllm" if work.vllm else "transformers"]
        flags += ["--max_prompt_length", PROMPT_LENGTH]
    else:
        flags += ["--batch_size", work.batch]
    if work.budget:
        flags += ["--max_tokens_per_batch", work.budget]
    (grpo if work.generations else sft).main([str(flag) for flag in (*flags, *more)])
    return list(read_metrics(folder / "run" / METRICS))


def ours(work: Work, folder: Path) -> dict[str, Any]:
    counts = {"flops": 0.0, "activation_bytes": 0.0}
    _count_first_step(counts, folder / "run")
    with _profiling(work) if work.profile else ExitStack():
        lines = _train(work, folder, "--max_steps", work.steps + bool(work.profile))[1 : work.steps]
    times = {key: [line[key] for line in lines] for key in lines[0] if key.startswith("time/")}
    length = lines[-1].get("completions/mean_length") or lines[-1]["tokens"] / work.batch
    return times | counts | {"peak_gb": lines[-1]["memory/peak_gb"], "length": length}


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


class OperatorCalls(TorchDispatchMode):
    """Counts the calls that reach torch's dispatcher, views included, by name."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls[function.overloadpacket.__name__] += 1
        return function(*args, **kwargs or {})


def calls(work: Work, folder: Path) -> dict[str, Any]:
    """The operator calls of one step's micro-batch loop, in bf16 and with the shapes that a GPU is given."""
    for table in (tree.BLOCK, attention.PAIRS_PER_CALL):
        table["cpu"] = table["cuda"]
    counter, real, batches = OperatorCalls(), Policy.micro_batches, []

    def counted(*values: Any) -> Iterator[Any]:
        training = torch.is_grad_enabled()  # not the first step's check of the engine
        with counter if training else ExitStack():
            for batch in real(*values):
                batches.append(training)
                yield batch

    Policy.micro_batches = counted  # type: ignore[assignment]
    (line,) = _train(work, folder, "--precision", "bf16")
    return {
        "calls": counter.calls.total(),
        "products": sum(counter.calls[name] for name in ("mm", "addmm", "bmm", "baddbmm")),
        "micro_batches": sum(batches),
        "kl": line["kl"],
    }


def trl(work: Work, folder: Path) -> dict[str, Any]:
    import datasets
    import transformers
    from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

    device, ends, peaks = torch.device("cuda" if ON_GPU else "cpu"), [], []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if ON_GPU:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())
            peaks.append(peak_memory(device) / 1e9)

    records = []
    for row in read_rows(work.data):
        record = {"images": row.images, "prompt": [{"role": "user", "content": row.prompt[0]["content"][-1]["text"]}]}
        records.append(
            record if work.generations else record | {"completion": [{"role": "assistant", "content": row.solution}]}
        )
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
            _give_vllm(engine_options(not ON_GPU))
            settings |= {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": PROMPT_LENGTH + LENGTH}
            settings |= {"vllm_importance_sampling_mode": "token_truncate", "vllm_gpu_memory_utilization": 0.25}
        config = GRPOConfig(
            **settings,
            num_generations=work.generations,
            max_completion_length=LENGTH,
            beta=BETA,
            use_bias_correction_kl=False,
        )
        trainer = GRPOTrainer(work.model, checksum, config, data, callbacks=[Clock()])
    else:
        trainer = SFTTrainer(
            work.model, SFTConfig(**settings, max_length=None), train_dataset=data, callbacks=[Clock()]
        )
    trainer.train()
    log = trainer.state.log_history[-2]
    length = log.get("completions/mean_length") or len(trainer.processing_class.tokenizer.encode(row.solution)) + 1
    return {"time/step": [b - a for a, b in zip(ends, ends[1:])], "peak_gb": peaks[-1], "length": length}


def _give_vllm(options: dict[str, Any]) -> None:
    """TRL has no way to pass what vLLM's CPU build needs, so lend it our engine's options, and fp32."""
    if options:
        import vllm

        real = vllm.LLM.__init__
        vllm.LLM.__init__ = lambda llm, *args, **given: real(llm, *args, **given | options | {"dtype": "float32"})
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")


if __name__ == "__main__":
    side, work, folder = sys.argv[1], Work(**json.loads(sys.argv[2])), Path(sys.argv[3])
    result = {"export": export, "ours": ours, "calls": calls, "trl": trl}[side](work, folder)
    (folder / "result.json").write_text(json.dumps(result))
