"""A tiny LFM2-VL that llama.cpp's converter takes, and llama-server on loopback.

The converter knows only real tokenizers, and a head of 49,000 rows would be most of the training. So the model learns
on those of SmolVLM's tokens that its rows can use, which then take their places in the whole vocabulary.

It is taught the prompt that a server gets without --model, so that one model serves the tests with and without that.
"""

import json
import re
import shlex
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import requests
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

import prepare_data
import sft
from nanoground.data.phrasings import format_hint
from nanoground.data.rows import read_rows, write_rows
from nanoground.model.families.lfm2 import random_lfm2_vl
from nanoground.model.families.registry import SHAPES
from nanoground.model.random_parts import PHRASES
from tests.train_helpers import turn

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WORDS = "user assistant Find red green blue square".replace(" ", "Ġ")
TRAINED_SIZE = 160, 128
EMBEDDINGS = "model.language_model.embed_tokens.weight"


def shape(whole, width):
    config, processor = random_lfm2_vl((width, 4, 4, 4))
    real = hf.AutoTokenizer.from_pretrained(SMOLVLM).backend_tokenizer
    if not whole:
        bpe = json.loads(real.to_str())["model"]
        kept = {token: i for i, token in enumerate(one for one in bpe["vocab"] if len(one) == 1 or one in WORDS)}
        part = Tokenizer(models.BPE(kept, [(a, b) for a, b in bpe["merges"] if {a, b, a + b} <= kept.keys()]))
        part.pre_tokenizer, part.decoder, real = real.pre_tokenizer, real.decoder, part
    phrases = [phrase for phrase in PHRASES if phrase[0] in '["]']
    real.add_tokens([*phrases, "0, ", format_hint(0, False, "bbox_2d")])  # short prompts and answers
    roles = processor.tokenizer.special_tokens_map
    real.add_special_tokens([*roles.values(), "<|im_start|>"])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=real, **roles)
    text = config.text_config
    text.vocab_size, config.image_token_id = len(tokenizer), tokenizer.image_token_id
    text.pad_token_id, text.bos_token_id, text.eos_token_id = (
        tokenizer.convert_tokens_to_ids(roles[f"{role}_token"]) for role in ("pad", "bos", "eos")
    )
    config.vision_config.num_hidden_layers = 3  # with fewer, the converter cannot name the projector's second layer
    return config, hf.Lfm2VlProcessor(processor.image_processor, tokenizer, chat_template=processor.chat_template)


def scenes(folder, count, size, seed):
    """A file of rows in the pinned wording, each on a scene of one square that is stretched to `size`."""
    flags = f"--source synthetic --tasks single --colours red green blue --shapes square --num_scenes {count}"
    prepare_data.main([*flags.split(), "--shares", "0", "0", "100", f"--seed={seed}", f"--output={folder}"])
    for row in read_rows(folder / "test.parquet"):
        Image.open(row.images[0]).resize(size, Image.NEAREST).save(row.images[0], "JPEG", quality=90)
    return (folder / "test.parquet").rename(folder / f"{folder.name}.parquet")


def in_hundredths(row):
    """The last of a box's three digits is then always 0, and the model need not guess it."""
    (target,) = json.loads(row.solution)
    answer = json.dumps([target | {"bbox": [round(edge, 2) for edge in target["bbox"]]}])
    return replace(row, messages=[*row.prompt, turn("assistant", answer)])


def train(folder, steps=400, width=128):
    data = folder / "train.parquet"
    write_rows(data, map(in_hundredths, read_rows(scenes(folder / "scenes", 800, TRAINED_SIZE, seed=0))))
    flags = "--box_format bbox_2d --batch_size 8 --learning_rate 2e-3 --adam_beta2 0.95 --max_completion_length 32"
    flags = [*flags.split(), "--data", str(data), "--dataloader_num_workers", "0"]
    for name, own in ("part", steps), ("whole", 0):
        with patch.dict(SHAPES, {f"{name}-tiny": partial(shape, name == "whole", width)}):
            sft.main([*flags, f"--model=random:{name}-tiny", f"--max_steps={own}", f"--output_dir={folder / name}"])
    part, whole = (hf.AutoTokenizer.from_pretrained(folder / name / "final") for name in ("part", "whole"))
    weights = load_file(folder / "part/final/model.safetensors")
    rows = weights[EMBEDDINGS]
    never_written = rows[part.convert_tokens_to_ids([*"ABCDEGHIJKLMNOPQRSTUVWXYZ"])].mean(0)
    weights[EMBEDDINGS] = (3 * never_written).repeat(len(whole), 1)
    weights[EMBEDDINGS][whole.convert_tokens_to_ids(part.convert_ids_to_tokens(range(len(part))))] = rows
    save_file(weights, folder / "whole/final/model.safetensors", {"format": "pt"})
    return folder / "whole/final"


def readme_block(folder, language):
    return re.search(rf"^(`{{3,}}){language}\n(.*?)^\1", (folder / "README.md").read_text(), re.M | re.S)[2]


@contextmanager
def llama_server(checkout, folder, *more):
    """The URL of the server that an export's README.md starts."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program, *flags = shlex.split(readme_block(folder, "bash"))
    command = [checkout / "build/bin" / program, *flags, "--port", str(port), "--threads", "1", *more]
    log, url = folder.with_name(f"server-{port}.log"), f"http://127.0.0.1:{port}/v1"
    with open(log, "w") as output, subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, log.read_text()
                with suppress(requests.ConnectionError):
                    if requests.get(f"{url}/health", timeout=60).ok:
                        break
                time.sleep(0.1)
            yield url
        finally:
            server.kill()
