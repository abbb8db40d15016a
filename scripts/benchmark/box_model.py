"""A model of LFM2.5-VL-450M's shape that writes boxes, made in two minutes: random weights write no JSON to draft.

A thin copy of its first layers learns the form by SFT, on boxes that are drawn at random. Repeating its units widens it
without changing its output. The other layers keep their random weights, and add a little noise.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer

import sft
from nanoground.model.families.lfm2 import random_lfm2_vl, random_lfm2_vl_450m
from scripts.benchmark.data import ONE_SHAPE, noise_images, write_data

# As in LFM2's tokenizer: words, runs of punctuation, and digits in threes with no space before them. Ġ is a space.
SPLIT = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+"
PIECES = ['[{"', 'Ġ{"', '":', 'Ġ"', '",', "Ġ[", "]},", *(f"{n:0{width}}" for width in (2, 3) for n in range(10**width))]
THIN_VOCABULARY, STEPS = 2048, 300


def split_as_lfm(tokenizer: Any) -> None:
    """PIECES take the place of a `random:` tokenizer's fillers."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary, split = spec["model"]["vocab"], spec["pre_tokenizer"]["pretokenizers"][0]
    vocabulary |= {piece: vocabulary.pop(f"~{i}~") for i, piece in enumerate(PIECES)}
    split["pattern"] = {"Regex": SPLIT}
    own, changed = tokenizer.backend_tokenizer, Tokenizer.from_str(json.dumps(spec))
    own.model, own.pre_tokenizer = changed.model, changed.pre_tokenizer


@torch.no_grad()
def widen(thin: Any, wide: Any) -> None:
    learnt = dict(thin.named_parameters())
    for name, weight in wide.named_parameters():
        if (own := learnt.get(name)) is None:
            weight *= 0.1 if "out_proj" in name or "w2" in name or "fc2" in name else 1
            continue
        if "embed_tokens" in name:  # the further ids are fillers, like the last that it knows, and far less likely
            own = torch.cat([own, 6 * own[-256:].mean(0).expand(len(weight) - len(own), -1)])
        for axis, times in enumerate(a // b for a, b in zip(weight.shape, own.shape)):
            of_heads = "self_attn" in name and axis == ("out_proj" in name)  # which are repeated whole
            own = torch.cat([own] * times, axis) if of_heads else own.repeat_interleave(times, axis)
            summed = axis == 1 and "embed" not in name or "embedding_norm" in name  # the head is the embedding
            own = own / times if summed else own
        weight.copy_(own)


def make_box_model(folder: Path, decimals: int) -> Path:
    config, processor = random_lfm2_vl((128, 2, 1, 6), (64, 256, 1, 1), 384)
    config.text_config.vocab_size = THIN_VOCABULARY
    split_as_lfm(processor.tokenizer)
    torch.manual_seed(0)
    for part in (hf.AutoModelForImageTextToText.from_config(config), processor):
        part.save_pretrained(folder / "thin")
    data = write_data(folder, noise_images(folder, ONE_SHAPE, STEPS), [1], [1, 20, 1])  # so it writes on past 10
    flags = [f"--model={folder}/thin", f"--data={data}", f"--output_dir={folder}/sft", f"--box_decimals={decimals}"]
    sft.main([*flags, f"--max_steps={STEPS}", "--batch_size=3", "--learning_rate=2e-3", "--freeze", "vision"])
    wide = hf.AutoModelForImageTextToText.from_config(random_lfm2_vl_450m()[0])
    widen(hf.AutoModelForImageTextToText.from_pretrained(final := folder / "sft/final"), wide)
    wide.save_pretrained(final)
    return final
