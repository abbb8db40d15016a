"""The model under training: which of its weights train, where they live, and the frozen reference beside it."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer as Block

from nanoground.data.rows import Row, as_written
from nanoground.errors import UserError, require
from nanoground.flags import PARTS
from nanoground.model.distributed import World, shard
from nanoground.model.loading import ModelSource
from nanoground.model.logprobs import MicroBatch, Scores
from nanoground.model.policy import Policy
from nanoground.model.settings import Settings
from nanoground.model.tree import compile_layers
from nanoground.model.trial import trial_run
from nanoground.parser import Args


class TrainablePolicy(Policy):
    """--model, ready to train on `rows`. With `with_reference`, `reference` may be called."""

    def __init__(
        self, args: Args, world: World, rows: Sequence[Row], temperature: float = 1.0, with_reference: bool = False
    ):
        source = ModelSource(args.model, args.seed, args.load_in_4bit)
        with_adapters = bool(source.adapter or args.lora_rank)
        _check_inputs(args, source, rows, with_adapters)
        settings = Settings.of(args, rows, source.family.native_prompt())
        # What trains is held in fp32: in bf16, an update at a learning rate of 1e-6 would round to nothing.
        super().__init__(args, world, source, settings, in_fp32=args.fsdp or not with_adapters)
        self.temperature, self.sharded, self.with_reference = temperature, args.fsdp, with_reference
        if self.sharded and self.dtype == torch.float16:
            raise UserError("--fsdp needs bf16 or fp32, not fp16")
        if not self.family.on_tree:
            world.print(f"{self.family.config.model_type} has no token tree here: it runs on the slower plain path")

        if with_adapters:
            require("peft", "LoRA")
            from nanoground.model.lora import Adapters

            self.adapters = Adapters.to_train(self.model, source, args, with_reference)
        for name, parameter in self.model.named_parameters():
            if self.family.part_of(name) not in set(PARTS) - set(args.freeze):
                parameter.requires_grad_(False)
        if not self.trainable_parameters():
            raise UserError("--freeze leaves nothing to train in this model")
        self.frozen_tower = not any(name.startswith(self.family.tower) for name in self.trainable_parameters())
        if args.gradient_checkpointing:
            renamed = "activation_checkpointing_enable" in vars(PreTrainedModel)  # in the newest transformers
            enable = self.model.activation_checkpointing_enable if renamed else self.model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
            self.model.disable_input_require_grads()  # it would drag a backward pass through a frozen tower
        self.fingerprint = _fingerprint(self.model)
        self._place(self.train(), "weights: see --lora_rank, --load_in_4bit and --fsdp")
        if source.is_multimodal and not self.family.on_tree:
            trial_run(self, rows)

    def load_base(self, dtype: torch.dtype) -> Any:
        model = super().load_base(dtype)
        if self.args.compile:
            compile_layers(model)
        return model

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def forward(self, batch: MicroBatch) -> Scores:
        scores = self.run(self.model, batch)
        if self.sharded and torch.is_grad_enabled() and not any(sample.prompt.images for sample in batch.samples):
            # FSDP2 reduces the gradients that exist, so all must exist on a process that has no image.
            trained = self.trainable_parameters().items()
            vision = [p for name, p in trained if self.family.part_of(name) in ("vision", "projector")]
            scores = scores._replace(logp=scores.logp + 0 * sum(p.flatten()[0].float() for p in vision))
        return scores

    def reference(self) -> Callable[[MicroBatch], Tensor]:
        """The log-probs of the starting policy, whatever this one becomes."""
        frozen = self if self.adapters else _Frozen(self)
        if not self.adapters:
            self._place(frozen, "reference: see --lora_rank, --beta 0 and --fsdp")

        @torch.no_grad()
        def logp(batch: MicroBatch) -> Tensor:
            with self.adapters.as_reference() if self.adapters else nullcontext():
                return frozen(batch).logp

        return logp

    def _place(self, module: Any, what: str) -> None:
        try:
            if not self.sharded:
                return module.to(self.world.device)
            blocks = module.model.named_modules()
            layers = [m for name, m in blocks if isinstance(m, Block) and self.family.part_of(name) == "language"]
            # FSDP2 reduces a layer's gradients when its input's is known. Were that to depend on whether a process
            # has an image, as it does when the embeddings are frozen, their collectives would fall out of step.
            module.model.get_input_embeddings().register_forward_hook(_always_with_gradient)
            shard(module, layers, self.world, self.dtype, self.args.fsdp_offload)
        except torch.OutOfMemoryError:
            raise UserError(f"the GPU has no room for the model's {what}") from None


def _check_inputs(args: Args, source: ModelSource, rows: Sequence[Row], with_adapters: bool) -> None:
    for flag in ("load_in_4bit", "lora_vision", "lora_alpha"):
        if vars(args)[flag] and not with_adapters:
            raise UserError(f"--{flag} needs --lora_rank")
    if args.compile and not (source.family.on_tree and args.logprob_path == "tree"):
        raise UserError("--compile is for the token tree, and this model runs on the plain path")
    if args.fsdp and source.quantized:
        raise UserError("--fsdp cannot shard the packed weights of a 4-bit base")
    if not source.is_multimodal and (row := next((row for row in as_written(rows) if row.images), None)):
        raise UserError(f"{row.where}: the row has an image, but {args.model} reads only text")


class _Frozen(nn.Module):
    """A second copy of the starting model, with its matrices in the compute precision."""

    def __init__(self, policy: Policy):
        super().__init__()
        self.run = policy.run
        self.model = policy.load_base(torch.float32).requires_grad_(False).eval()
        # Only what the policy's own arithmetic rounds is rounded here, so the two still agree to the bit.
        table = self.model.get_input_embeddings().weight
        for module in self.model.modules():
            if policy.sharded or (policy.on_tree and isinstance(module, nn.Linear) and module.weight is not table):
                for parameter in module.parameters(recurse=False):
                    parameter.data = parameter.data.to(policy.dtype)
        if policy.family.tower and policy.frozen_tower and not policy.sharded:
            self.model.set_submodule(policy.family.tower, policy.model.get_submodule(policy.family.tower))

    def forward(self, batch: MicroBatch) -> Scores:
        return self.run(self.model, batch)


def _always_with_gradient(_: nn.Module, __: Any, output: Tensor) -> Tensor:
    return output.requires_grad_().clone() if torch.is_grad_enabled() and not output.requires_grad else output


def _fingerprint(model: Any) -> str:
    """Tells one starting model from another, from a few hundred numbers of each tensor."""
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and ".lora_A." not in name and ".reference." not in name:
            values = parameter.detach().flatten()
            digest.update(values[:: 1 + len(values) // 256].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
