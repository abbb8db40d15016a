"""rollouts.html: some groups of each logged step, drawn on the pixels that the model got. And the same for wandb."""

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
    """A prompt and its completions, the best first. Under augmentation, the row's boxes have moved with its pixels."""
    prompt, row = group[0].prompt, group[0].prompt.row
    answers = [
        {"text": cut(one.text), "boxes": drawable(parse_boxes(rewards.answer(one.text, row))), "cut": one.truncated}
        | {"reward": None if math.isnan(one.reward) else round(one.reward, 3), "advantage": one.advantage}
        for one in sorted(group, key=lambda one: -one.advantage)
    ]
    photos = [thumbnail(image.pil) for image in prompt.images if image.pil]
    asked = {"id": cut(row.id), "question": question_of(row), "solution": cut(row.solution), "photos": photos}
    return asked | {"targets": drawable(read_targets(row, rewards.tags)), "answers": answers}


class RolloutsPage:
    """The page is its own store: a resumed run reads it back, less the steps after `start`."""

    def __init__(self, path: Path, start: int):
        self.path, self.steps = path, dict[int, list]()
        if path.exists() and (found := re.search('application/json">(.*?)</script>', path.read_text("utf-8"))):
            self.steps = {int(step): own for step, own in json.loads(found[1]).items() if int(step) <= start}
            self._write()

    def add(self, step: int, groups: list[dict[str, Any]]) -> None:
        """A full page drops the step that leaves the smallest gap, so that it still spans the whole run."""
        self.steps[step] = groups
        while len(json.dumps(self.steps)) > PAGE_BYTES and len(held := list(self.steps)) > 2:
            del self.steps[min(zip(held, held[1:], held[2:]), key=lambda three: three[2] - three[0])[1]]
        self._write()

    def _write(self) -> None:
        with replacing(self.path) as partial:  # so a browser never reads half a page
            partial.write_text(build_page("nanoground.training", "rollouts", self.steps), encoding="utf-8")


def wandb_images(wandb: Any, groups: list[list[Sample]], described: list[dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Each image, with a layer of boxes for the target and one for each completion."""
    for number, (group, own) in enumerate(zip(groups, described)):
        layers = [("target", own["targets"])]
        layers += [(f"reward {one['reward']}, A {one['advantage']:+.2f}", one["boxes"]) for one in own["answers"]]
        for index, image in enumerate(images := group[0].prompt.images):
            drawn = {}
            for rank, (caption, boxes) in enumerate(layers):
                name = f"completion_{rank}" if rank else "target"
                here = [box["box"] for box in boxes if len(images) == 1 or box["image"] in (None, index)]
                data = [{"position": dict(zip(CORNERS, box)), "class_id": rank, "box_caption": caption} for box in here]
                drawn[name] = {"class_labels": {rank: name}, "box_data": data}
            yield f"rollouts/group_{number}_image_{index}", wandb.Image(image.pil, boxes=drawn, caption=own["question"])
