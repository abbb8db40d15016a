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
from nanoground.model.policy import DEFAULT_TOKEN_BUDGET
from nanoground.model.samples import Prompt
from nanoground.model.trainable import Block, TrainablePolicy

# These two, and each family's `kept`, are fitted to peaks on the simulated GPU, and a test holds them there.
NORM_COPIES = 4  # of the hidden state, which a layer's norms keep
BACKWARD_COPIES = 18.5  # of the hidden state in fp32, which a checkpointed layer's backward pass holds
USABLE = 0.95  # of a device's memory; the rest goes to fragments and the libraries' workspaces
MARGIN = 0.85  # of the room for activations that a budget fills, since no real allocator has checked the estimate
MIN_BUDGET = 256  # tokens; budgets are multiples of it
MAX_BUDGET = 2**15  # beyond it, a GPU gains nothing
CANDIDATES = 16  # of the rows that look longest, this many are encoded; and as many from all over the file


class Estimate(NamedTuple):
    """The bytes that training needs on one process's device."""

    fixed: float  # weights, gradients, Adam's moments, the reference, the rollout engine and the head's logits
    text_token: float  # the activations of each token
    image_token: float  # the vision tower's activations, which an image's token needs on top

    def peak(self, tokens: int, image_tokens: int) -> float:
        """Returns the bytes for a micro-batch of `tokens`, of which `image_tokens` stand for images."""
        return self.fixed + tokens * self.text_token + image_tokens * self.image_token

    def budget(self, capacity: float) -> int:
        """Returns a micro-batch's token budget for a device of `capacity` bytes. It is negative if `fixed` is too big.

        Every token is costed as an image token. The result is cut by the safety factors USABLE and MARGIN, rounded down
        to a multiple of MIN_BUDGET, and capped at MAX_BUDGET.
        """
        tokens = MARGIN * (USABLE * capacity - self.fixed) / (self.text_token + self.image_token)
        return min(MAX_BUDGET, int(tokens) // MIN_BUDGET * MIN_BUDGET)


def estimate(policy: TrainablePolicy, engine_bytes: float = 0) -> Estimate:
    """Estimates a training step's memory from the model's shape, without running it."""
    kept_in_language, kept_in_vision = policy.family.kept
    text_token = _activation_bytes(policy, "language", kept_in_language)
    if not policy.on_tree:  # the plain path holds every position's logits, three times in fp32
        text_token += 3 * 4 * policy.model.get_output_embeddings().out_features
    image_token = 0.0
    if any(policy.family.part_of(name) == "vision" for name in policy.trainable_parameters()):
        image_token = _activation_bytes(policy, "vision", kept_in_vision) * policy.family.patches_per_token()
    return Estimate(_weight_bytes(policy) + _head_bytes(policy) + engine_bytes, text_token, image_token)


def _weight_bytes(policy: TrainablePolicy) -> float:
    """Returns the bytes on one device of the weights, their gradients, Adam's moments and the reference model.

    Autocast's copies of the weights count too. With FSDP, it counts one shard and the weights that are gathered.
    """
    compute_bytes = policy.dtype.itemsize
    parameters = list(policy.model.parameters())
    total = sum(parameter.numel() * parameter.element_size() for parameter in parameters)
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    total += 3 * 4 * trained  # a gradient and two moments, in fp32
    if policy.with_reference and not policy.adapters:
        total += compute_bytes * sum(parameter.numel() for parameter in parameters)

    if not policy.sharded:
        # Autocast's copies of the fp32 weights stay until the backward pass.
        cast = sum(parameter.numel() for parameter in parameters if parameter.element_size() > compute_bytes)
        return total + compute_bytes * cast
    offloaded = policy.args.fsdp_offload and policy.world.device.type == "cuda"
    shard = 0 if offloaded else total // policy.world.size
    # All but the decoder's layers are whole during a pass, with their gradients.
    named = policy.model.named_parameters()
    whole = sum(parameter.numel() for name, parameter in named if policy.family.part_of(name) != "language")
    return shard + 2 * compute_bytes * whole


def _head_bytes(policy: TrainablePolicy) -> float:
    """Returns the output head's bytes: the token tree's chunk of logits, and an fp32 gradient if the head trains."""
    total = 0
    if policy.on_tree:
        copies = 1 if policy.args.gradient_checkpointing else 4
        total += 4 * LOGITS_PER_CHUNK * copies
    weight = policy.model.get_output_embeddings().weight
    if weight.requires_grad:
        total += 4 * weight.numel()
    return total


def _activation_bytes(policy: TrainablePolicy, part: str, kept: float) -> float:
    """Returns the bytes that one position leaves for the backward pass in the "language" or the "vision" layers.

    `kept` is the family's ratio of the activations that it keeps to its linear layers' inputs and outputs.
    """
    hidden_sizes = []  # of each layer
    linear_features = 0
    for name, layer in policy.model.named_modules():
        if isinstance(layer, Block) and policy.family.part_of(name) == part:
            linears = _base_linears(layer)
            hidden_sizes.append(min((linear.in_features for linear in linears), default=0))
            linear_features += sum(linear.in_features + linear.out_features for linear in linears)
    hidden_bytes = policy.model.get_input_embeddings().weight.element_size()  # as wide as the weights
    if policy.args.gradient_checkpointing:
        return hidden_bytes * sum(hidden_sizes) + BACKWARD_COPIES * 4 * max(hidden_sizes, default=0)
    return kept * policy.dtype.itemsize * linear_features + NORM_COPIES * hidden_bytes * sum(hidden_sizes)


def _base_linears(layer: nn.Module) -> list[nn.Linear]:
    return [module for name, module in layer.named_modules() if isinstance(module, nn.Linear) and "lora_" not in name]


def capacity(world: World) -> float:
    """Returns the bytes that this process may use: its GPU's free memory, or its share of the machine's RAM."""
    if world.device.type == "cuda":
        return world.free_memory
    return psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def longest_prompt(policy: TrainablePolicy, rows: Sequence[Row]) -> Prompt | None:
    """Returns the longest prompt among a sample of the rows, or None if none of those can be encoded.

    The sample has the rows with the greatest guessed length, and evenly spaced others. To encode all would take hours.
    """
    guesses = [_guess_tokens(row) for row in as_written(rows)]
    numbers = set(heapq.nlargest(CANDIDATES, range(len(rows)), key=guesses.__getitem__))
    numbers |= set(range(0, len(rows), 1 + len(rows) // CANDIDATES))
    longest = None
    for number in sorted(numbers):
        (prompt,) = policy.encoder.encode_all([rows[number]], keep_pil=False)
        if isinstance(prompt, Prompt) and (longest is None or len(prompt.ids) > len(longest.ids)):
            longest = prompt
    return longest


def _guess_tokens(row: Row) -> float:
    return 256 * len(row.images) + sum(len(text_of(turn)) for turn in row.messages) / 3


def fit_token_budget(
    policy: TrainablePolicy, rows: Sequence[Row], engine_bytes: float, completion_tokens: int = 0
) -> int:
    """Returns the tokens of a micro-batch: --max_tokens_per_batch, or else as many as fit. Warns of what will not fit.

    An estimated budget is at least MIN_BUDGET, and on a CPU at most DEFAULT_TOKEN_BUDGET.

    `engine_bytes` are held by the rollout engine, evaluation and reward models. `completion_tokens` is the most that
    are sampled for one prompt, or 0 where the row's own answer is learnt.
    """
    world = policy.world
    budget = policy.args.max_tokens_per_batch
    if budget is None:
        budget = max(MIN_BUDGET, estimate(policy, engine_bytes).budget(capacity(world)))
        if world.device.type != "cuda":  # a CPU gains nothing from larger micro-batches
            budget = min(budget, DEFAULT_TOKEN_BUDGET)
        if world.device.type == "cuda" or budget < DEFAULT_TOKEN_BUDGET:
            world.print(f"micro-batches of {budget:,} tokens (--max_tokens_per_batch)")
    if world.is_main:
        _warn_if_too_large(policy, rows, budget, engine_bytes, completion_tokens)
    return budget


def _warn_if_too_large(
    policy: TrainablePolicy, rows: Sequence[Row], budget: int, engine_bytes: float, completion_tokens: int
) -> None:
    """Warns of the first of these that will not fit on the device: the weights, a micro-batch, the longest row."""
    sizes = estimate(policy, engine_bytes)
    room = capacity(policy.world)

    def warn_of(peak: float, what: str, remedy: str) -> None:
        warn(f"{what} about {peak / 1e9:.0f} GB, and the device has {room / 1e9:.0f}. {remedy}")

    if sizes.fixed > USABLE * room:
        remedy = "Use --lora_rank, --fsdp or --freeze" + (", or --vllm_sleep" if engine_bytes else "")
        return warn_of(sizes.fixed, "the weights, the optimizer and the rollout engine need", remedy)

    peak = sizes.peak(budget, budget)
    if peak > USABLE * room:
        remedy = f"Lower --max_tokens_per_batch to {max(MIN_BUDGET, sizes.budget(room))}{_or_checkpointing(policy)}"
        return warn_of(peak, f"a micro-batch of {budget:,} tokens needs", remedy)

    limit = policy.args.max_prompt_length
    any_row_fits = sizes.peak(limit + completion_tokens, limit) <= USABLE * room
    prompt = None if any_row_fits else longest_prompt(policy, rows)
    if prompt:
        tokens = len(prompt.ids) + (completion_tokens or len(prompt.answer))
        peak = sizes.peak(tokens, len(prompt.slots))
        if peak > USABLE * room:
            fitting = max(1, sizes.budget(room) - completion_tokens)
            remedy = f"Lower --max_image_tokens, drop such rows with --max_prompt_length {fitting}"
            warn_of(peak, f"{prompt.row.where}: its {tokens:,} tokens need", remedy + _or_checkpointing(policy))


def _or_checkpointing(policy: TrainablePolicy) -> str:
    return "" if policy.args.gradient_checkpointing else ", or add --gradient_checkpointing"


@contextmanager
def naming_out_of_memory(policy: TrainablePolicy) -> Iterator[None]:
    """Turns an out-of-memory error within the block into a message that names the row, and the flag to change."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(_out_of_memory_message(policy)) from None


def _out_of_memory_message(policy: TrainablePolicy) -> str:
    prompts = {sample.prompt for sample in policy.running}
    if not prompts:
        return (
            "out of memory in the rollouts or the optimizer. Lower --rollout_batch_size or "
            "--vllm_gpu_memory_utilization, or use --vllm_sleep, --lora_rank or --fsdp"
        )
    longest = max(prompts, key=lambda prompt: len(prompt.ids))
    row = f"{longest.row.where} (id {longest.row.id}), whose prompt has {len(longest.ids):,} tokens"
    if len(prompts) > 1:
        where = f"in a micro-batch of {len(prompts)} rows. The longest is {row}"
        remedy = f"Lower --max_tokens_per_batch from {policy.token_budget}"
    else:
        where = f"on {row}, alone"
        remedy = f"Drop such rows with --max_prompt_length {len(longest.ids) - 1}"
    return (
        f"out of memory {where}.\n{remedy}{_or_checkpointing(policy)}; then --resume. "
        "A lower --max_image_tokens needs a new --output_dir"
    )
