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
    """A policy that is ready to train: with its adapters, its frozen parts, and on its device or sharded."""

    def __init__(
        self, args: Args, world: World, rows: Sequence[Row], temperature: float = 1.0, with_reference: bool = False
    ):
        """Loads --model to train on `rows`. Pass `with_reference` if `reference()` will be called later."""
        source = ModelSource(args.model, args.seed, args.load_in_4bit)
        with_adapters = bool(source.adapter or args.lora_rank)
        _check_inputs(args, source, rows, with_adapters)
        settings = Settings.of(args, rows, source.family.native_prompt())
        # What trains is held in fp32: in bf16, an update at a learning rate of 1e-6 would round to nothing.
        super().__init__(args, world, source, settings, in_fp32=args.fsdp or not with_adapters)
        self.temperature = temperature
        self.sharded = args.fsdp
        self.with_reference = with_reference
        if self.sharded and self.dtype == torch.float16:
            raise UserError("--fsdp needs bf16 or fp32, not fp16")
        if not self.family.on_tree:
            world.print(f"{self.family.config.model_type} has no token tree here: it runs on the slower plain path")

        if with_adapters:
            require("peft", "LoRA")
            from nanoground.model.lora import Adapters

            self.adapters = Adapters.to_train(self.model, source, args, with_reference)
        self._freeze(args.freeze)
        self.frozen_tower = not any(name.startswith(self.family.tower) for name in self.trainable_parameters())
        if args.gradient_checkpointing:
            _enable_gradient_checkpointing(self.model)
        self.fingerprint = _fingerprint(self.model)
        self.train()
        self._place(self, "weights: see --lora_rank, --load_in_4bit and --fsdp")
        if source.is_multimodal and not self.family.on_tree:
            trial_run(self, rows)

    def _freeze(self, frozen_parts: Sequence[str]) -> None:
        """Turns off the gradients of the named parts, and of any parameter that belongs to no part."""
        trained_parts = set(PARTS) - set(frozen_parts)
        for name, parameter in self.model.named_parameters():
            if self.family.part_of(name) not in trained_parts:
                parameter.requires_grad_(False)
        if not self.trainable_parameters():
            raise UserError("--freeze leaves nothing to train in this model")

    def load_base(self, dtype: torch.dtype) -> Any:
        model = super().load_base(dtype)
        if self.args.compile:
            compile_layers(model)
        return model

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def forward(self, batch: MicroBatch) -> Scores:
        scores = self.run(self.model, batch)
        has_image = any(sample.prompt.images for sample in batch.samples)
        if self.sharded and torch.is_grad_enabled() and not has_image:
            # FSDP2 reduces the gradients that exist, so all must exist on a process that has no image.
            scores = scores._replace(logp=scores.logp + self._zero_from_vision_weights())
        return scores

    def _zero_from_vision_weights(self) -> Tensor | float:
        """Returns a 0 that depends on every trained weight of the tower and the projector, so each gets a gradient."""
        total: Tensor | float = 0.0
        for name, parameter in self.trainable_parameters().items():
            if self.family.part_of(name) in ("vision", "projector"):
                total = total + parameter.flatten()[0].float()
        return 0 * total

    def reference(self) -> Callable[[MicroBatch], Tensor]:
        """Returns a function that gives a micro-batch's log-probs under the starting model, for the KL term.

        With LoRA that is this model with its trained adapters turned off. Otherwise a frozen copy is loaded.
        """
        frozen = self if self.adapters else _Frozen(self)
        if not self.adapters:
            self._place(frozen, "reference: see --lora_rank, --beta 0 and --fsdp")

        @torch.no_grad()
        def logp(batch: MicroBatch) -> Tensor:
            with self.adapters.as_reference() if self.adapters else nullcontext():
                return frozen(batch).logp

        return logp

    def _place(self, module: Any, what: str) -> None:
        """Moves the policy or its reference to the device, or with --fsdp shards it. `what` names it in an error."""
        try:
            if self.sharded:
                self._shard(module)
            else:
                module.to(self.world.device)
        except torch.OutOfMemoryError:
            raise UserError(f"the GPU has no room for the model's {what}") from None

    def _shard(self, module: Any) -> None:
        decoder_layers = []
        for name, layer in module.model.named_modules():
            if isinstance(layer, Block) and self.family.part_of(name) == "language":
                decoder_layers.append(layer)
        # FSDP2 reduces a layer's gradients when its input's is known. Were that to depend on whether a process
        # has an image, as it does when the embeddings are frozen, their collectives would fall out of step.
        module.model.get_input_embeddings().register_forward_hook(_always_with_gradient)
        shard(module, decoder_layers, self.world, self.dtype, self.args.fsdp_offload)


def _enable_gradient_checkpointing(model: Any) -> None:
    if "activation_checkpointing_enable" in vars(PreTrainedModel):  # its name in the newest transformers
        model.activation_checkpointing_enable({"use_reentrant": False})
    else:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()  # it would drag a backward pass through a frozen tower


def _check_inputs(args: Args, source: ModelSource, rows: Sequence[Row], with_adapters: bool) -> None:
    """Refuses flags and rows that this model cannot train with, before its weights are loaded."""
    for flag in ("load_in_4bit", "lora_vision", "lora_alpha"):
        if vars(args)[flag] and not with_adapters:
            raise UserError(f"--{flag} needs --lora_rank")
    if args.compile and not (source.family.on_tree and args.logprob_path == "tree"):
        raise UserError("--compile is for the token tree, and this model runs on the plain path")
    if args.fsdp and source.quantized:
        raise UserError("--fsdp cannot shard the packed weights of a 4-bit base")
    if not source.is_multimodal:
        for row in as_written(rows):
            if row.images:
                raise UserError(f"{row.where}: the row has an image, but {args.model} reads only text")


class _Frozen(nn.Module):
    """A second copy of the starting model, with its matrices in the compute precision."""

    def __init__(self, policy: Policy):
        super().__init__()
        self.run = policy.run
        self.model = policy.load_base(torch.float32).requires_grad_(False).eval()
        # Only what the policy's own arithmetic rounds is rounded here, so the two still agree to the bit.
        embeddings = self.model.get_input_embeddings().weight
        for module in self.model.modules():
            cast_by_autocast = policy.on_tree and isinstance(module, nn.Linear) and module.weight is not embeddings
            if policy.sharded or cast_by_autocast:
                for parameter in module.parameters(recurse=False):
                    parameter.data = parameter.data.to(policy.dtype)
        if policy.family.tower and policy.frozen_tower and not policy.sharded:  # the two can share it
            self.model.set_submodule(policy.family.tower, policy.model.get_submodule(policy.family.tower))

    def forward(self, batch: MicroBatch) -> Scores:
        return self.run(self.model, batch)


def _always_with_gradient(_: nn.Module, __: Any, output: Tensor) -> Tensor:
    """A forward hook that makes a module's output require a gradient, even if the module is frozen."""
    if torch.is_grad_enabled() and not output.requires_grad:
        return output.requires_grad_().clone()
    return output


def _fingerprint(model: Any) -> str:
    """Returns a hash that tells one starting model from another, from about 256 numbers of each float parameter.

    It leaves out LoRA's A matrices and the reference adapter.
    """
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and ".lora_A." not in name and ".reference." not in name:
            values = parameter.detach().flatten()
            spread = values[:: 1 + len(values) // 256]
            digest.update(spread.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
