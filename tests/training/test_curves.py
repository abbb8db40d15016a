import json

from PIL import Image

from nanoground.training.curves import choose_panels, plot_curves, read_curves


def test_only_finite_numbers_are_read_and_a_repeated_step_counts_once(tmp_path):
    lines = [
        {"step": 0, "eval/test/iou_f1": 0.1},
        {"step": 2, "loss": 9, "kl": None, "samples": ["a"], "note": "x", "grad_norm": float("nan")},
        {"step": 1, "loss": 3.5},
        {"step": 2, "loss": 2},
    ]
    (tmp_path / "m.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 3, "lo')
    curves = read_curves(tmp_path / "m.jsonl")
    assert curves == {"eval/test/iou_f1": {0: 0.1}, "loss": {1: 3.5, 2: 2}} and list(curves["loss"]) == [1, 2]


def test_keys_go_to_their_panels():
    keys = ["reward/format", "reward", "eval/a/iou_f1", "eval/a/reward/iou_f1", "eval/b/iou_f1", "time/rollout", "mine"]
    expected = {"reward": ["reward", "reward/format"], "held-out IoU-F1": ["eval/a/iou_f1", "eval/b/iou_f1"]}
    assert choose_panels(keys) == expected | {"mine": ["mine"]}


def test_a_run_is_drawn_and_an_empty_one_is_not(tmp_path):
    def has_a_curve(lines):
        (tmp_path / "m.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        plot_curves(tmp_path / "m.jsonl", tmp_path / "m.png")
        return (31, 119, 180) in {
            color for _, color in Image.open(tmp_path / "m.png").convert("RGB").getcolors(1 << 20)
        }

    assert has_a_curve([{"step": step, "loss": 1 / step, "eval/a$_$/iou_f1": 0.5} for step in range(1, 100)])
    assert not has_a_curve([])


def test_a_metric_that_stays_at_zero_gets_no_panel(tmp_path, monkeypatch):
    drawn = {}
    monkeypatch.setattr("nanoground.training.curves.draw", lambda panels, _: drawn.update(panels))
    lines = [{"step": step, "loss": 0.5, "kl": 0, "clip_fraction": 0.0, "entropy": step - 1} for step in (1, 2)]
    (tmp_path / "m.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    plot_curves(tmp_path / "m.jsonl", tmp_path / "m.png")
    assert list(drawn) == ["loss", "entropy"]
