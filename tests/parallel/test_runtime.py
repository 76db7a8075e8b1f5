"""The conditions of GPUs, TPUs and pods, imitated on a CPU."""

import os

import jax
import orbax.checkpoint as ocp
import pytest

import jaxrl
from experiments import ppo_control
from jaxrl import HostsConfig, InputError, RunError
from jaxrl.cli.main import main
from jaxrl.core import State
from jaxrl.parallel.hosts import Hosts
from jaxrl.parallel.runtime import connect_hosts, find_device, jax_option
from jaxrl.runs.checkpoints import Checkpoints, Record


@pytest.mark.parametrize(("has_target", "way"), [(True, "one compiled"), (False, "from Python")])
def test_the_rollout_is_compiled_only_where_envpool_has_a_target(
    run, monkeypatch, capsys, has_target, way
):
    monkeypatch.setattr("jaxrl.ops.switch.on_cpu", lambda: False)
    if not has_target:  # an earlier pool at the same address would lend it its target
        monkeypatch.setattr("envpool.python.xla_template.id", lambda _: "tpu", raising=False)
        monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: None)
    run(total_steps=64)
    assert way in capsys.readouterr().err


def test_a_pod_s_ranks_are_those_of_its_devices(monkeypatch):
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    assert Hosts(0, 2).as_devices_number_them() == Hosts(1, 2)


def test_a_save_whose_arrays_orbax_left_to_another_process_fails(tmp_path, monkeypatch):
    checkpoints, state = Checkpoints(tmp_path), State({"w": jax.numpy.zeros(3)}, ())
    checkpoints.save(Record(), state, None)
    handler = ocp.type_handlers.NumpyHandler

    async def write_nothing(*_):
        pass

    monkeypatch.setattr(handler, "_background_serialize", write_nothing)
    with pytest.raises(RunError, match="did not write w"):
        checkpoints.save(Record(1), state, None)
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
    connect_hosts(HostsConfig(2, 1, coordinator) if coordinator else HostsConfig())
    assert calls == [gpus]
