"""Supervised fine-tuning: train the model on the answers in the rows.

The loss is the cross-entropy of the assistant's tokens, each answer's end of turn included, averaged over all such
tokens of the step. Rows are packed into a token tree, with no padding, and questions on the same photos share them.

    accelerate launch sft.py --data data/sft.parquet --output_dir runs/sft
    python sft.py --model random:lfm2-vl-tiny --data data/sft.parquet --output_dir runs/sft --learning_rate 1e-3

The defaults are the published recipe's, but few rows get a smaller batch and more epochs.
"""

import math
from contextlib import ExitStack

import torch
from accelerate import Accelerator
from torch import Tensor

from nanoground import flags
from nanoground.errors import run_main
from nanoground.model.distributed import World, full_tensor
from nanoground.model.memory import fit_token_budget, naming_out_of_memory
from nanoground.model.samples import Sample
from nanoground.model.trainable import TrainablePolicy
from nanoground.parser import Args, Parser, check_flags
from nanoground.rewards.weighted import Rewards, add_reward_flags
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

# The published recipe's numbers. They only bound a flag that is unset: to fix its value, give that flag a default.
MAX_BATCH_SIZE = 128
MIN_EPOCHS = 1
MIN_COMPLETION_LENGTH = 256
MAX_EVAL_STEPS = 1000


# fmt: off
def build_parser() -> Parser:
    """Defines the hyperparameters. A default that you edit here runs exactly as if you had typed it."""
    parser = Parser(__doc__, usage="--data FILE --output_dir DIR [flags]")
    add = parser.add_argument
    add("--model", default="LiquidAI/LFM2.5-VL-1.6B", help="a hub name, a folder, or random:lfm2-vl-tiny")
    add("--data", required=True, help="rows, in parquet or JSON Lines")
    add("--output_dir", required=True, help="a new folder for metrics.jsonl, checkpoints and final/")
    add("--seed", type=flags.NATURAL, default=0, help="of the data's order, its transforms and any random weights")

    add, more = parser.group("batches")  # `more` flags are shown by --help_all
    add("--batch_size", type=flags.COUNT, default=None,
        help=f"rows a step, over all processes. Unset: {MAX_BATCH_SIZE}, or fewer where there are few rows")
    more("--questions_per_photo", type=flags.COUNT, default=4, help="rows on one photo that stay together")
    add("--epochs", type=flags.POSITIVE, default=None,
        help=f"passes over the data. Unset: {MIN_EPOCHS}, or more where there are few rows")
    add("--max_steps", type=flags.NATURAL, help="overrides --epochs; 0 saves the model untouched")
    more("--min_steps", type=flags.NATURAL, default=500,
         help="few rows get a smaller batch and more epochs, where those are unset, to reach this many steps")
    add("--max_completion_length", type=flags.COUNT, default=None,
        help=f"tokens of an answer in evaluation. Unset: {MIN_COMPLETION_LENGTH}, or more where the targets need it")

    add, more = parser.group("optimizer")
    add("--learning_rate", type=flags.NON_NEGATIVE, default=5e-5, help="the peak")
    more("--vision_lr_scale", type=flags.NON_NEGATIVE, default=0.1, help="the vision tower's share of it")
    more("--lr_scheduler_type", choices=("cosine", "linear", "constant"), default="cosine", help="after the warm-up")
    more("--warmup_ratio", type=flags.SHARE, default=0.03, help="share of the steps")
    more("--max_grad_norm", type=flags.NON_NEGATIVE, default=1.0, help="0 does not clip")
    add("--weight_decay", type=flags.NON_NEGATIVE, default=0.0, help="on matrices, not on gains and biases")
    more("--adam_beta1", type=flags.ADAM_BETA, default=0.9, help="decay of the gradient's mean")
    more("--adam_beta2", type=flags.ADAM_BETA, default=0.999, help="decay of its square's mean")

    flags.add_training_machinery(parser)
    add_reward_flags(parser)  # only --eval_data is sampled and scored here
    parser.set_defaults(rollout="transformers")
    return parser
# fmt: on


def cross_entropy(logp: Tensor, mask: Tensor, step_tokens: int) -> Tensor:
    """Returns a micro-batch's part of the step's loss. logp, mask: [B, T].

    Dividing by the whole step's tokens, not by the micro-batch's, gives one gradient however the step is split.
    """
    return -(logp * mask).sum() / max(step_tokens, 1)


def train(args: Args, data: RunData, rewards: Rewards, folder: RunFolder, cleanup: ExitStack) -> None:
    """Builds the model and the run's other parts, and takes the steps. `cleanup` closes the parts afterwards."""
    world, plan = folder.world, folder.plan
    stop_signal = cleanup.enter_context(StopSignal(world))  # SIGTERM, SIGUSR1 or Ctrl-C
    accelerator = Accelerator(**accelerator_options(args.precision, world))
    policy = TrainablePolicy(args, world, data.rows)
    cleanup.enter_context(naming_out_of_memory(policy))
    folder.check_same_model(policy)
    if folder.start == 0:
        check_target_sizes(policy, data.rows)
    guard = NonFiniteGuard(accelerator, args.max_skipped_steps, world)
    groups = parameter_groups(policy, args.vision_lr_scale, args.weight_decay)
    adamw = torch.optim.AdamW(groups, betas=(args.adam_beta1, args.adam_beta2), fused=True)
    optimizer = accelerator.prepare_optimizer(adamw)

    max_length = fit_completion_length(policy, data.rows, data.eval_files, MIN_COMPLETION_LENGTH)
    validation = cleanup.enter_context(Validation(folder, policy, data, rewards, max_length))
    policy.token_budget = fit_token_budget(policy, data.rows, validation.held_bytes)
    order = DataOrder(data.rows, plan.batch_size, args.seed, args.questions_per_photo)
    loader = cleanup.enter_context(Loader(data.rows, order, policy, folder.steps))
    log = cleanup.enter_context(TrainLog(folder, folder.write_record(policy, max_length), rewards))
    checkpoints = Checkpoints(folder, policy, optimizer, guard, validation)
    for step in validation.due_at_start:  # in a new run, step 0: the starting model may be the best
        checkpoints.restore(step)
        log.add_scores(validation.evaluate(step))
    checkpoints.restore(folder.start)  # with --resume, the newest checkpoint

    for step in folder.steps:
        meter = Meter()
        prompts = loader.next(meter)  # this process's share of the batch
        samples = [Sample(prompt, prompt.answer, also_scored=prompt.earlier_answers) for prompt in prompts]
        tokens = sum(world.gather([len(sample.scored) for sample in samples]))  # on all processes

        for batch in policy.micro_batches(samples):
            scores = policy(batch)  # .logp and .entropy, [B, T] each
            loss = cross_entropy(scores.logp, batch.mask, tokens)
            accelerator.backward(loss)
            meter.add_loss(loss)
            meter.add("entropy", scores.entropy, batch.mask)
        meter.lap("train")

        lr = args.learning_rate * lr_schedule(step, plan.total_steps, args.warmup_ratio, args.lr_scheduler_type)
        sum_gradients(policy)  # over the processes, once a step: DDP would hang, as they run different work
        grad_norm = full_tensor(accelerator.clip_grad_norm_(policy.parameters(), args.max_grad_norm or math.inf)).item()
        for group in optimizer.param_groups:
            group["lr"] = lr * group["scale"]
        if guard.is_finite(grad_norm, step):
            optimizer.step()
        optimizer.zero_grad()
        meter.lap("optimizer")

        log.write(step, meter, tokens=tokens, grad_norm=grad_norm, learning_rate=lr)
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


def run(args: Args) -> None:
    """Checks the flags, the data and the output folder, so that a mistake does not wait for the model. Then trains."""
    check_flags(args)
    check_output_dir(args)
    rewards = Rewards(args)
    data = read_run_data(args)
    for rows in data.eval_files:
        rewards.check(rows)
    plan = make_plan(args, len(data.rows), "batch_size", MAX_BATCH_SIZE, MIN_EPOCHS, MAX_EVAL_STEPS)
    world = World(args.fsdp_offload)
    world.print(f"{len(data.rows):,} rows: {plan}")
    with RunFolder(args, "sft", __file__, data.rows, plan, world) as folder, ExitStack() as cleanup:
        if not folder.finished:
            train(args, data, rewards, folder, cleanup)


def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    run(with_stored_flags(args))  # with --resume, the run's stored values take the place of the defaults


if __name__ == "__main__":
    run_main(main)
