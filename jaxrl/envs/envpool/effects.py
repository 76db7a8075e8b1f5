"""Hides the side effects of EnvPool's compiled calls from JAX, though not from XLA.

JAX dispatches a program with effects from Python, which takes longer than a short rollout. It
needs no effect to keep these calls, since each passes on the handle that the rollout returns.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from jaxrl.core import PyTree

_call_p = Primitive("envpool_call")
_call_p.multiple_results = True


def without_effects(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """The function for use under `jax.jit`, with 64-bit types allowed within it."""

    def call(*arguments: PyTree) -> PyTree:
        with jax.enable_x64(True):
            jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = _call_p.bind(*jax.tree.leaves(arguments), jaxpr=jaxpr)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def _lower(context: Any, *arrays: Any, jaxpr: ClosedJaxpr) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(jaxpr_as_fun(jaxpr))(context, *arrays)


_call_p.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_call_p, _lower)
