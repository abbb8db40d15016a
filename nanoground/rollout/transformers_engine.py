"""Rollouts from the transformers model itself, for where vLLM cannot run."""

import math
from itertools import islice, takewhile
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from nanoground.data.rows import batched
from nanoground.model.devices import upload
from nanoground.model.families.base import refusing
from nanoground.model.logprobs import LOGITS_PER_CHUNK, run_decoder, sampled_as_text, split, stock_batch
from nanoground.model.policy import Policy
from nanoground.model.samples import Prompt, Sample, Sampling
from nanoground.model.saving import stock_weights
from nanoground.parser import Args
from nanoground.rollout.cache import Cache, Leaves, Trunks
from nanoground.rollout.drafts import START, Drafter
from nanoground.rollout.engine import Engine
from nanoground.rollout.sampler import Sampler

MAX_DRAFT, MAX_PASS = 32, 4096  # tokens: of one sequence's draft, and of all in one pass
MIN_CHANCE = 0.9  # that a drafted token is right. Lower, and prose would pay for guesses
PROMPT_TAIL = 256  # tokens of a prompt that the drafter reads
CPU_PASS = 16  # tokens whose arithmetic costs a CPU as much as reading the weights for one more pass


class TransformersEngine(Engine):
    def __init__(self, policy: Policy, args: Args):
        super().__init__(policy)
        self.args, self.device = args, policy.world.device
        # A sharded model needs all processes at every token, though they finish at different times: use a whole copy.
        self.model = policy.load_base(policy.dtype).to(self.device) if policy.sharded else policy.model
        self.held_bytes = self.model.get_memory_footprint() if policy.sharded else 0
        self.load_weights(policy)

    def load_weights(self, policy: Policy) -> None:
        self.policy, self.drafter = policy, Drafter(policy.encoder.tokenizer)
        if self.model is not self.policy.model:
            for name, weight in stock_weights(self.policy, stored_names=False):
                self.model.get_parameter(name).data.copy_(weight)

    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[Sample]:
        training = self.model.training
        self.model.eval()
        try:
            with torch.no_grad(), self.policy.autocast(), torch.compiler.set_stance("force_eager"):
                groups = self._generate(prompts, sampling)
        finally:
            self.model.train(training)
        return [sample for prompt in prompts for sample in groups[prompt]]

    def _generate(self, prompts: list[Prompt], sampling: Sampling) -> dict[Prompt, list[Sample]]:
        known = self.policy.family.on_tree
        size = max(1, self.args.rollout_batch_size // sampling.n) if known else 1
        # Drafts change the rounding, so what they learn must not outlast what a checkpoint restores: a step's samples
        # start afresh, and greedy answers with new weights.
        drafter = Drafter(self.policy.encoder.tokenizer) if sampling.temperature else self.drafter
        groups: dict[Prompt, list[Sample]] = {prompt: [] for prompt in prompts}
        for chunk in batched(sorted(prompts, key=lambda prompt: len(prompt.ids)), size):
            sampler = Sampler(chunk, sampling, self.policy.encoder.stop_ids)
            self._decode(sampler, drafter) if known else self._stock_generate(sampler)
            for one in sampler.sequences:
                groups[one.prompt].append(self.sample(one.prompt, one.ids, one.logprobs))
        return groups

    def _decode(self, sampler: Sampler, drafter: Drafter) -> None:
        """On the token tree. A pass runs each sequence's last token and its draft, and keeps as much as was right."""
        family, sampling, running = self.policy.family, sampler.sampling, sampler.sequences
        norm = self.model.get_submodule(f"{family.decoder}.{family.final_norm}")
        head = self.model.get_output_embeddings()
        size, longest = max(1, LOGITS_PER_CHUNK // head.out_features), min(MAX_DRAFT, MAX_PASS // len(running))
        for prompt, group in zip(sampler.prompts, batched(running, sampling.n)):
            context = drafter.read(START, prompt.ids[-PROMPT_TAIL:])
            if sampling.temperature:  # the row's own answer shows the form. Evaluation, which is greedy, never reads it
                drafter.read(context, prompt.answer)
            for one in group:
                one.context = context

        cache = Cache(sampler.prompts, sampling, 1 + longest, family, self.device)
        hidden = self._prefill(cache).repeat_interleave(sampling.n, dim=0)
        while True:
            places = [(one, k) for one in running for k in range(1 + len(one.draft))]
            chunks = zip(norm(hidden).split(size), batched(places, size))
            picks = iter(torch.cat([sampler.pick(head(x), own) for x, own in chunks]).tolist())  # the pass's one wait
            for one in running:
                drafter.learn(one, sampler.accept(one, list(islice(picks, 1 + len(one.draft)))))
            if not (running := [one for one in running if not one.done]):
                return
            # One more drafted token for each sequence must be likely enough to save the pass that it stands for.
            chance = max(MIN_CHANCE, len(running) / (len(running) + CPU_PASS) if self.device.type == "cpu" else 0)
            for one in running:
                draft = drafter.draft(one, min(longest, sampling.max_tokens - len(one.ids) - 1), chance)
                one.draft = list(takewhile(lambda token: token not in sampler.stop_ids, draft))
            hidden = run_decoder(self.model, family, Leaves(cache, running), None)

    def _prefill(self, cache: Cache) -> Tensor:
        """[P, H] the state at each prompt's last token. The prompts run in micro-batches, within the token budget."""
        batches = split([Sample(prompt, []) for prompt in cache.prompts], self.policy.token_budget, on_tree=True)
        states = []
        for tree in (Trunks(cache, groups) for groups in batches):
            vision_output = cache.family.encode_images(self.model, tree.images) if tree.images else None
            states.append(run_decoder(self.model, cache.family, tree, vision_output)[tree.tips])
        return torch.cat(states)[upload(np.concatenate(batches).argsort(), self.device)]

    def _stock_generate(self, sampler: Sampler) -> None:
        """One group through the model's own `generate`, which is left no choice but the sampler's."""
        (prompt,), sequences = sampler.prompts, sampler.sequences

        def force(_: Tensor, logits: Tensor) -> Tensor:
            running = [one for one in sequences if not one.done]
            picks = sampler.pick(logits[[one.number for one in running]], [(one, 0) for one in running])
            for one, pick in zip(running, picks.tolist()):
                sampler.accept(one, [pick])
            tokens = upload(np.array([one.ids[-1:] for one in sequences]), self.device)
            return torch.full_like(logits, -math.inf).scatter(1, tokens, 0)

        def done(*_: Any, **__: Any) -> Tensor:
            return upload(np.array([one.done for one in sequences]), self.device)

        inputs = stock_batch(self.policy.family, [prompt] * len(sequences), [[]] * len(sequences), self.device)
        refusal = f"{prompt.row.where}: {self.model.config.model_type} cannot generate"
        ends, limit = self.policy.encoder.stop_ids, sampler.sampling.max_tokens
        config = hf.GenerationConfig(max_new_tokens=limit, eos_token_id=ends, pad_token_id=ends[0], use_cache=True)
        # A checkpoint's generation_config.json may hold a penalty or a top-k of its own, which would bend the samples.
        own, self.model.generation_config = self.model.generation_config, config
        try:
            with refusing(refusal), sampled_as_text(self.model, lambda: bool(sequences[0].ids)):
                self.model.generate(**inputs, logits_processor=[force], stopping_criteria=[done])
        finally:
            self.model.generation_config = own
