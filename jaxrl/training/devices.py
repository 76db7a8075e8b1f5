"""The device that a run uses, and the compilation cache."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, TypeAlias

import jax

from jaxrl.errors import InputError
from jaxrl.hosts import ALONE, Hosts
from jaxrl.machine import available_cpus, cache_folder
from jaxrl.ops import switch
from jaxrl.training.display import say

DeviceName: TypeAlias = Literal["auto", "cpu", "gpu", "tpu"]

_XLA_THREADS = "PJRT_NPROC"
_CPU_DEVICES = "jax_num_cpu_devices"
_CACHE_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"

_one_at_a_time = threading.RLock()
_split_here = False  # a later run in this process must not take that for the user's wish


def find_device(name: DeviceName, cpu_threads: int | None = None) -> Any:
    """XLA reads its number of threads once, when a process first uses JAX."""
    sets_threads = _XLA_THREADS not in os.environ
    if sets_threads:
        os.environ[_XLA_THREADS] = str(cpu_threads or available_cpus())
    try:
        return jax.local_devices(backend=None if name == "auto" else name)[0]
    except (RuntimeError, AssertionError) as error:  # the latter if JAX_PLATFORMS names none here
        wanted = jax.config.values["jax_platforms"] if name == "auto" else name
        raise InputError(
            f"JAX finds no {wanted} device here. Install the cuda or the tpu extra (in the "
            'checkout: pip install ".[cuda]"), or use --device cpu and leave JAX_PLATFORMS unset.'
        ) from error
    finally:
        if sets_threads:
            del os.environ[_XLA_THREADS]  # child processes make their own choice


def split_cpu(most: int, cpu_threads: int | None) -> int | None:
    """How many CPU devices to learn on: a power of two, or None where the user has split the CPU.

    A convolution gains little from XLA's threads, and more from a share of the batch for each.
    The CPU can be split only before a process first uses JAX.
    """
    global _split_here
    flagged = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not _split_here and (flagged or jax.config.values[_CPU_DEVICES] > 0):
        return None
    wanted = 2 ** int(math.log2(min(most, cpu_threads or available_cpus())))
    if wanted > 1:
        with suppress(RuntimeError):
            jax.config.update(_CPU_DEVICES, wanted)
            _split_here = True
    return min(wanted, max(jax.config.values[_CPU_DEVICES], 1))


def describe_device(device: Any) -> str:
    kind, platform = str(device.device_kind), str(device.platform)
    return platform if kind == platform else f"{platform} ({kind})"


@contextmanager
def arithmetic(device: Any, cpu_kernel: bool, hosts: Hosts = ALONE) -> Iterator[None]:
    """Sets whether a CPU uses the kernel within it, and says why if it does not."""
    reason = None
    if device.platform == "cpu":
        reason = switch.kernel_obstacle() if cpu_kernel else "of --no-cpu-kernel"
        if hosts.highest(bool(reason))[0]:  # all must trace the same program
            reason = reason or "another host does without it"
            say(f"Layers run on XLA and not on the CPU kernel, because {reason}.")
    with switch.without_kernel(reason):
        yield


def use_compilation_cache() -> None:
    """Keep compiled programs between runs, where JAX_COMPILATION_CACHE_DIR says if it is set."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder()))
    jax.config.update(_CACHE_THRESHOLD, 0.1)


@contextmanager
def uncached() -> Iterator[None]:
    """For a program that holds a pool's address, which no other process can use."""
    with _one_at_a_time, jax_option(_CACHE_THRESHOLD, math.inf):  # the option is every thread's
        yield


@contextmanager
def jax_option(name: str, value: object) -> Iterator[None]:
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)
