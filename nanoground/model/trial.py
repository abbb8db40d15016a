"""A model of no known family has a trial run, so that what cannot work ends before the first step, with its cause."""

from collections.abc import Sequence

import torch
from PIL import ImageOps

from nanoground.data.images import load_image
from nanoground.data.rows import Row
from nanoground.errors import UserError, warn
from nanoground.model.families.base import refusing
from nanoground.model.policy import Policy
from nanoground.model.samples import Prompt, Sample


@torch.no_grad()
def trial_run(policy: Policy, rows: Sequence[Row]) -> None:
    """Score a few rows with no, one and several images, as far as there are such; and again with other pixels."""
    kinds = {(min(len(row.images), 2), i % 2): row for i, row in enumerate(rows[:: 1 + len(rows) // 256])}
    refusal, results = f"{policy.family.config.model_type} cannot run on the plain path", []
    for load in [load_image, lambda path: ImageOps.invert(load_image(path))] * any(count for count, _ in kinds):
        prompts = policy.encoder.encode_all(list(kinds.values()), load=load)
        samples = [Sample(one, one.answer) for one in prompts if isinstance(one, Prompt)]
        if not any(one.prompt.images for one in samples):
            raise UserError(f"{refusal}: {next(one for one in prompts if isinstance(one, str))}")
        with refusing(refusal):
            results.append(torch.cat([policy(batch).logp[batch.mask] for batch in policy.micro_batches(samples)]))
    if results and torch.equal(*results):  # no refusal: a new projector may start at zero
        warn("the model's log-probs do not change with the photo, so it does not see photos yet")
