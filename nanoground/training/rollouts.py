"""Shows some groups of each logged step, drawn on the pixels that the model got: in rollouts.html, and in wandb."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nanoground.evaluation.grading import read_targets
from nanoground.evaluation.page import build_page, cut, drawable, question_of, thumbnail
from nanoground.model.samples import Sample
from nanoground.rewards.weighted import Rewards
from nanoground.utils import parse_boxes
from nanoground.writing import replacing

PAGE_BYTES = 5_000_000
CORNERS = ("minX", "minY", "maxX", "maxY")  # wandb's names


def describe(group: list[Sample], rewards: Rewards) -> dict[str, Any]:
    """Returns what the page shows of a group: the prompt's images and targets, and its completions, the best first.

    Under augmentation, both the images and the target boxes are the transformed ones.
    """
    prompt = group[0].prompt
    row = prompt.row
    ranked = sorted(group, key=lambda sample: -sample.advantage)
    return {
        "id": cut(row.id),
        "question": question_of(row),
        "solution": cut(row.solution),
        "photos": [thumbnail(image.pil) for image in prompt.images if image.pil],
        "targets": drawable(read_targets(row, rewards.tags)),
        "answers": [_describe_sample(sample, rewards) for sample in ranked],
    }


def _describe_sample(sample: Sample, rewards: Rewards) -> dict[str, Any]:
    answer = rewards.answer(sample.text, sample.prompt.row)
    return {
        "text": cut(sample.text),
        "boxes": drawable(parse_boxes(answer)),
        "cut": sample.truncated,
        "reward": None if math.isnan(sample.reward) else round(sample.reward, 3),
        "advantage": sample.advantage,
    }


class RolloutsPage:
    """Keeps rollouts.html up to date. The page holds its own data, so a resumed run reads it back from there."""

    def __init__(self, path: Path, start: int):
        """Reads back any page that is already at `path`, and rewrites it without the steps after `start`."""
        self.path = path
        self.steps: dict[int, list] = {}  # each step's groups, as `describe` gives them
        page = path.read_text("utf-8") if path.exists() else ""
        if stored := re.search('application/json">(.*?)</script>', page):
            self.steps = {int(step): groups for step, groups in json.loads(stored[1]).items() if int(step) <= start}
            self._write()

    def add(self, step: int, groups: list[dict[str, Any]]) -> None:
        """Adds a step's groups, and writes the page. A page that has grown too large loses steps from its middle."""
        self.steps[step] = groups
        while len(json.dumps(self.steps)) > PAGE_BYTES and len(self.steps) > 2:
            del self.steps[self._least_missed_step()]
        self._write()

    def _least_missed_step(self) -> int:
        """Returns the step to drop: the one whose two neighbours lie closest together, never the first or last."""
        steps = list(self.steps)
        gaps = {step: after - before for before, step, after in zip(steps, steps[1:], steps[2:])}
        return min(gaps, key=gaps.__getitem__)

    def _write(self) -> None:
        with replacing(self.path) as partial:  # so a browser never reads half a page
            partial.write_text(build_page("nanoground.training", "rollouts", self.steps), encoding="utf-8")


def wandb_images(wandb: Any, groups: list[list[Sample]], described: list[dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Yields a key and a wandb.Image for each image of the groups, with the target's and the completions' boxes."""
    for number, (group, description) in enumerate(zip(groups, described)):
        images = group[0].prompt.images
        for index, image in enumerate(images):
            layers = _wandb_layers(description, index if len(images) > 1 else None)
            drawn = wandb.Image(image.pil, boxes=layers, caption=description["question"])
            yield f"rollouts/group_{number}_image_{index}", drawn


def _wandb_layers(description: dict[str, Any], image_index: int | None) -> dict[str, Any]:
    """Returns wandb's layers of boxes for one image: the target's, and one for each completion.

    With an `image_index`, boxes that name another image are left out.
    """
    captioned = [("target", description["targets"])]
    for answer in description["answers"]:
        captioned.append((f"reward {answer['reward']}, A {answer['advantage']:+.2f}", answer["boxes"]))
    layers = {}
    for rank, (caption, boxes) in enumerate(captioned):
        name = f"completion_{rank}" if rank else "target"
        box_data = []
        for box in boxes:
            if image_index is None or box["image"] in (None, image_index):
                box_data.append({"position": dict(zip(CORNERS, box["box"])), "class_id": rank, "box_caption": caption})
        layers[name] = {"class_labels": {rank: name}, "box_data": box_data}
    return layers
