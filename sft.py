"""Supervised fine-tuning: train the model on the answers in the rows.

The loss is the cross-entropy of the assistant's tokens, each answer's end of turn included, averaged over all such
tokens of the step. Rows are packed into a token tree, with no padding, and questions on the same photos share them.

    accelerate launch sft.py --data data/sft.parquet --output_dir runs/sft
    python sft.py --model random:lfm2-vl-tiny --data data/sft.parquet --output_dir runs/sft --learning_rate 1e-3

The defaults are the published recipe's, but few rows get a smaller batch and more epochs.
"""

import math

import torch
from accelerate import Accelerator
from torch import Tensor

from nanoground import flags
from nanoground.errors import run_main
from nanoground.model.distributed import full_tensor
from nanoground.model.samples import Sample
from nanoground.model.trainable import TrainablePolicy
from nanoground.parser import Args, Parser
from nanoground.rewards.weighted import add_reward_flags
from nanoground.training.metrics import Meter
from nanoground.training.optimization import accelerator_options, lr_schedule, parameter_groups, sum_gradients
from nanoground.training.run import Run


# fmt: off
def build_parser() -> Parser:
    parser = Parser(__doc__, usage="--data FILE --output_dir DIR [flags]")
    add = parser.add_argument
    add("--model", default="LiquidAI/LFM2.5-VL-1.6B", help="a hub name, a folder, or random:lfm2-vl-tiny")
    add("--data", required=True, help="rows, in parquet or JSON Lines")
    add("--output_dir", required=True, help="a new folder for metrics.jsonl, checkpoints and final/")
    add("--seed", type=flags.NATURAL, default=0, help="of the data's order, its transforms and any random weights")

    add, more = parser.group("batches")  # `more` flags are shown by --help_all
    add("--batch_size", type=flags.COUNT, default=128, help="rows a step, over all processes")
    more("--questions_per_photo", type=flags.COUNT, default=4, help="rows on one photo that stay together")
    add("--epochs", type=flags.POSITIVE, default=1, help="passes over the data")
    add("--max_steps", type=flags.NATURAL, help="overrides --epochs; 0 saves the model untouched")
    more("--min_steps", type=flags.NATURAL, default=500,
         help="few rows get a smaller batch and more epochs, where those are unset, to reach this many steps")
    add("--max_completion_length", type=flags.COUNT, default=256, help="tokens; unset, more where the targets need it")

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
    """A micro-batch's part of the step's loss. logp, mask: [B, T].

    Dividing by the whole step's tokens, not by the micro-batch's, gives one gradient however the step is split.
    """
    return -(logp * mask).sum() / max(step_tokens, 1)


def train(args: Args) -> None:
    with Run("sft", __file__, args) as run:  # the checked data, and the output folder: checkpoints, log and scores
        if run.finished:
            return
        accelerator = Accelerator(**accelerator_options(args.precision, run.world))
        policy = TrainablePolicy(args, run.world, run.rows)
        groups = parameter_groups(policy, args.vision_lr_scale, args.weight_decay)
        adamw = torch.optim.AdamW(groups, betas=(args.adam_beta1, args.adam_beta2), fused=True)
        optimizer = run.restore(policy, adamw, accelerator)  # with --resume, from the newest checkpoint
        loader = run.begin()

        for step in run.steps:
            meter = Meter()
            prompts = loader.next(meter)  # this process's share of the batch
            samples = [Sample(prompt, prompt.answer, also_scored=prompt.earlier_answers) for prompt in prompts]
            tokens = sum(run.world.gather([len(sample.scored) for sample in samples]))  # on all processes

            for batch in policy.micro_batches(samples):
                scores = policy(batch)  # .logp and .entropy, [B, T] each
                loss = cross_entropy(scores.logp, batch.mask, tokens)
                accelerator.backward(loss)
                meter.add_loss(loss)
                meter.add("entropy", scores.entropy, batch.mask)
            meter.lap("train")

            share = lr_schedule(step, run.total_steps, args.warmup_ratio, args.lr_scheduler_type)
            learning_rate = args.learning_rate * share
            sum_gradients(policy)  # over the processes, once a step: DDP would hang, as they run different work
            norm = accelerator.clip_grad_norm_(policy.parameters(), args.max_grad_norm or math.inf)
            grad_norm = full_tensor(norm).item()
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group["scale"]
            if run.is_finite(grad_norm, step):
                optimizer.step()
            optimizer.zero_grad()
            meter.lap("optimizer")

            run.log(step, meter, tokens=tokens, grad_norm=grad_norm, learning_rate=learning_rate)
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


def main(argv: list[str] | None = None) -> None:
    train(build_parser().parse_args(argv))


if __name__ == "__main__":
    run_main(main)
