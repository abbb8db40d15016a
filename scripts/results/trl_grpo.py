"""TRL's GRPOTrainer under grpo.py's flags, for comparing learning curves. Writes metrics.jsonl and final/."""

from pathlib import Path
from typing import Any

import datasets
import torch
from trl import GRPOConfig, GRPOTrainer

import grpo
from nanoground.data.rows import read_rows
from nanoground.model.settings import Settings
from nanoground.rewards.weighted import Rewards
from nanoground.training.metrics import METRICS, write_metrics

SAME_NAME = (
    *("output_dir", "seed", "max_steps", "num_generations", "max_completion_length", "temperature", "beta", "epsilon"),
    *("loss_type", "scale_rewards", "mask_truncated_completions", "learning_rate", "lr_scheduler_type"),
    "max_grad_norm",
)


def main() -> None:
    args = grpo.build_parser().parse_args()
    rows, rewards = list(read_rows(args.data)), Rewards(args, grpo.DEFAULT_REWARDS)

    def reward(completions: list[Any], number: list[int], **_: Any) -> list[float]:
        return rewards([completion[0]["content"] for completion in completions], [rows[i] for i in number])[0]

    def records() -> Any:
        for number, row in enumerate(rows):
            parts = [{"type": part["type"], "text": part.get("text")} for part in row.prompt[0]["content"]]
            yield {"number": number, "images": row.images, "prompt": [{"role": "user", "content": parts}]}

    data = datasets.Dataset.from_list(list(records())).cast_column("images", datasets.List(datasets.Image()))
    config = GRPOConfig(
        **{name: vars(args)[name] for name in SAME_NAME},
        per_device_train_batch_size=args.prompts_per_step * args.num_generations,
        warmup_steps=args.warmup_ratio,
        use_bias_correction_kl=False,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        logging_steps=1,
        report_to="none",
    )
    trainer = GRPOTrainer(args.model, reward, config, data)
    named = list(trainer.model.named_parameters())
    groups = [
        {"params": [p for name, p in named if ("vision_tower" in name) == tower], "lr": args.learning_rate * scale}
        for tower, scale in ((False, 1.0), (True, args.vision_lr_scale))
    ]
    betas = args.adam_beta1, args.adam_beta2
    trainer.optimizer = torch.optim.AdamW(groups, betas=betas, weight_decay=args.weight_decay, fused=True)
    trainer.train()

    out = Path(args.output_dir)
    trainer.save_model(str(out / "final"))
    Settings.of(args).save(out / "final")
    write_metrics(out / METRICS, (line for line in trainer.state.log_history if "reward" in line))


if __name__ == "__main__":
    main()
