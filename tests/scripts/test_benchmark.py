"""The benchmark's cases of decoding, on a tiny model. No time is asserted."""

import json
import sys
import tempfile
from pathlib import Path

from scripts.benchmark import __main__ as benchmark
from scripts.benchmark import sides
from tests.train_helpers import LFM2


def test_every_way_to_answer_is_timed_in_each_round_on_a_model_that_is_prepared_once(tmp_path, monkeypatch, capsys):
    turns, asked, generate = [], [], sides.TransformersEngine.generate

    def in_this_process(side, work):
        turns.append(side)
        return sides.SIDES[side](work, Path(tempfile.mkdtemp(dir=tmp_path)))

    def noting(engine, prompts, sampling):
        asked.append((sampling.n, sampling.temperature, sampling.for_training))
        return generate(engine, prompts, sampling)

    monkeypatch.setattr(benchmark, "run_side", in_this_process)
    monkeypatch.setattr(benchmark, "find_spec", lambda _: None)
    monkeypatch.setattr(benchmark, "TOKENS_PER_BOX", 0)
    monkeypatch.setattr(sides.TransformersEngine, "generate", noting)
    for case in ("vote", "label"):
        flags = [f"--model={LFM2}", f"--models_dir={tmp_path}/models", f"--output={tmp_path}/{case}.json"]
        monkeypatch.setattr(sys, "argv", ["benchmark", "--cases", case, "--rounds", "2", *flags])
        benchmark.main()

    assert turns == ["export", "vote", "label"]
    assert asked[:9] == [(8, 1, False), (1, 0, False), (1, 1, False)] * 3
    for case, ways in (("vote", 4), ("label", 2)):
        assert [len(rounds) for rounds in json.loads((tmp_path / f"{case}.json").read_text())[case].values()] == [
            2
        ] * ways
    assert capsys.readouterr().out.count("the time of our samples") == 3
