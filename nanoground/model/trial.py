"""A model of no known family has a trial run, so that what cannot work ends before the first step, with its cause."""

from collections.abc import Sequence

import torch
from PIL import Image, ImageOps
from torch import Tensor

from nanoground.data.images import load_image
from nanoground.data.rows import Row
from nanoground.errors import UserError, warn
from nanoground.model.families.base import refusing
from nanoground.model.policy import Policy
from nanoground.model.prompts import Load
from nanoground.model.samples import Prompt, Sample

ROWS_LOOKED_AT = 256  # at most, from all over the file


@torch.no_grad()
def trial_run(policy: Policy, rows: Sequence[Row]) -> None:
    """Scores a few of the rows, and raises a UserError with the cause if the model cannot run them.

    It then scores them again with the images' colours inverted, and warns if that changes nothing. If none of the
    chosen rows has an image, it does nothing.
    """
    trial_rows = _rows_of_each_kind(rows)
    if not any(row.images for row in trial_rows):
        return
    logp = _score(policy, trial_rows, load_image)
    inverted_logp = _score(policy, trial_rows, _load_inverted)
    if torch.equal(logp, inverted_logp):  # this is no error, since a new projector may start at zero
        warn("the model's log-probs do not change with the photo, so it does not see photos yet")


def _rows_of_each_kind(rows: Sequence[Row]) -> list[Row]:
    """Returns up to two rows with no image, two with one image, and two with several."""
    chosen = {}
    for number, row in enumerate(rows[:: 1 + len(rows) // ROWS_LOOKED_AT]):
        kind = min(len(row.images), 2)
        chosen[kind, number % 2] = row
    return list(chosen.values())


def _score(policy: Policy, rows: list[Row], load: Load) -> Tensor:
    """Returns the log-probs of the rows' answer tokens, with the photos as `load` reads them.

    Rows that cannot be encoded are left out. Raises a UserError if no row with an image is left.
    """
    refusal = f"{policy.family.config.model_type} cannot run on the plain path"
    encoded = policy.encoder.encode_all(rows, load=load)
    samples = [Sample(prompt, prompt.answer) for prompt in encoded if isinstance(prompt, Prompt)]
    if not any(sample.prompt.images for sample in samples):
        reasons = [reason for reason in encoded if isinstance(reason, str)]
        raise UserError(f"{refusal}: {reasons[0]}")
    with refusing(refusal):
        return torch.cat([policy(batch).logp[batch.mask] for batch in policy.micro_batches(samples)])


def _load_inverted(path: str) -> Image.Image:
    """Reads a photo, and returns its negative."""
    return ImageOps.invert(load_image(path))
