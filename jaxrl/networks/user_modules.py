"""A user's Flax modules, as a torso or as a recurrent cell, held to what those must be."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import flax.linen as nn
import jax
from flax.errors import InvalidRngError

from jaxrl.core import Array, PyTree
from jaxrl.errors import InputError, require
from jaxrl.user_code.names import resolve
from jaxrl.user_code.values import read_options

_KEEPS = "The {} keeps {}, and only its params are stored. For nn.BatchNorm, use nn.LayerNorm."


def user_features(name: str, options: Sequence[str], inputs: PyTree) -> Array:
    """Applies the torso of this name, from within a compact method: observations -> [B, F]."""
    module = _made(name, "torso", nn.Module, **read_options(options), name="own")
    with refusing_modes(f"torso {name}"):
        features, count = module(inputs), len(jax.tree.leaves(inputs)[0])
    shape = jax.tree.map(lambda x: getattr(x, "shape", x), features)
    require(
        getattr(features, "ndim", 0) == 2 and shape[0] == count,
        f"The torso {name} must give one array [batch, features]. For a batch of {count} it gave "
        f"{shape}.",
    )
    if module.is_initializing():
        kept = sorted(module.variables.keys() - {"params"})
        require(not kept, _KEEPS.format(f"torso {name}", " and ".join(kept)))
    return features


@contextmanager
def refusing_modes(subject: str) -> Iterator[None]:
    """Refuses a layer that computes otherwise in training, as agents have one mode only."""
    try:
        yield
    except (InvalidRngError, ValueError) as error:
        if '"deterministic"' in str(error) or isinstance(error, InvalidRngError):
            raise InputError(
                f"The {subject} draws random numbers, as nn.Dropout does, and it is given no key. "
                "Remove that layer, or add the noise in a fork of the agent."
            ) from error
        require('"use_running_average"' not in str(error), _KEEPS.format(subject, "batch_stats"))
        raise


def user_cell(name: str, size: int, /, **settings: Any) -> nn.RNNCellBase:
    """Builds the cell of this name, with `size` as its one argument."""
    return _made(name, "memory", nn.RNNCellBase, size, **settings)


def _made(path: str, what: str, kind: type, /, *arguments: Any, **options: Any) -> Any:
    maker = resolve(path, what)
    require(
        isinstance(maker, type) and issubclass(maker, kind),
        f"The {what} {path} must be a subclass of flax.linen.{kind.__name__}, not {maker!r}.",
    )
    try:
        return maker(*arguments, **options)
    except TypeError as error:
        given = "--agent.network.memory-size" if arguments else "--agent.network.torso-option"
        raise InputError(f"Cannot build the {what} {path} from {given}: {error}.") from error
