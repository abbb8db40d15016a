"""Rollouts from the transformers model itself, for where vLLM cannot run."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from nanoground.data.rows import batched
from nanoground.errors import UserError
from nanoground.flags import Args
from nanoground.model.devices import upload
from nanoground.model.families.base import refusing
from nanoground.model.logprobs import after_layers, embed, sampled_as_text, stock_batch
from nanoground.model.policy import Policy
from nanoground.model.samples import Prompt, Sample, Sampling
from nanoground.model.saving import stock_weights
from nanoground.model.tree import number_features
from nanoground.rollout.engine import Engine


class Sampler:
    """Picks the next tokens of a batch, and remembers them.

    Each sequence's random numbers come from its prompt's seed, so it does not matter what else is in the batch.
    """

    def __init__(self, prompts: list[Prompt], sampling: Sampling, device: torch.device):
        self.sampling, self.step = sampling, 0
        draws = [np.random.default_rng(prompt.seed).random((sampling.n, sampling.max_tokens)) for prompt in prompts]
        self.draws = torch.from_numpy(np.concatenate(draws)).to(device)  # [B, T]
        self.logprobs = torch.zeros(self.draws.shape, device=device)  # [B, T]
        self.start = max(len(prompt.ids) for prompt in prompts)
        history = [p.ids[:1] * (self.start - len(p.ids)) + p.ids + [0] * sampling.max_tokens for p in prompts]
        self.ids = torch.tensor(history, device=device).repeat_interleave(sampling.n, dim=0)  # [B, start + T]
        self.warpers = hf.LogitsProcessorList()
        if sampling.repetition_penalty != 1:
            self.warpers.append(hf.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty))
        if sampling.temperature not in (0, 1):
            self.warpers.append(hf.TemperatureLogitsWarper(sampling.temperature))
        if sampling.top_k:
            self.warpers.append(hf.TopKLogitsWarper(sampling.top_k))
        if sampling.top_p < 1:
            self.warpers.append(hf.TopPLogitsWarper(sampling.top_p))

    def sample(self, logits: Tensor, rows: Tensor) -> Tensor:
        """[R, V] for the R sequences `rows` → [R]."""
        logits = logits.float()
        warped = self.warpers(self.ids[rows, : self.start + self.step], logits) if self.warpers else logits
        if self.sampling.temperature == 0:
            tokens = warped.argmax(-1)
        else:
            cumulative = warped.softmax(-1).cumsum(-1, dtype=torch.float64)
            draw = self.draws[rows, self.step, None] * cumulative[:, -1:]
            tokens = torch.searchsorted(cumulative, draw, right=True)[:, 0].clamp(max=logits.shape[1] - 1)
        self.ids[rows, self.start + self.step] = tokens
        self.logprobs[rows, self.step] = logits.gather(1, tokens[:, None])[:, 0] - logits.logsumexp(-1)
        self.step += 1
        return tokens


class TransformersEngine(Engine):
    needs_pil = False

    def __init__(self, policy: Policy, args: Args):
        super().__init__(policy)
        self.args, self.device = args, policy.world.device
        # A sharded model needs all processes at every token, though they finish at different times: use a whole copy.
        self.model = policy.load_base(policy.dtype).to(self.device) if policy.sharded else policy.model
        self.held_bytes = self.model.get_memory_footprint() if policy.sharded else 0
        self.load_weights(policy)

    def load_weights(self, policy: Policy) -> None:
        self.policy = policy
        if self.model is not self.policy.model:
            for name, weight in stock_weights(self.policy, stored_names=False):
                self.model.get_parameter(name).data.copy_(weight)

    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[Sample]:
        training = self.model.training
        self.model.eval()
        try:
            with torch.no_grad(), self.policy.autocast():
                groups = self._generate(prompts, sampling)
        finally:
            self.model.train(training)
        return [sample for prompt in prompts for sample in groups[prompt]]

    def _generate(self, prompts: list[Prompt], sampling: Sampling) -> dict[Prompt, list[Sample]]:
        known = self.policy.family.on_tree
        size = max(1, self.args.rollout_batch_size // sampling.n) if known else 1
        stop_ids = set(self.policy.encoder.stop_ids)
        groups: dict[Prompt, list[Sample]] = {prompt: [] for prompt in prompts}
        for chunk in batched(sorted(prompts, key=lambda prompt: len(prompt.ids)), size):
            sampler = Sampler(chunk, sampling, self.device)
            (self._decode if known else self._stock_generate)(chunk, sampler)
            for row, (ids, logprobs) in enumerate(
                zip(sampler.ids[:, sampler.start :].tolist(), sampler.logprobs.tolist())
            ):
                ends = (i + 1 for i, token in enumerate(ids) if token in stop_ids or sampling.loops(ids[: i + 1]))
                length = next(ends, len(ids))
                prompt = chunk[row // sampling.n]
                groups[prompt].append(self.sample(prompt, ids[:length], logprobs[:length]))
        return groups

    def _decode(self, prompts: list[Prompt], sampler: Sampler) -> None:
        """Prefill each prompt once, copy its cache to its group, and drop each sequence as it ends."""
        model, family, sampling, width = self.model, self.policy.family, sampler.sampling, sampler.start
        decoder, head = model.get_submodule(family.decoder), model.get_output_embeddings()

        def left_padded(rows: list[Any]) -> np.ndarray:
            pads = [[(0, 0)] * (np.ndim(row) - 1) + [(width - len(p.ids), 0)] for row, p in zip(rows, prompts)]
            return np.stack(list(map(np.pad, rows, pads)), axis=-2)

        images, keys = number_features(prompts)
        vision_output = family.encode_images(model, images) if images else None
        tokens_or_features = left_padded([keys[p] for p in prompts]).ravel()
        hidden = embed(model, family, tokens_or_features, images, vision_output).view(len(prompts), width, -1)
        additions = after_layers(family, tokens_or_features, vision_output)
        mask, positions = (
            torch.from_numpy(left_padded([make(p, len(p.ids) + sampling.max_tokens) for p in prompts])).to(self.device)
            for make in (lambda _, length: np.ones(length, dtype=bool), family.positions)
        )  # [P, width + T], [..., P, width + T]
        cache = hf.DynamicCache(config=decoder.config)
        stop_ids = self.policy.encoder.stop_ids
        rows = torch.arange(len(prompts) * sampling.n, device=self.device)  # the sequences that are still running
        source = rows // sampling.n  # each one's row in the cache
        written: list[list[int]] = [[] for _ in range(len(rows))]  # by each, on the host

        for end in range(width, width + sampling.max_tokens):
            now = positions[..., end - hidden.shape[1] : end]
            with _on_outputs(decoder.layers, additions if end == width else []):
                output = decoder(
                    inputs_embeds=hidden,
                    attention_mask=mask[:, :end],
                    position_ids=now,
                    past_key_values=cache,
                    use_cache=True,
                )
            tokens = sampler.sample(head(output.last_hidden_state[:, -1])[source], rows)
            for ids, token in zip(written, tokens.tolist()):
                ids.append(token)
            running = [i for i, ids in enumerate(written) if ids[-1] not in stop_ids and not sampling.loops(ids)]
            if not running:
                break
            if end == width or len(running) < len(rows):
                going, written = upload(np.array(running), self.device), [written[i] for i in running]
                keep, rows, tokens = source[going], rows[going], tokens[going]
                cache.reorder_cache(keep)
                mask, positions, source = (
                    mask[keep],
                    positions[..., keep, :],
                    torch.arange(len(keep), device=self.device),
                )
            hidden = model.get_input_embeddings()(tokens[:, None])

    def _stock_generate(self, prompts: list[Prompt], sampler: Sampler) -> None:
        """One group through the model's own `generate`, which is left no choice but the sampler's."""
        n = sampler.sampling.n
        rows = torch.arange(n, device=self.device)

        def force(_: Tensor, logits: Tensor) -> Tensor:
            return torch.full_like(logits, -math.inf).scatter(1, sampler.sample(logits, rows)[:, None], 0)

        def loops(ids: Tensor, _: Tensor, **__: Any) -> Tensor:
            return ids.new_tensor([sampler.sampling.loops(own) for own in ids[:, -sampler.step :].tolist()]).bool()

        inputs = stock_batch(self.policy.family, prompts * n, [[]] * n, self.device)
        options = {"generation_config": self._generation_config(sampler.sampling), "logits_processor": [force]}
        refusal = f"{prompts[0].row.where}: {self.model.config.model_type} cannot generate"
        with refusing(refusal), sampled_as_text(self.model, lambda: sampler.step > 0):
            _without_defaults(self.model, lambda: self.model.generate(**inputs, **options, stopping_criteria=[loops]))

    def _generation_config(self, sampling: Sampling, **options: Any) -> Any:
        stop_ids = self.policy.encoder.stop_ids
        return hf.GenerationConfig(
            max_new_tokens=sampling.max_tokens,
            eos_token_id=stop_ids,
            pad_token_id=stop_ids[0],
            use_cache=True,
            **options,
        )


@contextmanager
def _on_outputs(layers: Any, functions: list[Callable]) -> Iterator[None]:
    with ExitStack() as hooks:
        for function, layer in zip(functions, layers):
            hooks.enter_context(layer.register_forward_hook(lambda _, __, output, function=function: function(output)))
        yield


def _without_defaults(model: Any, generate: Callable[[], Any]) -> Any:
    """A checkpoint's generation_config.json may hold a penalty or a top-k of its own, which would bend the samples."""
    own, model.generation_config = model.generation_config, hf.GenerationConfig()
    try:
        return generate()
    finally:
        model.generation_config = own


class PagedEngine(TransformersEngine):
    """transformers' continuous batching over a paged cache."""

    def __init__(self, policy: Policy, args: Args):
        if policy.source.is_multimodal:
            raise UserError("--rollout paged takes no pixels, so it is for text-only models; use vllm or transformers")
        if set(getattr(policy.model.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
            raise UserError("--rollout paged has no cache for this model's convolutions; use vllm or transformers")
        super().__init__(policy, args)
        if next(self.model.parameters()).dtype != policy.dtype:  # it generates in a thread that autocast does not reach
            self.model = policy.load_base(policy.dtype).to(self.device)
            self.load_weights(policy)

    def _generate(self, prompts: list[Prompt], sampling: Sampling) -> dict[Prompt, list[Sample]]:
        if sampling.repetition_penalty != 1:
            raise UserError("--rollout paged cannot apply --repetition_penalty")
        if not prompts:
            return {}
        each = [prompt for prompt in prompts for _ in range(sampling.n)]
        warp = {
            "do_sample": True,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
        }
        config = self._generation_config(sampling, **warp if sampling.temperature else {})
        page = 32
        pages = math.ceil((max(len(prompt.ids) for prompt in prompts) + sampling.max_tokens) / page) + 1
        paging = hf.ContinuousBatchingConfig(
            page,  # its size, which transformers 5.17 and 5.19 name differently
            num_blocks=pages * (min(len(each), self.args.rollout_batch_size) + 1),
            max_batch_tokens=512,
            return_logprobs=True,
            seed=prompts[0].seed,
        )
        attention = self.model.config._attn_implementation
        self.model.config._attn_implementation = "sdpa"
        try:
            inputs = [prompt.ids for prompt in each]
            outputs = _without_defaults(
                self.model, lambda: self.model.generate_batch(inputs, config, paging, warmup=False)
            )
        finally:
            self.model.config._attn_implementation = attention
        if len(outputs) != len(each) or any(output.error for output in outputs.values()):
            raise RuntimeError(
                f"paged generation failed: {[output.error for output in outputs.values() if output.error][:1]}"
            )
        # It reports log-probs after temperature, top-p and top-k. Only without those are they the raw ones.
        raw = sampling.temperature in (0, 1) and sampling.top_p == 1 and not sampling.top_k
        groups = {}
        for prompt, pairs in groupby(zip(each, outputs.values()), key=lambda pair: pair[0]):
            groups[prompt] = [
                self.sample(prompt, out.generated_tokens, out.logprobs if raw else None) for _, out in pairs
            ]
        return groups
