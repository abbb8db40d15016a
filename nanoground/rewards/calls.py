"""Calls rewards and checks what they return, since a wrong value would train the model without any sign of it."""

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
# Why one of TRL's arguments may be None here.
WHY_NONE = {
    "completion_ids": "these answers were not sampled here, but come from --predictions or from a row's choices",
    "trainer_state": "no training run is under way",
}
Given = dict[str, Any]  # a reward's keyword arguments
Values = list[float | None]  # a reward's value for each completion; None where it does not apply
# What a reward gets to see of a completion:
#   boxes        the part that should be a JSON array of boxes
#   answer       the text of the answer tag, or else what follows the reasoning
#   layout       the whole text, whose tags it judges
#   everything   the whole text and the row's columns: a user's own function
#   trl          the chats and token ids that TRL passes: a user's function that was written for TRL
#   chat         the same chats: a reward model
Reads = Literal["boxes", "answer", "layout", "everything", "trl", "chat"]


@dataclass(frozen=True)
class Reward:
    """One term of the weighted sum that --reward names."""

    name: str
    function: Callable[..., Any]
    weight: float
    reads: Reads
    # True: it applies only to questions that ask for several classes. False: only to the others. None: to all.
    if_several: bool | None = None

    @property
    def is_users(self) -> bool:
        """Whether the function comes from a user's file."""
        return self.reads in ("everything", "trl")

    @property
    def reads_chats(self) -> bool:
        """Whether the function gets its arguments as TRL passes them."""
        return self.reads in ("trl", "chat")

    def asks_for(self) -> tuple[list[str], list[str] | None]:
        """Returns the keywords that the function requires, and those that it accepts, which is None for **kwargs."""
        parameters = inspect.signature(self.function).parameters.values()
        variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        named = [parameter for parameter in parameters if parameter.kind not in variadic]
        required = [parameter.name for parameter in named if parameter.default is parameter.empty]
        if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            return required, None
        return required, [parameter.name for parameter in named]


def call_all(rewards: Sequence[Reward], arguments: Callable[[Reward], Given], rows: Sequence[Row]) -> dict[str, Values]:
    """Calls each reward with the entries of `arguments(reward)` that it accepts. Returns {its name: its values}.

    As in TRL, the async rewards run last, side by side.
    """
    values: dict[str, Values] = {}
    pending = []
    for reward in rewards:
        if not rows and reward.reads_chats:  # a process can be left without rows here, which never happens in TRL
            values[reward.name] = []
            continue
        _, accepted = reward.asks_for()
        given = {name: value for name, value in arguments(reward).items() if accepted is None or name in accepted}
        with _explaining_errors(reward, given):
            result = reward.function(**given)
            if isinstance(result, Iterator):
                result = list(result)
        if inspect.isawaitable(result):
            pending.append((reward, given, result))
        else:
            values[reward.name] = _checked(reward, result, rows)

    async def finish(reward: Reward, given: Given, awaitable: Any) -> None:
        # A sys.exit() in the reward would end the event loop, and leave the trainer waiting for ever.
        with _explaining_errors(reward, given, also=SystemExit):
            result = await awaitable
        values[reward.name] = _checked(reward, result, rows)

    futures = [asyncio.run_coroutine_threadsafe(finish(*call), _event_loop()) for call in pending]
    for future in futures:
        future.result()
    return {reward.name: values[reward.name] for reward in rewards}


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns the event loop on which all async rewards of this process run.

    It is never replaced, since a client at the top of a reward's file works only on the loop that first used it.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async rewards", daemon=True).start()
    return loop


@contextmanager
def _explaining_errors(reward: Reward, given: Given, also: type[BaseException] = Exception) -> Iterator[None]:
    """Turns an exception of a reward into a UserError that names the reward and the likely cause.

    `also` is a further type to catch, such as SystemExit. A built-in reward's own UserError passes unchanged.
    """
    try:
        yield
    except (Exception, also) as error:
        if isinstance(error, UserError) and not reward.is_users:  # a built-in reward words its own message
            raise
        lines = [f"the reward {reward.name} raised {describe(error)}"]
        if isinstance(error, TypeError | AttributeError):
            for name, why in WHY_NONE.items():
                if name in given and given[name] is None:
                    lines.append(f"Its {name} is None: {why}.")
        if isinstance(error, TypeError | AttributeError | KeyError) and reward.reads == "everything":
            lines.append(TRL_HINT)
        raise UserError("\n".join(lines)) from error


def _checked(reward: Reward, result: Any, rows: Sequence[Row]) -> Values:
    """Returns a reward's result as a list with a finite float or None for each row, or raises a UserError.

    NaN is allowed only from a reward that was written for TRL, and becomes None.
    """
    try:
        values = list(result[:])  # slicing accepts an array or a tensor too, but no set or mapping
    except (TypeError, LookupError):
        raise UserError(f"the reward {reward.name} must return a list, but returned {type(result).__name__}") from None
    if len(values) != len(rows):
        raise UserError(f"the reward {reward.name} returned {len(values)} values for {len(rows)} completions")
    for value, row in zip(values, rows):
        if not _is_allowed(value, nan_means_none=reward.reads == "trl"):
            raise UserError(
                f"the reward {reward.name} returned {value!r:.80} for {row.where}. "
                "Return a finite number, or None where the reward does not apply."
            )
    return [None if value is None or math.isnan(value) else float(value) for value in values]


def _is_allowed(value: Any, nan_means_none: bool) -> bool:
    try:
        return value is None or math.isfinite(value) or (nan_means_none and math.isnan(value))
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
