"""Checks that a compiled rollout receives the next step of the environments that it sent to.

A compiler may copy, drop or reorder calls with side effects, and EnvPool answers a `recv` that
nothing was sent for by leaving its results unwritten. So the calls are read in the compiled
program, and each step's numbers are checked as it arrives.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import PyTree
from jaxrl.errors import RunError

LOST = -1  # no step's number

_ADVICE = (
    f"This is a fault in how JAX {jax.__version__} compiles for this device, and nothing was "
    "learned from it. Use --no-compile-rollout, or another release of JAX."
)
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_CALL = re.compile(
    r'custom_call_target="(\w+)_(send|recv)"'
    r"|\b(body|calls|to_apply|\w+_computations?)=(%[\w.-]+|\{[^}]*\})"
)


class Link(NamedTuple):
    """The state that a compiled program carries for one EnvPool."""

    handle: Any  # each call passes it on, which is what orders the calls
    # [B]: the number of each environment's next step in its game, or LOST. It is XORed with the
    # pool's own number, since two pools' steps may be numbered alike.
    due: Any

    def received(self, pool: int, env_id: Any, number: Any, over: Any) -> "Link":
        """Returns the link after a `recv`. A row that is not the one due becomes LOST for good."""
        is_next = ((number ^ pool) == self.due) & (self.due != LOST)
        is_next &= env_id == jnp.arange(len(env_id))
        return self._replace(due=jnp.where(is_next, jnp.where(over, 0, number + 1) ^ pool, LOST))


def steps_due(env_state: PyTree) -> list[Any]:
    """The `due` of each link in a traced environment's state."""
    nodes = jax.tree.leaves(env_state, lambda node: isinstance(node, Link))
    return [node.due for node in nodes if isinstance(node, Link)]


def require_in_step(due: list[np.ndarray]) -> None:
    """Raises if a rollout lost step with a pool, by the `steps_due` after it."""
    if any(LOST in own.tolist() for own in due):
        raise RunError(
            "The compiled rollout is out of step with its environments: it received something "
            f"other than the next step of those that it sent to. {_ADVICE}"
        )


def pool_calls(program: str) -> list[tuple[str, str]]:
    """Lists the (pool, "send" or "recv") calls in compiled HLO, going through each loop twice."""
    found = _COMPUTATION.findall(program)
    bodies = {name: body for _, name, body in found}

    def calls_in(name: str) -> Iterator[tuple[str, str]]:
        for pool, call, relation, callees in _CALL.findall(bodies[name]):
            within = [x for callee in re.findall(r"%([\w.-]+)", callees) for x in calls_in(callee)]
            yield from [(pool, call)] if call else within * (2 if relation == "body" else 1)

    return [call for is_entry, name, _ in found if is_entry for call in calls_in(name)]


def require_paired(program: str) -> None:
    """Raises unless each `send` in compiled HLO has one `recv`, before that pool's next `send`."""
    if not (calls := pool_calls(program)):
        raise RunError(f"The compiled rollout has no call of its environments. {_ADVICE}")
    for pool in dict(calls):
        own = [call for name, call in calls if name == pool]
        if own != ["send", "recv"] * (len(own) // 2):
            raise RunError(
                "The compiled rollout would be out of step with its environments: it calls "
                f"{', '.join(own[:6])}, where send and recv must take turns. {_ADVICE}"
            )
