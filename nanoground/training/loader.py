"""Which rows a step sees, which process gets each, and preparing them ahead of time.

A step's rows and seeds follow from the seed and the step's number alone, so a resumed run needs no other state.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from PIL import Image

from nanoground.data.classes import is_tiled
from nanoground.data.images import load_image, stored_size
from nanoground.data.prefetch import prefetch
from nanoground.data.rows import Row, as_written, batched
from nanoground.data.transform_rules import GEOMETRY, is_one_array, ruled_out
from nanoground.data.transforms import TransformedRow, Transforms, View, move_boxes
from nanoground.data.wording import sample
from nanoground.errors import UserError, warn
from nanoground.model.policy import Policy
from nanoground.model.prompts import PromptEncoder
from nanoground.model.samples import Prompt
from nanoground.rewards.weighted import Rewards
from nanoground.training.metrics import Meter


class DataOrder:
    """Batches of row numbers. An epoch is a new shuffle, and its last batch may be short."""

    def __init__(self, rows: Sequence[Row], batch_size: int, seed: int, together: int = 1):
        self.length, self.batch_size, self.seed, self.together = len(rows), batch_size, seed, together
        self.steps_per_epoch = math.ceil(len(rows) / batch_size)
        self.photos = np.arange(len(rows))  # equal for rows on the same photos
        if together > 1:
            first: dict[tuple[str, ...], int] = {}
            for i, row in enumerate(as_written(rows)):
                self.photos[i] = first.setdefault(tuple(row.images), i) if row.images else i
        self.epoch, self.order = 0, self._shuffle(0)

    def _shuffle(self, epoch: int) -> np.ndarray:
        """A shuffle in which up to `together` rows on the same photos stand side by side, to share their prefix."""
        rng = np.random.default_rng([self.seed, epoch])
        order = rng.permutation(self.length)
        order = order[np.argsort(self.photos[order], kind="stable")]
        photos = self.photos[order]
        bundle = np.cumsum((np.arange(self.length) - np.searchsorted(photos, photos)) % self.together == 0) - 1
        return order[np.argsort(rng.permutation(bundle[-1] + 1)[bundle], kind="stable")]

    def __getitem__(self, step: int) -> list[int]:
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        if epoch != self.epoch:
            self.epoch, self.order = epoch, self._shuffle(epoch)
        return self.order[batch * self.batch_size : (batch + 1) * self.batch_size].tolist()

    def replacements(self, step: int, attempt: int) -> list[int]:
        """As many other rows as the step has, for an attempt from 1 on. None comes twice until all have come."""
        own = self[step]
        order = np.random.default_rng([self.seed, step, 2]).permutation(self.length)
        order = np.concatenate([order[~np.isin(order, own)], own])
        return order.take(range((attempt - 1) * len(own), attempt * len(own)), mode="wrap").tolist()


def balance(rows: Sequence[Row], encoder: PromptEncoder, processes: int) -> list[list[int]]:
    """Deal rows out, the costliest first, each to the process with the fewest tokens so far."""
    if processes == 1:
        return [list(range(len(rows)))]

    def tokens(bundle: list[int]) -> int:
        texts = [part.get("text", "") for i in bundle for message in rows[i].messages for part in message["content"]]
        try:
            images = sum(encoder.family.estimate_tokens(stored_size(path)) for path in rows[bundle[0]].images)
        except (UserError, ValueError):  # the encoder will drop it, and say why
            images = 0
        return images + len(encoder.tokenizer.encode("".join(texts), add_special_tokens=False))

    on_photos = defaultdict(list)
    for i, row in enumerate(rows):
        on_photos[tuple(row.images) or i].append(i)
    bundles = [part for same in on_photos.values() for part in batched(same, max(1, len(rows) // processes))]
    shares: list[list[int]] = [[] for _ in range(processes)]
    loads = [0] * processes
    for cost, bundle in sorted(((tokens(bundle), bundle) for bundle in bundles), reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest] += bundle
        loads[lightest] += cost
    return [sorted(share) for share in shares]


class Loader:
    """This process's prompts, step after step. `rewards`: those that will score samples of them, if any will."""

    def __init__(self, rows: Sequence[Row], order: DataOrder, policy: Policy, steps: range, rewards: Rewards | None):
        self.rows, self.order, self.encoder, self.world = rows, order, policy.encoder, policy.world
        self.keep_pil = rewards is not None  # for a rollout engine
        self.tile_size = policy.settings.tile_size
        self.transforms = _plan_transforms(policy, rows, rewards)
        self.ahead = prefetch(self, steps, policy.loader_workers)

    def __getitem__(self, step: int) -> tuple[list[Prompt], list[str]]:
        """The prompts, and why any of the rows were dropped."""
        return self._prompts(self.order[step], step, [1])

    def next(self, meter: Meter) -> list[Prompt]:
        prompts, meter.dropped = next(self.ahead)
        if kinds := self.transforms.kinds:
            withheld = [prompt.row.withheld for prompt in prompts if isinstance(prompt.row, TransformedRow)]
            meter.count("transforms/left_alone", withheld.count(kinds))
            for kind in sorted(kinds):
                meter.count(f"transforms/no_{kind}", sum(kind in own for own in withheld))
        meter.lap("data")
        return prompts

    def replacements(self, step: int, attempt: int, count: int, meter: Meter) -> list[Prompt]:
        """This process's share of `count` other rows. They take nothing from any later step."""
        prompts, dropped = self._prompts(self.order.replacements(step, attempt)[:count], step, [3, attempt])
        meter.dropped += dropped
        return prompts

    def _prompts(self, numbers: list[int], step: int, stream: list[int]) -> tuple[list[Prompt], list[str]]:
        rows = [self.rows[i] for i in numbers]
        mine = balance(rows, self.encoder, self.world.size)[self.world.rank]
        seeds = np.random.default_rng([self.order.seed, step, *stream]).integers(2**62, size=len(rows)).tolist()
        sides = [self.tile_size if self.tile_size and is_tiled(row) and is_one_array(row) else 0 for row in rows]
        results: dict[int, Prompt | str] = {}
        for side in set(sides):  # a photo that is tiled for one row may be whole for another
            own = {i: rows[i] for i in mine if sides[i] == side}
            if side or self.transforms.kinds:
                alike = [row for row, its_side in zip(rows, sides) if its_side == side]
                views = self.transforms.views(alike, step, {path for i in own for path in rows[i].images}, side)
                results |= zip(own, self._encode_views(list(own.values()), views))
            else:
                results |= zip(own, self.encoder.encode_all(list(own.values()), self.keep_pil))
        prompts = [replace(result, seed=seeds[i]) for i in mine if isinstance(result := results[i], Prompt)]
        return prompts, [result for i in mine if isinstance(result := results[i], str)]

    def _encode_views(self, rows: list[Row], views: dict[str, View]) -> list[Prompt | str]:
        def load(path: str) -> Image.Image:
            image, family = load_image(path), self.encoder.family
            size = views[path].tile or image.size
            with suppress(ValueError):  # the encoder will say why
                if (target := family.target_size(size)) and family.target_size(target) == target:
                    size = target  # straight to the size that the model sees, which spares a large photo's work
            return views[path].show(image, size)

        results = self.encoder.encode_all([move_boxes(row, views) for row in rows], self.keep_pil, load)
        # The tree takes images of one path for the same pixels, and a step's replacements may bring a second view.
        for image in {image for result in results if isinstance(result, Prompt) for image in result.images}:
            view = views[image.path]
            image.path += f"#{view.window, view.flip, view.colour}"
        return results


def _plan_transforms(policy: Policy, rows: Sequence[Row], rewards: Rewards | None) -> Transforms:
    """Those of --image_transforms, with a warning where they will do little."""
    args, warnings, columns = policy.args, [], set[str]()
    moves = policy.settings.tile_size or set(GEOMETRY) & set(args.image_transforms)
    if rewards:
        for reward in (one for one in rewards.rewards if one.reads not in ("boxes", "answer", "layout")):  # the user's
            needs, takes = reward.asks_for()
            columns.update(rewards.columns if takes is None else takes)
            if {"image", "images"} & set(takes or needs) and moves:
                warnings.append(f"the reward {reward.name} gets moved boxes, but the unchanged images")
    some = [(row, ruled_out(row, columns)) for row in sample(rows) if row.images and args.image_transforms]
    if args.image_transforms and not some:
        warnings.append("none of the rows that were looked at has an image")
    for kind in dict.fromkeys(args.image_transforms):
        hit = [f"{row.where}, {reasons[kind]}" for row, reasons in some if kind in reasons]
        if len(hit) > len(some) / 2:
            warnings.append(f"about {len(hit) / len(some):.0%} of the rows get no {kind}. In {hit[0]}")
    for warning in warnings if policy.world.is_main else ():
        warn(f"augmentation: {warning}")
    return Transforms(args.image_transforms, args.image_transforms_strength, args.seed, columns)
