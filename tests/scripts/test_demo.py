"""examples/demo.py in Chromium, with a tiny model that has learnt one box by heart."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from PIL import Image

from tests.train_helpers import ROOT, free_port, photo, row, rows_file, train

pytestmark = pytest.mark.browser
APART = Path(sys.prefix) / "demo"  # where scripts/test.sh installs Gradio and Playwright
QUERY = "click the round button"
MARKUP = '<img src=x onerror="window.ran=1"><b id="bold">**cat**</b>'


@pytest.fixture
def demo(tmp_path):
    """The demo's process and its port. The environment asks Gradio to listen elsewhere, which the demo must ignore."""
    image = photo(tmp_path, "a", (640, 480))
    data = rows_file(tmp_path, [row("0", image, QUERY), row("1", image, MARKUP)])
    flags = "--max_steps=30 --batch_size=2 --learning_rate=3e-3 --box_decimals=2 --max_completion_length=32"
    train("sft", data, tmp_path / "sft", *flags.split())
    port = free_port()
    environment = os.environ | {
        "PYTHONPATH": str(APART),
        "PYTHONUNBUFFERED": "1",
        "GRADIO_TEMP_DIR": str(tmp_path / "g"),
    }
    environment |= {"GRADIO_SERVER_PORT": str(port), "GRADIO_SERVER_NAME": "127.0.0.2", "no_proxy": "127.0.0.1"}
    command = [sys.executable, ROOT / "examples/demo.py", tmp_path / "sft/final"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(f"http://127.0.0.1:{port}" in line for line in process.stdout)
            yield process, port
        finally:
            process.kill()


def test_a_photo_and_a_query_give_boxes_and_markup_stays_text(demo, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(APART)])
    from playwright.sync_api import expect, sync_playwright

    process, port = demo
    sockets = psutil.Process(process.pid).net_connections()
    assert [tuple(socket.laddr) for socket in sockets if socket.status == "LISTEN"] == [("127.0.0.1", port)]
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        no_other_host = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[no_other_host, "--no-proxy-server"]
        )
        page, urls = browser.new_page(viewport={"width": 1300, "height": 900}), []
        page.set_default_timeout(120_000)
        page.on("request", lambda request: urls.append(request.url))
        page.goto(f"http://127.0.0.1:{port}")
        prompt, answer, submit = page.get_by_label("Prompt"), page.get_by_label("Answer"), page.get_by_text("Submit")
        submit.click()
        expect(answer).to_have_value("Drop a photo first.")

        page.locator("input[type=file]").set_input_files(tmp_path / "a.png")
        expect(page.locator("img[src$='a.png']")).to_be_visible()
        for query in QUERY, MARKUP:
            page.get_by_label("Query").fill(query)
            submit.click()
            expect(prompt).to_have_value(query)
            (box,) = json.loads(answer.input_value())["boxes"]
            assert (box["label"], box["bbox"]) == (query, [64, 96, 320, 360])
        assert page.evaluate("window.ran") is None and page.locator("#bold, img[src=x]").count() == 0

        drawing = page.locator("img[src$='image.webp']")
        expect(drawing).to_be_visible()
        pixels = Image.open(io.BytesIO(page.request.get(drawing.evaluate("image => image.src")).body()))
        red, green, blue = pixels.getpixel((64, 200))
        assert pixels.size == (640, 480) and red > blue > green  # the box's left edge is pink
        page.screenshot(path=tmp_path / "demo.png")
    assert {urlsplit(url).hostname for url in urls if url.startswith("http")} == {"127.0.0.1"}
