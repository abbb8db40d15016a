"""Export an LFM2-VL or LFM2.5-VL model to GGUF, with llama.cpp's own converter.

    python export.py --model runs/grpo/best --llama_cpp llama.cpp --quantize Q8_0 --output_dir gguf

Writes model.gguf, mmproj.gguf and a README.md with the llama-server command and a client. An adapter is merged.
evaluate.py --server_url then scores what was shipped.
"""

import inspect
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from PIL.Image import Resampling

from nanoground import load_detector
from nanoground.data.images import as_displayed, to_8_bits
from nanoground.errors import UserError, run_main
from nanoground.evaluation.chat_client import request_messages
from nanoground.evaluation.inference import LocalPredictor
from nanoground.model.policy import Policy
from nanoground.model.saving import save_model
from nanoground.parser import Parser
from nanoground.training.model_card import SCALES, code_block
from nanoground.writing import fresh_output

LONGEST_SIDE = 1024  # pixels; llama.cpp cuts a longer photo into tiles
MOST_TOKENS = 576  # with more, a photo of 16:9 is longer than that


def build_parser() -> Parser:
    """Returns the parser of this script's flags."""
    parser = Parser(__doc__, "--model MODEL --llama_cpp CHECKOUT --output_dir DIR [--quantize TYPE]")
    add, _ = parser.group("a model in, GGUF out")
    add("--model", required=True, help="a hub name, or a folder such as a run's best/ or an adapter's")
    add("--llama_cpp", required=True, type=Path, metavar="CHECKOUT", help="the folder with convert_hf_to_gguf.py")
    add("--quantize", metavar="TYPE", help="such as Q8_0 or Q4_K_M, for llama-quantize (default: f16, as mmproj stays)")
    add("--output_dir", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    return parser


def unsupported_reason(policy: Policy) -> str | None:
    """Returns why llama.cpp may not show this model a photo as training did, or None if the model can be exported.

    llama.cpp would give no error, only worse boxes.
    """
    model_type = policy.family.config.model_type
    if model_type == "idefics3":
        return "llama.cpp always cuts SmolVLM's photos into tiles of its own, and words the prompt otherwise"
    if model_type != "lfm2_vl":
        return f"it is a {model_type} model, and only LFM2-VL's boxes have been checked in llama.cpp"
    if policy.settings.image_splitting:
        return "it was trained with --image_splitting, and llama.cpp cuts photos otherwise. Train with --tile_size"
    if policy.family.image_processor.max_image_tokens > MOST_TOKENS:
        return f"with --max_image_tokens over {MOST_TOKENS}, llama.cpp cuts photos into tiles that training did not"
    return None


def run(what: str, *command: str | Path) -> None:
    """Prints `what`, and runs one of llama.cpp's programs with its output hidden. A failure raises a UserError."""
    print(f"{what}…", flush=True)
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if process.returncode == 0:
        return
    if "pre-tokenizer was not recognized" in process.stdout:
        cause = "llama.cpp does not know the model's tokenizer, as it knows none of the random: models'."
    else:
        cause = "\n".join(process.stdout.strip().splitlines()[-3:])
    raise UserError(f"{what} failed, with exit code {process.returncode}:\n{cause}")


def client_code(policy: Policy) -> str:
    """Returns a Python program that asks llama-server about a photo, with the words and the pixels of training."""
    settings = policy.settings
    processor = policy.family.image_processor
    cell = processor.encoder_patch_size * processor.downsample_factor  # the side of the square that makes a token
    min_tokens = processor.min_image_tokens
    max_tokens = processor.max_image_tokens
    max_length = settings.max_completion_length

    # The chat is written out as Python, with the variable `url` where the photo belongs.
    row = settings.example_row("photo")
    placeholder = "\0"
    messages = request_messages(policy.encoder.as_asked(row, [(1, 1)]), [placeholder])
    messages_code = repr(messages).replace(repr(placeholder), "url")

    crop_check = ""
    if tile := settings.tile_size:
        crop_check = f'\nassert max(photo.size) <= {tile}, "the model was trained on crops of {tile} pixels"'
    # The client gets the very functions with which training reads a photo, so the two cannot drift apart.
    return f"""import base64, io, math, os, sys
import openai
from PIL import Image, ImageOps


{inspect.getsource(as_displayed)}

{inspect.getsource(to_8_bits)}

photo = as_displayed(Image.open(sys.argv[1])){crop_check}

# Resize the photo to a whole number of cells. Each cell of {cell} x {cell} pixels makes one token.
area = photo.width * photo.height
cells = [max(1, round(side / {cell})) for side in photo.size]
if math.prod(cells) > {max_tokens}:
    shrink = math.sqrt(area / {max_tokens * cell**2})
    cells = [max(1, math.floor(side / shrink / {cell})) for side in photo.size]
elif math.prod(cells) < {min_tokens}:
    grow = math.sqrt({min_tokens * cell**2} / area)
    cells = [math.ceil(side * grow / {cell}) for side in photo.size]
assert max(cells) * {cell} <= {LONGEST_SIDE}, "llama.cpp would cut so long a photo into tiles"
photo = photo.resize([count * {cell} for count in cells], Image.Resampling.{Resampling(processor.resample).name})

png = io.BytesIO()
photo.save(png, "PNG")
url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
messages = {messages_code}
server = openai.OpenAI(base_url=os.environ.get("SERVER_URL", "http://127.0.0.1:8080/v1"), api_key="none")
reply = server.chat.completions.create(model="", messages=messages, temperature=0, max_tokens={max_length})
print(reply.choices[0].message.content)"""


def readme(policy: Policy) -> str:
    """Returns the exported folder's README.md: the command that serves the model, and a client for it."""
    settings = policy.settings
    # The server's limits on a photo's tokens are wide enough to leave alone whatever the client has resized.
    max_image_tokens = policy.family.image_processor.max_image_tokens + 64
    context_size = 4 * (1024 + settings.max_completion_length)  # the server has four slots
    command = (
        "llama-server --model model.gguf --mmproj mmproj.gguf --image-min-tokens 1 "
        f"--image-max-tokens {max_image_tokens} --ctx-size {context_size} --cache-ram 0"
    )
    asks = "needs a question like those of the training rows" if settings.question is None else "asks as training did"
    return (
        f"# Serve the model\n\n```bash\n{command}\n```\n\n"
        f"llama.cpp resizes otherwise than training did, so this client resizes the photo first. It {asks}: "
        f"`python client.py photo.jpg`, after `pip install openai pillow numpy`. "
        f"In an answer, {SCALES[settings.box_format]}\n\n"
        f"{code_block('python', client_code(policy))}\n"
    )


def main(argv: Sequence[str] | None = None) -> None:
    """Merges the model, converts it and its vision tower to GGUF, quantizes it if asked, and writes the README."""
    args = build_parser().parse_args(argv)
    checkout = args.llama_cpp.absolute()
    converter = checkout / "convert_hf_to_gguf.py"
    if not converter.is_file():
        raise UserError(f"--llama_cpp {checkout} is no checkout of llama.cpp: it lacks {converter.name}")
    search_path = os.pathsep.join([f"{checkout}/build/bin", *os.get_exec_path()])
    quantizer = shutil.which("llama-quantize", path=search_path)
    if args.quantize and not quantizer:
        raise UserError(f"--quantize needs llama-quantize, in {checkout}/build/bin or on the PATH")

    with fresh_output(args.output_dir.absolute()) as folder:
        predictor = load_detector(args.model, precision="fp32").predictor  # it words questions as predict.py does
        assert isinstance(predictor, LocalPredictor)
        policy = predictor.policy
        if reason := unsupported_reason(policy):
            raise UserError(f"cannot export {args.model}: {reason}")
        merged = folder / "merged"  # the converter's input, which is deleted afterwards
        save_model(policy, merged)
        model_file = folder / "model.gguf"
        convert = [sys.executable, converter, merged, "--outtype", "f16", "--outfile"]
        run("converting the language model", *convert, model_file)
        run("converting the vision tower", *convert, folder / "mmproj.gguf", "--mmproj")
        if args.quantize and quantizer:
            unquantized = model_file.rename(merged / model_file.name)
            run(f"quantizing to {args.quantize}", quantizer, unquantized, model_file, args.quantize)
        shutil.rmtree(merged)
        (folder / "README.md").write_text(readme(policy), encoding="utf-8")
    megabytes = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
    print(f"{megabytes:,.1f} MB; see {folder / 'README.md'}")


if __name__ == "__main__":
    run_main(main)
