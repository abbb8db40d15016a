"""Joins the boxes of several sampled answers by vote.

A greedy answer takes the likeliest digit, one at a time, which is not the best box. The mean of several samples lies
closer to the object, and their agreement says how sure the model is.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from nanoground.utils import iou

TEMPERATURE = 1.0  # of the samples
SAME_OBJECT = 0.4  # two samples' boxes can be of one object if their IoU is above this
QUORUM = 0.5  # the share of the voters that must give a box for it to enter the answer


class SampledBox(NamedTuple):
    """One box of one sample."""

    kind: str  # names its label and its image. Only boxes of one kind can be of the same object
    corners: tuple[float, ...]  # x1, y1, x2, y2 in 0-1
    place: int  # how many boxes the sample wrote before it
    item: str  # its JSON object, which the vote only passes on


class Ballot(NamedTuple):
    """The boxes of one readable sample."""

    boxes: Sequence[SampledBox]
    is_cut: bool  # the sample ended before it had finished its list


class Cluster(NamedTuple):
    """The boxes that the samples gave for one object."""

    members: list[SampledBox]  # at most one from each sample
    corners: tuple[float, ...]  # their mean
    share: float  # of the voters who gave a box
    support: float  # the same, but each box counts only as much as its IoU with the mean


def vote(ballots: Sequence[Ballot], num_samples: int) -> tuple[list[Cluster], list[Cluster]]:
    """Returns the clusters that make up the answer, and the weaker ones. In both lists the surest comes first.

    The answer holds the clusters that at least half of the samples share. Where there is none, although most samples
    gave a box, it holds the best one: the model sees an object, and is only unsure where. `num_samples` also
    counts the unreadable samples, which have no ballot.
    """
    ballots = sorted(ballots)  # so that the order of the samples breaks no tie
    clusters = [_count_votes(members, ballots, num_samples) for members in _group_by_object(ballots)]
    clusters.sort(key=lambda cluster: (-cluster.support, cluster.members[0].place))

    answer = [cluster for cluster in clusters if cluster.share >= QUORUM]
    weaker = [cluster for cluster in clusters if cluster.share < QUORUM]
    most_gave_a_box = sum(bool(ballot.boxes) for ballot in ballots) > len(ballots) / 2
    if not answer and most_gave_a_box:
        return weaker[:1], weaker[1:]
    return answer, weaker


def _group_by_object(ballots: Sequence[Ballot]) -> list[dict[int, SampledBox]]:
    """Returns the boxes of each object, by the number of their ballot.

    The box that the ballots agree with most goes first, and takes the closest box of each ballot. Then comes the best
    of those that are left. Two boxes of one ballot never join, so objects that touch stay apart.
    """
    free_boxes = [list(ballot.boxes) for ballot in ballots]

    def agreement(box: SampledBox) -> float:
        return sum(iou(box.corners, match.corners) for match in _closest(box, free_boxes).values())

    leaders = [(number, box) for number, ballot in enumerate(ballots) for box in ballot.boxes]
    leaders.sort(key=lambda leader: -agreement(leader[1]))
    groups = []
    for leaders_ballot, leader in leaders:
        if leader in free_boxes[leaders_ballot]:
            members = _closest(leader, free_boxes) | {leaders_ballot: leader}
            for number, member in members.items():
                free_boxes[number].remove(member)
            groups.append(members)
    return groups


def _closest(box: SampledBox, boxes_by_ballot: Sequence[Sequence[SampledBox]]) -> dict[int, SampledBox]:
    """Returns, by the ballot's number, its box that overlaps `box` most, if the two can be of the same object."""
    matches = {}
    for number, boxes in enumerate(boxes_by_ballot):
        best_overlap = SAME_OBJECT
        for other in boxes:
            overlap = iou(box.corners, other.corners) if other.kind == box.kind else 0
            if overlap > best_overlap:
                best_overlap = overlap
                matches[number] = other
    return matches


def _count_votes(members: dict[int, SampledBox], ballots: Sequence[Ballot], num_samples: int) -> Cluster:
    """Returns the cluster of one object's boxes, which are given by the number of their ballot.

    A cut sample does not vote against a box that it never reached: one that stands later in another sample's list
    than the cut one is long.
    """
    boxes = list(members.values())
    latest_place = max(box.place for box in boxes)
    others = [ballot for number, ballot in enumerate(ballots) if number not in members]
    against = [ballot for ballot in others if not ballot.is_cut or len(ballot.boxes) > latest_place]
    num_voters = len(boxes) + len(against)

    mean = tuple(fmean(edges) for edges in zip(*(box.corners for box in boxes)))
    # Where few samples could vote, their agreement proves little: a lone one always agrees with itself.
    support = sum(iou(box.corners, mean) for box in boxes) / max(num_voters, QUORUM * num_samples)
    return Cluster(boxes, mean, len(boxes) / num_voters, round(support, 6))
