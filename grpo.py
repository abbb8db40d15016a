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

import torch
from accelerate import Accelerator
from torch import Tensor

from nanoground import flags
from nanoground.errors import run_main
from nanoground.model.distributed import World, full_tensor
from nanoground.model.prompts import PromptEncoder
from nanoground.model.samples import Sample, Sampling
from nanoground.model.trainable import TrainablePolicy
from nanoground.parser import Args, Parser
from nanoground.rewards.weighted import Rewards, add_reward_flags
from nanoground.rollout.engine import Engine, check_engine
from nanoground.rollout.start import start_engine
from nanoground.training.loader import Loader
from nanoground.training.metrics import Meter
from nanoground.training.optimization import accelerator_options, lr_schedule, parameter_groups, sum_gradients
from nanoground.training.run import Run

DEFAULT_REWARDS = ("format:0.1", "auto_ciou_f1:1.0")  # CIoU-F1; with labels where a row asks for several classes


# fmt: off
def build_parser() -> Parser:
    parser = Parser(__doc__, usage="--data FILE --output_dir DIR [flags]")
    add = parser.add_argument
    add("--model", default="LiquidAI/LFM2.5-VL-1.6B", help="a hub name or a folder; usually the final/ of sft.py")
    add("--data", required=True, help="rows, in parquet or JSON Lines")
    add("--output_dir", required=True, help="a new folder for metrics.jsonl, checkpoints and final/")
    add("--seed", type=flags.NATURAL, default=0, help="of the data's order, transforms, samples and any random weights")

    add, more = parser.group("sampling")  # `more` flags are shown by --help_all
    add("--prompts_per_step", type=flags.COUNT, default=32, help="P, over all processes")
    add("--num_generations", type=flags.COUNT, default=4, help="G, completions of each prompt")
    add("--epochs", type=flags.POSITIVE, default=1, help="passes over the data")
    add("--max_steps", type=flags.NATURAL, help="overrides --epochs; 0 saves the model untouched")
    more("--min_steps", type=flags.NATURAL, default=200,
         help="few rows get a smaller batch and more epochs, where those are unset, to reach this many steps")
    add("--max_completion_length", type=flags.COUNT, default=256, help="tokens; unset, more where the targets need it")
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
    flags.add_training_machinery(parser)
    return parser
# fmt: on


# ---- The objective


def group_advantages(rewards: Tensor, step_rewards: Tensor, scale: str) -> Tensor:
    """[G] the rewards of one prompt's completions, at least two → [G]. step_rewards: [N], for `batch` alone."""
    baseline = rewards.mean()
    if scale == "none":
        return rewards - baseline
    std = rewards.std() if scale == "group" else step_rewards.std()
    return (rewards - baseline) / (std + 1e-4)


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """PPO's pessimistic bound, as a loss, and where the clip is what binds. log_ratio: [B, T]; advantages: [B]."""
    ratio = log_ratio.exp()  # [B, T]
    free = ratio * advantages[:, None]
    clipped = ratio.clamp(1 - low, 1 + high) * advantages[:, None]
    return -free.minimum(clipped), clipped < free


def kl_penalty(logp: Tensor, ref_logp: Tensor) -> Tensor:
    """[B, T]. The low-variance estimate of KL(policy || reference): never negative, and 0 where the two agree."""
    d = (ref_logp - logp).clamp(-20, 20)  # e^d must not overflow
    return d.exp() - d - 1


def rollout_correction(trainer_logp: Tensor, engine_logp: Tensor, cap: float) -> Tensor:
    """[B, T]. The engine's arithmetic is not quite the trainer's, so weigh each token by the ratio of the two."""
    return (trainer_logp - engine_logp).nan_to_num(0).exp().clamp(max=cap)


def token_weight(length: int, step_lengths: list[int], loss_type: str, max_length: int) -> float:
    """The weight in the loss of each of a completion's `length` tokens. step_lengths: [N]."""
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
    """A micro-batch's part of the loss; for the log, each token's KL and clipping. For a new term, see has_gradient."""
    mask = weights > 0
    log_ratio = (logp - old_logp) * mask
    if args.importance_sampling_level == "sequence":  # GSPO: one ratio for a whole completion
        log_ratio = (log_ratio.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)).expand_as(logp)
    high = args.epsilon if args.epsilon_high is None else args.epsilon_high
    surrogate, clipped = clipped_surrogate(log_ratio, advantages, args.epsilon, high)
    kl = kl_penalty(logp, ref_logp)
    return ((correction * surrogate + args.beta * kl) * weights).sum(), kl, clipped


# ---- The loop


def train(args: Args) -> None:
    with Run("grpo", __file__, args, DEFAULT_REWARDS) as run:  # the checked data, and the output folder
        if run.finished:
            return
        accelerator = Accelerator(**accelerator_options(args.precision, run.world))
        policy = TrainablePolicy(args, run.world, run.rows, args.temperature, with_reference=args.beta > 0)
        reference = policy.reference() if args.beta > 0 else None  # the starting model, frozen
        groups = parameter_groups(policy, args.vision_lr_scale, args.weight_decay)
        adamw = torch.optim.AdamW(groups, betas=(args.adam_beta1, args.adam_beta2), fused=True)
        optimizer = run.restore(policy, adamw, accelerator)  # with --resume, from the newest checkpoint
        engine = start_engine(policy, args, args.max_completion_length)  # vLLM, unless --rollout says otherwise
        loader = run.begin(engine)
        G = args.num_generations
        sampling = Sampling(
            args.max_completion_length, G, args.temperature, args.top_p, args.top_k, args.repetition_penalty
        )

        for step in run.steps:
            meter = Meter()  # whatever is added to it goes to metrics.jsonl, curves.png and wandb

            # 1. Sample G completions of each prompt.
            samples = engine.generate(loader.next(meter), sampling)
            meter.lap("rollout")

            # 2. Score them: each gets its .reward.
            by_name = score(samples, run.rewards, policy.encoder)
            show = args.log_completions_steps and (step - 1) % args.log_completions_steps == 0
            meter.add_rollouts(samples, run.rewards, by_name, shown=G if show else 0)
            meter.lap("reward")
            if args.dynamic_sampling:
                samples = replace_flat_groups(samples, engine, sampling, loader, run, step, meter)

            # 3. Compare each with its group: each gets its .advantage, and the .weight of its tokens.
            compare(samples, run.world, meter, args)
            engine.sleep()  # with --vllm_sleep, vLLM frees its memory until it gets new weights
            if step == run.steps[0]:
                check_engine(policy, samples, args.max_logprob_gap)  # does it run the same model as the trainer?
            meter.lap("rollout")

            # 4. Learn: one update of the weights for each of --num_iterations passes over the samples.
            samples = [sample for sample in samples if has_gradient(sample, args)] or samples[:1]  # one, for the log
            share = lr_schedule(step, run.total_steps, args.warmup_ratio, args.lr_scheduler_type)
            learning_rate = args.learning_rate * share
            first_pass = []  # what later passes keep of each micro-batch
            for iteration in range(args.num_iterations):
                for number, batch in enumerate(policy.micro_batches(samples)):
                    ref_logp = reference(batch) if reference and iteration == 0 else None
                    # [B, T] each. .logp and .entropy are at --temperature, and both have a gradient.
                    # .raw_logp is at temperature 1, like the engine's, and has none.
                    scores = policy(batch)
                    if iteration == 0:
                        # The policy is still the one that sampled, so π_old costs no forward pass. Then ρ is exactly 1
                        # and nothing is clipped; but ρ has π's gradient, so this is the plain policy gradient.
                        old_logp = scores.logp.detach()
                        cap = args.vllm_importance_sampling_clip_max
                        correction = rollout_correction(scores.raw_logp, batch.engine_logp, cap)
                        first_pass.append((old_logp, old_logp if ref_logp is None else ref_logp, correction))
                        meter.add("rollout/logprob_gap", (scores.raw_logp - batch.engine_logp).abs(), batch.mask)
                    old_logp, ref_logp, correction = first_pass[number]

                    loss, kl, clipped = grpo_loss(
                        scores.logp, old_logp, ref_logp, correction, batch.advantages, batch.weights, args
                    )
                    accelerator.backward(loss)
                    meter.add_loss(loss / args.num_iterations)
                    meter.add("kl", kl if reference else 0 * kl, batch.mask)  # a mean over the tokens of the mask
                    meter.add("clip_fraction", clipped, batch.mask)
                    meter.add("entropy", scores.entropy, batch.mask)
                meter.lap("train")

                sum_gradients(policy)  # over the processes, once an update: DDP would hang, as they run different work
                norm = accelerator.clip_grad_norm_(policy.parameters(), args.max_grad_norm or math.inf)
                grad_norm = full_tensor(norm).item()
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate * group["scale"]
                if run.is_finite(grad_norm, step):
                    optimizer.step()
                optimizer.zero_grad()
                meter.lap("optimizer")

            # 5. Send the new weights to the engine.
            engine.load_weights(policy)
            meter.lap("weight_update")

            run.log(step, meter, grad_norm=grad_norm, learning_rate=learning_rate)
            last = step == run.total_steps
            if run.stop_requested() and not last:  # by SIGTERM, SIGUSR1 or Ctrl-C
                return run.stop(step)
            overdue = args.save_minutes and run.minutes_since_save() >= args.save_minutes
            if overdue or (args.save_steps and (step % args.save_steps == 0 or last)):
                run.save(step)
            if args.eval_data and (step % args.eval_steps == 0 or last):
                run.evaluate(step)
                if run.may_be_best(step):
                    run.save(step)

        run.finish()  # writes final/, and with --eval_data best/


# ---- The loop's bookkeeping. Each process holds whole groups, one after the other.


def score(samples: list[Sample], rewards: Rewards, encoder: PromptEncoder) -> dict[str, list]:
    """Give each sample its text and its reward, the weighted sum. Returns each single reward's values."""
    texts = [encoder.decode(sample) for sample in samples]
    totals, by_name = rewards(texts, [sample.prompt.row for sample in samples])
    for sample, text, total in zip(samples, texts, totals):
        sample.text, sample.reward = text, total
    return by_name


def groups_of(samples: list[Sample], size: int) -> list[list[Sample]]:
    return [samples[first : first + size] for first in range(0, len(samples), size)]


def rewarded(samples: list[Sample]) -> list[Sample]:
    """A reward is NaN where none applied, as after a failed call to a judge. It stays out of the statistics."""
    return [sample for sample in samples if not math.isnan(sample.reward)]


def is_flat(group: list[Sample]) -> bool:
    """Whether the rewards are all equal, so that every advantage is 0."""
    return len({sample.reward for sample in rewarded(group)}) < 2


def compare(samples: list[Sample], world: World, meter: Meter, args: Args) -> None:
    """Set .advantage and .weight. Both stay 0 where they do not apply. `gather` joins all processes' lists."""
    step_rewards = torch.tensor(world.gather([sample.reward for sample in rewarded(samples)]), dtype=torch.float64)
    groups = groups_of(samples, args.num_generations)
    for group in (rewarded(whole) for whole in groups if not is_flat(whole)):
        rewards = torch.tensor([sample.reward for sample in group], dtype=torch.float64)
        for sample, advantage in zip(group, group_advantages(rewards, step_rewards, args.scale_rewards).tolist()):
            sample.advantage = advantage
    meter.add("frac_reward_zero_std", [is_flat(group) for group in groups])

    lengths = [0 if sample.truncated and args.mask_truncated_completions else len(sample.ids) for sample in samples]
    step_lengths = world.gather(lengths)
    for sample, length in zip(samples, lengths):
        sample.weight = token_weight(length, step_lengths, args.loss_type, args.max_completion_length) if length else 0
    meter.set(tokens=sum(step_lengths))


def has_gradient(sample: Sample, args: Args) -> bool:
    """Others are not run. A term that you add to the loss, if it acts where the advantage is 0, must be named here."""
    return sample.weight > 0 and (sample.advantage != 0 or args.beta > 0)


def replace_flat_groups(
    samples: list[Sample], engine: Engine, sampling: Sampling, loader: Loader, run: Run, step: int, meter: Meter
) -> list[Sample]:
    """DAPO's dynamic sampling: other prompts take the place of flat groups, at most --dynamic_sampling times."""
    for attempt in range(1, run.args.dynamic_sampling + 1):
        kept = [sample for group in groups_of(samples, sampling.n) if not is_flat(group) for sample in group]
        flat = (len(samples) - len(kept)) // sampling.n
        meter.count("replaced_groups", flat)
        if not (count := sum(run.world.gather([flat]))):  # on all processes, which so stop together
            break
        fresh = engine.generate(loader.replacements(step, attempt, count, meter), sampling)
        score(fresh, run.rewards, engine.policy.encoder)
        samples = kept + fresh
    return samples


def main(argv: list[str] | None = None) -> None:
    train(build_parser().parse_args(argv))


if __name__ == "__main__":
    run_main(main)
