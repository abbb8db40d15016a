import base64
import html
import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from nanoground.evaluation import report
from tests.stages.test_evaluate import HALF, in_scratch, record, run  # noqa: F401
from tests.stages.test_utils import A, B, answer

MARKUP = '</script><!--<script>document.title = "ran"</script><img src=x onerror="document.title = 1">{{DATA}}'


def page_data():
    page = Path("out/report.html").read_text(encoding="utf-8")
    return json.loads(re.search(r'application/json">(.*?)</script>', page)[1])


def test_a_sideways_phone_photo_is_shown_upright_under_its_box():
    upright = Image.new("RGB", (100, 200), "white")
    upright.paste("blue", (10, 40, 40, 120))  # the box A
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save("phone.jpg", exif=exif, quality=95)
    run([record("a", answer(A), ["phone.jpg"])], {"a": answer(A)})

    data = page_data()
    thumbnail = Image.open(io.BytesIO(base64.b64decode(data["photos"][0]["jpeg"])))
    assert thumbnail.size == (100, 200) and not thumbnail.getexif()
    assert thumbnail.convert("L").point(lambda value: value < 128).getbbox() == (10, 40, 40, 120)
    assert data["rows"][0]["targets"][0]["box"] == A

    (drawn,) = report.draw_answer(["phone.jpg"], [{"bbox": A}])
    assert drawn.size == (200, 400) and drawn.getpixel((20, 160)) == (255, 45, 149)
    assert drawn.getpixel((50, 160))[2] > 200 > drawn.getpixel((50, 160))[0]


def test_a_box_is_drawn_on_its_own_image_only():
    Image.new("RGB", (600, 400)).save("a.png")
    items = [{"bbox": A, "image_id": 1, "label": "a\ncat \ud83d"}, "junk"]
    pictures = report.draw_answer(["a.png", "a.png"], items)
    assert [picture.getbbox() is not None for picture in pictures] == [False, True]


def test_a_large_file_shows_the_worst_the_most_changed_and_the_best():
    qualities, changes = [i / 10_000 for i in range(10_000)][::-1], [0.0] * 10_000
    changes[4321], changes[1234] = -0.5, 0.5
    chosen = report.choose_rows(qualities, changes, 30)
    assert len(chosen) == 30 and chosen == sorted(chosen, reverse=True)
    assert set(chosen) > {*range(9990, 10_000), 4321, 1234, 0}


def test_photos_and_text_stay_within_their_limits(monkeypatch):
    monkeypatch.setattr(report, "PHOTO_BYTES", 1)
    for name in "bc":
        Image.new("RGB", (2000, 1000)).save(f"{name}.png")
    run([record(name, answer(A)) for name in "abcd"], dict.fromkeys("abcd", answer(*[B] * 5000)), "--report_rows", "4")
    absent, shown, left_out, _ = page_data()["photos"]
    assert "missing" in absent["absent"] and shown["width"] == 400 and "left out" in left_out["absent"]
    assert page_data()["rows"][0]["after"]["undrawn"] == 4900 and Path("out/report.html").stat().st_size < 80_000


PROBE = """<script>
const all = selector => [...document.querySelectorAll(selector)], texts = s => all(s).map(e => e.textContent);
function filtered(id, value) {
  const control = document.getElementById(id), was = control.value;
  const set = v => { control.value = v; control.dispatchEvent(new Event("input", {bubbles: true})); };
  set(value); const ids = texts(".id"); set(was);
  return ids;
}
addEventListener("load", () => {
  const box = all("article:last-child .side:last-child .box.predicted")[0];
  const [inner, photo] = [box, box.parentNode.querySelector("img")].map(e => e.getBoundingClientRect());
  document.body.dataset.seen = JSON.stringify({
    title: document.title, ids: texts(".id"), completions: texts(".completion"), labels: texts(".box span"),
    notes: texts("#notes li"), remarks: texts(".side > small"), unreadable: filtered("outcome", "unreadable"),
    classes: texts("#classes tbody th, #classes tbody td"), mistakes: texts("#suspects b"),
    best: texts("#curves b"), curve: all("#curves polyline").map(e => e.getAttribute("points")),
    questions: texts(".question"), table: texts("#summary th, #summary td"),
    widths: all("img").map(e => e.naturalWidth),
    box: [(inner.left - photo.left) / photo.width, (inner.top - photo.top) / photo.height,
          (inner.right - photo.left) / photo.width, (inner.bottom - photo.top) / photo.height],
    filtered: [filtered("outcome", "got worse"), filtered("outcome", "does not parse"), filtered("task", "plain"),
               filtered("search", "ONERROR"), filtered("order", "best first")],
  });
});
</script></body>"""


def in_chromium(page, probe, tmp_path):
    """What the probe, a script at the page's end, leaves in `document.body.dataset.seen`."""
    probed = tmp_path / "probed.html"
    probed.write_text(page.read_text(encoding="utf-8").replace("</body>", probe), encoding="utf-8")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "this test needs Chromium on PATH"
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [chromium, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", probed.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search(r'data-seen="([^"]*)"', dom)[1]))


@pytest.mark.browser
def test_the_page_in_chromium(tmp_path):
    Image.new("RGB", (300, 100), "grey").save("p.png")
    records = [record(name, answer(A), ["p.png"], task="plain") for name in ("right", "half")]
    records.append(record("markup", answer(A, label=MARKUP), ["p.png"], question=MARKUP, task=MARKUP))
    run(records, {"right": answer(B), "half": answer(A), "markup": "?"}, out="old")
    given = {"right": [{"bbox": A, "score": 0.9}], "half": [{"bbox": HALF, "score": 0.5}], "markup": MARKUP}
    run(records, given, "--baseline", "old")
    seen = in_chromium(Path("out/report.html"), PROBE, tmp_path)

    assert seen["title"] == "nanoground report" and seen["widths"] == [300] * 6
    assert seen["ids"] == ["markup", "half", "right"]
    assert seen["completions"][:2] == ["?", MARKUP] and seen["questions"][0] == MARKUP
    assert MARKUP[:60] in seen["labels"] and MARKUP in seen["table"]
    assert any(cell.startswith("0.667") for cell in seen["table"]) and any("+0.333" in cell for cell in seen["table"])
    assert "blind: one constant box" in seen["table"] and seen["mistakes"] == []
    assert seen["classes"][:7] == ["test", "", "", "0.500", "0.277", "1.000", "0.667"] and MARKUP in seen["classes"]
    assert seen["notes"] == [
        "test: 1 answers are unreadable and count as wrong: text with no JSON box in it.",
        "test: no question is about an absent object, so false alarms were not tested",
    ]
    assert seen["unreadable"] == ["markup"] and seen["best"] == ["--min_score 0.25"]
    assert [float(x) for x in re.split("[ ,]", seen["curve"][0])] == pytest.approx([0, 0, 100 / 3, 0, 200 / 3, 0])
    assert seen["remarks"] == ["unreadable: text with no JSON box in it"] * 2
    assert seen["box"] == pytest.approx(A, abs=0.005)
    assert seen["filtered"] == [["half"], ["markup"], ["half", "right"], ["markup"], ["right", "half", "markup"]]


LAYOUT_PROBE = """<script>
addEventListener("load", () => {
  const all = selector => [...document.querySelectorAll(selector)], texts = s => all(s).map(e => e.textContent);
  document.body.style.width = "1285px";  // a window of 1,300 pixels, less its scroll bar
  const firstPhoto = all("#rows .photo")[0].getBoundingClientRect().top;
  for (const section of all("details")) section.open = true;
  document.body.dataset.seen = JSON.stringify({
    title: document.title, firstPhoto, cutOff: all(".panel").filter(e => e.scrollWidth > e.clientWidth).length,
    sections: all("#groups summary").map(e => e.firstChild.textContent), metrics: texts("#scores thead th"),
    groups: texts("#groups tbody th"), cells: texts("#groups tbody td"),
  });
});
</script></body>"""


@pytest.mark.browser
@pytest.mark.parametrize("rewards", [[], ["format", "iou_f1", "ciou_f1", "labeled_ciou_f1", "click", "exact_match"]])
def test_the_page_fits_1300_pixels_and_shows_the_groups(tmp_path, rewards):
    boxes = {MARKUP: [0.1, 0.1, 0.15, 0.15], "ios": [0.1, 0.1, 0.3, 0.3], "web": A}
    records = [record(f"{name}{i}", answer(box), platform=name) for name, box in boxes.items() for i in range(4)]
    given = {line["id"]: [{"bbox": boxes[line["platform"]], "score": 0.5}] for line in records}
    run(records, dict(list(given.items())[::2]), out="old")
    run(records, given, "--baseline", "old", "--by", "platform", *(["--reward", *rewards] if rewards else []))
    seen = in_chromium(Path("out/report.html"), LAYOUT_PROBE, tmp_path)

    assert seen["cutOff"] == 0 and seen["firstPhoto"] < 800 and seen["title"] == "nanoground report"
    num_metrics = len(page_data()["scores"]["test"]["intervals"])
    assert len(set(seen["metrics"]) - {"", "rows"}) == num_metrics >= 12 + len(rewards) and "click" in seen["metrics"]
    assert seen["sections"] == ["By size", "By platform"] and {MARKUP, "ios", "change"} < set(seen["groups"])
    assert "small0–1% of the image, 4 targets" in seen["groups"] and "+0.5000.000 to +1.000" in seen["cells"]


COLOUR_PROBE = """<script>
const boxes = [...document.querySelectorAll(".box")], topOf = e => e.getBoundingClientRect().top;
document.getElementById("labels").checked = true;
document.getElementById("labels").dispatchEvent(new Event("input", {bubbles: true}));
document.body.dataset.seen = JSON.stringify({
  colours: boxes.map(e => getComputedStyle(e).borderTopColor),
  clipped: boxes.filter(e => topOf(e.firstChild) < topOf(e.parentNode)).length,
});
</script></body>"""


@pytest.mark.browser
def test_classes_differ_in_colour_and_no_label_is_clipped_at_the_top(tmp_path):
    items = [{"label": "a", "bbox": box, "colour": i % 2} for i, box in enumerate([[0, 0, 0.5, 0.5], A, B])]
    run([record("a", "[]")], {"a": items})
    seen = in_chromium(Path("out/report.html"), COLOUR_PROBE, tmp_path)
    first, second, third = seen["colours"]
    assert first == third != second and seen["clipped"] == 0
