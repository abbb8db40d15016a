"""In bf16 a weight plus a small update is nearest to the weight itself. The update must survive all the same."""

import pytest
import torch

from nanoground.model.distributed import World
from nanoground.model.lora import round_stochastically
from nanoground.model.policy import load_policy
from nanoground.model.saving import stock_weights
from tests.train_helpers import make_policy, parse, rows_file, train, weights


def test_grpos_update_on_a_merged_model_reaches_the_engine_and_predict(tmp_path):
    """The two LoRA stages of finetune.sh."""
    data, flags = rows_file(tmp_path), ["--max_steps", 2, "--lora_rank", 16, "--lora_vision", "--precision", "bf16"]
    train("sft", data, tmp_path / "sft", *flags, "--learning_rate", 2e-4)
    train("grpo", data, tmp_path / "grpo", *flags, "--learning_rate", 1e-5, model=tmp_path / "sft/final")
    halves = {name.removeprefix("base_model.model."): x for name, x in weights(tmp_path / "grpo/final/adapter").items()}
    true = {
        name.replace(".lora_A", ""): 2 * halves[name.replace("lora_A", "lora_B")] @ down
        for name, down in halves.items()
        if "lora_A" in name
    }

    def loaded(folder):
        return load_policy(parse(tmp_path / folder, "--precision", "bf16"), World()).model.state_dict()

    before = loaded("sft/final")
    sent = dict(stock_weights(make_policy(tmp_path / "grpo/final/adapter", "--precision", "bf16"), stored_names=False))
    for after in (sent, loaded("grpo/final")):
        moved = sum(((after[name].bfloat16().float() - before[name].float()) * true[name]).sum() for name in true)
        projection = moved / sum(update.square().sum() for update in true.values())
        print(f"{projection:.3f}")
        assert 0.9 < projection < 1.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_the_mean_and_leaves_what_is_exact(dtype):
    exact = torch.tensor([1.0, -0.25, 0.0, 0.3]).to(dtype).float()[:, None].repeat(1, 100_000)
    assert torch.equal(round_stochastically(exact, dtype).float(), exact)
    for update in (-1e-4, 1e-4):
        rounded = round_stochastically(exact + update, dtype)
        assert (rounded.double() - exact).mean(1).tolist() == pytest.approx([update] * 4, rel=0.1)
        assert torch.equal(rounded, round_stochastically(exact + update, dtype))
