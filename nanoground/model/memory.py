"""Whether a step fits: an estimate from the model's shape, the token budget that follows from it, and running out."""

import heapq
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch
from torch import nn

from nanoground.data.chats import text_of
from nanoground.data.rows import Row, as_written
from nanoground.errors import UserError, warn
from nanoground.model.distributed import World
from nanoground.model.logprobs import LOGITS_PER_CHUNK
from nanoground.model.samples import Prompt
from nanoground.model.trainable import Block, TrainablePolicy

# Copies of the hidden state: those that a layer's norms keep; and, in fp32, all that a checkpointed layer's backward
# pass holds. These and each family's `kept` are fitted to peaks on the simulated GPU, and a test holds them there.
NORM_COPIES, BACKWARD_COPIES = 4, 18.5
USABLE = 0.95  # of a device's memory; the rest goes to fragments and the libraries' workspaces
MARGIN = 0.85  # of the room for activations that a budget fills, since no real allocator has checked the estimate
MAX_BUDGET = 2**15  # beyond it, a GPU gains nothing
CANDIDATES = 16  # of the rows that look longest, this many are encoded; and as many from all over the file


class Estimate(NamedTuple):
    """Bytes on one process's device."""

    fixed: float  # weights, gradients, Adam's moments, the reference, the rollout engine and the head's logits
    text_token: float  # activations
    image_token: float  # on top of those: the vision tower's

    def peak(self, tokens: int, image_tokens: int) -> float:
        return self.fixed + tokens * self.text_token + image_tokens * self.image_token

    def budget(self, capacity: float) -> int:
        """The most tokens that fit, even if all are an image's."""
        tokens = MARGIN * (USABLE * capacity - self.fixed) / (self.text_token + self.image_token)
        return min(MAX_BUDGET, int(tokens) // 256 * 256)


def estimate(policy: TrainablePolicy, engine_bytes: float = 0) -> Estimate:
    args, width = policy.args, policy.dtype.itemsize
    parameters = list(policy.model.parameters())
    total, trained = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    state = sum(p.numel() * p.element_size() for p in parameters) + 12 * trained  # a gradient and two moments
    if policy.with_reference and not policy.adapters:
        state += width * total
    if policy.sharded:
        state = 0 if args.fsdp_offload and policy.world.device.type == "cuda" else state // policy.world.size
        # All but the decoder's layers are whole during a pass, with their gradients.
        named = policy.model.named_parameters()
        state += 2 * width * sum(p.numel() for name, p in named if policy.family.part_of(name) != "language")
    # Autocast's copies of the fp32 weights stay until the backward pass.
    casts = sum(width * p.numel() for p in parameters if p.element_size() > width and not policy.sharded)
    head = policy.model.get_output_embeddings()
    logits = 4 * LOGITS_PER_CHUNK * (1 if args.gradient_checkpointing else 4) if policy.on_tree else 0
    logits += 4 * head.weight.numel() * head.weight.requires_grad  # a chunk's gradient, before it is added
    stream = policy.model.get_input_embeddings().weight.element_size()  # the hidden state is as wide as the weights

    def per_position(part: str, kept: float) -> float:
        hidden, products = [], 0
        for name, layer in policy.model.named_modules():
            if isinstance(layer, Block) and policy.family.part_of(name) == part:
                linears = [m for own, m in layer.named_modules() if isinstance(m, nn.Linear) and "lora_" not in own]
                hidden.append(min((m.in_features for m in linears), default=0))
                products += sum(m.in_features + m.out_features for m in linears)
        if args.gradient_checkpointing:
            return stream * sum(hidden) + BACKWARD_COPIES * 4 * max(hidden, default=0)
        return kept * width * products + NORM_COPIES * stream * sum(hidden)

    text, tower = map(per_position, ("language", "vision"), policy.family.kept)
    text += 0 if policy.on_tree else 3 * 4 * head.out_features
    trains_tower = any(policy.family.part_of(name) == "vision" for name in policy.trainable_parameters())
    image = tower * policy.family.patches_per_token() if trains_tower else 0
    return Estimate(state + casts + logits + engine_bytes, text, image)


def capacity(world: World) -> float:
    if world.device.type == "cuda":
        return world.free_memory
    return psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def longest_prompt(policy: TrainablePolicy, rows: Sequence[Row]) -> Prompt | None:
    """Of the rows with the most images and text, and of a sample: encoding every image would take hours."""
    sizes = (256 * len(row.images) + sum(len(text_of(turn)) for turn in row.messages) / 3 for row in as_written(rows))
    numbers = {number for number, _ in heapq.nlargest(CANDIDATES, enumerate(sizes), key=lambda pair: pair[1])}
    numbers |= set(range(0, len(rows), 1 + len(rows) // CANDIDATES))
    encoded = (policy.encoder.encode_all([rows[number]], keep_pil=False)[0] for number in sorted(numbers))
    return max((one for one in encoded if isinstance(one, Prompt)), key=lambda one: len(one.ids), default=None)


def plan_memory(policy: TrainablePolicy, rows: Sequence[Row], completion_tokens: int, engine_bytes: float = 0) -> None:
    """On a GPU, raise an unset token budget to what fits. Warn if the budget, or the longest row, will not fit.

    `completion_tokens`: the most that are sampled for one prompt; 0 where the row's own answer is learnt.
    """
    args, world = policy.args, policy.world
    sizes, room = estimate(policy, engine_bytes), capacity(world)
    if world.device.type == "cuda" and args.max_tokens_per_batch is None:
        policy.token_budget = max(policy.token_budget, sizes.budget(room))
        world.print(f"micro-batches of {policy.token_budget:,} tokens (--max_tokens_per_batch)")
    if not world.is_main:
        return

    def check(peak: float, what: str, remedy: str) -> bool:
        if peak > USABLE * room:
            warn(f"{what} about {peak / 1e9:.0f} GB, and the device has {room / 1e9:.0f}. {remedy}")
        return peak <= USABLE * room

    budget, limit = policy.token_budget, args.max_prompt_length
    smaller = "Use --lora_rank, --fsdp or --freeze" + (", or --vllm_sleep" if engine_bytes else "")
    lower = f"Lower --max_tokens_per_batch to {max(256, sizes.budget(room))}" + _or_checkpointing(policy)
    if (
        check(sizes.fixed, "the weights, the optimizer and the rollout engine need", smaller)
        and check(sizes.peak(budget, budget), f"a micro-batch of {budget:,} tokens needs", lower)
        and sizes.peak(limit + completion_tokens, limit) > USABLE * room
        and (prompt := longest_prompt(policy, rows))
    ):
        tokens = len(prompt.ids) + (completion_tokens or len(prompt.answer))
        fits = max(1, sizes.budget(room) - completion_tokens)
        remedy = f"Lower --max_image_tokens, drop such rows with --max_prompt_length {fits}" + _or_checkpointing(policy)
        check(sizes.peak(tokens, len(prompt.slots)), f"{prompt.row.where}: its {tokens:,} tokens need", remedy)


def _or_checkpointing(policy: TrainablePolicy) -> str:
    return "" if policy.args.gradient_checkpointing else ", or add --gradient_checkpointing"


@contextmanager
def naming_out_of_memory(policy: TrainablePolicy) -> Iterator[None]:
    """Turns running out of memory into a message with the row and the flag."""
    try:
        yield
    except torch.OutOfMemoryError:
        prompts = {sample.prompt for sample in policy.running}
        if not prompts:
            raise UserError(
                "out of memory in the rollouts or the optimizer. Lower --rollout_batch_size or "
                "--vllm_gpu_memory_utilization, or use --vllm_sleep, --lora_rank or --fsdp"
            ) from None
        longest = max(prompts, key=lambda prompt: len(prompt.ids))
        row = f"{longest.row.where} (id {longest.row.id}), whose prompt has {len(longest.ids):,} tokens"
        if len(prompts) > 1:
            where = f"in a micro-batch of {len(prompts)} rows. The longest is {row}"
            remedy = f"Lower --max_tokens_per_batch from {policy.token_budget}"
        else:
            where, remedy = f"on {row}, alone", f"Drop such rows with --max_prompt_length {len(longest.ids) - 1}"
        remedy += f"{_or_checkpointing(policy)}; then --resume. A lower --max_image_tokens needs a new --output_dir"
        raise UserError(f"out of memory {where}.\n{remedy}") from None
