"""Supervised fine-tuning: teach the model the answers in the rows.

The loss is the cross-entropy of the assistant's tokens, each answer's end of turn included, averaged over all such
tokens of the step. Rows are packed into a token tree, with no padding, and questions on the same photos share them.

    accelerate launch sft.py --data data/sft.parquet --output_dir runs/sft
    python sft.py --model random:lfm2-vl-tiny --data data/sft.parquet --output_dir runs/sft --learning_rate 1e-3

The defaults are the published recipe's.
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

import evaluate
import utils
from nanoground import flags
from nanoground.errors import run_main
from nanoground.preflight import preflight
from nanoground.rewards import Rewards, add_reward_flags

if TYPE_CHECKING:
    from torch import Tensor


# fmt: off
def build_parser() -> argparse.ArgumentParser:
    parser = flags.Parser(description=__doc__)
    add = parser.add_argument
    add("--model", default="LiquidAI/LFM2.5-VL-1.6B", help="a hub name, a folder, or random:lfm2-vl-tiny")
    add("--data", required=True, help="rows, in parquet or JSON Lines")
    add("--output_dir", required=True, help="a new folder for metrics.jsonl, checkpoints and final/")
    add("--seed", type=flags.NATURAL, default=0, help="of the data's order and of any random weights")

    add = parser.add_argument_group("batches").add_argument
    add("--batch_size", type=flags.COUNT, default=128, help="rows a step, over all processes")
    add("--questions_per_photo", type=flags.COUNT, default=4, help="rows on one photo that stay together")
    add("--epochs", type=flags.POSITIVE, default=1, help="passes over the data")
    add("--max_steps", type=flags.NATURAL, help="overrides --epochs; 0 saves the model untouched")
    add("--max_completion_length", type=flags.COUNT, default=256, help="tokens in an answer to --eval_data")

    add = parser.add_argument_group("optimizer").add_argument
    add("--learning_rate", type=flags.NON_NEGATIVE, default=5e-5, help="the peak")
    add("--vision_lr_scale", type=flags.NON_NEGATIVE, default=0.1, help="the vision tower's share of it")
    add("--lr_scheduler_type", choices=("cosine", "constant"), default="cosine", help="after the warm-up")
    add("--warmup_ratio", type=flags.SHARE, default=0.03, help="share of the steps")
    add("--max_grad_norm", type=flags.NON_NEGATIVE, default=1.0, help="0 does not clip")
    add("--weight_decay", type=flags.NON_NEGATIVE, default=0.0, help="on matrices, not on gains and biases")
    add("--adam_beta1", type=flags.ADAM_BETA, default=0.9, help="decay of the gradient's mean")
    add("--adam_beta2", type=flags.ADAM_BETA, default=0.999, help="decay of its square's mean")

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


def train(args: argparse.Namespace) -> None:
    rows, eval_sets = preflight(args)
    rewards = Rewards(args, utils.BOX_REWARDS)
    for each in eval_sets.values():
        rewards.check(each)

    # Imported late, so that --help and a mistake in the data do not wait for torch.
    from nanoground.optimizer import Optimizer
    from nanoground.policy import Policy
    from nanoground.run import Run
    from nanoground.samples import Sample
    from nanoground.validation import Validation

    with Run("sft", args, rows, args.batch_size, args.questions_per_photo) as run:
        if run.finished:
            return
        policy = Policy(args, run.world, utils.reconcile_image_tokens, rows)
        optimizer = Optimizer(policy, args, run.total_steps)
        run.restore(optimizer)

        for step, prompts in run.steps(Validation(policy, eval_sets, evaluate, rewards)):
            samples = [Sample(prompt, prompt.answer, also_scored=prompt.earlier_answers) for prompt in prompts]
            step_tokens = sum(run.world.gather([len(sample.scored) for sample in samples]))

            with run.timed("train"):
                for batch in policy.micro_batches(samples):
                    scores = policy(batch)
                    loss = cross_entropy(scores.logp, batch.mask, step_tokens)
                    optimizer.scale(loss).backward()
                    run.meter.add_loss(loss)
                    run.meter.add("entropy", scores.entropy, batch.mask)

            with run.timed("optimizer"):
                grad_norm = optimizer.clip()
                optimizer.step(step)
            run.report({"grad_norm": grad_norm, "tokens": step_tokens})


def main(argv: list[str] | None = None) -> None:
    train(build_parser().parse_args(argv))


if __name__ == "__main__":
    run_main(main)
