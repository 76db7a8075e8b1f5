"""Tiny environments whose right answers are known on paper.

Name one as `probe("Const")`, and set its constructor's arguments with --env-option.
"""

from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


def probe(name: str) -> str:
    """Returns the environment id of the probe with this class name."""
    return f"{__name__}:{name}Probe-v0"


def _floats(*values: float) -> np.ndarray:
    return np.array(values, np.float32)


_MIDDLE, _RADIUS = _floats(4, -20), _floats(2, 10)  # of continuous actions


class Const(gymnasium.Env[Any, Any]):
    """A fixed observation and a reward of 1, cut by a time limit after `length` steps.

    With `ends`, the last step is a real ending. An illegal action is an error, and the bounds are
    off centre on purpose. From the environment's step `nan_from` on, the reward is NaN.
    """

    def __init__(
        self, box: bool = False, length: int = 5, ends: bool = False, nan_from: int | None = None
    ) -> None:
        self.action_space = (
            spaces.Box(_MIDDLE - _RADIUS, _MIDDLE + _RADIUS) if box else spaces.Discrete(3, start=5)
        )
        self.observation_space = spaces.Box(-np.inf, np.inf, np.shape(self.blank()))
        self.length, self.ends, self.nan_from = length, ends, nan_from
        self.episode, self.time, self.lifetime = -1, 0, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Starts an episode."""
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        self.begin()
        return self.observe(), {}

    def step(self, action: Any) -> Any:
        """Takes a step. Asserts that the action is legal and that the episode has not ended."""
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        assert self.time < self.length, "stepped past the end of an episode"
        self.time, self.lifetime = self.time + 1, self.lifetime + 1
        broken = self.nan_from is not None and self.lifetime >= self.nan_from
        reward, over = np.nan if broken else self.pay(action), self.time == self.length
        return self.observe(), reward, over and self.ends, over and not self.ends, {}

    def blank(self) -> np.ndarray:
        """Returns zeros in the shape of an observation."""
        return _floats(0)

    def begin(self) -> None:
        """Samples what is random about a new episode; here, nothing."""

    def observe(self) -> Any:
        """Returns the current observation; here, always 1."""
        return _floats(1)

    def pay(self, action: Any) -> float:
        """Returns the reward for an action; here, always 1."""
        return 1.0


class Count(Const):
    """Observes (a number that tells environments apart, episode, step), and records its actions."""

    def blank(self) -> np.ndarray:
        """Returns three zeros."""
        return _floats(0, 0, 0)

    def begin(self) -> None:
        """Samples the environment's identifying number, in its first episode."""
        if self.episode == 0:
            self.name = float(self.np_random.random())
            self.actions: list[Any] = []

    def observe(self) -> Any:
        """Returns the identifying number, the episode and the step."""
        return _floats(self.name, self.episode, self.time)

    def pay(self, action: Any) -> float:
        """Records the action, and returns 1."""
        self.actions.append(action)
        return 1.0


class Sudden(Const):
    """Like `Const`, but each step is the time limit with a probability of 0.2."""

    def begin(self) -> None:
        """Samples the episode's length from a geometric distribution."""
        self.length = int(self.np_random.geometric(0.2))


class Uneven(Const):
    """Episodes last 1 step or 60, and the reward is the action's size.

    The score therefore shows which random keys chose the actions.
    """

    def begin(self) -> None:
        """Samples the episode's length."""
        self.length = int(self.np_random.choice([1, 60]))

    def pay(self, action: Any) -> float:
        """Returns the action's L1 norm."""
        return float(np.abs(action).sum())


class Target(Const):
    """A one-step task, with a reward of up to 1 for the action that a cue of -1 or 1 asks for.

    The observation is `shift` + cue. With `keys` it is a dict in that order, with the cue at "cue".
    """

    def __init__(
        self, box: bool = False, shift: float = 0.0, keys: list[str] | None = None
    ) -> None:
        super().__init__(box, length=1, ends=True)
        self.shift, self.keys = shift, keys
        if keys:
            self.observation_space = spaces.Dict([(key, self.observation_space) for key in keys])

    def begin(self) -> None:
        """Samples the cue."""
        self.cue = int(self.np_random.choice([-1, 1]))

    def observe(self) -> Any:
        """Returns the shifted cue, in a dict if there are `keys`."""
        cue = _floats(self.shift + self.cue)
        return {key: cue if key == "cue" else _floats(3) for key in self.keys} if self.keys else cue

    def pay(self, action: Any) -> float:
        """Returns 1 for the right action; else 0 if discrete, or 1 less the scaled distance."""
        if isinstance(self.action_space, spaces.Discrete):
            return float(action == 6 + self.cue)
        best = _MIDDLE + self.cue * _floats(1, -7)
        return float(1 - np.abs((action - best) / _RADIUS).mean())


class Recall(Target):
    """A memory task: the cue shows at step 0 only, and its answer is due at step 8."""

    def __init__(self, box: bool = False) -> None:
        super().__init__(box)
        self.length = 9

    def observe(self) -> Any:
        """Returns the cue at step 0, and 0 after that."""
        return _floats(self.cue if self.time == 0 else 0)

    def pay(self, action: Any) -> float:
        """Returns the reward of `Target` at the last step, and 0 before it."""
        return super().pay(action) if self.time == self.length else 0.0


class _WithGoals(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A probe as a task with goals, in which a continuous action is the place that it reaches."""

    def __init__(self, env: Const) -> None:
        super().__init__(env)
        place = spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = spaces.Dict(self._entries(env.observation_space, place, place))

    def reset(self, **arguments: Any) -> Any:
        obs, info = self.env.reset(**arguments)
        return self._entries(obs, _floats(0, 0), _floats(0, 0)), info

    def step(self, action: Any) -> Any:
        obs, *rest = self.env.step(action)
        return self._entries(obs, (action - _MIDDLE) / _RADIUS, _floats(0, 0)), *rest

    @staticmethod
    def _entries(obs: Any, achieved: Any, desired: Any) -> dict[str, Any]:
        own = obs.items() if isinstance(obs, dict | spaces.Dict) else [("cue", obs)]
        named = {key.replace("cue", "observation"): value for key, value in own}
        return named | {"achieved_goal": achieved, "desired_goal": desired}


def _make(kind: type[Const], goals: bool = False, **options: Any) -> gymnasium.Env[Any, Any]:
    return _WithGoals(kind(**options)) if goals else kind(**options)


for _probe in Const, Count, Sudden, Uneven, Target, Recall:
    gymnasium.register(f"{_probe.__name__}Probe-v0", partial(_make, _probe))
