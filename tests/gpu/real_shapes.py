"""The peak of live tensors in a micro-batch at a real model's shape: on the simulated GPU, with no values."""

from copy import copy
from unittest.mock import patch

import torch
import transformers as hf

from nanoground.model import loading, memory, trainable
from nanoground.model.families import qwen2_5_vl, registry, smolvlm
from nanoground.model.random_parts import PAD, text_shape, vision_shape
from nanoground.model.samples import Sample
from tests.gpu.simulator import META, card
from tests.train_helpers import encode, make_policy, photo, row


def smolvlm_256m():
    config, processor = smolvlm.random_smolvlm()
    text = text_shape(processor.tokenizer, 576, 9, 3, 30) | {"intermediate_size": 1536, "vocab_size": 49280}
    vision = vision_shape(768, 3072, 12, 12) | {"patch_size": 16, "image_size": 512}
    processor.image_processor, processor.image_seq_len = (
        hf.Idefics3ImageProcessor(max_image_size={"longest_edge": 512}),
        64,
    )
    ids = {"image_token_id": config.image_token_id, "pad_token_id": PAD}
    return hf.Idefics3Config(text_config=text, vision_config=vision, scale_factor=4, **ids), processor


def qwen2_5_vl_3b():
    tokenizer, ids = qwen2_5_vl.random_tokenizer()
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    text = text_shape(tokenizer, 2048, 16, 2, 36) | {"intermediate_size": 11008, "vocab_size": 151936}
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 2048}
    text["rope_parameters"], processor = rope, qwen2_5_vl.random_qwen2_5_vl()[1]
    processor.image_processor.size["longest_edge"] = 16384 * 28 * 28
    return hf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True, **ids), processor


def _load_without_values(source, dtype, *_):
    with torch.device("meta"):
        model = hf.AutoModelForImageTextToText.from_config(source.family.config, dtype=dtype)
    model.to_empty(device="cuda").tie_weights()
    return model


class Step:
    """A policy as it stands in a GRPO run's second step, with the reference, gradients and Adam's moments."""

    def __init__(self, folder, model, *flags):
        card.storage, card.size, self.folder, self.others = META, 1e15, folder, card.held
        with (
            patch.object(loading.ModelSource, "load", _load_without_values),
            patch.object(trainable, "_fingerprint", str),
            patch.dict(registry.SHAPES, {"smolvlm-256m": smolvlm_256m, "qwen2.5-vl-3b": qwen2_5_vl_3b}),
        ):
            self.policy = make_policy(f"random:{model}", "--max_tokens_per_batch", 10**6, *flags)
            self.reference = self.policy.reference()
        self.moments = []
        for parameter in self.policy.trainable_parameters().values():
            parameter.grad, *moments = map(torch.empty_like, [parameter] * 3)
            self.moments += moments
        self.estimate = memory.estimate(self.policy)

    def measure(self, rows, images, side, answer):
        """The tokens, the peak and the estimate, for rows of square images, each with an answer of so many tokens."""
        asked = row("0", *[photo(self.folder, "square", (side, side))] * images, "Find it")
        (prompt,), samples = encode(self.policy, [asked]), []
        for i in range(rows):
            own = copy(prompt)
            own.images = list(map(copy, prompt.images))
            for j, image in enumerate(own.images):
                image.path = f"{i}-{j}"
            samples.append(Sample(own, [40 + i] * answer))
        (batch,) = self.policy.micro_batches(samples)
        card.peak = card.held
        self.policy(batch).logp.sum().backward()
        tokens = len(batch.tree.tokens)
        return tokens, card.peak - self.others, self.estimate.peak(tokens, rows * len(prompt.slots))
