"""Turns an answer into a detector's boxes: a cut answer keeps its whole boxes, and repeated boxes are dropped.

The rewards and iou_f1 do not go through this file. They score the answer as it was written.
"""

import json
from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import combinations

from nanoground.data.box_formats import json_objects
from nanoground.evaluation.answers import AnswerReader, Completion, Reading
from nanoground.evaluation.confidence import item_scores
from nanoground.utils import iou, valid_box

NMS_IOU = 0.7  # Ultralytics' default; true neighbours in a crowd often overlap by more than half

ClassOf = Callable[[dict], Hashable]  # gives the class of an answer's item


def detections(text: str, reader: AnswerReader, class_of: ClassOf) -> tuple[Reading, int]:
    """Reads an answer's boxes as a detector would give them, and returns them with the number of repeats dropped.

    A cut answer keeps the boxes that it finished. Of boxes of one class that nearly coincide, the surest stays.
    """
    completion = Completion.of(text)
    reading = reader.read(text)
    if reading.items is None and completion.truncated:
        closed = _close_array(completion, reader)
        if closed:
            reading = replace(reader.read(closed), repaired=reading.unreadable)
    if not reading.items:
        return reading, completion.repeats

    repeats = _find_repeats(reading, class_of)
    kept = [index for index in range(len(reading.items)) if index not in repeats]
    items = [reading.items[index] for index in kept]
    scores = [reading.scores[index] for index in kept] if reading.scores else None
    return replace(reading, items=items, scores=scores), completion.repeats + len(repeats)


def _close_array(cut: Completion, reader: AnswerReader) -> Completion | None:
    """Returns a cut answer as a valid array of the objects that it finished, or None if it finished none.

    The result is never `[]`, which would claim that nothing is there.
    """
    answer = reader.tags.read(cut)
    objects = list(json_objects(answer))
    if not objects or f"<{reader.tags.think}>" in answer:  # boxes in unfinished reasoning are no answer
        return None
    items = [item for item, _, _ in objects]
    scores = None
    if cut.scores is not None:
        _, _, end_of_last = objects[-1]
        scores = [score for score in item_scores(items, cut, answer[:end_of_last], cut.scores) if score is not None]
    return Completion(json.dumps(items), box_scales=cut.box_scales, scores=scores)


def _find_repeats(reading: Reading, class_of: ClassOf) -> set[int]:
    """Returns the indices of the items that non-maximum suppression drops, within each class and image.

    Of two boxes with equal scores, the first stays.
    """
    scored_items = reading.scored_items()
    indices = [index for index, (item, _) in enumerate(scored_items) if valid_box(item)]
    boxes = [scored_items[index][0]["bbox"] for index in indices]
    if not any(iou(first, second) > NMS_IOU for first, second in combinations(boxes, 2)):
        return set()  # this return spares most runs with --predictions the import of torch
    import torch
    from torchvision.ops import batched_nms

    group_ids: dict[Hashable, int] = {}  # a group's id is the index of its first item
    groups = []
    scores = []
    for index in indices:
        item, score = scored_items[index]
        class_and_image = (class_of(item), repr(item.get("image_id")))
        groups.append(group_ids.setdefault(class_and_image, index))
        scores.append(score or 0)
    box_tensor = torch.tensor(boxes, dtype=torch.float64)
    score_tensor = torch.tensor(scores, dtype=torch.float64)
    kept = batched_nms(box_tensor, score_tensor, torch.tensor(groups), NMS_IOU).tolist()
    return set(indices) - {indices[position] for position in kept}
