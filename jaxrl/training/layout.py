"""Which devices act and which learn, and how arrays get to them.

On several devices the state is replicated and the batch is sharded, along one mesh axis. With one
device there is no mesh, and nothing is moved between devices.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl.core import PyTree, Trajectory
from jaxrl.errors import require
from jaxrl.hosts import ALONE, Hosts
from jaxrl.ops.sharding import BATCH_AXIS
from jaxrl.training.config import Config
from jaxrl.training.devices import describe_device, find_device, split_cpu


def choose_devices(config: Config[Any], seeds: int, hosts: Hosts) -> tuple[Any, int | None]:
    """The first device, and how many learn unless the config says. None is all that do not act."""
    if hosts.count > 1 or config.debug:
        cores = split_cpu(1, None)
    elif seeds > 1:  # they exchange nothing, so even small networks gain
        cores = split_cpu(math.gcd(seeds, 64), None)
    else:
        cores = split_cpu(config.cpu_devices, config.xla_threads)
    device = find_device(config.device, config.xla_threads)
    if cores and device.platform == "cpu" and not config.actor_devices:
        return device, cores
    return device, 1 if seeds > 1 else None


class Layout:
    def __init__(
        self, first: Any, learners: int | None = 1, actors: int = 0, hosts: Hosts = ALONE
    ) -> None:
        """So many of each host's devices of `first`'s kind. None learns on all that are left."""
        local = jax.local_devices(backend=first.platform)
        require(
            actors + (learners or 1) <= len(local),
            f"{learners or 1} devices to learn and {actors} to act are more than the {len(local)} "
            "that JAX finds here. Lower --devices or --actor-devices.",
        )
        learning = slice(actors, learners and actors + learners)
        self.hosts, self.home = hosts, local[actors]
        self._acting, self._own_actors = local[:actors] or local[learning], actors
        owners = range(hosts.count) if hosts.count > 1 else [None]
        devices = [x for i in owners for x in jax.local_devices(i, first.platform)[learning]]
        self.size = len(devices)
        self.mesh = Mesh(np.array(devices), (BATCH_AXIS,)) if self.size > 1 or actors else None
        self.replicated = self._along(None) if self.mesh else None

    def __str__(self) -> str:
        words = (f"{self.size} x " if self.size > 1 else "") + describe_device(self.home)
        words += f" on {self.hosts.count} hosts" if self.hosts.count > 1 else ""
        return words + (f", and {self._own_actors} to act" if self._own_actors else "")

    def actor_device(self, index: int) -> Any:
        return self._acting[index % len(self._acting)]

    def scope(self) -> AbstractContextManager[Any]:
        """Networks traced within it spread their inputs over the devices."""
        return jax.set_mesh(self.mesh) if self.mesh else nullcontext()

    def replicate(self, tree: PyTree) -> PyTree:
        """Every host gives the same values."""
        return self._place(tree, None) if self.mesh else jax.device_put(tree)

    def shard(self, batch: Trajectory, leading: int = 0) -> Trajectory:
        """Every host gives its share of B, which may follow `leading` axes more than usual."""
        if not self.mesh:
            return batch
        if batch.weight.shape[leading] * self.hosts.count % self.size:
            return self.replicate(batch)  # the networks may still split what they get
        return Trajectory(*self._place(batch[:3], leading + 1), *self._place(batch[3:], leading))

    def local(self, tree: PyTree, device: Any = None) -> PyTree:
        """A replicated tree, or one on another device, on one device of this host."""
        if not self.mesh:
            return tree
        own = jax.tree.map(lambda x: x.addressable_data(0), tree)
        return jax.device_put(own, device or self.home)

    def _place(self, tree: PyTree, axis: int | None) -> PyTree:
        return jax.make_array_from_process_local_data(self._along(axis), tree)

    def _along(self, axis: int | None) -> NamedSharding:
        assert self.mesh
        names = () if axis is None else (*[None] * axis, BATCH_AXIS)
        return NamedSharding(self.mesh, PartitionSpec(*names))
