"""Recurrent layers whose state is reset when an episode starts."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxrl.core import Array, PyTree
from jaxrl.networks.flax_layers import computing_in
from jaxrl.networks.layers import Dense
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.networks.user_modules import refusing_modes, user_cell
from jaxrl.ops import layers, linalg


class Cell(NamedTuple):
    """The state of an LSTM: the cell state c and the hidden state h."""

    state: Array  # c
    output: Array  # h


def _standardise(x: Array) -> Array:
    return jax.nn.standardize(x, epsilon=1e-5)


class LSTM(nn.Module):
    """An LSTM layer (Hochreiter and Schmidhuber 1997) that resets at the start of each episode.

    With `layer_norm`, it follows eq. 20 to 22 of Ba et al. 2016.
    """

    size: int
    layer_norm: bool
    dtype: Any = jnp.float32  # of its products. Its state stays float32

    @nn.nowrap
    def blank(self, count: int) -> Cell:
        """The state at the start of an episode, for `count` sequences."""
        zeros = jnp.zeros((count, self.size))
        return Cell(zeros, zeros)

    @nn.compact
    def __call__(self, x: Array, first: Array, cell: Cell) -> tuple[Array, Cell]:
        """Unrolls over `x` [B, T, features], and returns the outputs and the final state.

        The state is zeroed before each step where `first` [B, T] holds.
        """
        width, ones, zeros = 4 * self.size, nn.initializers.ones, nn.initializers.zeros
        kernel = self.param("recurrent", linalg.orthogonal, (self.size, width))
        # What does not depend on the past is one large product, outside the loop.
        drive = Dense(width, 1.0, self.dtype, name="input")(jax.lax.collapse(x, 0, 2))
        drive = drive.astype(jnp.float32)
        if self.layer_norm:
            drive = nn.LayerNorm(epsilon=1e-5, name="input_norm")(drive)
            # A small gain keeps the gradient through many steps from exploding.
            gain = self.param("recurrent_gain", nn.initializers.constant(0.1), (1, width))
            state_gain = self.param("state_gain", ones, (1, self.size))
            state_bias = self.param("state_bias", zeros, (1, self.size))

        def step(cell: Cell, row: tuple[Array, Array]) -> tuple[Cell, Array]:
            drive, first = row
            state, output = (jnp.where(first[:, None], 0.0, part) for part in cell)
            echo = layers.dense(output, kernel, jnp.zeros(width), dtype=self.dtype)
            echo = echo.astype(jnp.float32)
            echo = gain * _standardise(echo) if self.layer_norm else echo
            write, keep, new, show = jnp.split(drive + echo, 4, axis=-1)
            state = nn.sigmoid(keep + 1) * state + nn.sigmoid(write) * nn.tanh(new)
            shown = state_gain * _standardise(state) + state_bias if self.layer_norm else state
            output = nn.sigmoid(show) * nn.tanh(shown)
            return Cell(state, output), output

        rows = drive.reshape(*first.shape, width).swapaxes(0, 1), first.T
        cell, outputs = jax.lax.scan(step, cell, rows)
        return outputs.swapaxes(0, 1), cell


class Unrolled(nn.Module):
    """Any Flax cell as a layer like `LSTM`. `inputs` is the width that its first state is told."""

    cell: str  # module:Name
    size: int
    inputs: int
    dtype: Any = jnp.float32

    @nn.nowrap
    def blank(self, count: int) -> PyTree:
        """The state at the start of an episode, for `count` sequences."""
        cell = user_cell(self.cell, self.size, parent=None)
        return cell.initialize_carry(jax.random.key(0), (count, self.inputs))

    @nn.compact
    def __call__(self, x: Array, first: Array, state: PyTree) -> tuple[Array, PyTree]:
        """Unrolls over `x` [B, T, features], and returns the outputs and the final state."""
        # One for all, since a cell's first state may be random, and must not depend on the batch.
        blank = jax.tree.map(lambda part: part[0], self.blank(1))
        restart = jax.vmap(optax.tree.where, (0, None, 0))

        def step(cell: nn.RNNCellBase, state: PyTree, x: Array, first: Array) -> PyTree:
            return cell(restart(first, blank, state), x)

        unroll = nn.scan(
            step, variable_broadcast="params", split_rngs={"params": False}, in_axes=1, out_axes=1
        )
        with refusing_modes(f"memory {self.cell}"), computing_in(self.dtype):
            state, outputs = unroll(user_cell(self.cell, self.size, name="cell"), state, x, first)
        return outputs, state


def recurrent_layer(config: NetworkConfig, **settings: Any) -> LSTM | Unrolled:
    """The layer that `config.memory` names. `settings` are those of any Flax module."""
    if config.memory in ("lstm", "layer-norm-lstm"):
        return LSTM(config.memory_size, config.memory != "lstm", config.dtype, **settings)
    cell = "flax.linen:GRUCell" if config.memory == "gru" else config.memory
    return Unrolled(
        cell, config.memory_size, (1, *config.hidden_sizes)[-1], config.dtype, **settings
    )
