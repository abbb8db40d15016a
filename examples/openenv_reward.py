"""Plays a single-turn OpenEnv environment as a reward: the completion is the one action.

    pip install openenv
    export OPENENV_URL=http://localhost:8000
    python grpo.py ... --reward trl:examples/openenv_reward.py::play

Each row needs a `seed` column: the seed at which the environment's `reset` poses that row's question. Change the calls
of `reset` and `step` to suit your environment; its server lists their fields under /schema.
"""

import os

from openenv import GenericEnvClient

URL = os.environ["OPENENV_URL"]


async def play(completions: list[list[dict]], seed: list[int], **columns: list) -> list[float | None]:
    """Returns the environment's reward for each completion, or None for a row without a seed."""
    rewards = []
    # The batch uses one session, so the server must allow one for each process (max_concurrent_envs).
    async with GenericEnvClient(base_url=URL) as environment:
        for completion, row_seed in zip(completions, seed, strict=True):
            if row_seed is None:  # without a seed, the environment would pose another question than the row's
                rewards.append(None)
                continue
            await environment.reset(seed=row_seed)
            result = await environment.step({"answer": completion[0]["content"]})
            if not result.done:
                raise RuntimeError("the episode goes on after one step, but this reward plays a single turn")
            rewards.append(result.reward)
    return rewards
