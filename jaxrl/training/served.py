"""A pool that only Python can step, as a traced environment on a CPU."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxrl.core import Array, PyTree
from jaxrl.envs.packet import Layout, Packet
from jaxrl.envs.pool import EnvStep, Pool, PoolWrapper, TracedEnv
from jaxrl.training.server import Server, call_python

STALL_SECONDS = 1.0  # after which a step is checked for waiting on XLA

# It is part of every `jit`'s cache key. So with a new value, any use of JAX begins by tracing.
_simulating = jax.make_user_context()


class SimulatorUsesJaxError(Exception):
    """The simulator needs XLA's threads, which the program that waits for it may be holding."""


class ServedPool(PoolWrapper):
    """A pool with a traced step. Programs that use it are called through `serving`."""

    def __init__(self, pool: Pool, server: Server) -> None:
        """The caller closes both of these too."""
        super().__init__(pool)
        self.seconds = 0.0  # in all its traced steps
        self._server, self._token, self._uses_jax = server, object(), False
        self._stepping = ExitStack()
        self._step: Callable[..., EnvStep] | None = None
        jax.monitoring.register_event_duration_secs_listener(self._listen)

    def reset(self) -> EnvStep:
        """Starts a new game everywhere."""
        with _simulating(self._token):
            first = self._pool.reset()
        if self._uses_jax:
            raise SimulatorUsesJaxError
        self._layout = Layout(first)
        self._example = self._layout.pack(first)
        return first

    def step(self, action: np.ndarray, envs: np.ndarray | None = None) -> EnvStep:
        """Steps the pool from Python."""
        return self._pool.step(action, envs)

    def traced(self) -> TracedEnv:
        """Returns the environments for a compiled program, which is traced after `reset`."""

        def ask(action: np.ndarray) -> Packet:
            return self._server.ask(partial(self._serve, action), STALL_SECONDS, self._is_stalled)

        def step(state: PyTree, action: Array) -> tuple[PyTree, EnvStep]:
            return state, self._layout.unpack(call_python(ask, self._example, action))

        return TracedEnv((), step)

    def serving(self, jitted: Any) -> Callable[..., Any]:
        """Makes a function that calls `jitted`, and steps the pool for it."""
        served = self._server.serving(jitted)

        def call(*arguments: PyTree) -> PyTree:
            try:
                return served(*arguments)
            finally:
                self.rest()

        return call

    def rest(self) -> None:
        """Gives the thread its own random generators and settings, until the next traced step."""
        self._step = None
        self._stepping.close()

    def close(self) -> None:
        """Stops watching for a use of JAX."""
        jax.monitoring.unregister_event_duration_listener(self._listen)

    def _serve(self, action: np.ndarray) -> Packet:
        began = time.perf_counter()
        if not self._step:
            self._stepping.enter_context(_simulating(self._token))
            self._step = self._stepping.enter_context(self._pool.stepping())
        step = self._step(action)
        if self._uses_jax:
            raise SimulatorUsesJaxError
        self.seconds += time.perf_counter() - began
        return self._layout.pack(step)

    def _listen(self, event: str, duration_secs: float, **details: str | int) -> None:
        if _simulating.value is self._token and event.startswith("/jax/core/compile/"):
            self._uses_jax = True
            if self._step:
                self._server.end_program()  # before the simulator's own program runs

    def _is_stalled(self) -> bool:
        """Finds what is not traced here: a program compiled ahead of time, or in another thread."""
        self._uses_jax |= not all(x.is_deleted() or x.is_ready() for x in jax.live_arrays())
        return self._uses_jax
