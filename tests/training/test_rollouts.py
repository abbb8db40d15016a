import base64
import io
import json
import math
import re

import numpy as np
import pytest
from PIL import Image

from nanoground.model.samples import Sample
from nanoground.rewards.weighted import Rewards
from nanoground.training import rollouts
from tests.evaluation.test_report import MARKUP, in_chromium
from tests.train_helpers import LFM2, encode, make_policy, parse, photo, row, rows_file, train


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    monkeypatch.setattr("nanoground.training.log.plot_curves", lambda *_: None)


def held(page):
    return json.loads(re.search('application/json">(.*?)</script>', page.read_text())[1])


def test_under_crops_and_flips_the_target_lies_on_its_object_and_a_resume_keeps_the_page(tmp_path):
    image = Image.new("RGB", (400, 300), "white")
    image.paste("black", (40, 60, 160, 180))
    image.save(tmp_path / "p.png")
    answer = '[{"label": "block", "bbox": [0.1, 0.2, 0.4, 0.6]}]'
    data, run = rows_file(tmp_path, [row("a", str(tmp_path / "p.png"), "Find block", answer=answer)]), tmp_path / "run"
    flags = ["--image_transforms", "crop", "flip", "--image_transforms_strength", 1, "--log_completions_steps", 1]
    train("grpo", data, run, *flags, "--max_steps", 3)
    before = held(run / "rollouts.html")
    lines = train("grpo", data, run, "--max_steps", 8, "--resume")
    page = held(run / "rollouts.html")
    assert list(page) == list("12345678") and all(page[step] == before[step] for step in "123")

    boxes = []
    for line, (group,) in zip(lines, page.values(), strict=True):
        shown = Image.open(io.BytesIO(base64.b64decode(group["photos"][0]["jpeg"])))
        dark = np.divide(shown.convert("L").point(lambda value: value < 128).getbbox(), shown.size * 2)
        boxes.append(group["targets"][0]["box"])
        assert boxes[-1] == pytest.approx(dark, abs=0.02)
        rewards = np.array(sorted((one["reward"] for one in line["completions"]), reverse=True))
        assert [one["reward"] for one in group["answers"]] == pytest.approx(rewards, abs=5e-4)
        expected = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
        assert [one["advantage"] for one in group["answers"]] == pytest.approx(expected)
    assert {x1 + x2 > 1 for x1, _, x2, _ in boxes} == {True, False} and max(b[2] - b[0] for b in boxes) > 0.4


def test_a_full_page_spans_the_run_and_steps_that_are_trained_anew_leave_it(tmp_path, monkeypatch):
    monkeypatch.setattr(rollouts, "PAGE_BYTES", 11_000)
    page = rollouts.RolloutsPage(tmp_path / "page.html", 0)
    for step in range(1, 201):
        page.add(step, [{"id": "x" * 1000}])
    steps = list(map(int, held(page.path)))
    assert (len(steps), steps[0], steps[-1]) == (10, 1, 200) and max(np.diff(steps)) < 45
    rollouts.RolloutsPage(page.path, 100)
    assert list(map(int, held(page.path))) == [step for step in steps if step <= 100]


PROBE = """<script>addEventListener("load", () => {
  const all = selector => [...document.querySelectorAll(selector)], texts = s => all(s).map(e => e.textContent);
  const place = box => {
    const [inner, photo] = [box, box.parentNode.querySelector("img")].map(e => e.getBoundingClientRect());
    return [(inner.left - photo.left) / photo.width, (inner.top - photo.top) / photo.height,
            (inner.right - photo.left) / photo.width, (inner.bottom - photo.top) / photo.height];
  };
  const seen = {title: document.title, steps: texts(".step"), captions: texts(".side .caption > *"),
                completions: texts(".completion"), questions: texts(".question"), remarks: texts(".side > small"),
                target: place(all(".box.target")[0]), sampled: all(".box.predicted").map(place)};
  Object.assign(all("#step")[0], {value: "21"}).dispatchEvent(new Event("input", {bubbles: true}));
  document.body.dataset.seen = JSON.stringify({...seen, chosen: texts(".step"), images: all("img").length});
});</script></body>"""


@pytest.mark.browser
def test_the_page_in_chromium(tmp_path):
    rows = [row("boxes", photo(tmp_path, "p", (300, 100)), "Find it"), row("text", MARKUP, answer="4")]
    boxes, text = encode(make_policy(), rows)
    found = '[{"label": "x", "bbox": [0.5, 0.1, 0.9, 0.3]}]'
    groups = {
        1: [
            Sample(boxes, [], truncated=True, text="[", advantage=-1),
            Sample(boxes, [], text=found, reward=1, advantage=1),
        ],
        21: [Sample(text, [], text=MARKUP, reward=math.nan)],
    }
    page = rollouts.RolloutsPage(tmp_path / "page.html", 0)
    for step, group in groups.items():
        page.add(step, [rollouts.describe(group, Rewards(parse(LFM2)))])
    seen = in_chromium(page.path, PROBE, tmp_path)
    assert seen["title"] == "nanoground rollouts" and seen["steps"] == ["step 21", "step 1"]
    assert seen["captions"] == ["reward none", "A 0.00", "reward 1.00", "A +1.00", "reward 0.00", "A -1.00"]
    assert seen["completions"] == [MARKUP, found, "["] and seen["questions"] == [MARKUP, "Find it"]
    assert seen["target"] == pytest.approx([0.1, 0.2, 0.5, 0.75], abs=0.01)
    assert seen["sampled"] == [pytest.approx([0.5, 0.1, 0.9, 0.3], abs=0.01)]
    assert (seen["remarks"], seen["chosen"], seen["images"]) == (["cut at the length limit"], ["step 21"], 0)
