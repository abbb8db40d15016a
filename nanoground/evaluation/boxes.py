"""What a detector gives for an answer: its whole boxes, each once. Rewards and iou_f1 read the answer as written."""

import json
from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import combinations

from nanoground.data.box_formats import json_objects
from nanoground.evaluation.answers import AnswerReader, Completion, Reading
from nanoground.evaluation.confidence import item_scores
from nanoground.utils import iou, valid_box

NMS_IOU = 0.7  # Ultralytics' default; true neighbours in a crowd often overlap by more than half


def detections(text: str, reader: AnswerReader, class_of: Callable[[dict], Hashable]) -> tuple[Reading, int]:
    """The reading, with the whole boxes of a cut answer and without repeats; and how many repeats there were."""
    completion, reading = Completion.of(text), reader.read(text)
    if reading.items is None and completion.truncated and (closed := _closed(completion, reader)):
        reading = replace(reader.read(closed), repaired=reading.unreadable)
    if not (items := reading.items):
        return reading, completion.repeats
    repeats = _repeats(items, reading.scores or [None] * len(items), class_of)
    kept = [i for i in range(len(items)) if i not in repeats]
    scores = reading.scores and [reading.scores[i] for i in kept]
    return replace(reading, items=[items[i] for i in kept], scores=scores), completion.repeats + len(repeats)


def _closed(cut: Completion, reader: AnswerReader) -> Completion | None:
    """The whole objects of a cut answer, as an array. Never `[]`, which would say that nothing is there."""
    answer = reader.tags.read(cut)
    objects = list(json_objects(answer))
    if not objects or f"<{reader.tags.think}>" in answer:  # boxes in unfinished reasoning are no answer
        return None
    items = [item for item, _, _ in objects]
    scores = [score for score in item_scores(items, cut, answer[: objects[-1][2]], cut.scores) if score is not None]
    return Completion(json.dumps(items), box_scales=cut.box_scales, scores=None if cut.scores is None else scores)


def _repeats(items: list, scores: list[float | None], class_of: Callable[[dict], Hashable]) -> set[int]:
    """The items that non-maximum suppression drops, by class and image. Of equal scores the first stays."""
    boxes = {i: box for i, item in enumerate(items) if (box := valid_box(item))}
    if not any(iou(a, b) > NMS_IOU for a, b in combinations(boxes.values(), 2)):
        return set()  # scoring a file of predictions then imports no torch
    import torch
    from torchvision.ops import batched_nms

    numbers: dict[Hashable, int] = {}
    groups = [numbers.setdefault((class_of(items[i]), repr(items[i].get("image_id"))), i) for i in boxes]
    places, ranks = (torch.tensor(x, dtype=torch.float64) for x in ([*boxes.values()], [scores[i] or 0 for i in boxes]))
    kept = set(batched_nms(places, ranks, torch.tensor(groups), NMS_IOU).tolist())
    return {i for place, i in enumerate(boxes) if place not in kept}
