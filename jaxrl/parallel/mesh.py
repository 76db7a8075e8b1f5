"""Which devices act and which learn, and how arrays get to them.

On several devices the state is replicated and the batch is sharded, along one mesh axis. With one
device there is no mesh, and nothing is moved between devices.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl.config import Config
from jaxrl.core import PyTree, Trajectory
from jaxrl.errors import require
from jaxrl.ops.sharding import BATCH_AXIS
from jaxrl.parallel.hosts import ALONE, Hosts
from jaxrl.parallel.runtime import ask_for_repeatable_gpu, describe_device, find_device, split_cpu
from jaxrl.parallel.seed_axis import SeedAxis
from jaxrl.process.machine import available_bytes


def choose_devices(config: Config[Any], seeds: int, hosts: Hosts) -> tuple[Any, int | None]:
    """The first device, and how many learn unless the config says. None is all that do not act."""
    if hosts.count > 1 or config.debug:
        cores = split_cpu(1, None)
    elif seeds > 1:  # they exchange nothing, so even small networks gain
        cores = split_cpu(math.gcd(seeds, 64), None)
    else:
        cores = split_cpu(config.cpu_devices, config.xla_threads)
    if config.repeatable:
        ask_for_repeatable_gpu()
    device = find_device(config.device, config.xla_threads)
    if cores and device.platform == "cpu" and not config.actor_devices:
        return device, cores
    # A user who splits the CPU, or who launches several hosts, has asked for all their devices.
    all_learn = seeds == 1 and (device.platform == "cpu" or hosts.count > 1)
    return device, None if all_learn else 1


class DeviceMesh:
    """The devices that learn and act, and the placing of arrays and programs on them."""

    def __init__(
        self, first: Any, learners: int | None = 1, actors: int = 0, hosts: Hosts = ALONE
    ) -> None:
        """Of each host's devices of `first`'s kind, `actors` act and `learners` learn.

        With `learners` None, all that do not act learn.
        """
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
        self.size, self.idle = len(devices), len(local) - actors - len(local[learning])
        self.mesh = Mesh(np.array(devices), (BATCH_AXIS,)) if self.size > 1 or actors else None
        self.replicated = self._along(None) if self.mesh else None

    def __str__(self) -> str:
        words = (f"{self.size} x " if self.size > 1 else "") + describe_device(self.home)
        words += f" on {self.hosts.count} hosts" if self.hosts.count > 1 else ""
        return words + (f", and {self._own_actors} to act" if self._own_actors else "")

    def actor_device(self, index: int) -> Any:
        """The device on which this host's actor with this index plays."""
        return self._acting[index % len(self._acting)]

    def scope(self) -> AbstractContextManager[Any]:
        """The context within which traced networks spread their inputs over the devices."""
        return jax.set_mesh(self.mesh) if self.mesh else nullcontext()

    def compile(self, function: Callable[..., Any], out: PyTree = None) -> Callable[..., Any]:
        """`jax.jit` on these devices, with results that are replicated unless `out` places them.

        It consumes its first argument, whose memory the results reuse.
        """
        out = self.mesh and (out or self.replicated)
        jitted = jax.jit(function, out_shardings=out, donate_argnums=0)

        @wraps(jitted)
        def call(*arguments: PyTree) -> PyTree:
            with self.scope():
                return jitted(*arguments)

        return call

    def for_each_seed(
        self, function: Callable[..., Any], seeds: SeedAxis, in_axes: tuple[int | None, ...]
    ) -> Callable[..., Any]:
        """Maps a function over the seeds. Each device takes its share of them, or else all."""
        mapped = seeds.map(function, in_axes)
        if not self.mesh or seeds.size == 1:
            return mapped
        whole, share = PartitionSpec(), self._along(self._seed_axis(seeds)).spec
        specs = tuple(whole if axis is None else share for axis in in_axes)
        return jax.shard_map(
            mapped, mesh=self.mesh, in_specs=specs, out_specs=share, check_vma=False
        )

    def by_seed(self, seeds: SeedAxis) -> NamedSharding | None:
        """The sharding in which `for_each_seed` works on an array, without moving it."""
        return self._along(self._seed_axis(seeds)) if self.mesh else None

    def bytes_of_each_device(self) -> int:
        """The memory that a learning device has. CPU devices share the job's."""
        limit = (self.home.memory_stats() or {}).get("bytes_limit")
        return int(limit or available_bytes() // self.size)

    def send(self, batches: Trajectory) -> Trajectory:
        """Starts this host's share of [K, ...] batches on its way to the devices."""
        return self.shard(batches, 1) if self.mesh else self.replicate(batches)

    def replicate(self, tree: PyTree) -> PyTree:
        """Puts a tree on every learning device. Every host gives the same values."""
        return self._place(tree, None) if self.mesh else jax.device_put(tree)

    def given(self, tree: PyTree) -> PyTree:
        """`replicate` for a call's arguments. On one CPU device, the call itself is quicker."""
        return self.replicate(tree) if self.mesh or self.home.platform != "cpu" else tree

    def shard(self, batch: Trajectory, leading: int = 0) -> Trajectory:
        """Splits B, after `leading` extra axes, over the devices. Each host gives its share."""
        if not self.mesh:
            return batch
        if batch.weight.shape[leading] * self.hosts.count % self.size:
            return self.replicate(batch)  # the networks may still split what they get
        return batch.along_envs(lambda axis, x: self._place(x, leading + axis))

    def local(self, tree: PyTree, device: Any = None) -> PyTree:
        """A replicated tree, or one on another device, on one device of this host."""
        if not self.mesh:
            return tree
        own = jax.tree.map(lambda x: x.addressable_data(0), tree)
        return jax.device_put(own, device or self.home)

    def _seed_axis(self, seeds: SeedAxis) -> int | None:
        return 0 if seeds.size > 1 and seeds.size % self.size == 0 else None

    def _place(self, tree: PyTree, axis: int | None) -> PyTree:
        return jax.make_array_from_process_local_data(self._along(axis), tree)

    def _along(self, axis: int | None) -> NamedSharding:
        assert self.mesh
        names = () if axis is None else (*[None] * axis, BATCH_AXIS)
        return NamedSharding(self.mesh, PartitionSpec(*names))
