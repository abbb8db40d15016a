"""Makes a model of LFM2.5-VL-450M's shape that writes boxes, in two minutes.

Random weights write no JSON, so speculative decoding would have nothing to guess. A thin copy of the model's first
layers therefore learns the form by SFT, on boxes that are drawn at random. Repeating its units widens it without
changing its output. The other layers keep their random weights, and add a little noise.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer
from torch import Tensor, nn

import sft
from nanoground.model.families.lfm2 import random_lfm2_vl, random_lfm2_vl_450m
from scripts.benchmark.data import ONE_SHAPE, noise_images, write_data

# LFM2's tokenizer splits text into words, runs of punctuation, and digits in threes with no space before them.
SPLIT = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+"
PUNCTUATION_TOKENS = ['[{"', 'Ġ{"', '":', 'Ġ"', '",', "Ġ[", "]},"]  # Ġ is a space
NUMBER_TOKENS = [f"{number:0{digits}}" for digits in (2, 3) for number in range(10**digits)]
THIN_VOCABULARY = 2048
SFT_STEPS = 300
OUTPUT_LAYERS = ("out_proj", "w2", "fc2")  # the last layer of each block, which adds to the residual stream


def split_as_lfm(tokenizer: Any) -> None:
    """Changes a `random:` tokenizer in place, so that it splits an answer's JSON as LFM2's tokenizer does."""
    backend = tokenizer.backend_tokenizer
    spec = json.loads(backend.to_str())
    vocabulary = spec["model"]["vocab"]
    for number, token in enumerate(PUNCTUATION_TOKENS + NUMBER_TOKENS):
        vocabulary[token] = vocabulary.pop(f"~{number}~")  # the token takes the id of an unused filler
    spec["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": SPLIT}
    changed = Tokenizer.from_str(json.dumps(spec))
    backend.model = changed.model
    backend.pre_tokenizer = changed.pre_tokenizer


def widened(name: str, weight: Tensor, shape: torch.Size) -> Tensor:
    """Returns a thin layer's weight grown to `shape` by repeating its units, scaled to compute the same function."""
    if "embed_tokens" in name:
        # The further ids get the mean embedding of the thin model's last fillers, scaled to be far less likely.
        filler = weight[-256:].mean(0)
        weight = torch.cat([weight, 6 * filler.expand(shape[0] - len(weight), -1)])
    heads_axis = 1 if "out_proj" in name else 0
    for axis in range(weight.dim()):
        repeats = shape[axis] // weight.shape[axis]
        if "self_attn" in name and axis == heads_axis:  # attention heads are repeated whole
            weight = torch.cat([weight] * repeats, axis)
        else:
            weight = weight.repeat_interleave(repeats, axis)
        # A layer sums over its inputs, which now come several times. The output head is the embedding, and cannot
        # be scaled, so the norm before it is.
        sums_over_axis = axis == 1 and "embed" not in name
        if sums_over_axis or "embedding_norm" in name:
            weight = weight / repeats
    return weight


@torch.no_grad()
def widen(thin: nn.Module, wide: nn.Module) -> None:
    """Copies the thin model's weights into the wide one, and damps the output of the layers that the thin one lacks."""
    thin_weights = dict(thin.named_parameters())
    for name, weight in wide.named_parameters():
        if name in thin_weights:
            weight.copy_(widened(name, thin_weights[name], weight.shape))
        elif any(layer in name for layer in OUTPUT_LAYERS):
            weight.mul_(0.1)


def make_box_model(folder: Path, decimals: int) -> Path:
    """Trains the thin model to write boxes with that many decimals, widens it, and returns the wide model's folder."""
    config, processor = random_lfm2_vl((128, 2, 1, 6), (64, 256, 1, 1), 384)
    config.text_config.vocab_size = THIN_VOCABULARY
    split_as_lfm(processor.tokenizer)
    torch.manual_seed(0)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder / "thin")
    processor.save_pretrained(folder / "thin")

    images = noise_images(folder, ONE_SHAPE, SFT_STEPS)
    data = write_data(folder, images, [1], [1, 20, 1])  # answers of 20 boxes teach it to write on past the 10 we time
    flags = [f"--model={folder}/thin", f"--data={data}", f"--output_dir={folder}/sft", f"--box_decimals={decimals}"]
    sft.main([*flags, f"--max_steps={SFT_STEPS}", "--batch_size=3", "--learning_rate=2e-3", "--freeze", "vision"])

    final = folder / "sft/final"
    wide_config, _ = random_lfm2_vl_450m()
    wide = hf.AutoModelForImageTextToText.from_config(wide_config)
    widen(hf.AutoModelForImageTextToText.from_pretrained(final), wide)
    wide.save_pretrained(final)
    return final
