"""Deals groups of photos to the splits. A group goes whole, to the split in whose share its draw falls."""

from typing import NamedTuple

import numpy as np

ORDER = ("test", "val", "grpo", "sft")  # of the shares from 0 to 1. Test comes first, so the others do not move it
MAX_SHORTFALL = 0.1  # of training's share, before the large groups are dealt to fit
MAX_SMALL_GROUP = 10  # photos


class Groups(NamedTuple):
    """The groups to deal. Each array has a value for each group."""

    draws: np.ndarray  # from 0 to 1; a group's draw follows from its own content, so it stays as the data set grows
    examples: np.ndarray  # how many it has
    photos: np.ndarray  # how many it has
    has_answer: np.ndarray  # a split in which every answer is empty would be of no use


class Deal(NamedTuple):
    """The result of dealing."""

    splits: np.ndarray  # the name of each group's split
    notes: list[str]  # for the user, on each departure from the draws


def deal(groups: Groups, shares: dict[str, float]) -> Deal:
    """Gives each group a split, so that the splits' numbers of examples are near `shares`.

    A group's draw decides. If that leaves training short by more than MAX_SHORTFALL, the large groups are dealt again
    to fit. No split with a share stays empty, unless there are fewer groups with answers than splits.
    """
    if not groups.has_answer.any():
        groups = groups._replace(has_answer=np.ones_like(groups.has_answer))
    *other_splits, training_split = [split for split in ORDER if shares.get(split)]
    # With fewer groups than splits, training gets the first group, and the others follow in their order.
    spare_groups = max(int(groups.has_answer.sum()) - 1, 0)
    shares = {split: shares[split] for split in [*other_splits[:spare_groups], training_split]}

    drawn = _deal_by_draw(groups, shares)
    shortfall = _shortfall(groups, drawn.splits, shares)
    if shortfall > MAX_SHORTFALL:
        fitted = _fit_large_groups(groups, drawn.splits, shares)
        if _shortfall(groups, fitted, shares) < shortfall:
            note = (
                "the photos form a few large groups, such as videos, which were placed by size to fit --shares. "
                "If you add photos and convert again, a group may move to another split"
            )
            return Deal(fitted, [note])
    return drawn


def _deal_by_draw(groups: Groups, shares: dict[str, float]) -> Deal:
    """Cuts the range from 0 to 1 into the shares, and gives each group the split in which its draw falls.

    A split that would get no group with answers takes the nearest one.
    """
    order = np.argsort(groups.draws, kind="stable")
    sorted_draws = groups.draws[order]
    answered = np.flatnonzero(groups.has_answer[order])  # these are positions in `order`, like the cuts below
    *cut_splits, last_split = shares

    splits = np.full(len(order), last_split, "U4")
    notes = []
    start = 0
    share_so_far = 0.0
    for number, split in enumerate(cut_splits):
        share_so_far += shares[split]
        drawn_end = int(np.searchsorted(sorted_draws, share_so_far))
        # The split needs one group with answers, and must leave one for each later split.
        earliest_end = answered[np.searchsorted(answered, start)] + 1
        latest_end = answered[number - len(cut_splits)]
        end = min(max(drawn_end, earliest_end), latest_end)
        if end != drawn_end:
            notes = [
                "a split would have been empty, so it took some photos from the next one. "
                "If you add photos and convert again, they may move to another split"
            ]
        splits[order[start:end]] = split
        start = end
    return Deal(splits, notes)


def _shortfall(groups: Groups, splits: np.ndarray, shares: dict[str, float]) -> float:
    """Returns how far training falls below its share, as a fraction of all examples.

    That is measured for SFT alone, and for SFT and GRPO together. The larger of the two is returned.
    """
    total = max(groups.examples.sum(), 1)
    lacking = {split: shares.get(split, 0) - groups.examples[splits == split].sum() / total for split in ORDER}
    return max(lacking["sft"], lacking["sft"] + lacking["grpo"])


def _fit_large_groups(groups: Groups, drawn_splits: np.ndarray, shares: dict[str, float]) -> np.ndarray:
    """Returns each group's split after the large groups are dealt again. Small groups go by their draws.

    The largest group goes first, each to the split that is furthest below its share. The last large groups with
    answers go to any splits that still have none.
    """
    is_large = groups.photos > MAX_SMALL_GROUP
    is_small_with_answer = groups.has_answer & ~is_large
    if is_small_with_answer.sum() >= len(shares):  # then no large group has to go to a split only to fill it
        splits = _deal_by_draw(groups._replace(has_answer=is_small_with_answer), shares).splits
    else:
        splits = drawn_splits.copy()

    lacking = {}
    empty_splits = []
    for split, share in shares.items():
        stays = ~is_large & (splits == split)
        lacking[split] = share * groups.examples.sum() - groups.examples[stays].sum()
        if not groups.has_answer[stays].any():
            empty_splits.append(split)

    answered_left = groups.has_answer[is_large].sum()
    largest_first = np.lexsort([groups.draws, -groups.examples])
    for group in largest_first[is_large[largest_first]]:
        is_needed_by_empty_split = groups.has_answer[group] and answered_left == len(empty_splits)
        choices = empty_splits if is_needed_by_empty_split else list(shares)
        split = max(choices, key=lambda choice: lacking[choice])
        splits[group] = split
        lacking[split] -= groups.examples[group]
        if groups.has_answer[group]:
            answered_left -= 1
            empty_splits = [empty for empty in empty_splits if empty != split]
    return splits
