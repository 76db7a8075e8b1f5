"""`jaxrl.load`: a saved policy to call from the user's own loop."""

from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.core import Discrete
from jaxrl.envs.make import make_pool
from jaxrl.errors import InputError, require
from jaxrl.evaluation.inference import ActionChoice, InferencePolicy
from jaxrl.evaluation.options import PolicyOptions
from jaxrl.evaluation.players import PolicyPlayer, take
from jaxrl.evaluation.saved import open_inference_policy
from jaxrl.parallel.runtime import find_device
from jaxrl.runs import stored
from jaxrl.runs.checkpoints import CheckpointName
from jaxrl.spaces import placeholders


class Policy:
    """A trained policy, called with raw observations to get actions in the environment's units.

    It takes one observation or a batch.

    It stacks frames, repeats actions and remembers as it did in training.
    """

    def __init__(self, inference: InferencePolicy, seed: int) -> None:
        self.inference, self.step, self.env = inference, inference.step, inference.task.env
        self.extras: dict[str, np.ndarray] = {}  # of the latest decisions, such as "value"
        self._player, self._episodes = PolicyPlayer(inference, seed), 0
        with closing(make_pool(inference.task, [0])) as pool:
            self._observations, self._dtype = pool.observations, pool.actions.dtype
        self.reset()

    def reset(self) -> None:
        """Makes the next call start an episode in every environment."""
        self._age = np.zeros(0, int)

    def __call__(self, obs: Any, first: Any = False, *, reward: Any = 0.0, lives: Any = 0) -> Any:
        """Returns the action for `obs`. `first` marks the observations that start an episode."""
        obs, single = self._as_batch(obs)
        count = len(jax.tree.leaves(obs)[0])
        if fresh := count != len(self._age):
            self._player.resize(count)
            self._age, self._paid = np.zeros(count, int), np.zeros(count)
        first, reward, lives = (np.broadcast_to(x, count) for x in (first, reward, lives))
        if len(starting := np.flatnonzero(fresh | first.astype(bool))):
            self._player.restart(starting, self._episodes + np.arange(len(starting)))
            self._episodes, self._age[starting] = self._episodes + len(starting), 0
        self._paid += reward
        due = np.flatnonzero(self._age % self.inference.task.transform.action_repeat == 0)
        if len(due):
            seen = take(obs, due)
            action, extras = self._player.decide(due, seen, self._paid[due], lives[due])
            if fresh:
                self._held = np.array(action, self._dtype), extras
            for column, rows in zip(
                *map(jax.tree.leaves, (self._held, (action, extras))), strict=True
            ):
                column[due] = rows
            self._paid[due] = 0
        self._age += 1
        action, self.extras = jax.tree.map(lambda x: (x[0] if single else x).copy(), self._held)
        return action

    def _as_batch(self, obs: Any) -> tuple[Any, bool]:
        shapes = jax.tree.map(lambda x: x.shape, placeholders(self.inference.observations))
        wanted = f"This policy takes observations of {self.env}, of shape {shapes}, or a batch."
        try:
            obs = jax.tree.map(np.asarray, self._observations.convert(obs))
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(f"{wanted} It cannot read this one: {error!r}.") from error
        spaces = self.inference.observations
        obs = jax.tree.map(
            lambda space, x: x[None] if not x.ndim and getattr(space, "shape", ()) == (1,) else x,
            spaces,
            obs,
        )
        found = jax.tree.map(np.shape, obs)
        if single := found == shapes:
            obs = jax.tree.map(lambda x: x[None], obs)
        leaves = jax.tree.leaves(obs)
        require(
            jax.tree.map(lambda x: x.shape[1:], obs) == shapes
            and len({len(x) for x in leaves}) == 1,
            f"{wanted} It got {found}.",
        )
        require(all(np.isfinite(x).all() for x in leaves), "The observation holds NaN or infinity.")
        for space, x in zip(jax.tree.leaves(spaces), leaves, strict=True):
            if isinstance(space, Discrete):
                require(
                    ((x >= 0) & (x < space.size)).all(),
                    f"{wanted} It got a discrete value outside the {space.size} that there are.",
                )
        return obs, single


def load(
    run_dir: str | Path,
    *,
    checkpoint: CheckpointName = "latest",
    actions: ActionChoice = "auto",
    seed: int = 0,
    trust: bool = False,
) -> Policy:
    """Loads the policy of a run folder or an exported file. The options are the evaluator's."""
    options = PolicyOptions(checkpoint=checkpoint, actions=actions, seed=seed, trust=trust)
    options = stored.checked(options, PolicyOptions)
    source = Path(run_dir).expanduser()
    find_device("auto", shares_gpu=True)
    return Policy(open_inference_policy(source, options.checkpoint, actions, trust), options.seed)
