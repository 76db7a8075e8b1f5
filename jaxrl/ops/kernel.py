"""The calls of kernel.cc as JAX primitives, which can be mapped and differentiated to any order.

Each works on G independent layers at once: x is [G, B, H, W, C], the kernel [G, K, K, C, F] and y
[G, B, H', W', F]. All three are bilinear, and the derivatives of each are the other two.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxrl.core import Array

# In the order of kernel.cc's enum: each activation's slope, given its output.
SLOPES: dict[str | None, Callable[[Array, Array], Array]] = {
    None: lambda y, change: change,
    "relu": lambda y, change: jnp.where(y > 0, change, 0),
    "elu": lambda y, change: change * jnp.minimum(y + 1, 1),
    "tanh": lambda y, change: change * ((1 - y) * (1 + y)),
}


class Geometry(NamedTuple):
    """The shape of one layer."""

    image: tuple[int, ...]  # H, W, C
    kernel: tuple[int, ...]  # K, K, C, F
    stride: int
    planar: bool  # x is cheaper to read as [C, H, W]
    pairs: bool  # the factors of each product are rounded to bfloat16

    @property
    def output(self) -> tuple[int, ...]:
        """The output's height, width and features."""
        sides = ((side - self.kernel[0]) // self.stride + 1 for side in self.image[:2])
        return *sides, self.kernel[3]


def layer(
    x: Array,
    kernel: Array,
    bias: Array,
    *packed: Array,
    stride: int,
    activation: str | None,
    planar: bool = False,
    pairs: bool = False,
) -> Array:
    """activation(x convolved with the kernel + bias), for one layer: without the axis G.

    After the bias may come what `pack` made of the kernel, unless x is planar.
    """
    # The C++ side trusts these.
    chex.assert_shape(kernel, (len(kernel), len(kernel), x.shape[3], *bias.shape))
    chex.assert_scalar_in(len(kernel), 1, min(x.shape[1:3]))
    geometry = Geometry(x.shape[1:], kernel.shape, stride, planar, pairs)
    arrays = (array[None] for array in (x, kernel, bias, *packed))
    return _forward_p.bind(*arrays, at=geometry, activation=activation)[0]


def pack(kernel: Array, pairs: bool) -> Array:
    """A kernel [K, K, C, F] in the form that `layer` otherwise makes of it at each call."""
    words, columns = -(-math.prod(kernel.shape[:3]) // (1 + pairs)), -(-kernel.shape[3] // 64) * 64
    shape = jax.ShapeDtypeStruct((1, 1, 1, words, columns), jnp.float32)
    call = jax.ffi.ffi_call("jaxrl_pack", shape, vmap_method="sequential")
    return call(kernel[None], pairs=pairs)[0]


def _call(
    name: str, shape: Sequence[int], *arrays: Array, at: Geometry, **attributes: Any
) -> Array:
    if not all(x.size for x in arrays):  # as under `vmap` over nothing. The kernel divides by sizes
        return jnp.zeros(shape, jnp.float32)
    call = jax.ffi.ffi_call(f"jaxrl_{name}", jax.ShapeDtypeStruct(shape, jnp.float32))
    return call(*arrays, stride=np.int64(at.stride), pairs=at.pairs, **attributes)


def _as_stored(x: Array, at: Geometry) -> Array:
    """XLA cancels this against the transposition that put the channels last."""
    return jnp.moveaxis(x, -1, 2) if at.planar else x


def _forward(x: Array, *weights: Array, at: Geometry, activation: str | None) -> Array:
    shape, code = (*x.shape[:2], *at.output), np.int64(list(SLOPES).index(activation))
    arrays = _as_stored(x, at), *weights
    return _call("forward", shape, *arrays, at=at, planar=at.planar, activation=code)


def _input_gradient(dy: Array, kernel: Array, at: Geometry) -> Array:
    return _call("input_gradient", (*dy.shape[:2], *at.image), dy, kernel, at=at)


def _kernel_gradient(x: Array, dy: Array, at: Geometry) -> Array:
    shape = len(x), *at.kernel
    return _call("kernel_gradient", shape, _as_stored(x, at), dy, at=at, planar=at.planar)


def _primitive(call: Callable[..., Array], shape: Callable[..., Any], by_row: bool) -> Primitive:
    """`shape(first argument's shape, geometry)` is the result's. `by_row`: it keeps the axis B."""
    primitive = Primitive(f"jaxrl{call.__name__}")

    def result(first: Any, *_: Any, at: Geometry, **__: Any) -> Any:
        return jax.core.ShapedArray(shape(first.shape, at), jnp.float32)

    def mapped(arrays: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
        size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
        first, *rest = arrays
        place = int(by_row and all(axis is None for axis in axes[1:]))

        def merged(x: Array, axis: int | None) -> Array:
            x = jnp.moveaxis(batching.bdim_at_front(x, axis, size), 0, place)
            return jax.lax.collapse(x, place, place + 2)

        # Under shared weights the mapped axis is more rows. Otherwise it is more layers.
        found = primitive.bind(
            merged(first, axes[0]), *(rest if place else map(merged, rest, axes[1:])), **params
        )
        sizes = size, batching.bdim_at_front(first, axes[0], size).shape[1 + place]
        return found.reshape(*found.shape[:place], *sizes, *found.shape[place + 1 :]), place

    primitive.def_impl(call)
    primitive.def_abstract_eval(result)
    mlir.register_lowering(primitive, mlir.lower_fun(call, multiple_results=False), platform="cpu")
    batching.primitive_batchers[primitive] = mapped
    return primitive


_forward_p = _primitive(_forward, lambda x, at: (*x[:2], *at.output), by_row=True)
_dx_p = _primitive(_input_gradient, lambda dy, at: (*dy[:2], *at.image), by_row=True)
_dw_p = _primitive(_kernel_gradient, lambda x, at: (x[0], *at.kernel), by_row=False)


def _linear(x: Array, kernel: Array, at: Geometry) -> Array:
    no_bias = np.zeros((len(kernel), at.kernel[3]), np.float32)
    return _forward_p.bind(x, kernel, no_bias, at=at, activation=None)


def _forward_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], at: Geometry, activation: str | None
) -> tuple[Array, Array]:
    (x, kernel, *_), y = primals, _forward_p.bind(*primals, at=at, activation=activation)
    terms: Sequence[Callable[[Array], Array]] = (
        lambda dx: _linear(dx, kernel, at),
        lambda dw: _linear(x, dw, at),
        lambda db: jnp.broadcast_to(db[:, None, None, None], y.shape),
    )
    first, *others = (
        term(tangent)
        for term, tangent in zip(terms, tangents[:3], strict=True)
        if not isinstance(tangent, ad.Zero)
    )
    return y, SLOPES[activation](y, sum(others, first))


def _forward_transpose(dy: Any, x: Any, kernel: Any, _: Any, at: Geometry, **__: Any) -> Any:
    """Only `_linear` is ever transposed."""
    dy = ad.instantiate_zeros(dy)
    if ad.is_undefined_primal(x):
        return _dx_p.bind(dy, kernel, at=at), None, None
    return None, _dw_p.bind(x, dy, at=at), None


ad.primitive_jvps[_forward_p] = _forward_jvp
ad.primitive_transposes[_forward_p] = _forward_transpose
ad.defbilinear(
    _dx_p,
    lambda change, _, kernel, at: _linear(change, kernel, at),
    lambda change, dy, _, at: _dw_p.bind(change, dy, at=at),
)
ad.defbilinear(
    _dw_p,
    lambda change, _, dy, at: _dx_p.bind(dy, change, at=at),
    lambda change, x, _, at: _linear(x, change, at),
)
