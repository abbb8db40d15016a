"""Rollouts from vLLM inside the training process: one engine on each process's own device."""

import atexit
import hashlib
import logging
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from nanoground.model.policy import Policy
from nanoground.model.samples import LOOP, Prompt, Sample, Sampling
from nanoground.model.saving import save_config, stock_weights
from nanoground.parser import Args
from nanoground.rollout.engine import Engine, check_prompt
from nanoground.writing import cache_folder

WORKING_MEMORY = 2e9  # bytes of vLLM's share, for its activations and CUDA graphs

# A tied head and a rotary table have no weights of their own to load.
_reloading = logging.getLogger("vllm.model_executor.model_loader.reload.layerwise")
_reloading.addFilter(lambda record: not re.match(r"(ParallelLMHead|\w*RotaryEmbedding): ", record.getMessage()))


def sampling_parameters(sampling: Sampling, stop_ids: list[int]) -> dict[str, Any]:
    return {
        "n": sampling.n,
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": 0.0,
        "repetition_penalty": sampling.repetition_penalty,
        "repetition_detection": LOOP if sampling.end_loops else None,
        "stop_token_ids": stop_ids,
        "logprobs": 0,  # of the sampled token only
        "detokenize": False,
    }


def engine_options(on_cpu: bool) -> dict[str, Any]:
    """Set vLLM's environment, which it reads on import, and return the arguments that the device calls for."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # in this process, so that weights pass as tensors
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if not on_cpu:
        # Both compile with nvcc at their first use, and a machine with pip alone has none.
        os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
        os.environ.setdefault("VLLM_USE_DEEP_GEMM", "0")
        # So does FlashInfer's attention, which vLLM would take on Turing and on B200.
        return {"attention_backend": "TRITON_ATTN"} if torch.cuda.get_device_capability()[0] in (7, 10) else {}
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "1")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    return {
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["all", "-rotary_embedding"]},  # that kernel is wrong for LFM2
        "block_size": 32,  # a group shares its prompt up to the last whole block; the default here is 128
    }


def architectures(on_cpu: bool) -> Any:
    engine_options(on_cpu)
    from vllm import ModelRegistry

    return ModelRegistry.get_supported_archs()


def cache_bytes(policy: Policy, share: float) -> int:
    """What vLLM's share of the GPU leaves for keys and values. Left to measure that, it would fail whenever a trainer
    beside it frees memory; and 0.36 would cap all of torch's memory in this process."""
    total = torch.cuda.get_device_properties(policy.world.device).total_memory
    return int(share * total - policy.model.num_parameters() * policy.dtype.itemsize - WORKING_MEMORY)


def _config_folder(policy: Policy) -> Path:
    """The policy's config and processor, in a folder named by their content: the path keys vLLM's compile cache."""
    cache = cache_folder() / "vllm"
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        draft = Path(scratch) / "model"
        save_config(policy, draft, policy.dtype)
        content = b"".join(path.read_bytes() for path in sorted(draft.rglob("*")) if path.is_file())
        folder = cache / hashlib.sha256(content).hexdigest()[:16]
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # else an earlier run, or another process, has written the same
                raise
    return folder


class VllmEngine(Engine):
    slow_to_start = True

    def __init__(self, policy: Policy, args: Args, max_completion_length: int):
        super().__init__(policy)
        self.args, world = args, policy.world
        self.on_cpu = world.device.type == "cpu"
        options = engine_options(self.on_cpu)
        if not self.on_cpu:
            options |= {
                "gpu_memory_utilization": args.vllm_gpu_memory_utilization,
                "kv_cache_memory_bytes": cache_bytes(policy, args.vllm_gpu_memory_utilization),
                "enable_sleep_mode": args.vllm_sleep,
            }
            torch.cuda.empty_cache()  # vLLM measures what is free
            if not args.vllm_sleep:
                total = torch.cuda.get_device_properties(world.device).total_memory
                self.held_bytes = args.vllm_gpu_memory_utilization * total
        if world.size > 1:
            options["distributed_executor_backend"] = "external_launcher"
        if policy.source.is_multimodal:
            options |= {"limit_mm_per_prompt": {"video": 0}, "mm_processor_cache_gb": 0}
            options["mm_device_do_normalize"] = False  # its mean and std are buffers, which the dummy load scrambles
        from vllm import LLM

        # The engine reads only the policy's config and processor. Its weights always come by `load_weights`, so the
        # path that every step depends on is the one that the first step's log-prob check tests.
        longest = getattr(policy.model.config.get_text_config(), "max_position_embeddings", 2**31)
        set_threads, threads = torch.set_num_threads, torch.get_num_threads()  # its CPU build replaces the function
        self.llm = LLM(
            str(_config_folder(policy)),
            load_format="dummy",
            dtype=policy.dtype,
            seed=policy.args.seed,
            max_model_len=min(longest, policy.args.max_prompt_length + max_completion_length),
            max_num_seqs=args.rollout_batch_size,
            enable_prefix_caching=True,
            logprobs_mode="raw_logprobs",
            generation_config="vllm",  # not the checkpoint's own top-k or penalty
            **options,
        )
        torch.set_num_threads = set_threads  # its stand-in would log a warning for every prompt
        set_threads(threads)
        self.asleep = False
        if args.vllm_sleep:  # asleep, it would free at exit what it has already given back
            atexit.register(lambda: self.asleep and self.llm.wake_up())
        self.sleep()  # so that the first step's check covers sleeping and waking too
        self.load_weights(policy)

    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[Sample]:
        if not prompts:
            return []
        from vllm import SamplingParams
        from vllm.sampling_params import RepetitionDetectionParams, RequestOutputKind

        inputs: list[dict[str, Any]] = [{"prompt_token_ids": prompt.unexpanded_ids} for prompt in prompts]
        for given, prompt in zip(inputs, prompts):
            if prompt.images:
                given["multi_modal_data"] = {"image": [image.pil for image in prompt.images]}
        rendered = self.llm.renderer.render_cmpl(inputs)  # once for a group; `generate` would for every request
        if self.on_cpu:  # its CPU build fails on a seeded request whose prefill comes in chunks
            torch.manual_seed(prompts[0].seed)

        # A request for each completion, and every group's first ahead of all the others. With `n` the siblings
        # stand behind their first, and hold up the next group while they wait for its blocks to be cached.
        shared = sampling_parameters(sampling, self.policy.encoder.stop_ids) | {"n": 1}
        if sampling.end_loops:
            shared["repetition_detection"] = RepetitionDetectionParams(**LOOP)
        for i in range(sampling.n):
            for prompt, request in zip(prompts, rendered):
                seed = None if self.on_cpu else prompt.seed + i
                parameters = SamplingParams(**shared, seed=seed, output_kind=RequestOutputKind.FINAL_ONLY)
                self.llm.llm_engine.add_request(str(next(self.llm.request_counter)), request, parameters)
        outputs = self.llm.wait_for_completion(use_tqdm=False)  # in the order of the requests

        samples = []
        for number, prompt in enumerate(prompts):
            for output in outputs[number :: len(prompts)]:
                check_prompt(prompt, list(output.prompt_token_ids))
                (completion,) = output.outputs
                logprobs = [top[token].logprob for token, top in zip(completion.token_ids, completion.logprobs)]
                samples.append(self.sample(prompt, list(completion.token_ids), logprobs))
        return samples

    def sleep(self) -> None:
        if self.args.vllm_sleep and not self.asleep:
            self.llm.sleep(level=2)  # drops the weights too; `load_weights` brings newer ones anyway
            self.asleep = True

    def wake(self, part: str) -> None:
        """The weights wake first and the KV cache last, so that the tensors being loaded have room."""
        if self.asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(tags=[part])

    def load_weights(self, policy: Policy) -> None:
        self.policy = policy
        self.wake("weights")
        # A generator: one tensor at a time is gathered, merged and cast. The cast copies, so that vLLM, which may
        # keep or repack what it is given, never holds the trainer's own memory.
        weights = ((name, weight.to(self.policy.dtype, copy=True)) for name, weight in stock_weights(self.policy))
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        if self.on_cpu:
            self.llm.apply_model(_repack_tied_head)
        self.wake("kv_cache")
        self.asleep = False
        # Both caches hold the old weights' work: keys and values of prompts, and the features of images.
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM refused to reset its prefix cache")
        self.llm.llm_engine.reset_encoder_cache()


def _repack_tied_head(model: Any) -> None:
    """The CPU build multiplies by a packed copy of the head, which a reload of the tied embedding leaves stale."""
    for name, module in model.named_modules(remove_duplicate=False):
        if name.endswith("lm_head") and module.weight.numel():
            module.quant_method.process_weights_after_loading(module)
