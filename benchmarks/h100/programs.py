"""The programs that an experiment's command would run on an H100, compiled by JAX's CUDA plugin."""

import os
import runpy
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import numpy as np
from jax.experimental import topologies

from jaxrl.core import PyTree, nbytes
from jaxrl.parallel.mesh import DeviceMesh
from jaxrl.parallel.runtime import open_only_the_cpu
from jaxrl.training.actors import Actor
from jaxrl.training.pipeline import PythonRollout
from jaxrl.training.rollout import ActorState
from jaxrl.training.setup import Setup

MEMORY = 84_942_979_072  # bytes
USABLE = int(0.75 * MEMORY)  # JAX's share by default
# XLA's description of an H100 SXM.
TARGET = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version {{ major: 13 }}
dnn_version_info {{ major: 9 minor: 22 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }}
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  device_memory_size: {MEMORY}
  memory_bandwidth: 3352320000000
}}
"""
NOTHING_ELSE = "--lag 0 --evaluate-every None --no-tensorboard --quiet"
LARGE = 10**8  # bytes of a tree that is not worth copying to the CPU's device


class Program(NamedTuple):
    """A function, compiled."""

    arguments: PyTree  # their shapes and types
    hlo: str  # optimised, and in the order in which it runs
    thunks: str  # XLA's list of what it launches, if that was asked for
    memory: Any  # XLA's analysis

    @property
    def peak_bytes(self) -> int:
        """The memory that a call takes, with its arguments and results."""
        x = self.memory
        fresh = x.output_size_in_bytes - x.alias_size_in_bytes
        return int(x.argument_size_in_bytes + fresh + x.temp_size_in_bytes)


class _Compiled(BaseException):
    """Ends a run at its first update."""


@cache
def _h100() -> Any:
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # which needs a driver
    open_only_the_cpu()
    jax.config.update("jax_enable_compilation_cache", False)  # a hit would list no thunks
    jax.devices()  # loads the plugin
    topology = topologies.get_topology_desc("h100", "cuda", target_config=TARGET, topology="1x1x1")
    return jax.sharding.make_single_device_sharding(topology.devices[0])


def compile_for_h100(jitted: Any, *arguments: PyTree, thunks: bool = False) -> Program:
    """Compiles without autotuning, which would time kernels on the device."""

    def on_h100(x: Any) -> Any:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_h100())

    shapes = jax.tree.map(on_h100, arguments)
    with tempfile.TemporaryDirectory() as dump, jax.default_device(None):
        options = {"xla_gpu_autotune_level": 0, "xla_dump_to": dump if thunks else ""}
        compiled = jitted.lower(*shapes).compile(options)
        listing = "".join(x.read_text() for x in Path(dump).glob("*after_thunk_passes.txt"))
        return Program(shapes, compiled.as_text(), listing, compiled.memory_analysis())


def programs_of(line: str, resume: bool = False, thunks: bool = False) -> dict[str, Program]:
    """Runs an experiment with these flags as if on a GPU, and compiles what it would call.

    They are the "update", and unless that holds it, the "rollout" or one "step" of a rollout from
    Python. With `resume`, a "rollout" comes with the "replay" of its actions.
    """
    _h100()
    programs, put, collect = dict[str, Program](), jax.device_put, Actor.collect
    for_h100, from_python = partial(compile_for_h100, thunks=thunks), PythonRollout.__call__

    def compile_checked(jitted: Any, *arguments: PyTree) -> Callable[..., PyTree]:
        name = "replay" if isinstance(arguments[0], ActorState) else "rollout"
        programs[name] = programs.get(name) or for_h100(jitted, *arguments)  # actors are alike
        return partial(_zeros, jitted)

    def play_from_python(rollout: PythonRollout, *arguments: PyTree) -> PyTree:
        advance = rollout._advance

        def first_step(*arguments: PyTree) -> PyTree:
            programs["step"], rollout._advance = for_h100(advance, *arguments), advance
            return advance(*arguments)

        rollout._advance = first_step  # type: ignore[assignment]
        return from_python(rollout, *arguments)

    def collect_and_replay(actor: Actor, policy: PyTree, *more: Any, **options: Any) -> PyTree:
        trajectory, info = collect(actor, policy, *more, **options)
        actor.replay_actions(info.action, policy)
        return trajectory, info

    def compile_update(_: DeviceMesh, function: Any, out: Any = None) -> Any:
        def call(*arguments: PyTree) -> None:
            jitted = jax.jit(function, donate_argnums=0)
            programs["update"] = for_h100(jitted, *arguments)
            raise _Compiled

        return call

    module, *flags = f"experiments.{line} {NOTHING_ELSE}".split()
    with ExitStack() as stack, suppress(_Compiled):
        run_dir = stack.enter_context(tempfile.TemporaryDirectory())
        for target, stand_in in {
            "jaxrl.ops.switch.platform": lambda: "gpu",
            "jaxrl.training.train.Setup": _without_serving,
            "jaxrl.parallel.mesh.DeviceMesh.bytes_of_each_device": lambda _: USABLE,
            "jaxrl.parallel.mesh.DeviceMesh.compile": compile_update,
            "jaxrl.training.actors.compile_checked": compile_checked,
            "jaxrl.training.actors.Actor.collect": collect_and_replay if resume else collect,
            "jaxrl.training.pipeline.PythonRollout.__call__": play_from_python,
            "jaxrl.runs.checkpoints.Checkpoints.save": lambda *_: None,
            "jax.device_put": lambda x, *where: x if nbytes(x) > LARGE else put(x, *where),
            "sys.argv": [module, *flags, "--run-dir", run_dir],
        }.items():
            stack.enter_context(patch(target, stand_in))
        sys.modules.pop(module, None)  # or runpy warns
        runpy.run_module(module, run_name="__main__")
    return programs


def _without_serving(configs: Any, device: Any, hosts: Any, learners: Any, _: bool) -> Setup:
    """The device is really a CPU, whose programs would call Python's simulators."""
    return Setup(configs, device, hosts, learners, may_serve=False)


def _zeros(jitted: Any, *arguments: PyTree) -> PyTree:
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jitted.eval_shape(*arguments))
