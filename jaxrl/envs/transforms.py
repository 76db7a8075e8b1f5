"""The pure stage between a pool's outcomes and the steps that an agent sees."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp

from jaxrl.core import TimeStep
from jaxrl.envs.pool import Outcome
from jaxrl.envs.registry import is_atari
from jaxrl.envs.task import Task


class Position(NamedTuple):
    """Where each environment stands."""

    step: TimeStep
    lives: Any
    game_over: Any


@dataclass(frozen=True)
class Transform:
    """With nothing switched on, an agent's episodes are the pool's games."""

    life_loss: bool = False
    clip_rewards: bool = False

    @classmethod
    def for_training(cls, task: Task) -> Self:
        return cls(task.atari.life_loss, task.atari.clip_rewards) if is_atari(task.env) else cls()

    def start(self, outcome: Outcome) -> Position:
        no = jnp.zeros(len(outcome.reward), bool)
        return Position(TimeStep(outcome.obs, outcome.reward, ~no, no, no), outcome.lives, no)

    def advance(self, position: Position, outcome: Outcome) -> Position:
        terminal = outcome.terminated
        if self.life_loss:
            # Some games show 0 lives for a while before they end; that loss waits for the end.
            lost_life = (outcome.lives > 0) & (outcome.lives < position.lives)
            terminal = terminal | (lost_life & ~position.game_over)
        step = TimeStep(
            obs=outcome.obs,
            # The sign of a game's whole points, but gentler than that on a wrapper's shaping.
            reward=jnp.clip(outcome.reward, -1, 1) if self.clip_rewards else outcome.reward,
            first=position.step.last,
            last=terminal | outcome.truncated,
            terminal=terminal,
        )
        return Position(step, outcome.lives, outcome.terminated | outcome.truncated)
