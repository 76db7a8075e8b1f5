"""Torsos: from a tree of float observations to one feature vector."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core import Array, PyTree
from jaxrl.errors import require, require_range
from jaxrl.networks.flax_layers import computing_in
from jaxrl.networks.layers import Convolution, Dense, hidden
from jaxrl.networks.user_modules import user_features
from jaxrl.ops.fusion import apart_from_products
from jaxrl.ops.layers import ACTIVATIONS
from jaxrl.ops.pooling import max_pool
from jaxrl.ops.sharding import spread
from jaxrl.spaces.shapes import as_image, is_planar
from jaxrl.user_code.names import name_of
from jaxrl.user_code.values import as_options

MAX_WIDTH = 16_384  # orthogonal weights for a wider layer take a CPU hours to draw
MEMORIES = "none", "lstm", "layer-norm-lstm", "gru"


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """The shape of the network."""

    torso: str = "mlp"
    """Before the dense layers: mlp, nature, nature-padded, impala, minatar or module:Name."""
    hidden_sizes: tuple[int, ...] = (64, 64)
    """Widths of the dense layers."""
    activation: Literal["tanh", "relu", "elu"] = "tanh"
    """Follows every layer of the torso."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """Of the factors in the products of the torso and the memory. Heads stay float32."""
    norm: Literal["none", "layer", "batch"] = "none"
    """Normalisation before every activation. Batch is for DQN only."""
    memory: str = "none"
    """A recurrent layer: none, lstm, layer-norm-lstm, gru or module:Cell."""
    memory_size: int = 64
    """Its width."""
    torso_option: tuple[str, ...] = ()
    """KEY=VALUE for the constructor of a torso that is named as module:Name."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "torso_option", as_options(self.torso_option, "torso_option"))
        for field, known in ("torso", ["mlp", *ENCODERS]), ("memory", MEMORIES):
            object.__setattr__(self, field, name := name_of(getattr(self, field)))
            require(
                name in known or ":" in str(name)[1:-1],
                f"{field} takes {', '.join(known)} or module:Name, not {name!r}.",
            )
        require(
            self.has_own_torso or not self.torso_option,
            f"torso-option is for a torso that is named as module:Name, not for {self.torso}.",
        )
        require_range(self, "memory_size", 1, MAX_WIDTH)
        require(
            all(1 <= size <= MAX_WIDTH for size in self.hidden_sizes),
            f"hidden-sizes must each be between 1 and {MAX_WIDTH}, not {self.hidden_sizes}.",
        )

    @property
    def has_own_torso(self) -> bool:
        """Whether the torso is a user's module."""
        return ":" in self.torso

    def split(self) -> tuple["NetworkConfig", "NetworkConfig"]:
        """Two torsos that make this one: the convolutions, and the dense layers."""
        return replace(self, hidden_sizes=()), replace(self, torso="mlp", torso_option=())

    def require_support(self, *, batch_norm: bool = False, memory: bool = False) -> None:
        """Refuses memory and batch normalisation, unless the agent says that it supports them."""
        require(
            memory or self.memory == "none",
            "This agent has no memory, as PPO, DQN, SAC and their kin do. Use "
            "--agent.network.memory none, and perhaps --transform.frame-stack.",
        )
        require(
            batch_norm or self.norm != "batch",
            "Only DQN takes --agent.network.norm batch, which XQC's dense layers have without it. "
            "Use --agent.network.norm layer.",
        )


def _activate(module: nn.Module, config: NetworkConfig, x: Array) -> Array:
    """Any normalisation, then the activation. Batch norm trains where its statistics may change."""
    if config.norm == "layer":
        x = nn.LayerNorm(dtype=x.dtype)(x)
    elif config.norm == "batch":
        x = nn.BatchNorm(not module.is_mutable_collection("batch_stats"), dtype=x.dtype)(x)
    return hidden(module, ACTIVATIONS[config.activation](x))


def _activated(module: nn.Module, config: NetworkConfig, layer: nn.Module, x: Array) -> Array:
    """A layer and what follows it. With no normalisation in between, it is one operation."""
    if config.norm == "none":
        return hidden(module, layer(x, config.activation))
    return _activate(module, config, layer(x))


class NatureCNN(nn.Module):
    """The convolutions of Mnih et al. 2015."""

    config: NetworkConfig
    planar: bool = False  # the observations have their channels first
    padded: bool = False  # as in Dopamine, where 84 x 84 pixels give 11 x 11 features, not 7 x 7

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Images [B, H, W, C] -> 64 feature maps."""
        require(
            self.padded or min(x.shape[1:3]) >= 36,
            f"The nature torso needs images of at least 36x36, not {x.shape[1]}x{x.shape[2]}. "
            "Use --agent.network.torso impala or mlp.",
        )
        convolution = partial(Convolution, padded=self.padded, dtype=self.config.dtype)
        first = convolution(32, 8, 4, planar=self.planar)
        for layer in first, convolution(64, 4, 2), convolution(64, 3, 1):
            x = _activated(self, self.config, layer, x)
        return x


class ImpalaResNet(nn.Module):
    """The deep convolutions of Espeholt et al. 2018, figure 3."""

    config: NetworkConfig
    planar: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Images [B, H, W, C] -> 32 feature maps, an eighth as wide."""
        activate = partial(_activate, self, self.config)
        for features in 16, 32, 32:
            # At the usual gain, the residual sums make the first values ten times too large.
            convolution = partial(
                Convolution, features, 3, padded=True, gain=1.0, dtype=self.config.dtype
            )
            x = max_pool(convolution()(x), size=3, stride=2)
            for _ in range(2):
                first, second = convolution(), convolution()
                x += second(_activated(self, self.config, first, activate(x)))
        return activate(x)


class MinAtarCNN(nn.Module):
    """The one convolution of Young and Tian 2019, for small grids."""

    config: NetworkConfig
    planar: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Grids [B, H, W, C] -> 16 feature maps."""
        return _activated(self, self.config, Convolution(16, 3, dtype=self.config.dtype), x)


ENCODERS: dict[str, Callable[..., nn.Module]] = {
    "nature": NatureCNN,
    "nature-padded": partial(NatureCNN, padded=True),
    "impala": ImpalaResNet,
    "minatar": MinAtarCNN,
}


class Torso(nn.Module):
    """Convolves each image, joins all entries in the order of their keys, then applies an MLP.

    A user's module takes the place of the first two.
    """

    config: NetworkConfig
    dense: Callable[..., nn.Module] = Dense

    @nn.compact
    def __call__(self, inputs: PyTree) -> Array:
        """A batch of observations -> features [B, F]."""
        config, inputs = self.config, spread(inputs)
        parts = jax.tree.leaves(inputs)
        if config.has_own_torso:
            with computing_in(config.dtype):
                parts = [hidden(self, user_features(config.torso, config.torso_option, inputs))]
        elif config.torso != "mlp":
            images = [as_image(part) for part in parts]
            require(
                any(image is not None for image in images),
                f"The {config.torso} torso needs images, but the observations have shape "
                f"{', '.join(str(part.shape[1:]) for part in parts)}. "
                "Use --agent.network.torso mlp, or an experiment for vector observations.",
            )
            encoder = partial(ENCODERS[config.torso], config)
            parts = [
                part if image is None else encoder(is_planar(part.shape[1:]))(image)
                for part, image in zip(parts, images, strict=True)
            ]
        x = jnp.concatenate([part.reshape(len(part), -1) for part in parts], axis=-1)
        if config.torso == "mlp" and any(part.ndim > 2 for part in parts):
            x = apart_from_products(x)
        for size in config.hidden_sizes:
            x = _activated(self, config, self.dense(size, dtype=config.dtype), x)
        return x.astype(jnp.float32)
