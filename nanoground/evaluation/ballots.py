"""Reads a question's sampled answers as ballots, and writes the result of their vote as one answer."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import median_low

from nanoground.data.rows import Row
from nanoground.data.wording import classes_listed, query_of
from nanoground.evaluation.answers import AnswerReader, Completion
from nanoground.evaluation.boxes import detections
from nanoground.evaluation.confidence import FOUR_NUMBERS
from nanoground.evaluation.vote import Ballot, Cluster, SampledBox, vote
from nanoground.model.settings import Settings
from nanoground.utils import find_class, valid_box

INVALID_ITEM = "no valid box"  # stands in a voted answer for an item that most samples got wrong


def class_reader(row: Row, settings: Settings) -> Callable[[dict], str]:
    """Returns a function that gives the class of an item in an answer to this row. Only boxes of one class may join.

    Two answers may name the object of one query in different words, so there every item has the same class.
    """
    has_one_query = settings.ask != "all" and query_of(row) is not None and not classes_listed(row)

    def class_of(item: dict) -> str:
        label = str(item.get("label"))
        return "" if has_one_query else find_class(label, settings.classes) or label.strip().casefold()

    return class_of


def voted_answer(samples: Sequence[Completion], row: Row, settings: Settings, reader: AnswerReader) -> Completion:
    """Returns the answer that the samples for a row vote for, with each box's support as its score.

    An unreadable sample has no vote. If no sample is readable, one of them is returned. If most samples are cut, the
    result is cut too. It has as many invalid items as the median sample. So it never hides that it may lack boxes.
    """
    class_of = class_reader(row, settings)

    def kind_of(item: dict) -> str:
        image_id = item.get("image_id") if len(row.images) > 1 else None
        return repr((class_of(item), image_id))

    ballots = []
    invalid_counts = []
    num_whole = 0
    for sample in samples:
        reading, _ = detections(sample, reader, class_of)
        if reading.unreadable:
            continue
        boxes = []
        for place, item in enumerate(filter(valid_box, reading.items or [])):
            boxes.append(SampledBox(kind_of(item), tuple(item["bbox"]), place, json.dumps(item)))
        is_cut = sample.truncated or reading.repaired == "cut_off"
        ballots.append(Ballot(boxes, is_cut))
        invalid_counts.append(reading.invalid)
        num_whole += not is_cut
    if not ballots:
        return min(samples)  # any would do; this one does not depend on their order

    answer, weaker = vote(ballots, len(samples))
    items = [_as_item(cluster) for cluster in answer]
    text = json.dumps(items + [INVALID_ITEM] * median_low(invalid_counts), ensure_ascii=False)
    # A text has a score for every list of four numbers in it, and a label may hold such a list too.
    scores = [cluster.support for cluster, item in zip(answer, items) for _ in FOUR_NUMBERS.findall(json.dumps(item))]

    num_cut = max(sum(sample.truncated for sample in samples), len(ballots) - num_whole)
    truncated = num_cut > len(samples) / 2 or not num_whole
    return Completion(
        text,
        truncated,
        scores=scores,
        looped=truncated and sum(sample.looped for sample in samples) > num_cut / 2,
        weaker=[_as_item(cluster) | {"score": cluster.support} for cluster in weaker],
        faulty_samples=len(samples) - num_whole,
        lacks_voters=num_whole < len(samples) / 2,
    )


def _as_item(cluster: Cluster) -> dict:
    """Returns a cluster as an answer's item: its mean box, with the label and other keys that most members have."""
    without_boxes = [json.dumps(json.loads(member.item) | {"bbox": None}) for member in cluster.members]
    most_common, _ = Counter(without_boxes).most_common(1)[0]
    return json.loads(most_common) | {"bbox": [round(edge, 6) for edge in cluster.corners]}
