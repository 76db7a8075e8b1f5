"""The one module that changes JAX's process-wide state: devices, threads, caches and debugging."""

import math
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax._src import compilation_cache, compiler
from jax.extend.backend import backends

from jaxrl.config import DeviceName, HostsConfig
from jaxrl.errors import InputError, RunError, require
from jaxrl.ops import switch
from jaxrl.process.console import say
from jaxrl.process.machine import available_cpus, cache_folder

JOIN_SECONDS = 300
HEARTBEAT_SECONDS = 60  # a host that is silent for this long ends all the others

_XLA_THREADS = "PJRT_NPROC"
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_CPU_DEVICES = "jax_num_cpu_devices"
_CACHE_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"
_XLA_CACHES = "jax_persistent_cache_enable_xla_caches"
_NO_SUCH_BACKEND = re.compile("Unknown backend|known backends|libtpu.so: cannot open")
_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|[Oo]ut of memory")

_read_program = compilation_cache.get_executable_and_time
_one_at_a_time = threading.RLock()
_split_here = False  # a later run in this process must not take that for the user's wish


def find_device(name: DeviceName, cpu_threads: int | None = None, shares_gpu: bool = False) -> Any:
    """The first device of this kind. The other arguments count only at the first use of JAX.

    If it `shares_gpu`, the process takes memory as it needs it, and not three quarters at once.
    """
    if name != "cpu" and _may_open_gpu():  # the same variable limits a GPU's compiler
        cpu_threads = None
    defaults = {_XLA_THREADS: str(cpu_threads or available_cpus())}
    defaults |= {_PREALLOCATE: "false"} if shares_gpu else {}
    added = {key: value for key, value in defaults.items() if key not in os.environ}
    os.environ.update(added)
    named = jax.config.values["jax_platforms"]
    lacks_cpu = named and "cpu" not in named.split(",")
    missing = (
        f"JAX finds no {named if name == 'auto' else name} device here. Install the cuda or the "
        'tpu extra (in the checkout: pip install ".[cuda]"), or use --device cpu and leave '
        "JAX_PLATFORMS unset."
    )
    try:
        # Exports and the scoring of JAX environments need the CPU. Listed last, it is no default.
        with jax_option("jax_platforms", f"{named},cpu" if lacks_cpu else named):
            device = jax.local_devices(backend=None if name == "auto" else name)[0]
    except RuntimeError as error:
        busy = (
            "JAX cannot open a device. If another process holds it or its memory, end that "
            f"process, or use --device cpu. JAX says: {error}"
        )
        raise InputError(missing if _NO_SUCH_BACKEND.search(str(error)) else busy) from error
    finally:
        for key in added:  # child processes make their own choice
            del os.environ[key]
    require(not (lacks_cpu and name == "auto" and [*backends()] == ["cpu"]), missing)
    return device


def _may_open_gpu() -> bool:
    return jax.config.values["jax_platforms"] != "cpu" and bool(entry_points(group="jax_plugins"))


def ask_for_repeatable_gpu() -> None:
    """Has XLA compile for a GPU without atomic sums, and without choosing kernels by the clock."""
    flags = os.environ.get("XLA_FLAGS", "")
    if switch.REPEATABLE_FLAGS not in flags:
        require(
            not jax._src.xla_bridge.backends_are_initialized() or jax.default_backend() != "gpu",
            "XLA reads its flags once, and this process has already used JAX. For a repeatable "
            f'run, start it with XLA_FLAGS="{switch.REPEATABLE_FLAGS}".',
        )
        os.environ["XLA_FLAGS"] = f"{flags} {switch.REPEATABLE_FLAGS}".strip()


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


def connect_hosts(config: HostsConfig) -> None:
    """Joins the other processes of the run. It comes before any use of a device."""
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from the loop
    local = (config.coordinator or "").startswith(("localhost:", "127."))
    try:
        jax.distributed.initialize(
            config.coordinator,
            config.count,
            config.rank,
            _own_gpus(config.rank if local else None),
            cluster_detection_method="deactivate" if config.coordinator else None,
            coordinator_bind_address=config.coordinator if local else None,
            initialization_timeout=JOIN_SECONDS,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot join the other hosts: {error} Give --hosts.count, --hosts.rank and "
            "--hosts.coordinator to each, or --hosts.count 1 to train alone."
        ) from error


def _own_gpus(place: int | None) -> list[int] | None:
    """This process's GPUs among those it sees, or None for JAX's choice.

    JAX picks by the launcher's local rank, even where the launcher has hidden the others' GPUs.
    Without a launcher it takes all, so processes on one machine take the one at their `place`.
    """
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
    if len(visible) == 1 or (visible and os.environ.get("SLURM_GPUS_PER_TASK")):
        return list(range(len(visible)))
    return None if place is None else [place]


def open_only_the_cpu() -> None:
    """Keeps JAX from opening any accelerator. It comes before the process's first use of JAX."""
    jax.config.update("jax_platforms", "cpu")


def describe_device(device: Any) -> str:
    """A device's platform, with its model if it has one."""
    kind, platform = str(device.device_kind), str(device.platform)
    return platform if kind == platform else f"{platform} ({kind})"


@contextmanager
def arithmetic(
    device: Any, cpu_kernel: bool, on_any_host: Callable[[bool], object] = bool
) -> Iterator[None]:
    """Sets whether a CPU uses the kernel within it, and says why if it does not."""
    reason = None
    if device.platform == "cpu":
        reason = switch.kernel_obstacle() if cpu_kernel else "of --no-cpu-kernel"
        if on_any_host(bool(reason)):  # all must trace the same program
            reason = reason or "another host does without it"
            say(f"Layers run on XLA and not on the CPU kernel, because {reason}.")
    with switch.without_kernel(reason):
        yield


@contextmanager
def explaining_lack_of_memory(flags: str) -> Iterator[None]:
    """Within it, running out of memory is one message, which names the flags to lower."""
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:  # XLA raises either of the first two
        cause = str(error).partition("\n")[0]
        if not (isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(cause)):
            raise
        raise RunError(
            f"There is not enough memory ({cause or 'on the host'}). If other processes hold some "
            f"of it, end them. Otherwise lower {flags}."
        ) from error


def use_compilation_cache() -> None:
    """Keeps compiled programs between runs, where JAX_COMPILATION_CACHE_DIR says if it is set."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder()))
    # A GPU's autotuner would write there too, and fail on a read-only or a shared folder.
    for option, value in (_CACHE_THRESHOLD, 0.1), (_XLA_CACHES, "none"):
        if option.upper() not in os.environ:
            jax.config.update(option, value)
    compilation_cache.get_executable_and_time = _read_or_drop


def _read_or_drop(cache_key: str, *arguments: Any, **options: Any) -> Any:
    """Reads a compiled program. JAX itself never replaces one that a kill has cut short."""
    try:
        return _read_program(cache_key, *arguments, **options)
    except Exception:
        with suppress(OSError):
            Path(jax.config.values["jax_compilation_cache_dir"], f"{cache_key}-cache").unlink()
            return None, None
        raise


@contextmanager
def uncached() -> Iterator[None]:
    """Keeps programs out of the disk cache. No other process can use a pool's address."""
    with _one_at_a_time, jax_option(_CACHE_THRESHOLD, math.inf):  # the option is every thread's
        yield


def compile_with_callbacks(lowered: Any) -> Any:
    """Compiles a program that calls Python, through the disk cache as JAX does from 0.11 on."""
    if jax.__version_info__ >= (0, 11):
        return lowered.compile()
    callbacks = lowered._lowering.compile_args["host_callbacks"]
    usual_read, usual_write = compiler._cache_read, compiler._cache_write

    def read(name: str, key: str, options: Any, backend: Any, devices: Any) -> Any:
        load = partial(backend.deserialize_executable, host_callbacks=callbacks)
        loader = mock.Mock(wraps=backend, deserialize_executable=load)
        return usual_read(name, key, options, loader, devices)

    def write(key: str, seconds: float, name: str, backend: Any, program: Any, _: Any) -> None:
        usual_write(key, seconds, name, backend, program, [])

    with _one_at_a_time, mock.patch.multiple(compiler, _cache_read=read, _cache_write=write):
        return lowered.compile()


@contextmanager
def debugging() -> Iterator[None]:
    """Runs every operation by itself, in every thread. The first to give NaN raises."""
    with jax_option("jax_disable_jit", True), jax_option("jax_debug_nans", True):
        yield


@contextmanager
def jax_option(name: str, value: object) -> Iterator[None]:
    """Sets one of JAX's options within it, for every thread."""
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)
