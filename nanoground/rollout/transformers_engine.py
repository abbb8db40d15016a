"""Rollouts from the transformers model itself, for where vLLM cannot run.

A model of a known family decodes on the token tree, with speculative decoding: a pass runs each sequence's last token
and a draft of the next ones, and keeps as much of the draft as was right. Any other model uses its own `generate`.
A prompt's sequences usually begin alike, so the first of them runs for all until they differ.

Shapes: P prompts, with n sequences each; N tokens in a pass; H numbers in a hidden state.
"""

import math
from itertools import groupby, takewhile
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
from nanoground.rollout.cache import Cache, DecodeTree, PrefillTree
from nanoground.rollout.drafts import START, Drafter
from nanoground.rollout.engine import Engine
from nanoground.rollout.sampler import Sampler, Sequence

MAX_DRAFT = 32  # tokens in one sequence's draft
MAX_DRAFTED_PER_PASS = 4096  # tokens in all drafts together
MIN_CHANCE = 0.9  # that a drafted token is right. If it were lower, prose would pay for wrong guesses
PROMPT_TAIL = 256  # the drafter reads so many of a prompt's last tokens
CPU_PASS_COST = 16  # on a CPU, reading the weights for one more pass costs as much as the arithmetic of so many tokens


class TransformersEngine(Engine):
    """The engine that samples from the policy's own transformers model, on any device."""

    def __init__(self, policy: Policy, args: Args):
        super().__init__(policy)
        self.args = args
        self.device = policy.world.device
        self.model = policy.model
        if policy.sharded:
            # A sharded model needs all processes at every token, but they finish at different times. So each process
            # samples from a whole copy.
            self.model = policy.load_base(policy.dtype).to(self.device)
            self.held_bytes = self.model.get_memory_footprint()
        self.load_weights(policy)

    def load_weights(self, policy: Policy) -> None:
        """Forgets what the drafter has learnt, and copies the policy's weights if the engine has a model of its own."""
        self.policy = policy
        self.inference_drafter = Drafter(policy.encoder.tokenizer)
        if self.model is not policy.model:
            for name, weight in stock_weights(policy, stored_names=False):
                self.model.get_parameter(name).data.copy_(weight)

    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[Sample]:
        """Returns `sampling.n` completions of each prompt, prompt after prompt."""
        was_training = self.model.training
        self.model.eval()
        try:
            with torch.no_grad(), self.policy.autocast(), torch.compiler.set_stance("force_eager"):
                groups = self._generate_groups(prompts, sampling)
        finally:
            self.model.train(was_training)
        return [sample for prompt in prompts for sample in groups[prompt]]

    def _generate_groups(self, prompts: list[Prompt], sampling: Sampling) -> dict[Prompt, list[Sample]]:
        """Returns each prompt's completions. Prompts of similar length run together, within --rollout_batch_size."""
        on_tree = self.policy.family.on_tree
        prompts_per_batch = max(1, self.args.rollout_batch_size // sampling.n) if on_tree else 1
        # Drafts change the rounding, and no checkpoint holds the drafter. For a resumed run to be exact, each call for
        # rollouts gets a new drafter. All other calls share one until the weights change.
        drafter = Drafter(self.policy.encoder.tokenizer) if sampling.for_training else self.inference_drafter

        groups: dict[Prompt, list[Sample]] = {prompt: [] for prompt in prompts}
        shortest_first = sorted(prompts, key=lambda prompt: len(prompt.ids))
        for batch in batched(shortest_first, prompts_per_batch):
            sampler = Sampler(batch, sampling, self.policy.encoder.stop_ids)
            if on_tree:
                self._decode_on_tree(sampler, drafter)
            else:
                self._decode_with_generate(sampler)
            for sequence in sampler.sequences:
                groups[sequence.prompt].append(self.sample(sequence.prompt, sequence.ids, sequence.logprobs))
        return groups

    def _decode_on_tree(self, sampler: Sampler, drafter: Drafter) -> None:
        """Writes all of the sampler's sequences to their end, by speculative decoding on the token tree."""
        family = self.policy.family
        running = sampler.sequences
        longest_draft = min(MAX_DRAFT, MAX_DRAFTED_PER_PASS // len(running))
        _read_prompts(drafter, sampler)

        cache = Cache(sampler.prompts, sampler.sampling, 1 + longest_draft, family, self.device)
        hidden = self._prefill(cache).repeat_interleave(sampler.sampling.n, dim=0)  # [P·n, H]
        while True:
            for sequence, picks in zip(running, self._pick(sampler, running, hidden)):
                new_tokens = sampler.accept(sequence, picks)
                drafter.learn(sequence, new_tokens)
            running = [sequence for sequence in running if not sequence.done]
            if not running:
                return

            leaders = _choose_leaders(running, cache)
            min_chance = self._min_draft_chance(len(leaders))
            for sequence in leaders:
                room = sampler.sampling.max_tokens - len(sequence.ids) - 1
                draft = drafter.draft(sequence, min(longest_draft, room), min_chance)
                # Nothing is picked after a stop token, so it need not run.
                sequence.draft = list(takewhile(lambda token: token not in sampler.stop_ids, draft))
            hidden = run_decoder(self.model, family, DecodeTree(cache, leaders), None)  # [N, H]
            if len(leaders) < len(running):
                hidden = _share_with_followers(hidden, running)

    def _prefill(self, cache: Cache) -> Tensor:
        """Runs the cache's prompts to fill it, and returns the hidden state at each prompt's last token, [P, H].

        The prompts run in micro-batches, within the token budget.
        """
        batches = split([Sample(prompt, []) for prompt in cache.prompts], self.policy.token_budget, on_tree=True)
        last_states = []
        for groups in batches:
            tree = PrefillTree(cache, groups)
            vision_output = cache.family.encode_images(self.model, tree.images) if tree.images else None
            last_states.append(run_decoder(self.model, cache.family, tree, vision_output)[tree.last_nodes])
        prompt_order = np.concatenate(batches).argsort()  # [P] undoes the sorting of `split`
        return torch.cat(last_states)[upload(prompt_order, self.device)]

    def _pick(self, sampler: Sampler, running: list[Sequence], hidden: Tensor) -> list[list[list[float]]]:
        """Picks a token after each of a pass's [N, H] hidden states. Returns each sequence's [token, log-prob] pairs.

        A sequence has one hidden state for its last token, and one for each token of its draft.
        """
        family = self.policy.family
        hidden = self.model.get_submodule(f"{family.decoder}.{family.final_norm}")(hidden)
        head = self.model.get_output_embeddings()
        places = [(sequence, drafted) for sequence in running for drafted in range(1 + len(sequence.draft))]
        chunk_size = max(1, LOGITS_PER_CHUNK // head.out_features)
        chunks = zip(hidden.split(chunk_size), batched(places, chunk_size))
        chunk_picks = [sampler.pick(head(chunk_hidden), chunk_places) for chunk_hidden, chunk_places in chunks]
        picks = torch.cat(chunk_picks).tolist()  # [N, 2] the only time that a pass waits for the GPU

        picks_by_sequence = []
        start = 0
        for sequence in running:
            end = start + 1 + len(sequence.draft)
            picks_by_sequence.append(picks[start:end])
            start = end
        return picks_by_sequence

    def _min_draft_chance(self, sequences: int) -> float:
        """Returns how likely a drafted token must be to be worth running, in a pass of so many sequences."""
        if self.device.type != "cpu":
            return MIN_CHANCE
        # One more drafted token for each sequence costs `sequences` tokens. If right, it saves those and a pass.
        return max(MIN_CHANCE, sequences / (sequences + CPU_PASS_COST))

    def _decode_with_generate(self, sampler: Sampler) -> None:
        """Writes one prompt's sequences to their end through the model's own `generate`.

        The sampler still picks every token: it hands `generate` logits in which only that token is possible.
        """
        (prompt,) = sampler.prompts
        sequences = sampler.sequences

        def force_the_samplers_picks(_ids: Tensor, logits: Tensor) -> Tensor:
            """Lets the sampler pick each sequence's next token, and returns logits that allow no other."""
            running = [sequence for sequence in sequences if not sequence.done]
            running_logits = logits[[sequence.number for sequence in running]]  # [running, vocabulary]
            picks = sampler.pick(running_logits, [(sequence, 0) for sequence in running])
            for sequence, pick in zip(running, picks.tolist()):
                sampler.accept(sequence, [pick])
            tokens = upload(np.array([sequence.ids[-1:] for sequence in sequences]), self.device)  # [n, 1]
            return torch.full_like(logits, -math.inf).scatter(1, tokens, 0)

        def is_done(*_args: Any, **_kwargs: Any) -> Tensor:
            return upload(np.array([sequence.done for sequence in sequences]), self.device)  # [n]

        def is_past_prompt() -> bool:
            return bool(sequences[0].ids)

        inputs = stock_batch(self.policy.family, [prompt] * len(sequences), [[]] * len(sequences), self.device)
        refusal = f"{prompt.row.where}: {self.model.config.model_type} cannot generate"
        stop_ids = self.policy.encoder.stop_ids
        # A checkpoint's generation_config.json may hold a penalty or a top-k of its own, which would bend the samples.
        stored_config = self.model.generation_config
        self.model.generation_config = hf.GenerationConfig(
            max_new_tokens=sampler.sampling.max_tokens, eos_token_id=stop_ids, pad_token_id=stop_ids[0], use_cache=True
        )
        try:
            with refusing(refusal), sampled_as_text(self.model, is_past_prompt):
                self.model.generate(**inputs, logits_processor=[force_the_samplers_picks], stopping_criteria=[is_done])
        finally:
            self.model.generation_config = stored_config


def _choose_leaders(running: list[Sequence], cache: Cache) -> list[Sequence]:
    """Returns the sequences that must run in the next pass. Of a group whose sequences are all equal, only one does.

    It sets the `leader` of the others. A sequence that stops following gets a copy of its leader's cache.
    """
    forks = []  # pairs of a leader, and a follower that runs by itself from now on
    for _, members in groupby(running, key=lambda sequence: sequence.number // cache.group_size):
        first, *others = members
        all_equal = all(sequence.ids == first.ids for sequence in others)
        for sequence in (first, *others):
            leader = first if all_equal and sequence is not first else None
            if sequence.leader and not leader:
                forks.append((sequence.leader, sequence))
            sequence.leader = leader
    if forks:
        cached_length = max(len(follower.ids) - 1 for _, follower in forks)
        cache.fork([leader.number for leader, _ in forks], [follower.number for _, follower in forks], cached_length)
    return [sequence for sequence in running if not sequence.leader]


def _share_with_followers(hidden: Tensor, running: list[Sequence]) -> Tensor:
    """Gives each follower its leader's draft, and returns the leaders' hidden states repeated for all sequences."""
    nodes: dict[Sequence, range] = {}  # each sequence's rows in `hidden`
    start = 0
    for sequence in running:
        if sequence.leader:
            sequence.draft = sequence.leader.draft
            nodes[sequence] = nodes[sequence.leader]
        else:
            nodes[sequence] = range(start, start + 1 + len(sequence.draft))
            start = nodes[sequence].stop
    return hidden[upload(np.concatenate(list(nodes.values())), hidden.device)]


def _read_prompts(drafter: Drafter, sampler: Sampler) -> None:
    """Lets the drafter read the end of each of the sampler's prompts, and gives each sequence its first context."""
    for prompt, group in zip(sampler.prompts, batched(sampler.sequences, sampler.sampling.n)):
        context = drafter.read(START, prompt.ids[-PROMPT_TAIL:])
        if sampler.sampling.for_training:
            # The row's true answer shows the form of a rollout. Inference never reads it.
            drafter.read(context, prompt.answer)
        for sequence in group:
            sequence.context = context
