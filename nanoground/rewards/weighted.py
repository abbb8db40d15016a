"""Builds the rewards that --reward names, checks them against the rows, and computes their weighted sum.

A reward is `fn(completions, solution, **columns)` and returns a number for each completion, or None where it does
not apply. The box rewards live in utils.py.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nanoground.data.chats import text_of
from nanoground.data.rows import Row, as_written
from nanoground.data.targets import closing_tag
from nanoground.data.wording import Classes
from nanoground.errors import UserError, require, warn
from nanoground.parser import Args, Parser
from nanoground.rewards.calls import TRL_HINT, Given, Reads, Reward, Values, call_all
from nanoground.rewards.judge import Judge, add_judge_flags
from nanoground.rewards.reward_model import RewardModel
from nanoground.rewards.text import Tags, after_thinking, exact_match, math_match
from nanoground.rewards.trl_arguments import TRL_GIVEN, TRL_OWN, Logged, Progress, chat_arguments
from nanoground.rewards.user_files import load_function
from nanoground.utils import BOX_REWARDS, parse_boxes, valid_box

AUTO = "auto_ciou_f1"  # labeled_ciou_f1 where a question asks for several classes, and ciou_f1 elsewhere
TEXT_REWARDS = ("tag_format", "exact_match", "math", "judge")
BUILT_IN = (*BOX_REWARDS, AUTO, *TEXT_REWARDS)
GIVEN = ("completions", "solution", "prompts", "id", "task", "images")  # what every reward may ask for by keyword


def add_reward_flags(parser: Parser) -> None:
    """Adds --reward, and the flags that rewards read, to a stage's parser."""
    add, more = parser.group("rewards")
    kinds = f"{', '.join(BUILT_IN)}; your own as file.py::function, "
    kinds += "or as trl:file.py::function if it was written for TRL; or a reward model as model:NAME"
    add("--reward", nargs="+", action="extend", metavar="NAME[:WEIGHT]", help=kinds)
    more("--think_tag", help="name of the tag around the reasoning; '' for none (default: think)")
    more("--answer_tag", help="name of the tag around the answer (default: answer)")
    add_judge_flags(parser)


class Rewards:
    """The rewards that --reward names, or else the `default` ones. Build it before the model, to fail early."""

    def __init__(self, args: Args, default: Sequence[str] = ()) -> None:
        self.args = args
        self.tags = Tags.of(args)
        specs = args.reward or default
        self.rewards = _with_short_names([reward for spec in specs for reward in self._expand(spec)])
        self.models = [reward.function for reward in self.rewards if isinstance(reward.function, RewardModel)]
        self.names = [reward.name for reward in self.rewards]
        if repeated := [name for name in self.names if self.names.count(name) > 1]:
            raise UserError(f"--reward names {repeated[0]} twice; give it once, as {repeated[0]}:WEIGHT")
        self.tags_in_use = "tag_format" in self.names or args.think_tag is not None or args.answer_tag is not None
        self.columns: set[str] = set()  # those of all checked rows, so that a batch which lacks one still passes it
        self.classes: dict[str, Classes] = {}  # by the path of each checked file
        self.progress = Progress()  # the trainer keeps it up to date, for TRL's rewards
        self.logged = Logged()  # TRL's rewards write to it, and the trainer reads it

    def answer(self, completion: str, row: Row) -> str:
        """Returns the part of a completion in which the box rewards look for the array.

        A thinking model's reasoning is always removed. An answer tag is removed only if the flags ask for tags, or the
        row's solution has one. Otherwise the tag stays, and the box rewards do not accept it.
        """
        asks_for_tags = self.tags_in_use or self.tags.inside(row.solution) is not None
        return self.tags.read(completion) if asks_for_tags else after_thinking(completion)

    def or_else(self, name: str) -> "Rewards":
        """Returns these rewards or, if there are none, the one built-in reward of that name."""
        return self if self.names else Rewards(self.args, [name])

    def check(self, *files: Sequence[Row]) -> None:
        """Refuses rows that the rewards cannot score, and notes the files' columns and classes for later calls."""
        if "labeled_ciou_f1" in self.names:
            self.classes |= {_file_of(rows[0]): Classes(rows) for rows in files}
        self._check_answers(files)
        for reward in self.rewards:
            self._check_arguments(reward)
        for model in self.models:
            model.check()

    def _check_answers(self, files: Sequence[Sequence[Row]]) -> None:
        """Collects the rows' columns, and checks that the rewards can read the rows' answers.

        Refuses boxes in another tag than --answer_tag. With a box reward, it refuses answers that are not boxes, unless
        other rows have boxes and another reward scores text. Then it only warns.
        """
        box_rewards = [reward.name for reward in self.rewards if reward.reads == "boxes"]
        text_rewards = [reward.name for reward in self.rewards if reward.reads not in ("boxes", "layout")]
        first_text_row = None
        num_text_rows = 0
        for rows in files:
            for row in as_written(rows):
                self.columns.update(row.columns)
                tag = closing_tag(row.solution)
                if tag not in (None, self.tags.answer) and '"bbox"' in row.solution:
                    raise UserError(f"{row.where}: the answer's boxes stand in <{tag}>; give --answer_tag {tag}")
                if box_rewards and not self._has_boxes(row):
                    first_text_row = first_text_row or row
                    num_text_rows += 1
        if not first_text_row:
            return
        total = sum(map(len, files))
        if not text_rewards or num_text_rows == total:
            raise UserError(
                f"{first_text_row.where}: the answer {first_text_row.solution[:80]!r} is not a JSON array of boxes, as "
                f"the reward {box_rewards[-1]} needs ({num_text_rows} of {total} rows are so).\n"
                "For answers that are text, use --reward exact_match, math, judge or your own file.py::function."
            )
        warn(f"{num_text_rows} of {total} answers are not boxes, and only {', '.join(text_rewards)} will score them")

    def _check_arguments(self, reward: Reward) -> None:
        """Refuses a reward that requires an argument which the rows lack, and warns of a column that it cannot get."""
        given = TRL_GIVEN if reward.reads == "trl" else GIVEN
        required, _ = reward.asks_for()
        if missing := sorted(set(required) - self.columns - set(given)):
            offered = ", ".join([*given, *sorted(self.columns)])
            advice = TRL_HINT if missing[0] in TRL_GIVEN else "See prepare_data.py's --keep_columns"
            raise UserError(
                f"the reward {reward.name} needs {missing[0]!r}, but the rows offer only {offered}. {advice}"
            )
        reserved = TRL_OWN if reward.reads == "trl" else ("completions", "solution", "prompts")
        hidden_columns = self.columns.intersection(reserved)
        if reward.is_users and hidden_columns:
            column = min(hidden_columns)
            warn(f"{reward.name} gets the built-in {column!r}, not the rows' column; rename it to pass it")

    def load_models(self) -> int:
        """Loads the reward models onto this process's device now, and returns how many bytes they take."""
        return sum(reward_model.model.get_memory_footprint() for reward_model in self.models)

    def __call__(self, completions: list[str], rows: list[Row]) -> tuple[list[float], dict[str, Values]]:
        """Scores each completion against its row. Returns the weighted totals, and each reward's values by name.

        A box reward gives None on a row to which it does not apply. A total is NaN where no reward applies, and where
        the judge failed on this completion but graded another.
        """
        self.logged.clear()
        values = call_all(self.rewards, lambda reward: self._arguments(reward, completions, rows), rows)
        for reward in self.rewards:
            if reward.reads == "boxes":
                pairs = zip(values[reward.name], rows)
                values[reward.name] = [value if self.applies(reward, row) else None for value, row in pairs]

        totals = [self._weighted_sum(values, index) for index in range(len(rows))]
        for index in self._failed_judge_calls(values):
            totals[index] = math.nan

        # auto_ciou_f1 stands for two rewards. The one that scored none of these rows is not reported.
        for reward in self.rewards:
            if reward.if_several is not None and all(value is None for value in values[reward.name]):
                del values[reward.name]
        return totals, values

    def _weighted_sum(self, values: dict[str, Values], index: int) -> float:
        """Returns the weighted sum of the rewards that apply to one completion, or NaN if none does."""
        terms = []
        for reward in self.rewards:
            value = values[reward.name][index]
            if value is not None:
                terms.append(reward.weight * value)
        return sum(terms) if terms else math.nan

    def _failed_judge_calls(self, values: dict[str, Values]) -> list[int]:
        """Returns the indices of the completions that the judge failed to grade, provided that it graded any other.

        Beside graded completions, a sum without the judge's term would act as a grade of 0.
        """
        grades = next((values[reward.name] for reward in self.rewards if isinstance(reward.function, Judge)), [])
        failed = [index for index, grade in enumerate(grades) if grade is None]
        return failed if len(failed) < len(grades) else []

    def _arguments(self, reward: Reward, completions: list[str], rows: list[Row]) -> Given:
        """Returns every keyword argument that this reward may take. Most are lists with an entry for each completion.

        `reward.reads` decides whether the completions and the solutions are passed whole, or only their answers.
        """
        column_names = sorted(self.columns.union(*(row.columns for row in rows)))
        given: Given = {name: [row.columns.get(name) for row in rows] for name in column_names}
        given["completions"] = list(completions)
        given["solution"] = [row.solution for row in rows]
        given["prompts"] = [text_of(row.prompt[-1]) for row in rows]
        given["id"] = [row.id for row in rows]
        given["task"] = [row.task for row in rows]
        given["images"] = [list(row.images) for row in rows]

        if reward.reads in ("boxes", "answer"):
            given["solution"] = [self.tags.read(row.solution) for row in rows]
        if reward.reads == "boxes":
            given["completions"] = [self.answer(completion, row) for completion, row in zip(completions, rows)]
        if reward.reads == "answer":
            given["completions"] = [self.tags.read(completion) for completion in completions]
        if reward.function is BOX_REWARDS["labeled_ciou_f1"]:
            given["class_names"] = [self._classes_of(row).names_for(row) for row in rows]
        if reward.reads_chats:
            given |= chat_arguments(completions, rows) | self.logged.functions(reward.name)
            given["trainer_state"] = self.progress.trainer_state()
        return given

    def _has_boxes(self, row: Row) -> bool:
        """Returns whether a row's answer is an array of boxes, which may be empty."""
        items = parse_boxes(self.tags.read(row.solution))
        return items is not None and (not items or any(map(valid_box, items)))

    def _classes_of(self, row: Row) -> Classes:
        return self.classes.get(_file_of(row)) or Classes([])

    def applies(self, reward: Reward, row: Row) -> bool:
        """Returns whether a box reward scores this row. The row's answer must be an array of boxes.

        For a part of auto_ciou_f1, the question must also ask for several classes, or not, as `if_several` says.
        """
        if not self._has_boxes(row):
            return False
        return reward.if_several is None or reward.if_several == self._classes_of(row).asks_for_several(row)

    def _expand(self, spec: str) -> list[Reward]:
        """Returns the rewards that one word of --reward names: two for auto_ciou_f1, and otherwise one."""
        if spec.partition(":")[0] != AUTO:
            return [self._load(spec)]
        for_one_class = replace(self._load(spec.replace(AUTO, "ciou_f1")), if_several=False)
        for_several = replace(self._load(spec.replace(AUTO, "labeled_ciou_f1")), if_several=True)
        return [for_one_class, for_several]

    def _load(self, spec: str) -> Reward:
        """Returns the reward for NAME, file.py::function, trl:file.py::function or model:NAME, with any :WEIGHT."""
        if spec.startswith("model:"):
            return _load_model(spec)
        file, _, name_and_weight = spec.removeprefix("trl:").rpartition("::")
        name, colon, weight_text = name_and_weight.partition(":")
        weight = _read_weight(weight_text, spec) if colon else 1.0
        if file:
            reads: Reads = "trl" if spec.startswith("trl:") else "everything"
            return Reward(name, load_function(Path(file).expanduser(), name), weight, reads)
        if spec.startswith("trl:"):
            raise UserError(f"--reward {spec}: write trl:file.py::function. The file may import one of TRL's own")
        return self._built_in(name.removesuffix("_reward"), weight, spec)

    def _built_in(self, name: str, weight: float, spec: str) -> Reward:
        """Returns the built-in reward of this name. `spec` is the word of --reward, for the error message."""
        if name in BOX_REWARDS:
            return Reward(name, BOX_REWARDS[name], weight, "boxes")
        if name == "tag_format":
            return Reward(name, self.tags.reward, weight, "layout")
        if name == "exact_match":
            return Reward(name, exact_match, weight, "answer")
        if name == "math":
            require("math_verify", "the math reward", "math-verify")
            return Reward(name, math_match, weight, "answer")
        if name == "judge":
            return Reward(name, Judge(self.args), weight, "answer")
        known = ", ".join(BUILT_IN)
        raise UserError(f"--reward {spec}: no such reward. Choose from {known}, file.py::function or model:NAME")


def _load_model(spec: str) -> Reward:
    """Returns the reward for model:NAME or model:NAME:WEIGHT."""
    name = spec.removeprefix("model:")
    weight = 1.0
    if ":" in name and not Path(name).expanduser().is_dir():  # a folder's name may hold a colon
        name, _, weight_text = name.rpartition(":")
        weight = _read_weight(weight_text, spec)
    return Reward(name, RewardModel(name), weight, "chat")


def _file_of(row: Row) -> str:
    """Returns the path of the file that a row was read from."""
    return row.where.rpartition(", row ")[0]


def _read_weight(text: str, spec: str) -> float:
    """Reads a finite number, or raises a UserError that quotes `spec`, the word of --reward in which it stood."""
    with suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    raise UserError(f"--reward {spec}: {text!r} is not a weight. Write NAME:0.5 or file.py::function:0.5")


def _with_short_names(rewards: list[Reward]) -> list[Reward]:
    """Renames each reward model to the last part of its name, as TRL does, unless two rewards would share that."""
    short_names = [Path(reward.name).name or reward.name for reward in rewards]
    return [
        replace(reward, name=name) if short_names.count(name) == 1 else reward
        for reward, name in zip(rewards, short_names)
    ]
