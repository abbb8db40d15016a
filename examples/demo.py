"""Try a model by hand: drop a photo on the page, type a query, and see the boxes and the prompt.

    pip install ".[demo]"
    python examples/demo.py runs/sft/best

The page is served to this machine only.
"""

import argparse
import json
import sys
from pathlib import Path

import gradio as gr
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the checkout that this file is in

from nanoground import load_detector
from nanoground.errors import UserError, run_main
from nanoground.evaluation.report import draw_answer


def main() -> None:
    """Loads the model, and serves the page until Ctrl-C."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub name, or a folder such as a run's best/")
    detector = load_detector(parser.parse_args().model, rollout="transformers")  # vLLM takes long to start

    def find(photo: str | None, query: str) -> tuple[Image.Image | None, str, str]:
        """Returns the photo with its boxes drawn, the prompt, and the lines that predict.py would write."""
        if not photo:
            return None, "", "Drop a photo first."
        queries = [query] if query.strip() else []  # with none, the checkpoint's classes are asked for
        try:
            lines = list(detector.predict(photo, queries))
            items = []
            for line in lines:
                sides = [line["width"], line["height"]] * 2
                for box in line["boxes"]:
                    items.append(box | {"bbox": [edge / side for edge, side in zip(box["bbox"], sides)]})
                del line["image"]  # Gradio's temporary file
            (drawing,) = draw_answer([photo], items)
        except UserError as error:
            return None, "", str(error)  # in a text box, since Gradio's own error messages are HTML
        answers = "\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
        return drawing, "\n\n".join(detector.prompts(queries)), answers

    inputs = [gr.Image(label="Photo", type="filepath", image_mode=None, sources="upload"), gr.Textbox(label="Query")]
    picture = gr.Image(label="Boxes", buttons=["download", "fullscreen"])  # and none for sharing
    outputs = [picture, gr.Textbox(label="Prompt", lines=3), gr.Textbox(label="Answer", lines=3)]
    page = gr.Interface(find, inputs, outputs, title="nanoground", flagging_mode="never", analytics_enabled=False)
    page.launch(server_name="127.0.0.1", share=False, footer_links=[])


if __name__ == "__main__":
    run_main(main)
