"""--server_url against a stand-in on loopback. tests/stages/test_llama_cpp.py has the real llama-server."""

import base64
import io
import itertools
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import evaluate
import predict
import prepare_data
from nanoground import load_detector
from nanoground.data.phrasings import format_hint
from nanoground.data.rows import read_rows
from nanoground.errors import UserError
from nanoground.model.samples import Sampling
from nanoground.rewards.endpoints import openai_client
from tests.rewards.servers import PAGE, Handler, serve
from tests.train_helpers import BOX, LFM2, encode, launch, make_engine, make_policy, photo, row, rows_file, train

TOKENS = ['[{"label": "', "café", '", "bbox_2d": [', "100", ", 200", ", 500", ", 750", "]}]"]  # BOX, in 0-1000
PIXELS = [64, 96, 320, 360]  # the same on wide.png
SCORE = math.exp(-0.25 * 4)  # three tokens before the digits, and the digits' mean


def reply(tokens=TOKENS, **changes):
    """A whole chat completion. `changes` replace a field, wherever it stands; `...` leaves it out."""

    def changed(**fields):
        fields = {name: changes.get(name, value) for name, value in fields.items()}
        return {name: value for name, value in fields.items() if value is not ...}

    pieces = [token if isinstance(token, bytes) else token.encode() for token in tokens]
    entries = [changed(token=piece.decode(errors="replace"), bytes=list(piece), logprob=-0.25) for piece in pieces]
    message = changed(role="assistant", content=b"".join(pieces).decode(), reasoning_content=...)
    choice = changed(message=message, finish_reason="stop", logprobs={"content": entries})
    return 200, changed(choices=[choice], usage={"completion_tokens": 1}, model="big-model")


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SERVER_URL", "")  # the client sets it
    photo(tmp_path, "wide", (640, 480))
    with serve(lambda *_: reply(), monkeypatch) as server:
        yield server


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    data = rows_file(folder, [row("0", photo(folder, "a"), "Find red circle")])
    train("sft", data, folder / "sft", "--max_steps", 0)
    return folder / "sft/final"


def label(server, *flags, images=("wide.png",), out="out"):
    flags = ["--server_url", server.url, "--images", *images, "--query", "red circle", "--output_dir", out, *flags]
    predict.main(list(map(str, flags)))
    return [json.loads(line) for line in Path(out, "detections.jsonl").read_text().splitlines()]


def score(url, *flags, rows=None):
    data = rows_file(Path.cwd(), rows or [row("wide", os.path.abspath("wide.png"), "Find red circle")])
    evaluate.main(["--server_url", url, "--data", data, "--output_dir", "out", *map(str, flags)])
    return read("out/scores.json")["rows"]


def read(path):
    return json.loads(Path(path).read_text())


def sent(server):
    """The image and the text of the last request's question."""
    image, *texts = server.calls[-1][2]["messages"][-1]["content"]
    png = base64.b64decode(image["image_url"]["url"].partition(",")[2])
    return Image.open(io.BytesIO(png)), "".join(part["text"] for part in texts)


def test_anyones_model_gets_a_bounded_photo_and_the_format_and_its_labels_train_a_model(server, tmp_path, capsys):
    photo(tmp_path, "large", (2400, 1800))
    wide, large = label(server, "--server_model", "mine", "--yolo", images=["wide.png", "large.png"])
    assert wide["boxes"] == [{"label": "red circle", "bbox": PIXELS, "score": pytest.approx(SCORE, abs=1e-6)}]
    assert large["boxes"][0]["bbox"] == [240, 360, 1200, 1350]
    server.calls.sort(key=lambda call: len(str(call)))
    path, key, body = server.calls[-1]
    assert (path, key, body["model"], body["temperature"]) == ("/chat/completions", "Bearer none", "mine", 0)
    image, text = sent(server)
    assert image.size == (1182, 886) and text == f"{format_hint(0, False, 'bbox_2d')}\nFind red circle."
    assert f"first prompt: {text!r}" in capsys.readouterr().out
    summary = read("out/summary.json")
    assert summary["model"] == "big-model"
    assert summary["answered_by"] == {
        "model": "big-model",
        "server_url": server.url,
        "wording_of": None,
        "logprob_gap": None,
    }

    prepare_data.main(["--source=yolo", "--input=out", "--shares", "100", "0", "0", "--output=data"])
    assert [json.loads(row.solution) for row in read_rows("data/sft.parquet")] == [json.loads(BOX)] * 2
    assert len(train("sft", "data/sft.parquet", "sft", "--max_steps", 1)) == 1


@pytest.mark.parametrize(
    ("box_format", "key", "box", "size"),
    [("bbox", "bbox", [0.25, 0.25, 0.5, 1], (640, 480)), ("pixels", "bbox_2d", [161, 119, 322, 476], (644, 476))],
)
def test_anyones_model_is_asked_and_read_in_the_box_format(server, box_format, key, box, size):
    server.respond = lambda *_: reply(["Here:\n```json\n", json.dumps([{key: box, "label": "it"}]), "\n```"])
    (line,) = label(server, "--box_format", box_format, "--system_prompt", "Be brief")
    image, text = sent(server)
    assert line["boxes"][0]["bbox"] == [160, 120, 320, 480] and image.size == size
    assert format_hint(0, False, box_format) in text
    assert server.calls[0][2]["messages"][0] == {"role": "system", "content": [{"type": "text", "text": "Be brief"}]}


def test_anyones_model_is_told_the_format_only_where_a_row_wants_boxes_and_does_not_say_how(server):
    wide = os.path.abspath("wide.png")
    assert score(server.url, rows=[row("0", wide, "close this window")])["iou_f1"] == 1
    assert sent(server)[1] == f"{format_hint(0, False, 'bbox_2d')}\nclose this window"
    shutil.rmtree("out")
    Path("rows.jsonl").unlink()
    score(server.url, rows=[row("0", wide, "How many?", answer="3")])
    assert sent(server)[1] == "How many?"


def test_asking_anyones_model_imports_no_torch(server):
    program = "import sys, nanoground\n"
    program += f"(line,) = nanoground.load_detector(server_url={server.url!r}).predict('wide.png', 'cat')\n"
    program += "assert line['boxes'] and 'torch' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", program], check=True, env=os.environ | {"PYTHONPATH": Path(predict.__file__).parent}
    )


def test_a_model_without_weights_gives_the_wording_and_the_image_size(server, checkpoint):
    shutil.copytree(checkpoint, "settings", ignore=shutil.ignore_patterns("*.safetensors"))
    server.respond = lambda *_: reply([BOX])
    (line,) = label(server, "--model", "settings")
    image, text = sent(server)
    assert line["boxes"][0]["bbox"] == PIXELS and (image.size, text) == ((160, 96), "Find red circle")
    assert len(server.calls) == 1 and read("out/summary.json")["answered_by"]["wording_of"] == "settings"

    Path("settings/model.safetensors").write_text("version 1, as git leaves it without LFS")
    assert label(server, "--model", "settings", out="again") == [line]
    server.respond = lambda *_: reply([BOX], usage={"prompt_tokens": 999})
    with pytest.raises(UserError, match="wide.png: the server made a prompt of 999 tokens"):
        label(server, "--model", "settings", out="other")


def test_the_scores_say_who_answered_and_how_far_that_is_from_the_weights(server, checkpoint, monkeypatch, capsys):
    monkeypatch.setenv("SERVER_API_KEY", "hunter2")
    server.respond = lambda *_: reply(['[{"label": "', "red", " circle", BOX.partition("circle")[2]])
    scores = score(f"{server.url}/v1?key=hunter3", "--model", checkpoint)
    who, printed = scores["answered_by"], "".join(capsys.readouterr())
    assert scores["iou_f1"] == 1 and (who["model"], who["wording_of"]) == ("big-model", str(checkpoint))
    assert who["server_url"].startswith(server.url) and who["logprob_gap"] > 1 and "its weights are others" in printed
    assert server.calls[0][:2] == ("/v1/chat/completions?key=hunter3", "Bearer hunter2")
    assert "hunter" not in printed + "".join(path.read_text() for path in Path("out").iterdir())


def test_a_server_with_the_models_own_weights_has_no_gap(server, checkpoint, capsys):
    policy = make_policy(checkpoint)
    (prompt,) = encode(policy, [row("0", "wide.png", "Find red circle")])
    (sample,) = make_engine(policy).generate([prompt], Sampling(1))
    token = policy.encoder.tokenizer.decode(sample.ids)
    usage = {"prompt_tokens": len(prompt.ids)}
    for out, error in {"same": 0, "other": 4}.items():
        server.respond = lambda *_, error=error: reply([token], logprob=sample.logprobs[0] - error, usage=usage)
        label(server, "--model", checkpoint, out=out)
        assert read(f"{out}/summary.json")["answered_by"]["logprob_gap"] == pytest.approx(error / 8, abs=1e-4)
        assert ("its weights are others" in capsys.readouterr().err) == bool(error)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (reply(logprobs=None), None),
        (reply(logprobs=...), None),
        (reply(logprobs={"content": None}), None),
        (reply(logprob=None), None),
        (reply(bytes=None, token="token_id:7"), None),
        (reply(['[{"bbox_2d": [100, 200, 500, 750], "score": 95}]'], logprobs=None), None),
        (reply(bytes=None), SCORE),
        (reply(usage=..., model=..., finish_reason=None), SCORE),
        (reply(usage=None), SCORE),
        (reply([*TOKENS, "<|im_end|>"], content="".join(TOKENS)), SCORE),
        (reply([TOKENS[0], b"caf\xc3", b"\xa9", *TOKENS[2:]]), SCORE * math.exp(-0.25)),
        (reply(["[1, 2, 3, 4]?", *TOKENS], content="".join(TOKENS), reasoning_content="[1, 2, 3, 4]?"), SCORE),
    ],
)
def test_what_the_api_allows_is_read(server, response, expected):
    server.respond = lambda *_: response
    (line,) = label(server)
    assert line["boxes"] == [{"label": "red circle", "bbox": PIXELS, "score": pytest.approx(expected, abs=1e-6)}]
    assert read("out/coco.json")["annotations"][0]["score"] == line["boxes"][0]["score"]


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (reply([], content=None, logprobs=None), "empty"),
        (reply([], content=None, reasoning_content="".join(TOKENS), finish_reason="length"), "cut_off"),
        (reply(TOKENS[:4], finish_reason="length"), "cut_off"),
    ],
)
def test_a_reply_without_an_answer_is_unreadable_and_not_exported(server, response, cause):
    server.respond = lambda *_: response
    (line,) = label(server, "--min_score", 0.1)
    assert line["unreadable"] == cause and not line["boxes"] and not read("out/coco.json")["images"]


def test_boxes_without_scores_are_joined_across_tiles_and_refuse_a_min_score(server):
    server.respond = lambda *_: reply(['[{"label": "red circle", "bbox_2d": [0, 0, 1000, 1000]}]'], logprobs=None)
    (line,) = label(server, "--tile_size", 400, out="tiles")
    assert line["boxes"] == [{"label": "red circle", "bbox": [0, 0, 640, 480], "score": None}]
    assert len(server.calls) == 4
    flags = "--source coco --input tiles/coco.json --images . --shares 100 0 0 --output data"
    prepare_data.main(flags.split())
    assert json.loads(read_rows("data/sft.parquet")[0].solution) == [{"label": "red circle", "bbox": [0, 0, 1, 1]}]
    with pytest.raises(UserError, match="no scores. Leave out --min_score"):
        label(server, "--min_score", 0.2)

    target = '[{"label": "red circle", "bbox": [0, 0, 1, 1]}]'
    rows = [replace(row("0", os.path.abspath("wide.png"), "Find red circle", answer=target), task="coco")]
    scores = score(server.url, "--tile_size", 400, rows=rows)
    assert (scores["iou_f1"], scores["precision"], scores["recall"]) == (1, 1, 1)


def test_a_server_that_refuses_log_probs_is_asked_without(server):
    server.respond = lambda _, body: (400, "logprobs are not supported") if "logprobs" in body else reply(logprobs=None)
    detector = load_detector(server_url=server.url)
    for _ in range(2):
        (line,) = detector.predict("wide.png", "cat")
        assert line["boxes"] == [{"label": "cat", "bbox": PIXELS, "score": None}]
    assert ["logprobs" in body for _, _, body in server.calls] == [True, False, False]


def test_answers_keep_their_photos_when_they_come_out_of_order(server, tmp_path):
    Path("broken.png").write_text("no photo")
    photos = [photo(tmp_path, f"p{width}", (width, 50)) for width in range(100, 120)]
    later_one_came = threading.Event()

    def respond(_, body):
        url = body["messages"][0]["content"][0]["image_url"]["url"]
        width = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).width
        if width == 100:
            assert later_one_came.wait(30)
        elif width == 105:
            later_one_came.set()
        return reply([json.dumps([{"bbox_2d": [0, 0, 1000, width]}])])

    server.respond = respond
    lines = label(server, images=[*photos[:3], "broken.png", *photos[3:]])
    assert [line["boxes"][0]["bbox"][3] for line in lines] == [width / 20 for width in range(100, 120)]
    assert list(read("out/summary.json")["bad_photos"]) == ["broken.png"]


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (reply(choices=...), 'no "choices"'),
        (reply(choices=[]), 'no "choices"'),
        (reply(message=None), 'no "message"'),
        (reply(content=7), '"content" is of the wrong type'),
        ((400, "the image is too large"), "HTTP 400: the image is too large"),
        ((401, "bad key hunter3"), r"HTTP 401: check the key in \$SERVER_API_KEY"),
        ((500, "no mmproj for hunter3"), "HTTP 500: no mmproj"),
        ((200, PAGE), "not this API's"),
    ],
)
def test_a_failure_stops_the_run_and_is_no_wrong_answer(server, response, cause):
    server.respond = lambda *_: response
    with pytest.raises(UserError, match=f"wide.png: .*{cause}") as error:
        score(f"{server.url}?key=hunter3")
    assert "hunter" not in str(error.value) and not Path("out").exists()


def test_a_hung_server_ends_at_the_time_limit_or_at_one_ctrl_c(server, tmp_path):
    asked, release = threading.Event(), threading.Event()

    def hang(*_):
        asked.set()
        release.wait(600)

    server.respond = hang
    flags = ["--server_url", server.url, "--images", "wide.png", "--query", "cat", "--output_dir", "out"]
    process = launch("predict.py", flags, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    try:
        assert asked.wait(300)
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130 and not Path("out").exists()
        with pytest.raises(UserError, match="no answer within --server_timeout 0.2 s"):
            label(server, "--server_timeout", 0.2)
    finally:
        process.kill()
        server.respond = lambda *_: (401, "")  # so that the abandoned request is not tried again
        release.set()


@pytest.mark.parametrize("flag", ["--server_url", "--judge_url", "--vllm_server_base_url"])
def test_no_server_gets_the_credentials_that_are_meant_for_openai(server, monkeypatch, flag):
    secrets = {f"OPENAI_{name}": "hunter2" for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID")}
    secrets["OPENAI_CUSTOM_HEADERS"] = "X-Gateway-Key: hunter2\nAuthorization: Bearer hunter2"
    for name, value in (secrets | {"SERVER_API_KEY": "mine", flag[2:].upper(): ""}).items():
        monkeypatch.setenv(name, value)
    headers, answer = [], Handler.do_POST
    monkeypatch.setattr(Handler, "do_POST", lambda self: headers.append(str(self.headers)) or answer(self))
    if flag == "--server_url":
        label(server)
    else:
        openai_client(server.url, flag, "SERVER_API_KEY", 60, 0).chat.completions.create(model="", messages=[])
    assert "Bearer mine" in headers[0] and "hunter2" not in headers[0]
    assert secrets.items() <= os.environ.items()


def test_flags_that_a_server_cannot_follow_are_refused(server):
    rows = [replace(row("0", "Which?", answer="a"), columns={"choices": ["a", "b"]})]
    with pytest.raises(UserError, match="--multiple_choice generate"):
        score(server.url, rows=rows)
    for options, message in [
        ({"server_url": server.url, "rollout": "transformers"}, "takes no --rollout"),
        ({"server_url": server.url, "native_prompt": True}, "needs --model"),
        ({"model": LFM2, "server_model": "big"}, "needs --server_url"),
        ({}, "give --model, or --server_url"),
    ]:
        with pytest.raises(UserError, match=message):
            load_detector(**options)
    assert not server.calls


@pytest.mark.parametrize(
    ("most_choices", "refusal", "requests"),
    [(8, None, 1), (3, None, 2), (1, None, 4), (1, 400, 5), (1, 422, 5), (1, 500, 10)],
)
def test_a_vote_gives_scores_without_logprobs_whatever_the_server_does_with_n(server, most_choices, refusal, requests):
    lefts = itertools.cycle(["80", "120", "100", None])

    def choice():
        left = next(lefts)
        return reply([*TOKENS[:3], left, *TOKENS[4:]] if left else ["[]"], logprobs=...)[1]["choices"][0]

    def respond(_, body):
        if refusal and body.get("n", 1) > most_choices:
            return refusal, {"error": {"message": "Only one completion choice is allowed"}}
        return 200, {"choices": [choice() for _ in range(min(body.get("n", 1), most_choices))]}

    server.respond = respond
    (line,) = label(server, "--samples", 4, "--min_score", 0.5)
    support = (1 + 400 / 420 + 380 / 400) / 4
    assert line["boxes"] == [{"label": "red circle", "bbox": PIXELS, "score": pytest.approx(support, abs=1e-6)}]
    assert len(server.calls) == requests
    assert all(body["temperature"] > 0 and not {"seed", "logprobs"} & body.keys() for _, _, body in server.calls)


@pytest.mark.parametrize("unreadable, exported", [(2, 1), (3, 0)])
def test_a_photo_is_not_exported_as_empty_on_the_word_of_a_minority_of_its_samples(server, unreadable, exported):
    texts = ["I cannot say."] * unreadable + ["[]"] * (4 - unreadable)
    choices = [reply([text], logprobs=...)[1]["choices"][0] for text in texts]
    server.respond = lambda *_: (200, {"choices": choices})
    (line,) = label(server, "--samples", 4)
    assert line["boxes"] == [] and len(read("out/coco.json")["images"]) == exported


def test_with_samples_a_server_answers_a_question_about_no_boxes_once_and_greedily(server):
    server.respond = lambda *_: reply(["3"])
    scores = score(server.url, "--samples", 4, rows=[row("0", os.path.abspath("wide.png"), "How many?", answer="3")])
    assert scores["reward"] == 1 and [body["temperature"] for _, _, body in server.calls] == [0]
