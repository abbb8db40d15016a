"""export.py's files in the real llama-server."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest

import evaluate
import export
import predict
from nanoground.data.rows import read_rows
from nanoground.errors import UserError
from tests.llama_cpp_helpers import SMOLVLM, TRAINED_SIZE, llama_server, readme_block, scenes, train
from tests.train_helpers import ROOT
from utils import iou

pytestmark = pytest.mark.llama_cpp
CHECKOUT = Path(os.environ.get("NANOGROUND_LLAMA_CPP", ROOT / ".venv/llama.cpp")).absolute()
SIZES = {"small": (100, 80), "large": (1500, 1200)}  # llama.cpp's tile is 512 pixels, and the model's 128


def score(home, name, *flags, data=None):
    data = data or [home / size / f"{size}.parquet" for size in SIZES]
    flags = ["--model", home / "whole/final", "--data", *data, "--output_dir", home / name, "--report_rows", 0, *flags]
    evaluate.main(list(map(str, flags)))
    return json.loads((home / name / "scores.json").read_text())


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    assert (CHECKOUT / "build/bin/llama-server").exists(), "run scripts/install_llama_cpp.sh"
    folder = tmp_path_factory.mktemp("llama_cpp")
    export.main(["--model", str(train(folder)), "--llama_cpp", str(CHECKOUT), "--output_dir", str(folder / "f16")])
    for seed, (name, size) in enumerate(SIZES.items(), 1):
        scenes(folder / name, 100, size, seed)
    return folder


@pytest.fixture(scope="module")
def url(home):
    with llama_server(CHECKOUT, home / "f16") as url:
        yield url


def test_f16_finds_the_boxes_that_transformers_finds(home, url, capsys):
    assert sorted(os.listdir(home / "f16")) == ["README.md", "mmproj.gguf", "model.gguf"]
    ours = score(home, "transformers", "--rollout", "transformers")
    theirs = score(home, "served", "--server_url", url, "--baseline", home / "transformers")
    assert "the server's log-probs" not in capsys.readouterr().err
    for size in SIZES:
        assert 0 < theirs[size]["answered_by"]["logprob_gap"] < 0.1
        assert theirs[size]["n"] == 100 and theirs[size]["iou_f1"] > 2 * theirs[size]["blind"]["iou_f1"]
        assert abs(theirs[size]["baseline"]["difference"]["iou_f1"]) < 0.01
        assert theirs[size]["map@0.5"] == pytest.approx(ours[size]["map@0.5"], abs=0.03)
    pairs = zip(*(lines(home / name / "predictions.jsonl") for name in ("transformers", "served")), strict=True)
    assert sum(a["completion"] == b["completion"] for a, b in pairs) >= 180


@pytest.mark.parametrize("size", SIZES)
def test_the_readmes_client_gets_the_box_of_predict(home, url, size, tmp_path):
    query = json.loads((home / "whole/final/nanoground.json").read_text())["example_query"]
    row = next(row for row in read_rows(home / size / f"{size}.parquet") if query in row.solution)
    (tmp_path / "client.py").write_text(readme_block(home / "f16", "python"))
    command = [sys.executable, tmp_path / "client.py", row.images[0]]
    (box,) = json.loads(subprocess.check_output(command, env=os.environ | {"SERVER_URL": url}))
    flags = ["--model", home / "whole/final", "--images", *row.images, "--query", query, "--server_url", url]
    predict.main([*map(str, flags), "--output_dir", str(tmp_path / "out")])
    (found,) = lines(tmp_path / "out/detections.jsonl")[0]["boxes"]
    assert box["label"] == found["label"] and 0 < found["score"] < 1
    thousandths = [1000 * value / SIZES[size][i % 2] for i, value in enumerate(found["bbox"])]
    assert thousandths == pytest.approx(box["bbox_2d"], abs=20)


@pytest.mark.parametrize("with_model", [True, False], ids=["a model without weights", "no model"])
def test_the_server_labels_a_folder(home, url, with_model, tmp_path):
    size = (500, 400) if with_model else TRAINED_SIZE  # only --model tells predict.py to scale it to the trained size
    rows = [row for row in read_rows(scenes(tmp_path / "new", 150, size, seed=4)) if "red square" in row.solution][:30]
    (tmp_path / "photos").mkdir()  # only red squares, since the model was taught no question about an absent one
    targets = {shutil.copy(row.images[0], tmp_path / "photos"): json.loads(row.solution)[0]["bbox"] for row in rows}
    shutil.copytree(home / "whole/final", tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = ["--server_url", url, "--images", tmp_path / "photos", "--query", "red square"]
    flags += ["--model", tmp_path / "model"] if with_model else []
    predict.main([*map(str, flags), "--output_dir", str(tmp_path / "out")])

    overlaps = []
    for line in lines(tmp_path / "out/detections.jsonl"):
        target = [edge * side for edge, side in zip(targets[line["image"]], size * 2)]
        overlaps.append(iou(line["boxes"][0]["bbox"], target) if line["boxes"] else 0)
    print(f"mean IoU {mean(overlaps):.3f}")
    assert len(overlaps) == 30 and mean(overlaps) >= 0.6
    assert json.loads((tmp_path / "out/summary.json").read_text())["answered_by"]["model"] == "model.gguf"


def test_a_server_with_its_own_image_size_is_refused(home):
    with (
        llama_server(CHECKOUT, home / "f16", "--image-min-tokens", "64") as url,
        pytest.raises(UserError, match="the server made a prompt of .* tokens, and training one of 38"),
    ):
        score(home, "resized", "--server_url", url)


def test_quantizing_halves_the_file_and_keeps_the_boxes(home, tmp_path):
    """The converter takes long to start, so one that copies its earlier output stands in."""
    (tmp_path / "build").symlink_to(CHECKOUT / "build")
    (tmp_path / "convert_hf_to_gguf.py").write_text(
        "import pathlib, shutil, sys\n"
        "out = pathlib.Path(sys.argv[sys.argv.index('--outfile') + 1])\n"
        f"shutil.copy(pathlib.Path({str(home / 'f16')!r}, out.name), out)"
    )
    flags = ["--model", str(home / "whole/final"), "--llama_cpp", str(tmp_path), "--output_dir", str(home / "q8")]
    with pytest.raises(UserError, match="(?s)quantizing to Q9 failed.*Q9"):
        export.main([*flags, "--quantize", "Q9"])
    export.main([*flags, "--quantize", "Q8_0"])
    assert (home / "q8/model.gguf").stat().st_size < 0.65 * (home / "f16/model.gguf").stat().st_size
    with llama_server(CHECKOUT, home / "q8") as url:
        few = scenes(home / "few", 12, SIZES["small"], 3)
        assert score(home, "quantized", "--server_url", url, data=[few])["few"]["iou_f1"] > 0.5


def test_the_pretrained_smolvlm_is_refused(tmp_path):
    with pytest.raises(UserError, match="always cuts SmolVLM's photos into tiles"):
        export.main(["--model", SMOLVLM, "--llama_cpp", str(CHECKOUT), "--output_dir", str(tmp_path / "gguf")])
