"""Rewards by name, from a user's file or from a model, checked, weighted and summed.

A reward is `fn(completions, solution, **columns)` and returns a number for each completion, or None where it does
not apply. The box rewards live in utils.py.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from nanoground.data.chats import text_of
from nanoground.data.rows import Row, as_written
from nanoground.data.targets import closing_tag
from nanoground.data.wording import Classes
from nanoground.errors import UserError, require, warn
from nanoground.parser import Args, Parser
from nanoground.rewards.calls import TRL_HINT, Given, Reward, call_all
from nanoground.rewards.judge import Judge, add_judge_flags
from nanoground.rewards.reward_model import RewardModel
from nanoground.rewards.text import Tags, after_thinking, exact_match, math_match
from nanoground.rewards.trl_arguments import TRL_GIVEN, TRL_OWN, Logged, Progress, chat_arguments
from nanoground.rewards.user_files import load_function
from nanoground.utils import BOX_REWARDS, parse_boxes, valid_box

AUTO = "auto_ciou_f1"  # labeled_ciou_f1 where a question asks for several classes, and ciou_f1 elsewhere
TEXT_REWARDS = ("tag_format", "exact_match", "math", "judge")
GIVEN = ("completions", "solution", "prompts", "id", "task", "images")  # what every reward may ask for by keyword


def add_reward_flags(parser: Parser) -> None:
    add, more = parser.group("rewards")
    kinds = f"{', '.join([*BOX_REWARDS, AUTO, *TEXT_REWARDS])}; your own as file.py::function, "
    kinds += "or as trl:file.py::function if it was written for TRL; or a reward model as model:NAME"
    add("--reward", nargs="+", action="extend", metavar="NAME[:WEIGHT]", help=kinds)
    more("--think_tag", help="name of the tag around the reasoning; '' for none (default: think)")
    more("--answer_tag", help="name of the tag around the answer (default: answer)")
    add_judge_flags(parser)


class Rewards:
    """The rewards that `--reward` names. Build it before the model loads, so that a bad one fails early."""

    def __init__(self, args: Args, default: Sequence[str] = ()) -> None:
        self.tags = Tags.of(args)
        self.args = args
        self.rewards = _with_short_names([one for spec in args.reward or default for one in self._expand(spec)])
        self.models = [reward.function for reward in self.rewards if isinstance(reward.function, RewardModel)]
        self.names = [reward.name for reward in self.rewards]
        if repeated := [name for name in self.names if self.names.count(name) > 1]:
            raise UserError(f"--reward names {repeated[0]} twice; give it once, as {repeated[0]}:WEIGHT")
        self.tags_in_use = "tag_format" in self.names or args.think_tag is not None or args.answer_tag is not None
        self.columns: set[str] = set()  # of all rows checked, so that a batch which lacks one still passes it
        self.classes: dict[str, Classes] = {}  # of each file that was checked
        self.progress, self.logged = Progress(), Logged()  # for TRL's rewards; the trainer sets one and reads the other

    def answer(self, completion: str, row: Row) -> str:
        """Where boxes are read. Tags that neither a flag nor the row asked for make an array no longer bare."""
        asked = self.tags_in_use or self.tags.inside(row.solution) is not None
        return self.tags.read(completion) if asked else after_thinking(completion)

    def or_else(self, name: str) -> "Rewards":
        """These rewards; or, if there are none, the one of that name."""
        return self if self.names else Rewards(self.args, [name])

    def check(self, *files: Sequence[Row]) -> None:
        """Refuse rows that the rewards cannot score."""
        self.classes |= {_file_of(rows[0]): Classes(rows) for rows in files if "labeled_ciou_f1" in self.names}
        for_boxes = [reward.name for reward in self.rewards if reward.reads == "boxes"]
        for_text = [reward.name for reward in self.rewards if reward.reads not in ("boxes", "layout")]
        first, not_boxes, total = None, 0, 0
        for row in chain(*map(as_written, files)):
            total += 1
            self.columns.update(row.columns)
            if (tag := closing_tag(row.solution)) not in (None, self.tags.answer) and '"bbox"' in row.solution:
                raise UserError(f"{row.where}: the answer's boxes stand in <{tag}>; give --answer_tag {tag}")
            if for_boxes and not self._has_boxes(row):
                first, not_boxes = first or row, not_boxes + 1
        if first and (not for_text or not_boxes == total):
            raise UserError(
                f"{first.where}: the answer {first.solution[:80]!r} is not a JSON array of boxes, as the reward "
                f"{for_boxes[-1]} needs ({not_boxes} of {total} rows are so).\n"
                "For answers that are text, use --reward exact_match, math, judge or your own file.py::function."
            )
        if first:
            warn(f"{not_boxes} of {total} answers are not boxes, and only {', '.join(for_text)} will score them")
        for reward in self.rewards:
            given = TRL_GIVEN if reward.reads == "trl" else GIVEN
            if missing := sorted(set(reward.asks_for()[0]) - self.columns - set(given)):
                offered = ", ".join([*given, *sorted(self.columns)])
                offered += f". {TRL_HINT}" if missing[0] in TRL_GIVEN else ". See prepare_data.py's --keep_columns"
                raise UserError(f"the reward {reward.name} needs {missing[0]!r}, but the rows offer only {offered}")
            built_in = TRL_OWN if reward.reads == "trl" else ("completions", "solution", "prompts")
            if reward.reads in ("everything", "trl") and (hidden := self.columns.intersection(built_in)):
                warn(f"{reward.name} gets the built-in {min(hidden)!r}, not the rows' column; rename it to pass it")
        for model in self.models:
            model.check()

    def load_models(self) -> int:
        """Put the reward models on this process's device now, rather than at their first use. Returns their bytes."""
        return sum(one.model.get_memory_footprint() for one in self.models)

    def __call__(self, completions: list[str], rows: list[Row]) -> tuple[list[float], dict[str, list[float | None]]]:
        """For one row per completion: the weighted totals (NaN where there is none), and each reward's values."""
        self.logged.clear()
        values = call_all(self.rewards, lambda reward: self._arguments(reward, completions, rows), rows)
        for one in (reward for reward in self.rewards if reward.reads == "boxes"):
            values[one.name] = [x if self.applies(one, row) else None for x, row in zip(values[one.name], rows)]
        # Beside answers that were graded, the sum without a failed call to the judge would act as a grade of 0.
        grades = next((values[r.name] for r in self.rewards if isinstance(r.function, Judge)), [])
        failed = {i for i, grade in enumerate(grades) if grade is None} if set(grades) != {None} else set()
        totals = []
        for i in range(len(rows)):
            terms = [r.weight * value for r in self.rewards if (value := values[r.name][i]) is not None]
            totals.append(sum(terms) if terms and i not in failed else math.nan)
        unused = {r.name for r in self.rewards if r.if_several is not None and set(values[r.name]) <= {None}}
        return totals, {name: values[name] for name in values if name not in unused}

    def _arguments(self, reward: Reward, completions: list[str], rows: list[Row]) -> Given:
        names = sorted(self.columns.union(*(row.columns for row in rows)))
        given: Given = {name: [row.columns.get(name) for row in rows] for name in names}
        given |= {
            "completions": list(completions),
            "solution": [row.solution for row in rows],
            "prompts": [text_of(row.prompt[-1]) for row in rows],
            "id": [row.id for row in rows],
            "task": [row.task for row in rows],
            "images": [list(row.images) for row in rows],
        }
        if reward.reads in ("boxes", "answer"):
            given["solution"] = [self.tags.read(row.solution) for row in rows]
            given["completions"] = [
                self.tags.read(text) if reward.reads == "answer" else self.answer(text, row)
                for text, row in zip(completions, rows)
            ]
        if reward.function is BOX_REWARDS["labeled_ciou_f1"]:
            given["class_names"] = [self._classes_of(row).names_for(row) for row in rows]
        if reward.reads in ("trl", "chat"):
            given |= chat_arguments(completions, rows) | self.logged.functions(reward.name)
            given["trainer_state"] = self.progress.trainer_state()
        return given

    def _has_boxes(self, row: Row) -> bool:
        items = parse_boxes(self.tags.read(row.solution))
        return items is not None and (not items or any(map(valid_box, items)))

    def _classes_of(self, row: Row) -> Classes:
        return self.classes.get(_file_of(row)) or Classes([])

    def applies(self, reward: Reward, row: Row) -> bool:
        if not self._has_boxes(row):
            return False
        return reward.if_several is None or reward.if_several == self._classes_of(row).asks_for_several(row)

    _applies = applies

    def _expand(self, spec: str) -> list[Reward]:
        if spec.partition(":")[0] != AUTO:
            return [self._load(spec)]
        names = {"ciou_f1": False, "labeled_ciou_f1": True}
        return [replace(self._load(spec.replace(AUTO, name)), if_several=several) for name, several in names.items()]

    def _load(self, spec: str) -> Reward:
        if spec.startswith("model:"):
            name, weight = spec.removeprefix("model:"), 1.0
            if ":" in name and not Path(name).expanduser().is_dir():  # a folder's name may hold a colon
                name, _, number = name.rpartition(":")
                weight = _read_weight(number, spec)
            return Reward(name, RewardModel(name), weight, "chat")
        file, _, rest = spec.removeprefix("trl:").rpartition("::")
        name, has_weight, number = rest.partition(":")
        weight = _read_weight(number, spec) if has_weight else 1.0
        if file:
            reads: Any = "trl" if spec.startswith("trl:") else "everything"
            return Reward(name, load_function(Path(file).expanduser(), name), weight, reads)
        if spec.startswith("trl:"):
            raise UserError(f"--reward {spec}: write trl:file.py::function. The file may import one of TRL's own")
        if (name := name.removesuffix("_reward")) in BOX_REWARDS:
            return Reward(name, BOX_REWARDS[name], weight, "boxes")
        if name not in TEXT_REWARDS:
            known = ", ".join([*BOX_REWARDS, AUTO, *TEXT_REWARDS])
            raise UserError(f"--reward {spec}: no such reward. Choose from {known}, file.py::function or model:NAME")
        if name == "math":
            require("math_verify", "the math reward", "math-verify")
        functions = {"tag_format": self.tags.reward, "exact_match": exact_match, "math": math_match}
        function: Any = Judge(self.args) if name == "judge" else functions[name]
        return Reward(name, function, weight, "layout" if name == "tag_format" else "answer")


def _file_of(row: Row) -> str:
    return row.where.rpartition(", row ")[0]


def _read_weight(number: str, spec: str) -> float:
    with suppress(ValueError):
        if math.isfinite(float(number)):
            return float(number)
    raise UserError(f"--reward {spec}: {number!r} is not a weight. Write NAME:0.5 or file.py::function:0.5")


def _with_short_names(rewards: list[Reward]) -> list[Reward]:
    """As in TRL, a model goes by the last part of its name; but by all of it where two rewards would share that."""
    short = [Path(reward.name).name or reward.name for reward in rewards]
    return [replace(reward, name=name) if short.count(name) == 1 else reward for reward, name in zip(rewards, short)]
