"""Export an LFM2-VL or LFM2.5-VL model to GGUF, with llama.cpp's own converter.

    python export.py --model runs/grpo/best --llama_cpp llama.cpp --quantize Q8_0 --output_dir gguf

Writes model.gguf, mmproj.gguf and a README.md with the llama-server command and a client. An adapter is merged.
evaluate.py --server_url then scores what was shipped.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from nanoground import load_detector
from nanoground.errors import UserError, run_main
from nanoground.evaluation.chat_client import request_messages
from nanoground.model.policy import Policy
from nanoground.model.saving import save_model
from nanoground.parser import Parser
from nanoground.training.model_card import SCALES, code_block
from nanoground.writing import fresh_output

LONGEST_SIDE, MOST_TOKENS = 1024, 576  # llama.cpp tiles a photo with a longer side, as one of 16:9 has with more tokens


def build_parser() -> Parser:
    parser = Parser(__doc__, "--model MODEL --llama_cpp CHECKOUT --output_dir DIR [--quantize TYPE]")
    add, _ = parser.group("a model in, GGUF out")
    add("--model", required=True, help="a hub name, or a folder such as a run's best/ or an adapter's")
    add("--llama_cpp", required=True, type=Path, metavar="CHECKOUT", help="the folder with convert_hf_to_gguf.py")
    add("--quantize", metavar="TYPE", help="such as Q8_0 or Q4_K_M, for llama-quantize (default: f16, as mmproj stays)")
    add("--output_dir", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    return parser


def unsupported_reason(policy: Policy) -> str | None:
    """Why llama.cpp may not show the model a photo as training did. It would give no error, only worse boxes."""
    if (kind := policy.family.config.model_type) == "idefics3":
        return "llama.cpp always cuts SmolVLM's photos into tiles of its own, and words the prompt otherwise"
    if kind != "lfm2_vl":
        return f"it is a {kind} model, and only LFM2-VL's boxes have been checked in llama.cpp"
    if policy.settings.image_splitting:
        return "it was trained with --image_splitting, and llama.cpp cuts photos otherwise. Train with --tile_size"
    if policy.family.image_processor.max_image_tokens > MOST_TOKENS:
        return f"with --max_image_tokens over {MOST_TOKENS}, llama.cpp cuts photos into tiles that training did not"
    return None


def run(what: str, *command: str | Path) -> None:
    print(f"{what}…", flush=True)
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        unknown = "pre-tokenizer was not recognized" in done.stdout
        cause = "llama.cpp does not know the model's tokenizer, as it knows none of the random: models'."
        last = "\n".join(done.stdout.strip().splitlines()[-3:])
        raise UserError(f"{what} failed, with exit code {done.returncode}:\n{cause if unknown else last}")


def readme(policy: Policy) -> str:
    """The server's limits on a photo's tokens are wide enough to leave alone whatever the client has resized."""
    settings, images = policy.settings, policy.family.image_processor
    cell, tile = images.encoder_patch_size * images.downsample_factor, settings.tile_size
    least, most, length = images.min_image_tokens, images.max_image_tokens, settings.max_completion_length
    row = settings.wording.row("", ["photo"], settings.objects or next(iter(settings.classes), "the red car"))
    messages = repr(request_messages(policy.encoder.as_asked(row, [(1, 1)]), ["\0"])).replace(repr("\0"), "url")
    crop = f'\nassert max(photo.size) <= {tile}, "the model was trained on crops of {tile} pixels"' if tile else ""
    asks = "needs a question like those of the training rows" if settings.question is None else "asks as training did"
    client = f"""import base64, io, math, os, sys
import openai
from PIL import Image, ImageOps

photo = ImageOps.exif_transpose(Image.open(sys.argv[1])).convert("RGB"){crop}
area, cells = math.prod(photo.size), [max(1, round(side / {cell})) for side in photo.size]  # a cell makes a token
if math.prod(cells) > {most}:
    cells = [max(1, math.floor(side / math.sqrt(area / {most * cell**2}) / {cell})) for side in photo.size]
elif math.prod(cells) < {least}:
    cells = [math.ceil(side * math.sqrt({least * cell**2} / area) / {cell}) for side in photo.size]
assert max(cells) * {cell} <= {LONGEST_SIDE}, "llama.cpp would cut so long a photo into tiles"
photo.resize([n * {cell} for n in cells], Image.Resampling({images.resample:d})).save(png := io.BytesIO(), "PNG")
url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
messages = {messages}
server = openai.OpenAI(base_url=os.environ.get("SERVER_URL", "http://127.0.0.1:8080/v1"), api_key="none")
reply = server.chat.completions.create(model="", messages=messages, temperature=0, max_tokens={length})
print(reply.choices[0].message.content)"""
    return (
        "# Serve the model\n\n```bash\nllama-server --model model.gguf --mmproj mmproj.gguf --image-min-tokens 1 "
        f"--image-max-tokens {most + 64} --ctx-size {4 * (1024 + length)} --cache-ram 0\n```\n\n"
        f"llama.cpp resizes otherwise than training did, so this client resizes the photo first. It {asks}: "
        f"`python client.py photo.jpg`. In an answer, {SCALES[settings.box_format]}\n\n{code_block('python', client)}\n"
    )


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    checkout = args.llama_cpp.absolute()
    if not (converter := checkout / "convert_hf_to_gguf.py").is_file():
        raise UserError(f"--llama_cpp {checkout} is no checkout of llama.cpp: it lacks {converter.name}")
    quantizer = shutil.which("llama-quantize", path=os.pathsep.join([f"{checkout}/build/bin", *os.get_exec_path()]))
    if args.quantize and not quantizer:
        raise UserError(f"--quantize needs llama-quantize, in {checkout}/build/bin or on the PATH")

    with fresh_output(args.output_dir.absolute()) as folder:
        policy = load_detector(args.model, precision="fp32").predictor.policy  # as predict.py would ask it
        if reason := unsupported_reason(policy):
            raise UserError(f"cannot export {args.model}: {reason}")
        save_model(policy, merged := folder / "merged")
        convert = [sys.executable, converter, merged, "--outtype", "f16", "--outfile"]
        run("converting the language model", *convert, model := folder / "model.gguf")
        run("converting the vision tower", *convert, folder / "mmproj.gguf", "--mmproj")
        if args.quantize and quantizer:
            run(f"quantizing to {args.quantize}", quantizer, model.rename(merged / model.name), model, args.quantize)
        shutil.rmtree(merged)
        (folder / "README.md").write_text(readme(policy), encoding="utf-8")
    print(f"{sum(path.stat().st_size for path in folder.iterdir()) / 1e6:,.1f} MB; see {folder / 'README.md'}")


if __name__ == "__main__":
    run_main(main)
