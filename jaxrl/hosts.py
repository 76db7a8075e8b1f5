"""The processes that train one run together. Each makes the same calls here, in the same order."""

import atexit
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import jax
import numpy as np

from jaxrl.core import PyTree
from jaxrl.errors import InputError, RunError, require, require_range

JOIN_SECONDS = 300
HEARTBEAT_SECONDS = 60  # a host that is silent for this long ends all the others


@dataclass(frozen=True)
class HostsConfig:
    """Under srun or mpirun, or on a TPU pod, these are found by themselves."""

    count: int | None = None
    """Processes that train this run together. 1 trains alone, even under srun or mpirun."""
    rank: int | None = None
    """This process's number, from 0. Host 0 writes the logs."""
    coordinator: str | None = None
    """HOST:PORT at which host 0 listens for the others."""

    def __post_init__(self) -> None:
        require_range(self, "count", 1)
        require_range(self, "rank", 0, (self.count or np.inf) - 1)
        require(
            (self.rank is None) == (self.coordinator is None) and (self.count or self.rank is None),
            "Give --hosts.count, --hosts.rank and --hosts.coordinator together.",
        )
        name, _, port = (self.coordinator or "any:1").rpartition(":")
        require(
            name and port.isdecimal() and 0 < int(port) < 2**16,
            f"--hosts.coordinator takes HOST:PORT, such as node1:12355, not {self.coordinator}.",
        )


@dataclass(frozen=True)
class Hosts:
    rank: int = 0
    count: int = 1

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def share(self, size: int) -> slice:
        """This host's part of the environments, or of a batch."""
        return slice(self.rank * size // self.count, (self.rank + 1) * size // self.count)

    def gather(self, tree: PyTree) -> list[PyTree]:
        """Every host's tree of NumPy arrays, which all have the same shapes."""
        if self.count == 1:
            return [tree]
        from jax.experimental.multihost_utils import process_allgather

        leaves, structure = jax.tree.flatten(jax.tree.map(np.asarray, tree))
        # As one record of bytes: one exchange, and no type is narrowed on the way.
        record = np.dtype([("", x.dtype, x.shape) for x in leaves])
        gathered = process_allgather(np.array([tuple(leaves)], record).view(np.uint8))
        return [jax.tree.unflatten(structure, list(row)) for row in gathered.view(record)[:, 0]]

    def highest(self, *values: int) -> tuple[int, ...]:
        """Of each value, over the hosts. Of flags, whether any host has raised it."""
        return tuple(int(max(column)) for column in zip(*self.gather(values), strict=True))

    def wait(self) -> None:
        self.gather(0)

    def require_agreement(self, facts: object, message: str) -> None:
        require(len(set(self.gather(zlib.crc32(repr(facts).encode())))) == 1, message)


ALONE = Hosts()


@contextmanager
def joined(config: HostsConfig) -> Iterator[Hosts]:
    """It comes before the process's first use of a device."""
    if (config.count or _launched_processes()) == 1:
        yield ALONE
        return
    if not jax.distributed.is_initialized():
        _initialise(config)
    try:
        # From the coordinator: `jax.process_index` would start XLA before its threads are set.
        state = jax._src.distributed.global_state
        yield Hosts(state.process_id, state.num_processes)
    except BaseException as error:
        # JAX's own exit would wait for the other hosts, while they wait for this one.
        atexit.register(_exit_at_once, 2 if isinstance(error, InputError) else 1)
        if isinstance(error, ValueError | jax.errors.JaxRuntimeError) and "Gloo" in str(error):
            raise RunError(
                "Another host has stopped; its output says why. The same commands resume the run."
            ) from error
        raise


def _launched_processes() -> int:
    found = os.environ.get
    # SLURM_NTASKS alone is also set in a batch script that starts a single process.
    slurm = min(int(found("SLURM_NTASKS") or 1), int(found("SLURM_STEP_NUM_TASKS") or 1))
    pod = len(found("TPU_WORKER_HOSTNAMES", "").split(","))
    return max(slurm, int(found("OMPI_COMM_WORLD_SIZE") or 1), pod)


def _initialise(config: HostsConfig) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from the loop
    local = (config.coordinator or "").startswith(("localhost:", "127."))
    try:
        jax.distributed.initialize(
            config.coordinator,
            config.count,
            config.rank,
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


def _exit_at_once(status: int) -> None:
    sys.stdout.flush()
    os._exit(status)
