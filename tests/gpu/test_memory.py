"""The memory estimate against peaks at real shapes, and the manual's table of what fits."""

import pytest

from tests.gpu.real_shapes import Step
from tests.train_helpers import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("card")]
LORA = ["--lora_rank", 16, "--lora_vision"]
WAYS = {"all weights": [], "LoRA": LORA, "LoRA, checkpointing": [*LORA, "--gradient_checkpointing"]}
SHAPES = ["smolvlm-256m", "lfm2-vl-450m", "lfm2-vl-1.6b", "qwen3-vl-2b", "qwen2.5-vl-3b"]


def in_the_manual(shape, way):
    (line,) = (line for line in (ROOT / "docs/training.md").read_text().splitlines() if line.startswith(f"| `{shape}`"))
    return line.split("|")[2 + list(WAYS).index(way)].strip()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("shape", [*SHAPES, pytest.param("lfm3-vl-2b", marks=pytest.mark.newest)])
def test_the_estimate_is_at_most_a_quarter_over_the_peak_on_short_rows_and_on_the_longest(tmp_path, shape, way):
    step = Step(tmp_path, shape, *WAYS[way])
    side, images = 448 if "2.5" in shape else 512, 4 if "smolvlm" in shape else 1  # 256 tokens, or 64
    budgets = [step.estimate.budget(size * 2**30) for size in (16, 24, 80)]
    cell = " / ".join(f"{budget:,}" if budget >= 512 else "–" for budget in budgets)
    for rows, per_row, answer in (6 * images, 1, 40), (1, 29 * images, 200):
        tokens, peak, estimated = step.measure(rows, per_row, side, answer)
        print(f"\n{shape}; {way}; {cell}; {tokens} tokens; {peak / 1e9:.1f} GB; {estimated / peak:.3f}")
        assert 1 <= estimated / peak <= 1.25
    assert 7600 < tokens <= step.policy.args.max_prompt_length and cell == in_the_manual(shape, way)


def test_attention_keeps_no_copy_of_the_keys_for_each_block(tmp_path):
    tokens, peak, _ = Step(tmp_path, "qwen3-vl-2b", "--lora_rank", 16).measure(2, 30, 512, 50)
    print(f"\n{tokens} tokens; {peak / 1e9:.1f} GB")
    assert tokens > 2 * 7750 and peak < 70e9  # with the copies, 93
