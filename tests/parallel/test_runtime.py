"""The conditions of GPUs, TPUs and pods, imitated on a CPU."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from types import SimpleNamespace

import jax
import orbax.checkpoint as ocp
import pytest

import jaxrl
from experiments import ppo_control
from jaxrl import HostsConfig, InputError, RunError
from jaxrl.agents.uniform import RandomConfig
from jaxrl.cli.main import main
from jaxrl.core import State
from jaxrl.envs import ids
from jaxrl.parallel.hosts import Hosts
from jaxrl.parallel.mesh import choose_devices
from jaxrl.parallel.runtime import connect_hosts, find_device, jax_option, use_compilation_cache
from jaxrl.runs.checkpoints import Checkpoints, Record
from jaxrl.runs.events import read_events
from jaxrl.training import banner
from jaxrl.training.setup import Setup
from tests.jax_probes import jax_probe


@pytest.mark.parametrize(("has_target", "way"), [(True, "one compiled"), (False, "from Python")])
def test_the_rollout_is_compiled_only_where_envpool_has_a_target(
    run, monkeypatch, capsys, has_target, way
):
    monkeypatch.setattr("jaxrl.ops.switch.on_cpu", lambda: False)
    if not has_target:  # an earlier pool at the same address would lend it its target
        monkeypatch.setattr("envpool.python.xla_template.id", lambda _: "tpu", raising=False)
        monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: None)
    run(total_steps=64)
    said = capsys.readouterr().err
    assert way in said and ("does not compile here (NOT_FOUND: No FFI" in said) != has_target


def test_an_envpool_that_is_too_new_for_jax_says_so(run, monkeypatch, capsys):
    def refuse(*_, **__):  # as JAX 0.10 refuses EnvPool 1.2.7
        raise jax.errors.JaxRuntimeError("the handler's API version (0.4) is incompatible")

    monkeypatch.setattr(jax.ffi, "register_ffi_target", refuse)
    run(total_steps=64)
    assert re.search("Warning: .* from Python.*API version.* newer JAX", capsys.readouterr().err)


def test_a_gpu_s_autotuner_keeps_out_of_the_cache_folder(monkeypatch):
    def autotune_folder():
        with jax_option("jax_persistent_cache_enable_xla_caches", "all"):
            use_compilation_cache()
            options = jax._src.compiler.get_compile_options(1, 1).executable_build_options
        return options.debug_options.xla_gpu_per_fusion_autotune_cache_dir

    assert not autotune_folder() and jax.config.values["jax_compilation_cache_dir"]
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "all")
    assert autotune_folder()


# A second CPU client stands in for the accelerator that JAX_PLATFORMS names.
ONLY_AN_ACCELERATOR = """
import sys, jax, jaxrl
from jax._src import xla_bridge
from jaxrl.parallel.runtime import find_device
xla_bridge.register_backend_factory("other", xla_bridge.make_cpu_client)
assert find_device("auto") == jax.devices("other")[0] != jax.devices("cpu")[0]
print([jaxrl.evaluate(x, episodes=2, trust=True).returns for x in sys.argv[1:]])
"""


def test_a_jax_environment_and_an_export_are_scored_under_an_accelerator_s_jax_platforms(run):
    folder = run(**jax_probe("Const"), agent=RandomConfig(rollout_length=1), total_steps=1)
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(folder), "--trust", "--out", str(export := folder / "policy.zip")])
    command = [sys.executable, "-c", ONLY_AN_ACCELERATOR, folder, export]
    env = os.environ | {"JAX_PLATFORMS": "other"}
    found = subprocess.run(command, env=env, capture_output=True, text=True)
    assert found.stdout == "[[5.0, 5.0], [5.0, 5.0]]\n", found.stderr

    with pytest.MonkeyPatch.context() as patch:  # a program that opened JAX before jaxrl could
        patch.setattr("jaxrl.ops.switch.backends", lambda: {"cuda": None})
        assert jaxrl.evaluate(folder, episodes=1, trust=True).returns == [5]
        with pytest.raises(InputError, match="JAX_PLATFORMS leaves out"):
            jaxrl.evaluate(export, trust=True)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="JAX finds an accelerator.")
def test_the_cpu_does_not_stand_in_for_a_gpu_that_jax_platforms_names():
    with jax_option("jax_platforms", "cuda"), pytest.raises(InputError, match="no cuda device"):
        find_device("auto")


def test_a_pod_s_ranks_are_those_of_its_devices(monkeypatch):
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    assert Hosts(0, 2).with_jax_rank() == Hosts(1, 2)


def test_a_save_whose_arrays_orbax_left_to_another_process_fails(tmp_path, monkeypatch):
    checkpoints, state = Checkpoints(tmp_path), State({"w": jax.numpy.zeros(3)}, ())
    checkpoints.save(Record(), state)
    handler = ocp.type_handlers.NumpyHandler

    async def write_nothing(*_):
        pass

    monkeypatch.setattr(handler, "_background_serialize", write_nothing)
    with pytest.raises(RunError, match="did not write w"):
        checkpoints.save(Record(1), state)
    assert checkpoints.steps() == [0]


class Opened(BaseException):
    """What JAX would have been told as it opened its back ends."""


@pytest.fixture
def opening(monkeypatch):
    def local_devices(**_):
        platforms = jax.config.values["jax_platforms"]
        raise Opened(platforms, os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"))

    def opening(function, *arguments):
        with jax_option("jax_platforms", None), pytest.raises(Opened) as caught:
            function(*arguments)
        return caught.value.args

    monkeypatch.setattr(jax, "local_devices", local_devices)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    return opening


@pytest.mark.parametrize("line", ["evaluate x --device cpu", "evaluate x --follow", "export x"])
def test_a_command_on_the_cpu_opens_nothing_else(opening, line):
    assert opening(main, line.split())[0] == "cpu"


def test_only_training_on_an_accelerator_takes_its_memory_at_once(opening):
    experiment = jaxrl.run_experiment, ppo_control.DEFAULTS, None
    assert opening(*experiment, []) == (None, None)
    assert opening(*experiment, ["--device", "cpu"]) == ("cpu", None)
    assert opening(main, ["evaluate", "x"]) == opening(jaxrl.load, "x") == (None, "false")
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ


def test_a_busy_device_is_told_from_a_missing_one(monkeypatch):
    with pytest.raises(InputError, match="Install the cuda or the tpu extra"):
        find_device("gpu" if jax.default_backend() == "tpu" else "tpu")

    def busy(**_):
        raise RuntimeError("Unable to initialize backend 'tpu': The TPU is already in use")

    monkeypatch.setattr(jax, "local_devices", busy)
    with pytest.raises(InputError, match=r"another process.*already in use"):
        find_device("auto")


@pytest.mark.parametrize(
    ("variables", "coordinator", "gpus"),
    [
        ({"CUDA_VISIBLE_DEVICES": "3"}, None, [0]),
        ({"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "2"}, None, [0, 1]),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, None, None),  # JAX takes the local rank's
        ({}, "localhost:12355", [1]),
        ({}, "node1:12355", None),
        ({"JAX_LOCAL_DEVICE_IDS": "2,3"}, "localhost:12355", None),
    ],
)
def test_each_process_takes_its_own_gpus(monkeypatch, variables, coordinator, gpus):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *x, **_: calls.append(x[3]))
    monkeypatch.setattr("os.environ", variables)
    connect_hosts(
        HostsConfig(count=2, rank=1, coordinator=coordinator) if coordinator else HostsConfig()
    )
    assert calls == [gpus]


def on_a(platform, monkeypatch):
    monkeypatch.setattr("jaxrl.ops.switch.platform", lambda: platform)


def test_a_resume_on_a_gpu_claims_the_same_bits_only_if_it_is_repeatable(run, monkeypatch):
    on_a("gpu", monkeypatch)
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))
    run(total_steps=64)
    assert "without --repeatable" in read_events(run(total_steps=128))[-2].detail
    assert "bit for bit" not in read_events(run(total_steps=192, repeatable=True))[-2].detail
    assert "--xla_gpu_exclude_nondeterministic_ops=true" in os.environ["XLA_FLAGS"]


def test_it_is_too_late_for_repeatable_once_a_gpu_is_open(run, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.raises(InputError, match="already used JAX"):
        run(repeatable=True)


PRIVATE_USES = """
import jax
from jaxrl.process.machine import thread_ids
from jaxrl.parallel import affinity, runtime

assert not jax._src.xla_bridge.backends_are_initialized()
runtime.open_only_the_cpu()
runtime.ask_for_repeatable_gpu()  # XLA ends the process if it does not know a flag
runtime.find_device("cpu", cpu_threads=3)
jax.numpy.ones(2).block_until_ready()
assert jax._src.xla_bridge.backends_are_initialized()
state = jax._src.distributed.global_state
assert (state.process_id, state.num_processes) == (0, 1)
print(sum(affinity._read(x, "comm") == affinity._XLA_NAME for x in thread_ids()))
"""


def test_jax_still_has_what_is_used_of_it_privately():
    """The word in a lost host's error is checked by the test that kills one."""
    found = subprocess.run([sys.executable, "-c", PRIVATE_USES], capture_output=True, text=True)
    assert found.stdout == "3\n", found.stderr
    bounded = {re.match(r"[\w-]+", x)[0] for x in metadata.requires("jaxrl") if "<" in x}
    assert {"jax", "envpool", "orbax-checkpoint"} <= bounded


@pytest.mark.parametrize(("device", "threads"), [("cpu", "1"), ("auto", "7"), ("gpu", "7")])
def test_few_cpu_threads_do_not_slow_a_gpu_s_compiler(monkeypatch, device, threads):
    monkeypatch.setattr("jaxrl.parallel.runtime.entry_points", lambda group: ["xla_cuda12"])
    monkeypatch.setattr("jaxrl.parallel.runtime.available_cpus", lambda: 7)
    monkeypatch.setattr(jax, "local_devices", lambda **_: [os.environ["PJRT_NPROC"]])
    with jax_option("jax_platforms", None):
        assert find_device(device, cpu_threads=1) == threads


@pytest.mark.parametrize(("hosts", "learners"), [(1, 1), (2, None)])
def test_one_accelerator_learns_unless_hosts_were_launched(monkeypatch, hosts, learners):
    monkeypatch.setattr(jax, "local_devices", lambda **_: [SimpleNamespace(platform="gpu")] * 8)
    assert choose_devices(ppo_control.DEFAULTS, 1, Hosts(0, hosts))[1] == learners


@pytest.mark.parametrize(
    ("size", "idle", "minibatches", "advice"),
    [(1, 7, 1, ""), (1, 1, 1, "--devices 2"), (2, 0, 10, "of 200 rows"), (2, 0, 1, "")],
)
def test_idle_accelerators_and_small_shares_are_mentioned(
    monkeypatch, size, idle, minibatches, advice
):
    agent = replace(ppo_control.DEFAULTS.agent, num_minibatches=minibatches)
    config = ids.resolve(replace(ppo_control.DEFAULTS, agent=agent))
    setup = Setup([config], jax.devices()[0], Hosts(), 1)
    setup.mesh.size, setup.mesh.idle = size, idle
    on_a("cpu", monkeypatch)
    assert not banner.advice(setup)
    on_a("gpu", monkeypatch)
    assert advice in (said := "".join(banner.advice(setup))) and bool(advice) == bool(said)


@pytest.mark.parametrize(
    ("platform", "flags", "mentioned"),
    [("gpu", "", True), ("gpu", "--preset paper", False), ("cpu", "", False)],
)
def test_small_defaults_on_an_accelerator_mention_its_preset(
    tmp_path, monkeypatch, capsys, platform, flags, mentioned
):
    on_a(platform, monkeypatch)
    monkeypatch.setattr("jaxrl.training.train._train_together", lambda *_: None)
    presets = {"paper": ppo_control.PAPER, "accelerator": ppo_control.ACCELERATOR}
    with pytest.raises(SystemExit):
        jaxrl.run_experiment(
            ppo_control.DEFAULTS, presets, [*flags.split(), f"--run-dir={tmp_path}"]
        )
    assert ("--preset accelerator" in capsys.readouterr().err) == mentioned
