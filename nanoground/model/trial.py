"""A model of no known family has a trial run, so that what cannot work ends before the first step, with its cause."""

from collections.abc import Sequence
from copy import copy

import numpy as np
import torch
from PIL import Image

from nanoground.data.chats import image_part, text_part
from nanoground.data.rows import Row
from nanoground.data.wording import sample
from nanoground.errors import UserError, warn
from nanoground.model.families.base import refusing
from nanoground.model.policy import Policy
from nanoground.model.samples import Sample

SIZES = {"wide": (336, 224), "tall": (224, 448)}  # a model that tiles cuts them differently


@torch.no_grad()
def trial_run(policy: Policy, rows: Sequence[Row]) -> None:
    """Score made-up rows with no, one and two images, as far as `rows` have such; and again with other pixels."""
    counts = sorted({min(len(row.images), len(SIZES)) for row in sample(rows)})
    if counts == [0]:
        return
    trials = []
    for count in counts:
        asked = {"role": "user", "content": [*map(image_part, list(SIZES)[:count]), text_part("Find it")]}
        answer = {"role": "assistant", "content": [text_part("[]")]}
        trials.append(Row("trial", [asked, answer], where=f"a row with {count} image(s)"))
    encoder = copy(policy.encoder)
    encoder.limit = 2**31
    rng, results = np.random.default_rng(0), []

    def load(name: str) -> Image.Image:
        return Image.fromarray(rng.integers(0, 256, (3, 3, 3), dtype=np.uint8)).resize(SIZES[name])

    refusal = f"{encoder.family.config.model_type} cannot run on the plain path"
    for _ in range(2):
        samples = []
        for prompt in encoder.encode_all(trials, load=load):
            if isinstance(prompt, str):
                raise UserError(f"{refusal}: {prompt}")
            samples.append(Sample(prompt, prompt.answer))
        with refusing(refusal):
            results.append(torch.cat([policy(batch).logp[batch.mask] for batch in policy.micro_batches(samples)]))
    if torch.equal(*results):  # no refusal: a new projector may start at zero
        warn("the model's log-probs do not change with the photo, so it does not see photos yet")
