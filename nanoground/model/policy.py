"""A loaded model, and the log-probs that it gives to a micro-batch."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from nanoground.data.rows import Row
from nanoground.errors import UserError, require
from nanoground.model import cpu_linear
from nanoground.model.distributed import World
from nanoground.model.loading import ModelSource, compute_dtype
from nanoground.model.logprobs import MicroBatch, Scores, plain_scores, split, tree_scores
from nanoground.model.prompts import PromptEncoder
from nanoground.model.samples import Prompt, Sample
from nanoground.model.settings import Settings
from nanoground.model.tree import patch_for_trees
from nanoground.parser import Args

if TYPE_CHECKING:
    from nanoground.model.lora import Adapters

DEFAULT_TOKEN_BUDGET = 2048  # tokens in a micro-batch, where nothing says how many fit


class Policy(nn.Module):
    """A model with its prompt encoder. `policy(batch)` returns the log-probs of a micro-batch's scored tokens."""

    sharded = False
    frozen_tower = True
    temperature = 1.0

    def __init__(self, args: Args, world: World, source: ModelSource, settings: Settings, in_fp32: bool = False):
        """Loads the base model onto the CPU. Its weights have the dtype of --precision, or fp32 with `in_fp32`."""
        super().__init__()
        self.args = args
        self.world = world
        self.source = source
        self.settings = settings
        self.family = source.family
        if args.image_splitting and source.is_multimodal and not self.family.tiles:
            raise UserError(f"--image_splitting does not apply to {self.family.config.model_type}")
        self.family.configure(settings.image_splitting, args.min_image_tokens, args.max_image_tokens)
        self.on_tree = self.family.on_tree and args.logprob_path == "tree"
        self.token_budget: int = args.max_tokens_per_batch or DEFAULT_TOKEN_BUDGET
        self.dtype = compute_dtype(args.precision, world.device)
        self.model = self.load_base(torch.float32 if in_fp32 else self.dtype)
        stop_ids = self.model.generation_config.eos_token_id
        stop_ids = stop_ids if isinstance(stop_ids, list) else [stop_ids]
        self.encoder = PromptEncoder(self.family, settings, stop_ids, args.max_prompt_length)
        self.adapters: Adapters | None = None
        self.running: list[Sample] = []  # the micro-batch at hand, to name if memory runs out

    def load_base(self, dtype: torch.dtype) -> Any:
        """Loads a new copy of the starting model without adapters, and patches it to run on the token tree."""
        model = self.source.load(dtype, self.dtype, self.world.device)
        self.family.adapt_model(model)
        if self.world.device.type == "cpu" and self.dtype == torch.float32:
            cpu_linear.speed_up(model)
        if self.family.on_tree:
            patch_for_trees(model, model.get_submodule(self.family.decoder), self.family.packed_forwards)
        return model

    def autocast(self) -> Any:
        """Returns the context in which the model computes in its --precision."""
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.world.device.type, self.dtype)

    def run(self, model: Any, batch: MicroBatch) -> Scores:
        """Scores a micro-batch with `model`, which is the policy's own or its frozen reference."""
        with self.autocast():
            if self.on_tree:
                return tree_scores(model, self.family, batch.tree, self.frozen_tower, self.temperature)
            return plain_scores(model, self.family, batch, self.temperature)

    def forward(self, batch: MicroBatch) -> Scores:
        return self.run(self.model, batch)

    def micro_batches(self, samples: Sequence[Sample]) -> Iterator[MicroBatch]:
        """Splits the samples into micro-batches that stay within the token budget, and yields those.

        Under FSDP2 every pass is a collective, so a process with fewer micro-batches than another gets dummy ones.
        """
        batches = split(samples, self.token_budget, self.on_tree)
        most_batches = max(self.world.gather([len(batches)])) if self.sharded else len(batches)
        for indices in batches:
            self.running = [samples[index] for index in indices]
            yield MicroBatch(samples, indices, self.family, self.world.device)
        self.running = []
        for _ in range(most_batches - len(batches)):
            yield self._dummy_batch()

    def _dummy_batch(self) -> MicroBatch:
        """Returns a micro-batch of two tokens that adds nothing to the loss."""
        ids = self.encoder.stop_ids[:1]
        prompt = Prompt(Row("", []), ids, unexpanded_ids=ids, images=[], slots=[])
        return MicroBatch([Sample(prompt, ids, [0.0])], [0], self.family, self.world.device, dummy=True)

    @property
    def loader_workers(self) -> int:
        """The number of processes that prepare images ahead of the model."""
        if self.args.dataloader_num_workers is not None:
            return self.args.dataloader_num_workers
        return 4 if self.world.device.type == "cuda" else 1


def load_policy(args: Args, world: World, settings: Settings | None = None) -> Policy:
    """Loads --model with its adapter, if any, frozen and on the device. `settings` default to its own and the flags."""
    source = ModelSource(args.model, args.seed)
    settings = settings or Settings.of(args, native=source.family.native_prompt())
    policy = Policy(args, world, source, settings)
    if source.adapter:
        require("peft", "LoRA")
        from nanoground.model.lora import Adapters

        policy.adapters = Adapters.stored(policy.model, source)
    return policy.requires_grad_(False).eval().to(world.device)
