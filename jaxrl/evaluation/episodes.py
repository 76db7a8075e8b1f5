"""Whole episodes of a saved policy. Episode i is the same however many are played at once."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Array, Plan, Player, PyTree, Space, TimeStep
from jaxrl.envs.make import make_pool
from jaxrl.envs.pool import NO_GOAL
from jaxrl.envs.seeds import Stream, derive_key, derive_seed
from jaxrl.envs.transforms import Transform
from jaxrl.errors import RunError
from jaxrl.evaluation.saved import SavedPolicy
from jaxrl.spaces import sometimes_random
from jaxrl.training.actor import Actor, Report

CHUNK = 50  # steps between looks at which episodes have ended
BLOCK = 10  # rounding depends on the batch size and the place in the batch, so both are fixed


class Played(NamedTuple):
    env_seed: int
    score: float
    actions: np.ndarray  # as the environment got them; with the seed, they replay the episode
    capped: bool
    success: bool | None  # at the last step; None if the environment does not say


def play_episodes(
    saved: SavedPolicy,
    *,
    count: int,
    num_envs: int,
    seed: int,
    explore: bool,
    epsilon: float,
    max_steps: int,
) -> Iterator[Played]:
    """Each environment plays one episode to its end, so short episodes gain no weight."""
    key = derive_key(seed, Stream.EVALUATION_ACTING)
    for first in range(0, count, num_envs):
        numbers = range(first, min(first + num_envs, count))
        seeds = [derive_seed(seed, Stream.EVALUATION_ENVS, number) for number in numbers]
        with closing(make_pool(saved.config, seeds)) as pool:
            player = _KeyPerEpisode(saved.agent, first, pool.actions.space, epsilon)
            actor = Actor(
                player, pool, Transform(saved.config.transform), saved.policy, key, explore=explore
            )
            report = _play_until_all_end(actor, saved.policy, max_steps)
        for env, env_seed in enumerate(seeds):
            ends = np.flatnonzero(report.game_over[:, env])
            length = ends[0] + 1 if len(ends) else max_steps
            score = float(report.score[:length, env].sum(dtype=np.float64))
            if not np.isfinite(score):
                raise RunError(f"The environment paid NaN or infinity in episode {first + env}.")
            verdict = report.success[length - 1, env]
            success = None if verdict == NO_GOAL else bool(verdict)
            yield Played(env_seed, score, report.action[:length, env], not len(ends), success)


def _play_until_all_end(actor: Actor, policy: PyTree, max_steps: int) -> Report:
    reports: list[Report] = []
    ended = np.array(False)
    while not ended.all() and len(reports) * CHUNK < max_steps:
        batch, report = actor.collect(policy)
        if not np.isfinite(batch.action).all():
            raise RunError("The policy gave an action that is NaN or infinite.")
        reports.append(report)
        ended = ended | reports[-1].game_over.any(axis=0)
    return Report(*(np.concatenate(column)[:max_steps] for column in zip(*reports, strict=True)))


@dataclass(frozen=True)
class _KeyPerEpisode:
    """Plays an agent in each environment apart, with a key that only its episode uses."""

    agent: Player
    first_episode: int
    actions: Space
    epsilon: float  # the share of uniformly random actions
    plan: Plan = Plan(CHUNK)

    def init_carry(self, policy: PyTree, env_ids: Array, key: Array) -> PyTree:
        def start(episode: Array) -> PyTree:
            carry_key, act_key = jax.random.split(jax.random.fold_in(key, episode))
            return self.agent.init_carry(policy, jnp.zeros(1, jnp.int32), carry_key), act_key

        carry = self._in_blocks(jax.vmap(start)(self.first_episode + env_ids))
        return carry, jnp.int32(len(carry[1]))

    def act(
        self, policy: PyTree, carry: PyTree, step: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Array, PyTree, PyTree]:
        def act_alone(row: PyTree) -> PyTree:
            (carry, key), step = row
            key, act_key = jax.random.split(key)
            step = jax.tree.map(lambda x: x[None], step)
            action, carry, _ = self.agent.act(policy, carry, step, act_key, explore=explore)
            if self.epsilon:
                key, random_key = jax.random.split(key)
                action = sometimes_random(action, self.actions, self.epsilon, random_key)
            return action[0], (carry, key)

        def act_in_block(index: Array, results: PyTree) -> PyTree:
            block = jax.vmap(act_alone)(jax.tree.map(lambda x: x[index], (carry, steps)))
            return jax.tree.map(lambda x, new: x.at[index].set(new), results, block)

        carry, blocks = carry
        count, steps = len(step.reward), self._in_blocks(step)
        empty = jax.eval_shape(jax.vmap(jax.vmap(act_alone)), (carry, steps))[0]
        # The number of blocks is data, or XLA would unroll a single one and round it differently.
        action, carry = jax.lax.fori_loop(0, blocks, act_in_block, (jnp.zeros_like(empty), carry))
        return jax.lax.collapse(action, 0, 2)[self._first_lane :][:count], (carry, blocks), ()

    @property
    def _first_lane(self) -> int:
        return self.first_episode % BLOCK

    def _in_blocks(self, tree: PyTree) -> PyTree:
        """[N, ...] -> [blocks, BLOCK, ...], with episode i in lane i % BLOCK. Copies fill gaps."""

        def split(x: Array) -> Array:
            blocks = math.ceil((self._first_lane + len(x)) / BLOCK)
            return x[(np.arange(blocks * BLOCK).reshape(blocks, BLOCK) - self._first_lane) % len(x)]

        return jax.tree.map(split, tree)
