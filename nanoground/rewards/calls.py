"""Calling rewards, and holding them to their contract: a wrong value would otherwise train the model in silence."""

import asyncio
import inspect
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from nanoground.data.rows import Row
from nanoground.errors import UserError
from nanoground.rewards.user_files import describe

TRL_HINT = "If it was written for TRL, name it as trl:file.py::function."
WHY_NONE = {
    "completion_ids": "these answers were not sampled here, but come from --predictions or from a row's choices",
    "trainer_state": "no training run is under way",
}
Given = dict[str, Any]  # a reward's keyword arguments


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    weight: float
    # A user's function reads "everything" as strings, or as "trl" passes it; a reward model reads the "chat".
    reads: Literal["boxes", "answer", "layout", "everything", "trl", "chat"]
    if_several: bool | None = None  # it applies only where a question asks for several classes, or only where not

    def asks_for(self) -> tuple[list[str], list[str] | None]:
        """The keywords that it needs, and those that it takes (None: any)."""
        parameters = inspect.signature(self.function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        return [p.name for p in named if p.default is p.empty], None if takes_any else [p.name for p in named]


def call_all(
    rewards: Sequence[Reward], arguments: Callable[[Reward], Given], rows: Sequence[Row]
) -> dict[str, list[float | None]]:
    """Each reward's values. As in TRL, the async ones run last, and side by side."""
    values, waiting = {}, []
    for reward in rewards:
        if not rows and reward.reads in ("trl", "chat"):  # a process can be left without rows here, but not in TRL
            values[reward.name] = _checked(reward, [], rows)
            continue
        takes = reward.asks_for()[1]
        given = {name: value for name, value in arguments(reward).items() if takes is None or name in takes}
        with _naming(reward, given):
            result = reward.function(**given)
            result = list(result) if isinstance(result, Iterator) else result
        if inspect.isawaitable(result):
            waiting.append((reward, given, result))
        else:
            values[reward.name] = _checked(reward, result, rows)

    async def finish(reward: Reward, given: Given, pending: Any) -> None:
        with _naming(reward, given, SystemExit):  # an exit would end the loop, and leave the trainer waiting for it
            result = await pending
        values[reward.name] = _checked(reward, result, rows)

    for future in [asyncio.run_coroutine_threadsafe(finish(*one), _event_loop()) for one in waiting]:
        future.result()
    return {reward.name: values[reward.name] for reward in rewards}


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process's life: a client or a semaphore at a file's top works only on the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async rewards", daemon=True).start()
    return loop


@contextmanager
def _naming(reward: Reward, given: Given, also: type[BaseException] = Exception) -> Iterator[None]:
    try:
        yield
    except (Exception, also) as error:
        if isinstance(error, UserError) and reward.reads not in ("everything", "trl"):  # a built-in's own message
            raise
        lines = [f"the reward {reward.name} raised {describe(error)}"]
        if isinstance(error, TypeError | AttributeError):
            lines += [f"Its {name} is None: {why}." for name, why in WHY_NONE.items() if given.get(name, 0) is None]
        if isinstance(error, TypeError | AttributeError | KeyError) and reward.reads == "everything":
            lines.append(TRL_HINT)
        raise UserError("\n".join(lines)) from error


def _checked(reward: Reward, result: Any, rows: Sequence[Row]) -> list[float | None]:
    try:
        values = list(result[:])  # an array or a tensor too, but no set or mapping
    except (TypeError, LookupError):
        raise UserError(f"the reward {reward.name} must return a list, but returned {type(result).__name__}") from None
    if len(values) != len(rows):
        raise UserError(f"the reward {reward.name} returned {len(values)} values for {len(rows)} completions")
    for value, row in zip(values, rows):
        try:
            fine = value is None or math.isfinite(value) or (reward.reads == "trl" and math.isnan(value))  # its None
        except (TypeError, ValueError, OverflowError, RuntimeError):
            fine = False
        if not fine:
            raise UserError(
                f"the reward {reward.name} returned {value!r:.80} for {row.where}. "
                "Return a finite number, or None where the reward does not apply."
            )
    return [None if value is None or math.isnan(value) else float(value) for value in values]
