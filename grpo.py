"""GRPO: sample several answers to each question, and move toward those that scored above their group's mean.

One step:
  1. sample   G completions of each of P prompts, from vLLM
  2. score    them with the rewards
  3. compare  A = (R - group mean) / group std
  4. learn    loss = -min(ρA, clip(ρ)A) + β·KL(policy || starting model), with ρ = π / π_old for each token
  5. send     the new weights back to vLLM

    accelerate launch grpo.py --model runs/sft/final --data data/grpo.parquet --output_dir runs/grpo

The defaults are the published recipe's, but few rows get a smaller batch and more epochs.
docs/algorithm.md sets each equation beside its code. A copy of this file runs wherever nanoground is installed.
Shapes: P prompts, G completions of each, N = P·G; in a micro-batch, B completions of at most T tokens.
"""

import argparse
import math
from contextlib import ExitStack
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

from nanoground import flags
from nanoground.errors import run_main
from nanoground.model.distributed import World, full_tensor
from nanoground.model.memory import fit_token_budget, naming_out_of_memory
from nanoground.model.prompts import PromptEncoder
from nanoground.model.samples import Sample, Sampling
from nanoground.model.trainable import TrainablePolicy
from nanoground.parser import Args, Parser, check_flags
from nanoground.rewards.weighted import Rewards, add_reward_flags
from nanoground.rollout.engine import Engine, check_engine
from nanoground.rollout.start import start_engine
from nanoground.training.checkpointing import Checkpoints
from nanoground.training.endings import StopSignal, finish_run, stop_run
from nanoground.training.loader import DataOrder, Loader
from nanoground.training.log import TrainLog
from nanoground.training.metrics import Meter
from nanoground.training.optimization import (
    NonFiniteGuard,
    accelerator_options,
    lr_schedule,
    parameter_groups,
    sum_gradients,
)
from nanoground.training.plan import make_plan
from nanoground.training.resume import with_stored_flags
from nanoground.training.run_data import RunData, read_run_data
from nanoground.training.run_folder import RunFolder, check_output_dir
from nanoground.training.targets import check_target_sizes, fit_completion_length
from nanoground.training.validation import Validation

DEFAULT_REWARDS = ("format:0.1", "auto_ciou_f1:1.0")  # CIoU-F1; with labels where a row asks for several classes
# The published recipe's numbers. They only bound a flag that is unset: to fix its value, give that flag a default.
MAX_PROMPTS_PER_STEP = 32
MIN_EPOCHS = 1
MIN_COMPLETION_LENGTH = 256
MAX_EVAL_STEPS = 1000


# fmt: off
def build_parser() -> Parser:
    """Defines the hyperparameters. A default that you edit here runs exactly as if you had typed it."""
    parser = Parser(__doc__, usage="--data FILE --output_dir DIR [flags]")
    add = parser.add_argument
    add("--model", default="LiquidAI/LFM2.5-VL-1.6B", help="a hub name or a folder; usually the final/ of sft.py")
    add("--data", required=True, help="rows, in parquet or JSON Lines")
    add("--output_dir", required=True, help="a new folder for metrics.jsonl, checkpoints and final/")
    add("--seed", type=flags.NATURAL, default=0, help="of the data's order, transforms, samples and any random weights")

    add, more = parser.group("sampling")  # `more` flags are shown by --help_all
    add("--prompts_per_step", type=flags.COUNT, default=None,
        help=f"P, over all processes. Unset: {MAX_PROMPTS_PER_STEP}, or fewer where there are few rows")
    add("--num_generations", type=flags.COUNT, default=4, help="G, completions of each prompt")
    add("--epochs", type=flags.POSITIVE, default=None,
        help=f"passes over the data. Unset: {MIN_EPOCHS}, or more where there are few rows")
    add("--max_steps", type=flags.NATURAL, help="overrides --epochs; 0 saves the model untouched")
    more("--min_steps", type=flags.NATURAL, default=200,
         help="few rows get a smaller batch and more epochs, where those are unset, to reach this many steps")
    add("--max_completion_length", type=flags.COUNT, default=None,
        help=f"tokens of a completion. Unset: {MIN_COMPLETION_LENGTH}, or more where the targets need it")
    add("--temperature", type=flags.POSITIVE, default=1.0, help="of the sampling, and of the log-probs in the loss")
    more("--top_p", type=flags.POSITIVE_SHARE, default=1.0, help="sample from the likeliest tokens up to this mass")
    more("--top_k", type=flags.NATURAL, default=0, help="sample from this many likeliest tokens; 0 is all")
    more("--repetition_penalty", type=flags.POSITIVE, default=1.0, help="on tokens of the prompt and the completion")
    more("--dynamic_sampling", type=flags.NATURAL, nargs="?", const=3, default=0, metavar="CAP",
         help="replace groups of equal rewards, at most CAP times a step (the bare flag: 3). Any still equal then stay")
    more("--log_completions_steps", type=flags.NATURAL, default=20, help="how often rollouts.html grows; 0 is never")
    parser.refuse(lambda a: a.num_generations == 1, "--num_generations must be at least 2: GRPO compares completions")

    add, more = parser.group("objective")
    add("--beta", type=flags.NON_NEGATIVE, default=0.01, help="weight of the KL term; 0 needs no reference model")
    add("--epsilon", type=flags.NON_NEGATIVE, default=0.2, help="ρ is clipped below at 1 - epsilon")
    more("--epsilon_high", type=flags.NON_NEGATIVE, help="ρ is clipped above at 1 + this (default: --epsilon)")
    add("--loss_type", choices=("dapo", "grpo", "dr_grpo"), default="dapo", help="how tokens are averaged")
    more("--scale_rewards", choices=("group", "batch", "none"), default="group", help="whose std divides the advantage")
    more("--importance_sampling_level", choices=("token", "sequence"), default="token", help="sequence is GSPO")
    more("--vllm_importance_sampling_clip_max", type=flags.POSITIVE, default=3.0, help="cap of the rollout correction")
    add("--num_iterations", type=flags.COUNT, default=1, help="optimizer updates on each step's completions")
    more("--mask_truncated_completions", action=argparse.BooleanOptionalAction, default=True,
         help="leave completions that hit the length limit out of the loss")

    add, more = parser.group("optimizer")
    add("--learning_rate", type=flags.NON_NEGATIVE, default=1e-6, help="the peak")
    more("--vision_lr_scale", type=flags.NON_NEGATIVE, default=0.1, help="the vision tower's share of it")
    more("--lr_scheduler_type", choices=("cosine", "linear", "constant"), default="cosine", help="after the warm-up")
    more("--warmup_ratio", type=flags.SHARE, default=0.03, help="share of the steps")
    more("--max_grad_norm", type=flags.NON_NEGATIVE, default=1.0, help="0 does not clip")
    add("--weight_decay", type=flags.NON_NEGATIVE, default=0.0, help="on matrices, not on gains and biases")
    more("--adam_beta1", type=flags.ADAM_BETA, default=0.9, help="decay of the gradient's mean")
    more("--adam_beta2", type=flags.ADAM_BETA, default=0.999, help="decay of its square's mean")

    add_reward_flags(parser)
    parser.set_defaults(reward=DEFAULT_REWARDS)
    flags.add_training_machinery(parser)
    return parser
# fmt: on


# ---- The objective


def group_advantages(rewards: Tensor, step_rewards: Tensor, scale: str) -> Tensor:
    """Returns how much better each completion is than its group, [G].

    rewards: [G], of one prompt's completions. step_rewards: [N], of the whole step, for `--scale_rewards batch`.
    """
    baseline = rewards.mean()
    if scale == "none":
        return rewards - baseline
    std = rewards.std() if scale == "group" else step_rewards.std()
    return (rewards - baseline) / (std + 1e-4)


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Returns PPO's clipped objective as each token's loss, and whether the clip binds there; [B, T] each.

    log_ratio: [B, T]. advantages: [B].
    """
    ratio = log_ratio.exp()  # [B, T]
    unclipped = ratio * advantages[:, None]
    clipped = ratio.clamp(1 - low, 1 + high) * advantages[:, None]
    return -unclipped.minimum(clipped), clipped < unclipped


def kl_penalty(logp: Tensor, ref_logp: Tensor) -> Tensor:
    """Estimates KL(policy || reference) at each token, [B, T]. It is never negative, and 0 where the two agree."""
    d = (ref_logp - logp).clamp(-20, 20)  # e^d must not overflow
    return d.exp() - d - 1


def rollout_correction(trainer_logp: Tensor, engine_logp: Tensor, cap: float) -> Tensor:
    """Returns each token's importance weight, [B, T], which makes up for the engine's slightly different arithmetic.

    A sample that no engine drew has NaN for its engine log-probs, and gets a weight of 1.
    """
    return (trainer_logp - engine_logp).nan_to_num(0).exp().clamp(max=cap)


def token_weight(length: int, step_lengths: list[int], loss_type: str, max_length: int) -> float:
    """Returns the weight in the loss of each of a completion's `length` tokens. step_lengths: [N]."""
    if loss_type == "dapo":  # every token of the step weighs the same
        return 1 / sum(step_lengths)
    if loss_type == "grpo":  # every completion weighs the same
        return 1 / (len(step_lengths) * length)
    return 1 / (len(step_lengths) * max_length)  # dr_grpo: a constant, so that length has no bias


def grpo_loss(
    logp: Tensor,  # [B, T] of the sampled tokens, under the policy
    old_logp: Tensor,  # [B, T] under the policy as it was when they were sampled
    ref_logp: Tensor,  # [B, T] under the starting model
    correction: Tensor,  # [B, T]
    advantages: Tensor,  # [B]
    weights: Tensor,  # [B, T] from token_weight; 0 on padding
    args: argparse.Namespace,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a micro-batch's part of the step's loss; and, for the log, each token's KL and whether it was clipped.

    If you add a term that acts where the advantage is 0, also change `has_gradient`.
    """
    mask = weights > 0
    log_ratio = (logp - old_logp) * mask
    if args.importance_sampling_level == "sequence":  # GSPO: one ratio for a whole completion
        lengths = mask.sum(1, keepdim=True).clamp(min=1)  # [B, 1]
        log_ratio = (log_ratio.sum(1, keepdim=True) / lengths).expand_as(logp)
    high = args.epsilon if args.epsilon_high is None else args.epsilon_high
    surrogate, clipped = clipped_surrogate(log_ratio, advantages, args.epsilon, high)
    kl = kl_penalty(logp, ref_logp)
    return ((correction * surrogate + args.beta * kl) * weights).sum(), kl, clipped


# ---- The loop


class FirstPass(NamedTuple):
    """What later passes over a micro-batch keep from the first one. [B, T] each."""

    old_logp: Tensor
    ref_logp: Tensor
    correction: Tensor


def train(args: Args, data: RunData, rewards: Rewards, folder: RunFolder, cleanup: ExitStack) -> None:
    """Builds the model and the run's other parts, and takes the steps. `cleanup` closes the parts afterwards."""
    world, plan = folder.world, folder.plan
    stop_signal = cleanup.enter_context(StopSignal(world))  # SIGTERM, SIGUSR1 or Ctrl-C
    accelerator = Accelerator(**accelerator_options(args.precision, world))
    policy = TrainablePolicy(args, world, data.rows, args.temperature, with_reference=args.beta > 0)
    cleanup.enter_context(naming_out_of_memory(policy))
    folder.check_same_model(policy)
    if folder.start == 0:
        check_target_sizes(policy, data.rows)
    reference = policy.reference() if args.beta > 0 else None  # the starting model, frozen
    guard = NonFiniteGuard(accelerator, args.max_skipped_steps, world)
    groups = parameter_groups(policy, args.vision_lr_scale, args.weight_decay)
    adamw = torch.optim.AdamW(groups, betas=(args.adam_beta1, args.adam_beta2), fused=True)
    optimizer = accelerator.prepare_optimizer(adamw)

    G = args.num_generations
    max_length = fit_completion_length(policy, data.rows, [data.rows, *data.eval_files], MIN_COMPLETION_LENGTH)
    sampling = Sampling(max_length, G, args.temperature, args.top_p, args.top_k, args.repetition_penalty)
    engine = start_engine(policy, args, max_length)  # vLLM, in this process; --rollout can choose another
    validation = cleanup.enter_context(Validation(folder, policy, data, rewards, max_length, engine))
    held_bytes = engine.held_bytes + validation.held_bytes + rewards.load_models()
    policy.token_budget = fit_token_budget(policy, data.rows, held_bytes, G * max_length)
    order = DataOrder(data.rows, plan.batch_size, args.seed)
    loader = cleanup.enter_context(Loader(data.rows, order, policy, folder.steps, rewards))
    log = cleanup.enter_context(TrainLog(folder, folder.write_record(policy, max_length), rewards))
    checkpoints = Checkpoints(folder, policy, optimizer, guard, validation)
    for step in validation.due_at_start:  # in a new run, step 0: the starting model may be the best
        checkpoints.restore(step, engine)
        log.add_scores(validation.evaluate(step))
    checkpoints.restore(folder.start, engine)  # with --resume, the newest checkpoint

    for step in folder.steps:
        meter = Meter()  # whatever is added to it goes to metrics.jsonl, curves.png and wandb

        # 1. Sample G completions of each prompt.
        samples = engine.generate(loader.next(meter), sampling)
        meter.lap("rollout")

        # 2. Score them: each gets its .reward.
        rewards.progress = plan.progress(step - 1)
        by_name = score(samples, rewards, policy.encoder)
        show = args.log_completions_steps and (step - 1) % args.log_completions_steps == 0
        meter.add_rollouts(samples, rewards, by_name, shown=G if show else 0)
        meter.lap("reward")
        if args.dynamic_sampling:
            samples = replace_flat_groups(samples, engine, sampling, loader, rewards, step, meter, args)

        # 3. Compare each with its group: each gets its .advantage, and the .weight of its tokens.
        set_advantages(samples, world, meter, args)
        set_weights(samples, max_length, world, meter, args)
        engine.sleep()  # with --vllm_sleep, vLLM frees its memory until it gets new weights
        if step == folder.steps[0]:
            check_engine(policy, samples, args.max_logprob_gap)  # does it run the same model as the trainer?
        meter.lap("rollout")

        # 4. Learn: one update of the weights for each of --num_iterations passes over the samples.
        samples = [sample for sample in samples if has_gradient(sample, args)] or samples[:1]  # one, for the log
        lr = args.learning_rate * lr_schedule(step, plan.total_steps, args.warmup_ratio, args.lr_scheduler_type)
        first_pass = []
        for iteration in range(args.num_iterations):
            for number, batch in enumerate(policy.micro_batches(samples)):
                ref_logp = reference(batch) if reference and iteration == 0 else None
                # .logp and .entropy are at --temperature, and have a gradient. .raw_logp is at 1, like the engine's.
                scores = policy(batch)  # [B, T] each
                if iteration == 0:
                    # The policy is still the one that sampled, so π_old costs no forward pass. Then ρ is exactly 1
                    # and nothing is clipped; but ρ has π's gradient, so this is the plain policy gradient.
                    old_logp = scores.logp.detach()
                    cap = args.vllm_importance_sampling_clip_max
                    correction = rollout_correction(scores.raw_logp, batch.engine_logp, cap)
                    first_pass.append(FirstPass(old_logp, old_logp if ref_logp is None else ref_logp, correction))
                    meter.add("rollout/logprob_gap", (scores.raw_logp - batch.engine_logp).abs(), batch.mask)

                loss, kl, clipped = grpo_loss(scores.logp, *first_pass[number], batch.advantages, batch.weights, args)
                accelerator.backward(loss)
                meter.add_loss(loss / args.num_iterations)
                meter.add("kl", kl if reference else torch.zeros_like(kl), batch.mask)  # a mean over the mask's tokens
                meter.add("clip_fraction", clipped, batch.mask)
                meter.add("entropy", scores.entropy, batch.mask)
            meter.lap("train")

            sum_gradients(policy)  # over the processes, once an update: DDP would hang, as they run different work
            norm = accelerator.clip_grad_norm_(policy.parameters(), args.max_grad_norm or math.inf)
            grad_norm = full_tensor(norm).item()
            for group in optimizer.param_groups:
                group["lr"] = lr * group["scale"]
            if guard.is_finite(grad_norm, step):
                optimizer.step()
            optimizer.zero_grad()
            meter.lap("optimizer")

        # 5. Send the new weights to the engine.
        engine.load_weights(policy)
        meter.lap("weight_update")

        log.write(step, meter, grad_norm=grad_norm, learning_rate=lr)
        last = step == plan.total_steps
        if stop_signal.requested() and not last:
            return stop_run(step, checkpoints, log)
        log.add_scores(validation.collect())  # those of a background evaluation come some steps late
        if checkpoints.is_overdue() or (args.save_steps and (step % args.save_steps == 0 or last)):
            checkpoints.save(step)
        if args.eval_data and (step % plan.eval_steps == 0 or last):
            log.add_scores(validation.evaluate(step))
            if not last and validation.may_be_best(step):
                checkpoints.save(step)

    finish_run(checkpoints, log, stop_signal)  # writes final/, and with --eval_data best/


# ---- The loop's bookkeeping. Each process holds whole groups, one after the other.


def score(samples: list[Sample], rewards: Rewards, encoder: PromptEncoder) -> dict[str, list]:
    """Sets each sample's .text, and its .reward to the weighted sum of the rewards. Returns each reward's values."""
    texts = [encoder.decode(sample) for sample in samples]
    totals, by_name = rewards(texts, [sample.prompt.row for sample in samples])
    for sample, text, total in zip(samples, texts, totals):
        sample.text = text
        sample.reward = total
    return by_name


def groups_of(samples: list[Sample], size: int) -> list[list[Sample]]:
    """Cuts the samples into groups, each of which holds one prompt's completions."""
    return [samples[first : first + size] for first in range(0, len(samples), size)]


def rewarded(samples: list[Sample]) -> list[Sample]:
    """Returns the samples that have a reward. It is NaN where none applied, as after a failed call to a judge."""
    return [sample for sample in samples if not math.isnan(sample.reward)]


def is_flat(group: list[Sample]) -> bool:
    """Whether a group's rewards are all equal, so that every advantage is 0."""
    return len({sample.reward for sample in rewarded(group)}) < 2


def set_advantages(samples: list[Sample], world: World, meter: Meter, args: Args) -> None:
    """Sets each sample's .advantage. It stays 0 in a flat group, and for a sample with no reward."""
    all_rewards = world.gather([sample.reward for sample in rewarded(samples)])  # of all processes
    step_rewards = torch.tensor(all_rewards, dtype=torch.float64)
    groups = groups_of(samples, args.num_generations)
    for group in groups:
        if not is_flat(group):
            rewards = torch.tensor([sample.reward for sample in rewarded(group)], dtype=torch.float64)
            advantages = group_advantages(rewards, step_rewards, args.scale_rewards)
            for sample, advantage in zip(rewarded(group), advantages.tolist()):
                sample.advantage = advantage
    meter.add("frac_reward_zero_std", [is_flat(group) for group in groups])


def set_weights(samples: list[Sample], max_length: int, world: World, meter: Meter, args: Args) -> None:
    """Sets each sample's .weight, which is that of each of its tokens in the loss. A masked completion's stays 0."""
    lengths = [0 if sample.truncated and args.mask_truncated_completions else len(sample.ids) for sample in samples]
    step_lengths = world.gather(lengths)  # of all processes
    for sample, length in zip(samples, lengths):
        if length:
            sample.weight = token_weight(length, step_lengths, args.loss_type, max_length)
    meter.set(tokens=sum(step_lengths))


def has_gradient(sample: Sample, args: Args) -> bool:
    """Whether the sample adds to the gradient. If not, its forward pass is skipped."""
    return sample.weight > 0 and (sample.advantage != 0 or args.beta > 0)


def replace_flat_groups(
    samples: list[Sample],
    engine: Engine,
    sampling: Sampling,
    loader: Loader,
    rewards: Rewards,
    step: int,
    meter: Meter,
    args: Args,
) -> list[Sample]:
    """Replaces each flat group by a group on another prompt, up to --dynamic_sampling times, as DAPO does."""
    for attempt in range(1, args.dynamic_sampling + 1):
        groups = groups_of(samples, sampling.n)
        flat_here = sum(is_flat(group) for group in groups)
        meter.count("replaced_groups", flat_here)
        flat_everywhere = sum(engine.policy.world.gather([flat_here]))  # so that all processes stop together
        if flat_everywhere == 0:
            break
        new_samples = engine.generate(loader.replacements(step, attempt, flat_everywhere, meter), sampling)
        score(new_samples, rewards, engine.policy.encoder)
        kept_samples = [sample for group in groups if not is_flat(group) for sample in group]
        samples = kept_samples + new_samples
    return samples


def run(args: Args) -> None:
    """Checks the flags, the data and the output folder, so that a mistake does not wait for the model. Then trains."""
    check_flags(args)
    check_output_dir(args)
    rewards = Rewards(args)
    data = read_run_data(args)
    for rows in (data.rows, *data.eval_files):
        rewards.check(rows)
    plan = make_plan(args, len(data.rows), "prompts_per_step", MAX_PROMPTS_PER_STEP, MIN_EPOCHS, MAX_EVAL_STEPS)
    world = World(args.fsdp_offload)
    world.print(f"{len(data.rows):,} rows: {plan}")
    with RunFolder(args, "grpo", __file__, data.rows, plan, world) as folder, ExitStack() as cleanup:
        if not folder.finished:
            train(args, data, rewards, folder, cleanup)


def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    run(with_stored_flags(args))  # with --resume, the run's stored values take the place of the defaults


if __name__ == "__main__":
    run_main(main)
