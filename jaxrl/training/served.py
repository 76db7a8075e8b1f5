"""Lets a compiled program on a CPU step a pool that only Python can step.

XLA makes the program's `buffer_callback` from any of its threads, but a simulator may need the
thread that made it. So the program runs in a thread of its own, and the callback only asks for each
step. The caller's thread serves those requests, with its own signals, tracebacks and settings.
"""

import ctypes
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from jaxrl.core import Array, PyTree
from jaxrl.envs.packet import Layout, Packet
from jaxrl.envs.pool import EnvStep, Pool, PoolWrapper, TracedEnv
from jaxrl.parallel.affinity import SharedCore
from jaxrl.parallel.runtime import compile_with_callbacks
from jaxrl.parallel.worker import Worker

QUICK_SECONDS = 1e-3  # beside a longer step, waking another core costs little
STALL_SECONDS = 1.0  # after which a step is checked for waiting on XLA

_STEP, _END = b"s", b"e"

# It is part of every `jit`'s cache key. So within it, any use of JAX begins by tracing.
_simulating = jax.make_user_context()
_calling = threading.local()


class SimulatorUsesJaxError(Exception):
    """The simulator needs XLA's threads, which the program that waits for it may be holding."""


class ServedPool(PoolWrapper):
    """A pool with a traced step. Programs that use it are called through `serving`."""

    def __init__(self, pool: Pool, device: Any) -> None:
        """The caller closes both this and `pool`."""
        super().__init__(pool)
        self.seconds = 0.0  # that the latest call spent in the pool's steps
        self._is_quick = False  # never in the first call, in which simulators start their threads
        self._uses_jax, self._resources = False, ExitStack()
        self._requests, self._answers = _Pipe(self._resources), _Pipe(self._resources)
        self._action, self._packet = np.zeros(0), list[Any]()
        self._runner = Worker("program", device)
        self._resources.callback(self._runner.close)
        self._core = SharedCore(
            threading.get_native_id(), self._runner.submit(threading.get_native_id).result()
        )

    def reset(self) -> EnvStep:
        """Starts a new game everywhere."""
        with self._watched(lambda: None):
            first = self._pool.reset()
        self._layout = Layout(first)
        self._packet = self._layout.pack(first)
        return first

    def step(self, action: np.ndarray, envs: np.ndarray | None = None) -> EnvStep:
        """Steps the pool from Python."""
        return self._pool.step(action, envs)

    def traced(self) -> TracedEnv:
        """Returns the environments for a compiled program, which is traced after `reset`."""

        def step(state: PyTree, action: Array) -> tuple[PyTree, EnvStep]:
            ask = buffer_callback(self._ask, self._packet, has_side_effect=True)
            return state, self._layout.unpack(ask(action))

        return TracedEnv((), step)

    def serving(self, jitted: Any) -> Callable[..., Any]:
        """Makes a function that calls `jitted`, and steps the pool for it."""
        compiled = None

        def call(*arguments: PyTree) -> PyTree:
            nonlocal compiled
            if not compiled:  # in this thread, which has the settings to trace with
                compiled = compile_with_callbacks(jitted.lower(*arguments))
            return self._run(compiled, arguments)

        return call

    def close(self) -> None:
        """Ends the program's thread."""
        self._resources.close()

    def _run(self, compiled: Callable[..., PyTree], arguments: tuple[PyTree, ...]) -> PyTree:
        def program() -> PyTree:
            try:
                return jax.block_until_ready(compiled(*arguments))
            finally:
                self._requests.send(_END)

        def end_program() -> None:
            self._answers.send(_END)
            wait([running])

        running = self._runner.submit(program)
        try:
            with self._watched(end_program):
                self._serve()
        except BaseException:
            end_program()
            raise
        return running.result()

    def _serve(self) -> None:
        receive, send, pack = self._requests.receive, self._answers.send, self._layout.pack
        request, self.seconds, steps = receive(), 0.0, 0
        with self._core.held(self._is_quick), self._pool.stepping() as step:
            while request == _STEP and not self._uses_jax:
                began = time.perf_counter()
                self._packet = pack(step(self._action))
                self.seconds += time.perf_counter() - began
                send(_STEP)
                request, steps = receive(), steps + 1
        self._is_quick = self.seconds < QUICK_SECONDS * steps

    def _ask(self, _: object, results: Packet, action: Any) -> None:
        """The callback. An error that it raises ends the program."""
        if not vars(_calling):
            # Python would otherwise build and free its record of XLA's thread in every step.
            _calling.state = ctypes.pythonapi.PyGILState_Ensure()
        self._action = np.asarray(action).copy()  # the step may outlast the program
        self._requests.send(_STEP)
        while not self._answers.is_ready(STALL_SECONDS):
            # A program that was compiled ahead of time, or in another thread, is not traced.
            if not all(x.is_deleted() or x.is_ready() for x in jax.live_arrays()):
                self._uses_jax = True
                raise SimulatorUsesJaxError
        if self._answers.receive() == _END:
            raise InterruptedError
        for result, value in zip(results, self._packet, strict=True):
            np.asarray(result)[...] = value

    @contextmanager
    def _watched(self, before_jax_runs: Callable[[], None]) -> Iterator[None]:
        """Raises `SimulatorUsesJaxError` after a block in which this thread used JAX."""

        def listen(event: str, *_: object, **__: object) -> None:
            if _simulating.value is token and event.startswith("/jax/core/compile/"):
                self._uses_jax = True
                before_jax_runs()

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            with _simulating(token := object()):
                yield
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
        if self._uses_jax:
            raise SimulatorUsesJaxError


class _Pipe:
    """Wakes another thread. Unlike a lock, it lets go of the GIL before that thread needs it."""

    def __init__(self, stack: ExitStack) -> None:
        self._reader, self._writer = ends = os.pipe()
        for end in ends:
            stack.callback(os.close, end)
        self._poll = select.poll()
        self._poll.register(self._reader, select.POLLIN)

    def send(self, message: bytes) -> None:
        os.write(self._writer, message)

    def receive(self) -> bytes:
        return os.read(self._reader, 1)

    def is_ready(self, seconds: float) -> bool:
        return bool(self._poll.poll(1000 * seconds))
