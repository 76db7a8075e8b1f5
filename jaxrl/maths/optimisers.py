"""Optax's optimisers as agents use them: chosen by name, behind clipping, at a changing rate."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl.core import Array, Metrics, PyTree
from jaxrl.errors import require, require_range
from jaxrl.ops.fusion import computed_once
from jaxrl.ops.packing import pack_if_small, unpack
from jaxrl.user_code.names import name_of, resolve

BUILT_IN = "adam", "adamw", "rmsprop", "muon", "sgd"
ADAMW_DECAY = 1e-4  # Optax's default
_FUNCTION = "a function from a learning rate to an Optax optimiser, such as optax.radam"


@dataclass(frozen=True, kw_only=True)
class OptimiserConfig:
    """The settings of every agent that follows a gradient."""

    optimiser: str = "adam"
    """adam, adamw, rmsprop, muon, sgd, or a module:function of the rate, such as optax:radam."""
    weight_decay: float | None = None
    """Decoupled, as in AdamW. None is the optimiser's own: 1e-4 for adamw, and else mostly 0."""

    def __init_subclass__(cls) -> None:
        require(
            not isinstance(vars(cls).get("optimiser"), property),
            f"{cls.__name__}.optimiser is a setting, and not a property. Give it {_FUNCTION}.",
        )

    def __post_init__(self) -> None:
        name, short = name_of(self.optimiser), getattr(self.optimiser, "__name__", "")
        if getattr(optax, short, None) is self.optimiser:  # its own module is private
            name = f"optax:{short}"
        object.__setattr__(self, "optimiser", name)
        require(
            isinstance(name, str) and (name in BUILT_IN or ":" in name[1:-1]),
            f"optimiser takes {', '.join(BUILT_IN)} or {_FUNCTION} (as a flag, optax:radam), not "
            f"{name if isinstance(name, str) else type(name).__name__}.",
        )
        require_range(self, "weight_decay", 0)


@dataclass(frozen=True)
class Optimiser:
    """The optimiser that a config names. It is made anew for each rate, and keeps one state."""

    config: OptimiserConfig
    max_gradient_norm: float | None = None
    epsilon: float = 1e-8  # of adam, adamw and rmsprop
    rmsprop: Callable[..., optax.GradientTransformation] = optax.scale_by_rms

    def init(self, params: PyTree) -> optax.OptState:
        """Returns the state before the first step."""
        return self.at(1.0).init(params)

    def step(
        self, params: PyTree, gradient: PyTree, state: optax.OptState, rate: Array | float
    ) -> tuple[PyTree, optax.OptState]:
        """Takes one step down `gradient`, and returns the new parameters and state."""
        if optax.tree.get_all_with_path(state, "learning_rate"):  # inject_hyperparams reads it here
            state = optax.tree.set(state, learning_rate=jnp.float32(rate))
        updates, state = self.at(rate).update(computed_once(gradient), state, params)
        return optax.apply_updates(params, updates), state

    def at(self, rate: Array | float) -> optax.GradientTransformation:
        """The ordinary Optax optimiser for this learning rate, after any clipping."""
        name, decay, norm = self.config.optimiser, self.config.weight_decay, self.max_gradient_norm
        clip = optax.identity() if norm is None else optax.clip_by_global_norm(norm)
        if name not in ("adam", "adamw", "rmsprop"):
            return optax.chain(clip, _made(name, rate, decay))
        # These treat all elements alike, so a small network's can be one vector.
        scale = (self.rmsprop if name == "rmsprop" else optax.scale_by_adam)(eps=self.epsilon)
        decay = ADAMW_DECAY if decay is None and name == "adamw" else decay
        return optax.chain(
            optax.chain(optax.stateless(lambda x, _: pack_if_small(x)), clip),
            scale._replace(init=lambda params: scale.init(pack_if_small(params))),
            optax.stateless(lambda x, _: unpack(x)),
            optax.identity() if decay is None else optax.add_decayed_weights(decay),
            optax.scale_by_learning_rate(rate),
        )


def gradient_norm(gradient: PyTree) -> Metrics:
    """The metric of a gradient's global norm, before any clipping."""
    # In the optimiser's own form, so that XLA computes it once for both.
    return {"gradient_norm": optax.tree.norm(pack_if_small(computed_once(gradient)))}


def _made(name: str, rate: Any, decay: float | None) -> optax.GradientTransformation:
    muon = partial(optax.contrib.muon, muon_weight_dimension_numbers=_matrices)
    make = {"muon": muon, "sgd": optax.sgd}.get(name) or _checked(resolve(name, "optimiser"), name)
    if decay is None:
        return make(rate)
    if "weight_decay" in inspect.signature(make).parameters:
        return make(rate, weight_decay=decay)
    return optax.chain(make(rate), optax.add_decayed_weights(-rate * decay))


def _matrices(params: PyTree) -> PyTree:
    """Tells Muon each kernel's inputs and outputs. By itself it goes by the number of axes."""

    def axes(path: Any, x: Array) -> Any:
        if not jax.tree_util.keystr(path, simple=True).endswith(("kernel", "recurrent")):
            return None
        inputs = (0, 1, 2) if x.ndim == 4 else x.ndim - 2  # of three axes, the first is the critics
        return optax.contrib.MuonDimensionNumbers(inputs, x.ndim - 1) if x.ndim > 1 else None

    return jax.tree.map_with_path(axes, params)


@cache
def _checked(make: Any, name: str) -> Any:
    """Refuses a function that gives no optimiser, or one that climbs."""
    change = 0.0
    with jax.ensure_compile_time_eval():
        made: Any = make(0.1) if callable(make) else None
        ones = jnp.ones((2, 2))
        require(isinstance(made, optax.GradientTransformation), f"{name} is not {_FUNCTION}.")
        with suppress(Exception):  # it may be made for the agent's own parameters
            change = float(made.update(ones, made.init(ones), ones)[0].sum())
    require(not change > 0, f"{name} climbs the loss. End it with optax.scale_by_learning_rate.")
    return make
