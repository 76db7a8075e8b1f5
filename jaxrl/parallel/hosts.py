"""The processes that train one run together. Each makes the same calls here, in the same order."""

import atexit
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxrl.config import HostsConfig
from jaxrl.core import PyTree
from jaxrl.errors import InputError, RunError, require
from jaxrl.parallel.runtime import connect_hosts


@dataclass(frozen=True)
class Hosts:
    """This process's place among those of a run, and the exchanges between them."""

    rank: int = 0
    count: int = 1

    @property
    def is_chief(self) -> bool:
        """Whether this host is the one that writes the logs."""
        return self.rank == 0

    def with_jax_rank(self) -> "Hosts":
        """With the rank by which JAX gathers and Orbax writes. A pod's coordinator gives others."""
        return replace(self, rank=jax.process_index()) if self.count > 1 else self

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
        """The maximum of each value over the hosts. For a flag, whether any host has raised it."""
        return tuple(int(max(column)) for column in zip(*self.gather(values), strict=True))

    def any(self, flag: bool) -> bool:
        """Whether the flag is raised on any host."""
        return bool(self.highest(flag)[0])

    def wait(self) -> None:
        """Returns once every host has called it."""
        self.gather(0)

    def require_agreement(self, facts: object, message: str) -> None:
        """Refuses with `message` unless all hosts give the same facts."""
        require(len(set(self.gather(zlib.crc32(repr(facts).encode())))) == 1, message)


ALONE = Hosts()


@contextmanager
def joined(config: HostsConfig) -> Iterator[Hosts]:
    """Connects to the run's other hosts. It comes before the process's first use of a device."""
    if (config.count or _launched_processes()) == 1:
        yield ALONE
        return
    if not jax.distributed.is_initialized():
        connect_hosts(config)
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


def _exit_at_once(status: int) -> None:
    sys.stdout.flush()
    os._exit(status)
