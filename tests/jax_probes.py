"""The contract suite's probes as JAX environments, and a trial that runs its checks on them."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxrl.testing import Trial

MIDDLE, RADIUS = np.float32([4, -20]), np.float32([2, 10])


class Const:
    """An illegal action pays NaN, which stops a run. The state is (time, length, cue)."""

    def __init__(self, box=False, goals=False, length=5, ends=False, shift=0.0, keys=None):
        self.box, self.goals, self.length, self.ends = box, goals, length, ends
        self.shift, self.keys = shift, keys
        self.action_space = (
            spaces.Box(MIDDLE - RADIUS, MIDDLE + RADIUS) if box else spaces.Discrete(3, start=5)
        )
        shapes = jax.eval_shape(self.reset, jax.random.key(0))[1]
        boxes = jax.tree.map(lambda x: spaces.Box(-np.inf, np.inf, x.shape), shapes)
        self.observation_space = spaces.Dict(boxes) if isinstance(boxes, dict) else boxes

    def reset(self, key):
        length_key, cue_key = jax.random.split(key)
        state = 0, self.draw_length(length_key), jax.random.rademacher(cue_key, ())
        return state, self.named(self.observe(*state), jnp.zeros(2))

    def step(self, state, action, key):
        time, length, cue = state = state[0] + 1, *state[1:]
        place = (action - MIDDLE) / RADIUS if self.box else action - 6
        reward = jnp.where(jnp.abs(place).max() <= 1, self.pay(action, time, cue), jnp.nan)
        over, obs = time == length, self.named(self.observe(*state), place)
        return state, obs, reward, over & self.ends, over & (not self.ends), {"time": time}

    def named(self, obs, place):
        own = {key: obs if key == "cue" else jnp.full(1, 3.0) for key in self.keys or ["cue"]}
        if not self.goals:
            return own if self.keys else obs
        own = {key.replace("cue", "observation"): x for key, x in own.items()}
        return own | {"achieved_goal": place, "desired_goal": jnp.zeros(2)}

    def draw_length(self, key):
        return self.length

    def observe(self, time, length, cue):
        return jnp.ones(1)

    def pay(self, action, time, cue):
        return 1.0


class Count(Const):
    def observe(self, time, length, cue):
        return jnp.array([cue, time], float)


class Sudden(Const):
    def draw_length(self, key):
        return jax.random.geometric(key, 0.2)


class Uneven(Const):
    def draw_length(self, key):
        return jax.random.choice(key, jnp.array([1, 60]))

    def pay(self, action, time, cue):
        return jnp.abs(action).sum()


class Target(Const):
    def __init__(self, length=1, **options):
        super().__init__(length=length, ends=True, **options)

    def observe(self, time, length, cue):
        return jnp.array([self.shift + cue])

    def pay(self, action, time, cue):
        if not self.box:
            return action == 6 + cue
        return 1 - jnp.abs((action - MIDDLE - cue * np.float32([1, -7])) / RADIUS).mean()


class Recall(Target):
    def __init__(self, **options):
        super().__init__(length=9, **options)

    def observe(self, time, length, cue):
        return jnp.array([cue * (time == 0)], float)

    def pay(self, action, time, cue):
        return super().pay(action, time, cue) * (time == 9)


def jax_probe(name, **options):
    """Settings for a config."""
    return {"env": f"{__name__}:{name}", "backend": "jax", "env_option": options}


class JaxTrial(Trial):
    def probe(self, name, **options):
        return jax_probe(name, box=self.candidate.box, goals=self.candidate.goals, **options)

    def pooled(self, **settings):
        if self.candidate.goals:
            return self.probe("Long") | settings
        return {"env": f"gymnax/{super().pooled()['env']}"} | settings


class Long(Uneven):
    def draw_length(self, key):
        return 1000
