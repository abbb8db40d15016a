"""Which rows a step sees, which process gets each, and preparing them ahead of time.

A step's rows and seeds follow from the seed and the step's number alone, so a resumed run needs no other state.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np
from PIL import Image

from nanoground.data.classes import is_tiled
from nanoground.data.images import stored_size
from nanoground.data.photo_cache import PhotoCache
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
    """The row numbers of each step's batch. An epoch is a new shuffle, and its last batch may be short."""

    def __init__(self, rows: Sequence[Row], batch_size: int, seed: int, together: int = 1):
        """Up to `together` rows on the same photos stand side by side, so that the token tree shares those photos."""
        self.row_count = len(rows)
        self.batch_size = batch_size
        self.seed = seed
        self.together = together
        self.steps_per_epoch = math.ceil(len(rows) / batch_size)
        self.photo_ids = np.arange(len(rows))  # equal for rows on the same photos
        if together > 1:
            first_row_on: dict[tuple[str, ...], int] = {}
            for number, row in enumerate(as_written(rows)):
                if row.images:
                    self.photo_ids[number] = first_row_on.setdefault(tuple(row.images), number)
        self.epoch = 0
        self.order = self._shuffle(0)

    def _shuffle(self, epoch: int) -> np.ndarray:
        """Returns an epoch's row numbers: it cuts each photo's rows into bundles, and shuffles the bundles."""
        rng = np.random.default_rng([self.seed, epoch])
        order = rng.permutation(self.row_count)
        order = order[np.argsort(self.photo_ids[order], kind="stable")]  # by photo, and shuffled within each
        photo_ids = self.photo_ids[order]
        rank_on_photo = np.arange(self.row_count) - np.searchsorted(photo_ids, photo_ids)
        bundle = np.cumsum(rank_on_photo % self.together == 0) - 1
        place_of_bundle = rng.permutation(bundle[-1] + 1)
        return order[np.argsort(place_of_bundle[bundle], kind="stable")]

    def __getitem__(self, step: int) -> list[int]:
        """Returns the row numbers of a step, which is counted from 1."""
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        if epoch != self.epoch:
            self.epoch = epoch
            self.order = self._shuffle(epoch)
        return self.order[batch * self.batch_size : (batch + 1) * self.batch_size].tolist()

    def replacements(self, step: int, attempt: int) -> list[int]:
        """Returns a batch of other rows for a step's dynamic sampling. Attempts are counted from 1.

        Within a step, no row comes a second time until all have come.
        """
        batch = self[step]
        order = np.random.default_rng([self.seed, step, 2]).permutation(self.row_count)
        order = np.concatenate([order[~np.isin(order, batch)], batch])  # the step's own rows come last
        places = range((attempt - 1) * len(batch), attempt * len(batch))
        return order.take(places, mode="wrap").tolist()


def balance(rows: Sequence[Row], encoder: PromptEncoder, processes: int) -> list[list[int]]:
    """Deals a batch out so that the processes get about equally many tokens. Returns each one's indices into `rows`.

    Rows on the same photos go out as a bundle. The costliest bundle goes first, to the process with the least work.
    """
    if processes == 1:
        return [list(range(len(rows)))]
    by_photos = defaultdict(list)
    for index, row in enumerate(rows):
        by_photos[tuple(row.images) or index].append(index)
    largest_bundle = max(1, len(rows) // processes)
    bundles = [bundle for indices in by_photos.values() for bundle in batched(indices, largest_bundle)]
    costs = [_estimate_tokens([rows[index] for index in bundle], encoder) for bundle in bundles]

    shares: list[list[int]] = [[] for _ in range(processes)]
    loads = [0] * processes
    for cost, bundle in sorted(zip(costs, bundles), reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest] += bundle
        loads[lightest] += cost
    return [sorted(share) for share in shares]


def _estimate_tokens(bundle: list[Row], encoder: PromptEncoder) -> int:
    """Estimates the tokens of rows that share their images, without decoding those."""
    texts = [part.get("text", "") for row in bundle for message in row.messages for part in message["content"]]
    text_tokens = len(encoder.tokenizer.encode("".join(texts), add_special_tokens=False))
    try:
        return text_tokens + sum(encoder.family.estimate_tokens(stored_size(path)) for path in bundle[0].images)
    except (UserError, ValueError):  # the encoder will drop these rows, and say why
        return text_tokens


class Loader(ExitStack):
    """Prepares this process's prompts, step after step, in worker processes that end when it is closed."""

    def __init__(
        self, rows: Sequence[Row], order: DataOrder, policy: Policy, steps: range, rewards: Rewards | None = None
    ):
        """Give `rewards` where the prompts will be sampled from and scored, as in GRPO."""
        super().__init__()
        self.rows = rows
        self.order = order
        self.encoder = policy.encoder
        self.world = policy.world
        self.keep_pil = rewards is not None  # a rollout engine needs the images themselves
        self.tile_size = policy.settings.tile_size
        self.transforms = _plan_transforms(policy, rows, rewards)
        tiled_rows = filter(self._tile_size_of, rows) if self.tile_size else []
        self.photos = PhotoCache((row.images[0] for row in tiled_rows), self.tile_size, self.world.size)
        self.callback(self.photos.close)
        self.ahead = prefetch(self, steps, policy.loader_workers)
        self.callback(self.ahead.close)

    def __getitem__(self, step: int) -> tuple[list[Prompt], list[str]]:
        """Prepares this process's prompts of a step. Also returns why any of its rows were dropped."""
        return self._prompts(self.order[step], step, [1])

    def next(self, meter: Meter) -> list[Prompt]:
        """Returns the next step's prompts, and tells the meter of dropped rows and withheld transforms."""
        prompts, meter.dropped = next(self.ahead)
        if kinds := self.transforms.kinds:
            withheld = [prompt.row.withheld for prompt in prompts if isinstance(prompt.row, TransformedRow)]
            meter.count("transforms/left_alone", withheld.count(kinds))
            for kind in sorted(kinds):
                meter.count(f"transforms/no_{kind}", sum(kind in row_kinds for row_kinds in withheld))
        meter.lap("data")
        return prompts

    def replacements(self, step: int, attempt: int, count: int, meter: Meter) -> list[Prompt]:
        """Returns this process's share of `count` other prompts, for dynamic sampling. Later steps keep their rows."""
        numbers = self.order.replacements(step, attempt)[:count]
        prompts, dropped = self._prompts(numbers, step, [3, attempt])
        meter.dropped += dropped
        return prompts

    def _prompts(self, numbers: list[int], step: int, stream: list[int]) -> tuple[list[Prompt], list[str]]:
        """Encodes this process's share of these rows, and gives each prompt the seed of its samples.

        `stream` keeps the seeds of a step's batch apart from those of its replacements.
        """
        rows = [self.rows[number] for number in numbers]
        share = balance(rows, self.encoder, self.world.size)[self.world.rank]
        seeds = np.random.default_rng([self.order.seed, step, *stream]).integers(2**62, size=len(rows)).tolist()
        encoded = self._encode(rows, share, step)
        prompts = []
        dropped = []
        for index in share:
            result = encoded[index]
            if isinstance(result, Prompt):
                prompts.append(replace(result, seed=seeds[index]))
            else:
                dropped.append(result)
        return prompts, dropped

    def _encode(self, rows: list[Row], share: list[int], step: int) -> dict[int, Prompt | str]:
        """Returns the prompt of each row in `share`, or the reason why it has none.

        A photo's view depends on all of the batch's rows, so every process draws the same one.
        """
        tile_sizes = [self._tile_size_of(row) for row in rows]
        encoded: dict[int, Prompt | str] = {}
        for tile_size in set(tile_sizes):  # a photo that is tiled for one row may be whole for another
            indices = [index for index in share if tile_sizes[index] == tile_size]
            our_rows = [rows[index] for index in indices]
            if tile_size or self.transforms.kinds:
                all_rows = [row for row, size in zip(rows, tile_sizes) if size == tile_size]
                our_paths = {path for row in our_rows for path in row.images}
                views = self.transforms.views(all_rows, step, our_paths, tile_size)
                results = self._encode_views(our_rows, views)
            else:
                results = self.encoder.encode_all(our_rows, self.keep_pil)
            encoded |= zip(indices, results)
        return encoded

    def _tile_size_of(self, row: Row) -> int:
        """Returns the side of the tile that this row is shown on, or 0 for its whole photo."""
        return self.tile_size if self.tile_size and is_tiled(row) and is_one_array(row) else 0

    def _encode_views(self, rows: list[Row], views: dict[str, View]) -> list[Prompt | str]:
        """Encodes rows on augmented or tiled views of their photos, with their boxes moved to match."""
        moved_rows = [move_boxes(row, views) for row in rows]
        results = self.encoder.encode_all(moved_rows, self.keep_pil, lambda path: self._load_view(path, views[path]))
        # The tree takes images of one path for the same pixels, and a step's replacements may bring a second view.
        images = {image for result in results if isinstance(result, Prompt) for image in result.images}
        for image in images:
            view = views[image.path]
            image.path += f"#{view.window, view.flip, view.colour}"
        return results

    def _load_view(self, path: str, view: View) -> Image.Image:
        """Returns a view's pixels, scaled straight to the size that the model sees, to spare work."""
        photo_size = self.photos.size_if_stored(path)
        if photo_size is None:
            photo = self.photos.decode(path)
            return view.show(photo, self._size_to_show(view.tile or photo.size))
        crop = self.photos.crop(path, photo_size, view.pixel_box(photo_size))
        return view.show_crop(crop, self._size_to_show(view.tile or photo_size))

    def _size_to_show(self, size: tuple[int, int]) -> tuple[int, int]:
        """Returns the size at which the model sees an image of `size`, or `size` if only its processor can tell."""
        with suppress(ValueError):  # the encoder will say why
            target = self.encoder.family.target_size(size)
            if target and self.encoder.family.target_size(target) == target:
                return target
        return size


def _plan_transforms(policy: Policy, rows: Sequence[Row], rewards: Rewards | None) -> Transforms:
    """Returns the augmentation that --image_transforms asks for, and warns where it will do little."""
    args = policy.args
    moves_boxes = policy.settings.tile_size or set(GEOMETRY) & set(args.image_transforms)
    warnings = []
    columns: set[str] = set()  # those that a user's reward gets, and that may hold coordinates
    if rewards:
        users_rewards = [reward for reward in rewards.rewards if reward.reads not in ("boxes", "answer", "layout")]
        for reward in users_rewards:
            needs, takes = reward.asks_for()
            columns.update(rewards.columns if takes is None else takes)
            if moves_boxes and {"image", "images"} & set(takes or needs):
                warnings.append(f"the reward {reward.name} gets moved boxes, but the unchanged images")
    if args.image_transforms:
        warnings += _rarely_applied(args.image_transforms, rows, columns)
    if policy.world.is_main:
        for warning in warnings:
            warn(f"augmentation: {warning}")
    return Transforms(args.image_transforms, args.image_transforms_strength, args.seed, columns)


def _rarely_applied(kinds: list[str], rows: Sequence[Row], columns: set[str]) -> list[str]:
    """Returns a warning for each kind of transform that most of a sample of the rows rule out."""
    checked = [(row, ruled_out(row, columns)) for row in sample(rows) if row.images]
    if not checked:
        return ["none of the rows that were looked at has an image"]
    warnings = []
    for kind in dict.fromkeys(kinds):
        examples = [f"{row.where}, {reasons[kind]}" for row, reasons in checked if kind in reasons]
        if len(examples) > len(checked) / 2:
            warnings.append(f"about {len(examples) / len(checked):.0%} of the rows get no {kind}. In {examples[0]}")
    return warnings
