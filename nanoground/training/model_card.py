"""The README.md of final/ and best/: what the model is, how it was made, and how to run it without this project."""

import json
import re
import shlex
from pathlib import Path

from nanoground.data.wording import SLOT, Wording
from nanoground.model.policy import Policy
from nanoground.model.settings import read_versioned
from nanoground.parser import as_words
from nanoground.training.checkpoints import CARD
from nanoground.training.metrics import METRICS, read_metrics
from nanoground.training.run_folder import RECORD

SCALES = {
    "bbox": '`"bbox"` is x1, y1, x2, y2, from 0 to 1 of the upright photo.',
    "bbox_2d": '`"bbox_2d"` is x1, y1, x2, y2, from 0 to 1000 of the upright photo.',
    "pixels": '`"bbox_2d"` is x1, y1, x2, y2, in pixels of the photo as the processor resizes it.',
}
ON_PHOTOS = """\
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

folder = {folder}
processor, model = AutoProcessor.from_pretrained(folder), AutoModelForImageTextToText.from_pretrained(folder)
image = ImageOps.exif_transpose(Image.open("photo.jpg")).convert("RGB")
"""
ON_TEXT = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = {folder}
processor, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
"""
GENERATE = """\
messages = [
{messages}]
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)
output = model.generate(**inputs, max_new_tokens={length}, do_sample=False)
answer = processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
print(answer)"""


def write_card(folder: Path, policy: Policy, name: str, step: int) -> None:
    """`folder` is in the run's own, and about to get its `name`. It holds the weights after `step`."""
    run, settings = folder.parent, policy.settings
    record = read_versioned(run / RECORD)
    flags, base = record["flags"], policy.source.base
    script = Path(record["script"]["path"]).name
    command = [script, f"--model={flags['model']}", *as_words(policy.args, flags.keys() - {"model"})]
    head = ["---", "library_name: transformers", "tags: [nanoground]"]
    head += [f"pipeline_tag: {'image-text-to-text' if policy.source.is_multimodal else 'text-generation'}"]
    head += [] if base.startswith(("/", "random:")) else [f"base_model: {json.dumps(base)}"]
    parts = [
        "\n".join([*head, "---"]),
        f"# {_code(run.resolve().name)}",
        f"- Base model: {_code(flags['model'])}\n"
        f"- Data: {_code(flags['data'])}, {record['rows']:,} rows, hash {record['data_hash']}\n"
        f"- Training: {record['stage'].upper()} for {step:,} of {record['total_steps']:,} steps, with nanoground\n"
        f"- Script: {_code(script)}, SHA-256 {record['script']['sha256']}"
        + (f"\n- Classes: {', '.join(map(_code, settings.classes))}" if settings.classes else ""),
        code_block("bash", shlex.join(["accelerate", "launch", *command])),
        *_scores(run / METRICS, step),
        "## Use",
        (
            "Put a question like those of its data in the place of this one. "
            if settings.question is None
            else "Ask as below, which is how the model was trained. "
        )
        + (f"In an answer, {SCALES[settings.box_format]}" if policy.source.is_multimodal else "")
        + (f" It was trained on tiles of {settings.tile_size} pixels: crop the photo." if settings.tile_size else ""),
        code_block("python", _snippet(policy, run.resolve() / name, settings.max_completion_length)),
    ]
    if policy.source.is_multimodal:
        labelling = f"nanoground predict --model {shlex.quote(str(run / name))} --images photos --output_dir out"
        parts += ["To label a folder:", code_block("bash", labelling + ("" if settings.classes else " --query QUERY"))]
    (folder / CARD).write_text("\n\n".join(parts) + "\n", encoding="utf-8", errors="backslashreplace")


def _scores(metrics: Path, step: int) -> list[str]:
    lines = [line for line in read_metrics(metrics) if line["step"] == step]
    scores = {key: value for line in lines for key, value in line.items() if re.match(r"eval/.+/", key)}
    rows = [f"| {_code(key[5:])} | {value:.4g} |" for key, value in scores.items() if isinstance(value, int | float)]
    table = "\n".join(["| File and metric | Value |", "|---|---|", *rows])
    return ["## Scores", "Of greedy answers to `--eval_data`.", table] if rows else []


def _snippet(policy: Policy, folder: Path, length: int) -> str:
    settings, on_photos = policy.settings, policy.source.is_multimodal
    query = settings.objects or next(iter(settings.classes), "the red car")
    wording = settings.wording if on_photos else Wording(False, question=SLOT, system=settings.system)
    row = wording.row("", ["photo.jpg"] * on_photos, query if on_photos else "What is 12 times 12?")
    messages = []
    for message in policy.encoder.as_asked(row, [(1, 1)] * len(row.images))[:-1]:
        parts = [
            '{"type": "image", "image": image}' if part["type"] == "image" else json.dumps(part, ensure_ascii=False)
            for part in message["content"]
        ]
        content = f"[{', '.join(parts)}]" if on_photos else repr(message["content"][0]["text"])
        messages.append(f'    {{"role": "{message["role"]}", "content": {content}}},\n')
    opening = (ON_PHOTOS if on_photos else ON_TEXT).format(folder=repr(str(folder)))
    return opening + GENERATE.format(messages="".join(messages), length=length)


def _fence(text: str, least: int) -> str:
    """Longer than any run of backticks in the text, which therefore stays text."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    text = " ".join(str(text).split())
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}" if "`" in text else f"`{text}`"


def code_block(language: str, text: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"
