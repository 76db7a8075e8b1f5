"""Runs a function in 64-bit mode within a program that is not in it.

`jax.enable_x64` covers only the tracing, and JAX would batch and lower the result without it.
The call declares no effects to JAX, whatever the function has. EnvPool's rollouts rely on that.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir


def in_64_bits(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, whose arguments and results must have at most 32 bits an element."""

    def call(*arguments: Any) -> Any:
        arguments = jax.tree.map(jax.numpy.asarray, arguments)
        with jax.enable_x64(True):
            program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = _wide.bind(*jax.tree.leaves(arguments), program=program)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def _evaluate(*arguments: Any, program: ClosedJaxpr) -> Any:
    with jax.enable_x64(True):
        return jaxpr_as_fun(program)(*arguments)


def _batch(arguments: Sequence[Any], axes: Sequence[Any], *, program: ClosedJaxpr) -> Any:
    results = in_64_bits(jax.vmap(jaxpr_as_fun(program), tuple(axes)))(*arguments)
    return results, [0] * len(results)


def _lower(context: Any, *arguments: Any, program: ClosedJaxpr) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(partial(_evaluate, program=program))(context, *arguments)


_wide = Primitive("in_64_bits")
_wide.multiple_results = True
_wide.def_impl(_evaluate)
_wide.def_abstract_eval(lambda *_, program: program.out_avals)
batching.primitive_batchers[_wide] = _batch
mlir.register_lowering(_wide, _lower)
