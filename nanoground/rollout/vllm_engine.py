"""Rollouts from vLLM inside the training process: one engine on each process's own device."""

import atexit
import hashlib
import json
import logging
import math
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from nanoground.model.policy import Policy
from nanoground.model.samples import LOOP, Prompt, Sample, Sampling
from nanoground.model.saving import save_config, stock_weights
from nanoground.model.settings import FILE as SETTINGS_FILE
from nanoground.parser import Args
from nanoground.reading import read_json
from nanoground.rollout.engine import Engine, check_prompt
from nanoground.writing import cache_folder

WORKING_MEMORY = 2e9  # bytes of vLLM's share, for its activations and CUDA graphs
COMPLETION_ROOM = 4096  # vLLM's room for a completion is a multiple of so many tokens
ADDED_BY_LOADING = ("is_local", "local_files_only", "model_specific_special_tokens")  # to a tokenizer's config


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Returns False for vLLM's warning that a tied head or a rotary table got no weights: they have none to load."""
    return not re.match(r"(ParallelLMHead|\w*RotaryEmbedding): ", record.getMessage())


logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").addFilter(_is_worth_logging)


def sampling_parameters(sampling: Sampling, stop_ids: list[int]) -> dict[str, Any]:
    """Returns `sampling` as the arguments of vLLM's SamplingParams, which a vLLM server takes too."""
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
    """Sets the variables that vLLM reads on import, and returns the arguments of `LLM` that the device calls for."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # in this process, so that weights pass as tensors
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if not on_cpu:
        # Both compile with nvcc at their first use, and a machine with pip alone has none.
        os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
        os.environ.setdefault("VLLM_USE_DEEP_GEMM", "0")
        # So does FlashInfer's attention, which vLLM would take on Turing (7) and on B200 (10).
        generation, _ = torch.cuda.get_device_capability()
        return {"attention_backend": "TRITON_ATTN"} if generation in (7, 10) else {}
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "1")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    return {
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["all", "-rotary_embedding"]},  # that kernel is wrong for LFM2
        "block_size": 32,  # a group shares its prompt up to the last whole block; the default here is 128
    }


def architectures(on_cpu: bool) -> Any:
    """Returns the names of the model classes that the installed vLLM can run."""
    engine_options(on_cpu)  # the variables must be set before vLLM's first import
    from vllm import ModelRegistry

    return ModelRegistry.get_supported_archs()


def cache_bytes(policy: Policy, share: float) -> int:
    """Returns the bytes that vLLM's `share` of the GPU leaves for its KV cache, beside its weights and activations.

    vLLM is told this number. If it measured it, it would fail whenever a trainer beside it frees memory, and vLLM 0.36
    would cap all of torch's memory in this process.
    """
    total = torch.cuda.get_device_properties(policy.world.device).total_memory
    weights = policy.model.num_parameters() * policy.dtype.itemsize
    return int(share * total - weights - WORKING_MEMORY)


def _config_folder(policy: Policy) -> Path:
    """Saves the policy's config and processor, without weights, and returns the folder.

    vLLM finds its compiled kernels again by the model's path. So the folder is named by its content, and leaves out
    our own settings, which change from one stage to the next.
    """
    cache = cache_folder() / "vllm"
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        draft = Path(scratch) / "model"
        save_config(policy, draft, policy.dtype)
        (draft / SETTINGS_FILE).unlink()
        content = b"".join(_lasting_content(path) for path in sorted(draft.rglob("*")) if path.is_file())
        folder = cache / hashlib.sha256(content).hexdigest()[:16]
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise an earlier run, or another process, has written the same
                raise
    return folder


def _lasting_content(path: Path) -> bytes:
    """Returns the content of a model's file, without what changes merely by saving the model and loading it again."""
    if path.name != "tokenizer_config.json":
        return path.read_bytes()
    lasting = {key: value for key, value in read_json(path).items() if key not in ADDED_BY_LOADING}
    return json.dumps(lasting, sort_keys=True).encode()


def _max_model_len(policy: Policy, max_completion_length: int) -> int:
    """Returns the most tokens that vLLM must allow for a prompt and its completion together.

    vLLM compiles anew for each value of this, and each stage fits its completions' length to its own rows. So that
    length is rounded far up.
    """
    completion_room = COMPLETION_ROOM * math.ceil(max_completion_length / COMPLETION_ROOM)
    context_length = getattr(policy.model.config.get_text_config(), "max_position_embeddings", 2**31)
    return min(context_length, policy.args.max_prompt_length + completion_room)


class VllmEngine(Engine):
    """The engine that samples from vLLM in this process, on the same device as the policy."""

    slow_to_start = True

    def __init__(self, policy: Policy, args: Args, max_completion_length: int):
        super().__init__(policy)
        self.args = args
        self.on_cpu = policy.world.device.type == "cpu"
        if not self.on_cpu and not args.vllm_sleep:
            total = torch.cuda.get_device_properties(policy.world.device).total_memory
            self.held_bytes = args.vllm_gpu_memory_utilization * total
        self.llm = self._start(max_completion_length)
        self.asleep = False
        if args.vllm_sleep:
            atexit.register(self._wake_before_exit)
        self.sleep()  # so that the first step's check of the log-probs covers sleeping and waking too
        self.load_weights(policy)

    def _start(self, max_completion_length: int) -> Any:
        """Starts vLLM on the policy's config and processor, with random weights, and returns its `LLM`.

        The real weights always come by `load_weights`. So the first step's check of the log-probs tests the very path
        that every later step depends on.
        """
        policy = self.policy
        options = engine_options(self.on_cpu)
        if not self.on_cpu:
            options["gpu_memory_utilization"] = self.args.vllm_gpu_memory_utilization
            options["kv_cache_memory_bytes"] = cache_bytes(policy, self.args.vllm_gpu_memory_utilization)
            options["enable_sleep_mode"] = self.args.vllm_sleep
            torch.cuda.empty_cache()  # vLLM measures what is free
        if policy.world.size > 1:
            options["distributed_executor_backend"] = "external_launcher"
        if policy.source.is_multimodal:
            options["limit_mm_per_prompt"] = {"video": 0}
            options["mm_processor_cache_gb"] = 0
            options["mm_device_do_normalize"] = False  # its mean and std are buffers, which the dummy load scrambles
        from vllm import LLM

        # vLLM's CPU build replaces torch.set_num_threads by a stand-in, which would log a warning for every prompt.
        set_num_threads = torch.set_num_threads
        threads = torch.get_num_threads()
        llm = LLM(
            str(_config_folder(policy)),
            load_format="dummy",
            dtype=policy.dtype,
            seed=policy.args.seed,
            max_model_len=_max_model_len(policy, max_completion_length),
            max_num_seqs=self.args.rollout_batch_size,
            enable_prefix_caching=True,
            logprobs_mode="raw_logprobs",
            generation_config="vllm",  # not the checkpoint's own top-k or penalty
            use_tqdm_on_load=sys.stderr.isatty(),  # no bars in a log file
            **options,
        )
        torch.set_num_threads = set_num_threads
        torch.set_num_threads(threads)
        return llm

    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[Sample]:
        """Returns `sampling.n` completions of each prompt, prompt after prompt."""
        if not prompts:
            return []
        self._submit(prompts, sampling)
        outputs = self.llm.wait_for_completion(use_tqdm=False)  # in the order of the requests
        samples = []
        for number, prompt in enumerate(prompts):
            for output in outputs[number :: len(prompts)]:
                check_prompt(prompt, list(output.prompt_token_ids))
                (completion,) = output.outputs
                ids = list(completion.token_ids)
                logprobs = [candidates[token].logprob for token, candidates in zip(ids, completion.logprobs)]
                samples.append(self.sample(prompt, ids, logprobs))
        return samples

    def _submit(self, prompts: list[Prompt], sampling: Sampling) -> None:
        """Sends vLLM a request for each completion: every prompt's first, then every prompt's second, and so on.

        With `n` completions in one request, the others would stand behind the first, and hold up the next prompt while
        they wait for its blocks to be cached.
        """
        from vllm import SamplingParams
        from vllm.sampling_params import RepetitionDetectionParams, RequestOutputKind

        # This preprocesses each prompt's images once. `LLM.generate` would do it for every request.
        rendered_prompts = self.llm.renderer.render_cmpl([_vllm_input(prompt) for prompt in prompts])
        if self.on_cpu:  # the CPU build fails on a seeded request whose prefill comes in chunks
            torch.manual_seed(prompts[0].seed)

        options = sampling_parameters(sampling, self.policy.encoder.stop_ids) | {"n": 1}
        if sampling.end_loops:
            options["repetition_detection"] = RepetitionDetectionParams(**LOOP)
        for member in range(sampling.n):
            for prompt, rendered in zip(prompts, rendered_prompts):
                seed = None if self.on_cpu else prompt.seed + member
                parameters = SamplingParams(**options, seed=seed, output_kind=RequestOutputKind.FINAL_ONLY)
                request_id = str(next(self.llm.request_counter))
                self.llm.llm_engine.add_request(request_id, rendered, parameters)

    def sleep(self) -> None:
        """With --vllm_sleep, frees vLLM's weights and cache on the GPU until the next `load_weights`."""
        if self.args.vllm_sleep and not self.asleep:
            self.llm.sleep(level=2)  # drops the weights too; `load_weights` brings newer ones anyway
            self.asleep = True

    def wake(self, part: str) -> None:
        """Gives a sleeping vLLM back the memory for one part of it: "weights" or "kv_cache"."""
        if self.asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(tags=[part])

    def _wake_before_exit(self) -> None:
        """Wakes vLLM if it sleeps. Otherwise it would free, at exit, the memory that it has already given back."""
        if self.asleep:
            self.llm.wake_up()

    def load_weights(self, policy: Policy) -> None:
        """Wakes vLLM, copies the policy's current weights into it, and clears what it cached with the old ones."""
        self.policy = policy
        self.wake("weights")  # the KV cache wakes last, so that the tensors on their way have room
        # This is a generator, so one tensor at a time is gathered, merged and cast. The cast copies, so that vLLM,
        # which may keep or repack what it is given, never holds the trainer's own memory.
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


def _vllm_input(prompt: Prompt) -> dict[str, Any]:
    """Returns a prompt as vLLM takes it: its pictures, and its tokens with one placeholder for each."""
    vllm_input: dict[str, Any] = {"prompt_token_ids": prompt.unexpanded_ids}
    if prompt.images:
        vllm_input["multi_modal_data"] = {"image": [image.pil for image in prompt.images]}
    return vllm_input


def _repack_tied_head(model: Any) -> None:
    """Renews the packed copy of the output head that vLLM's CPU build multiplies by.

    A reload of the embedding table, to which the head is tied, leaves that copy stale.
    """
    for name, module in model.named_modules(remove_duplicate=False):
        if name.endswith("lm_head") and module.weight.numel():
            module.quant_method.process_weights_after_loading(module)
