"""Adaptive parameter-space noise for a Q-network (Plappert et al. 2018, arXiv:1706.01905).

Each environment perturbs the dense layers by a Gaussian draw of its own, for a whole episode.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxrl.agents.q_learner import QLearner
from jaxrl.core import Array, PyTree, TimeStep
from jaxrl.maths.distributions import Categorical
from jaxrl.ops.loops import update_if
from jaxrl.spaces.choices import masked

GROWTH = 1.01  # of the scale, in each update
SCALES = 1e-6, 1e2  # its limits, where the KL divergence never reaches its aim


def initial_scale() -> Array:
    """Returns the noise's standard deviation at the start of training."""
    return jnp.float32(0.01)


def draw(variables: PyTree, count: int, key: Array) -> dict[str, Array]:
    """Samples standard normal noise [count, ...] for each perturbed parameter, by its path."""
    shapes = {
        path: jax.ShapeDtypeStruct((count, *x.shape), x.dtype)
        for path, x in flatten_dict(variables, sep="/").items()
        if path.startswith("params/head") and "Norm" not in path
    }
    return optax.tree.random_like(key, shapes)


def redraw(noise: PyTree, variables: PyTree, first: Array, key: Array) -> PyTree:
    """Samples new noise for the environments that start an episode, and keeps the others'."""

    def renew(noise: PyTree) -> PyTree:
        fresh = draw(variables, len(first), key)
        return jax.vmap(optax.tree.where)(first, fresh, noise)

    return update_if(first.any(), renew, noise)


def q_values(
    agent: QLearner, variables: PyTree, step: TimeStep, noise: PyTree, scale: Array
) -> Array:
    """Returns the perturbed network's Q-values. Row i of `step` uses row i of `noise`."""
    features = _features(agent, variables, step)
    q = jax.vmap(lambda x, one: _head(agent, variables, x[None], one, scale)[0])(features, noise)
    return masked(q, step.action_mask)


def adapt(
    agent: QLearner, variables: PyTree, step: TimeStep, scale: Array, epsilon: Array, key: Array
) -> Array:
    """Adapts the noise's scale, so that it changes the policy as much as epsilon-greedy would.

    The KL divergence between plain and perturbed softmax Q is steered toward that between the
    greedy and the epsilon-greedy policy (appendix C.1).
    """
    features, mask = _features(agent, variables, step), step.action_mask
    noise = jax.tree.map(lambda x: x[0], draw(variables, 1, key))
    plain, noisy = (
        Categorical(masked(_head(agent, variables, features, noise, size), mask))
        for size in (0.0, scale)
    )
    legal = agent.spec.action.size if mask is None else mask.sum(axis=-1)
    kl, aim = jnp.mean(plain.kl(noisy)), -jnp.mean(jnp.log(1 - epsilon + epsilon / legal))
    return jnp.clip(jnp.where(kl < aim, scale * GROWTH, scale / GROWTH), *SCALES)


def _features(agent: QLearner, variables: PyTree, step: TimeStep) -> Any:
    return agent.network.apply(variables, agent.prepare(step.obs), method="features")


def _head(
    agent: QLearner, variables: PyTree, features: Array, noise: PyTree, scale: Array | float
) -> Array:
    flat = flatten_dict(variables, sep="/")
    flat |= {path: flat[path] + scale * x for path, x in noise.items()}
    outputs: Any = agent.network.apply(unflatten_dict(flat, sep="/"), features, method="outputs")
    return agent.expected(outputs)
