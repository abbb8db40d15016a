"""Writes the README.md of final/ and best/: what the model is, how it was made, and how to run it on its own."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from nanoground.data.wording import SLOT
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
    """Writes the model card into `folder`, which holds the weights after `step`.

    `folder` lies in the run's folder under a temporary name, and is about to be renamed to `name`.
    """
    run = folder.parent
    record = read_versioned(run / RECORD)
    blocks = [
        _front_matter(policy),
        f"# {_code(run.resolve().name)}",
        _origin(record, policy, step),
        code_block("bash", _training_command(record, policy)),
        *_scores(run / METRICS, step),
        *_usage(policy, run, name),
    ]
    (folder / CARD).write_text("\n\n".join(blocks) + "\n", encoding="utf-8", errors="backslashreplace")


def _front_matter(policy: Policy) -> str:
    """Returns the YAML header that the Hugging Face hub reads."""
    pipeline = "image-text-to-text" if policy.source.is_multimodal else "text-generation"
    lines = ["library_name: transformers", "tags: [nanoground]", f"pipeline_tag: {pipeline}"]
    if not policy.source.base.startswith(("/", "random:")):
        lines.append(f"base_model: {json.dumps(policy.source.base)}")
    return "\n".join(["---", *lines, "---"])


def _origin(record: dict[str, Any], policy: Policy, step: int) -> str:
    """Returns a Markdown list of the base model, data, training, script and classes. `record` is the run's run.json."""
    flags = record["flags"]
    script = record["script"]
    lines = [
        f"- Base model: {_code(flags['model'])}",
        f"- Data: {_code(flags['data'])}, {record['rows']:,} rows, hash {record['data_hash']}",
        f"- Training: {record['stage'].upper()} for {step:,} of {record['total_steps']:,} steps, with nanoground",
        f"- Script: {_code(Path(script['path']).name)}, SHA-256 {script['sha256']}",
    ]
    if policy.settings.classes:
        kind = "Questions" if policy.settings.own_words else "Classes"
        lines.append(f"- {kind}: {', '.join(map(_code, policy.settings.classes))}")
    return "\n".join(lines)


def _training_command(record: dict[str, Any], policy: Policy) -> str:
    """Returns the shell command that repeats the run."""
    flags = record["flags"]
    script = Path(record["script"]["path"]).name
    args = policy.args.replace(**flags)  # run.json has the values that followed from the data too
    other_flags = as_words(args, flags.keys() - {"model"})
    return shlex.join(["accelerate", "launch", script, f"--model={flags['model']}", *other_flags])


def _scores(metrics_file: Path, step: int) -> list[str]:
    """Returns the Markdown blocks of the section with this step's validation scores, or [] if it has no scores."""
    scores: dict[str, Any] = {}
    for line in read_metrics(metrics_file):
        if line["step"] == step:
            scores |= {key.removeprefix("eval/"): value for key, value in line.items() if re.match(r"eval/.+/", key)}
    rows = [f"| {_code(key)} | {value:.4g} |" for key, value in scores.items() if isinstance(value, int | float)]
    if not rows:
        return []
    table = "\n".join(["| File and metric | Value |", "|---|---|", *rows])
    return ["## Scores", "Of greedy answers to `--eval_data`.", table]


def _usage(policy: Policy, run: Path, name: str) -> list[str]:
    """Returns the Markdown blocks of the section on how to use the model that is saved in `run / name`."""
    settings = policy.settings
    takes_whole_questions = settings.question in (None, SLOT)
    if takes_whole_questions:
        advice = "The question below is one of the training rows'. Put your own in its place, in like words. "
    else:
        advice = "Ask as below, which is how the model was trained. "
    if policy.source.is_multimodal:
        advice += f"In an answer, {SCALES[settings.box_format]}"
    if settings.tile_size:
        advice += f" It was trained on tiles of {settings.tile_size} pixels: crop the photo."
    blocks = ["## Use", advice, code_block("python", _snippet(policy, run.resolve() / name))]

    if policy.source.is_multimodal:
        command = ["nanoground", "predict", "--model", str(run / name), "--images", "photos", "--output_dir", "out"]
        if takes_whole_questions or not settings.classes:
            command.append(f"--query={settings.example_query or 'QUERY'}")
        blocks += ["To label a folder:", code_block("bash", shlex.join(command))]
    return blocks


def _snippet(policy: Policy, folder: Path) -> str:
    """Returns a program that loads the model in `folder` with stock transformers, and asks it one question."""
    settings = policy.settings
    on_photos = policy.source.is_multimodal
    if on_photos:
        row = settings.example_row("photo.jpg")
    else:
        row = settings.question_row("example", [], settings.example_query)
    prompt = policy.encoder.as_asked(row, [(1, 1)] * len(row.images))[:-1]
    messages = "".join(f"    {_message_as_code(message, on_photos)},\n" for message in prompt)
    loading = (ON_PHOTOS if on_photos else ON_TEXT).format(folder=repr(str(folder)))
    return loading + GENERATE.format(messages=messages, length=settings.max_completion_length)


def _message_as_code(message: dict, on_photos: bool) -> str:
    """Returns a message as a Python expression, in which the variable `image` stands for the photo."""
    if on_photos:
        parts = [
            '{"type": "image", "image": image}' if part["type"] == "image" else json.dumps(part, ensure_ascii=False)
            for part in message["content"]
        ]
        content = f"[{', '.join(parts)}]"
    else:
        content = repr(message["content"][0]["text"])
    return f'{{"role": "{message["role"]}", "content": {content}}}'


def _fence(text: str, least: int) -> str:
    """Returns the backticks to put around a text: at least `least`, and more than any run of them in the text."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(least, longest_run + 1)


def _code(text: str) -> str:
    """Returns a text as inline code in Markdown, on one line."""
    text = " ".join(str(text).split())
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}" if "`" in text else f"`{text}`"


def code_block(language: str, text: str) -> str:
    """Returns a text as a fenced block of code in Markdown."""
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"
