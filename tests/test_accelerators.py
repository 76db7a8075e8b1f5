"""What an accelerator needs. All but the last two tests can be checked without one."""

import gzip
import json
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import pytest

from jaxrl.core import Box, Discrete, Spec
from jaxrl.data.buffer import example_rollout
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.parallel.mesh import DeviceMesh
from jaxrl.runs.events import read_events
from jaxrl.testing import Trial
from jaxrl.testing.trial import saved_state
from tests.candidates import CANDIDATES

GOALS = {name: Box((2,)) for name in ("observation", "achieved_goal", "desired_goal")}
CNN = NetworkConfig(torso="nature", hidden_sizes=(8,), activation="relu", dtype="bfloat16")
LEARNERS = {name: x for name, x in CANDIDATES.items() if x.learns}
for name, options in ("ppo", {}), ("dqn", {}), ("ddpg", {"random_shift": 4}):
    seeing = replace(LEARNERS[name].agent, network=CNN, **options)
    LEARNERS[f"{name}-pixels"] = replace(LEARNERS[name], agent=seeing)


@pytest.mark.parametrize("name", LEARNERS)
def test_acting_and_learning_export_for_cuda_and_tpu(name, monkeypatch):
    candidate, pixels = LEARNERS[name], name.endswith("pixels")
    obs = GOALS if candidate.goals else Box((4, 36, 36), "uint8") if pixels else Box((3,))
    spec = Spec(obs, Box((2,)) if candidate.box else Discrete(3), candidate.num_envs)
    agent, key = candidate.agent.build(spec), jax.random.key(0)
    monkeypatch.setattr("jaxrl.ops.switch.platform", lambda: "gpu")
    state = jax.eval_shape(agent.init, key)
    example = example_rollout(agent, state.policy, spec)
    length = agent.plan.window if agent.plan.replay else agent.plan.rollout_length

    def rows(count, tree):
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), tree)

    def act_and_learn(state, steps, action, extras, weight):
        carry = agent.init_carry(state.policy, jnp.arange(spec.num_envs), key)
        acted = agent.act(
            state.policy, carry, jax.tree.map(lambda x: x[0], steps), key, explore=True
        )
        batch = type(example)(steps, action, extras, None if agent.plan.replay else carry, weight)
        return jax.tree.leaves((acted, agent.learn(state, batch, jnp.zeros(()), key)))

    exported = jax.export.export(jax.jit(act_and_learn), platforms=("cuda", "tpu"))(
        state, rows(length + 1, example.steps), *rows(length, example[1:3]), example.weight
    )
    text = exported.mlir_module()
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert "xf64>" not in text and bool(convolutions) == pixels
    assert "optimization_barrier" not in text and "jaxrl_" not in re.sub(r"loc\(.*", "", text)
    assert all("bf16" in line for line in convolutions)


def watch_rollouts(trial, context, count):
    """Trains, with `context` around that many rollouts after the warm-up."""
    steps = trial.candidate.num_envs * trial.candidate.agent.rollout_length
    with ExitStack() as stack:

        def callback(progress):
            if progress.step == 3 * steps:
                stack.enter_context(context)
            elif progress.step == (3 + count) * steps:
                stack.close()

        trial.train(
            trial.pooled(), total_steps=(3 + count) * steps, log_every=1, callbacks=callback
        )


@pytest.mark.parametrize(("name", "calls"), [("ppo", 2), ("dqn", 2), ("cem", 3)])
def test_a_rollout_and_its_updates_are_few_calls_with_no_implicit_transfer(
    tmp_path, monkeypatch, name, calls
):
    monkeypatch.setattr(DeviceMesh, "given", DeviceMesh.replicate)  # as on an accelerator

    @contextmanager
    def watching():
        with (
            jax.profiler.trace(tmp_path / "trace", create_perfetto_trace=True),
            jax.transfer_guard("disallow"),
        ):
            yield

    watch_rollouts(Trial(CANDIDATES[name], tmp_path), watching(), 4)
    [trace] = tmp_path.glob("trace/**/perfetto_trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    launches = [x for x in events if x.get("name", "").endswith("Executable::ExecutePrepare")]
    assert len(launches) == 4 * calls


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="JAX finds no accelerator.")
@pytest.mark.parametrize(("name", "half_pools"), [("ppo", True), ("sac", False)])
def test_an_accelerator_learns_what_the_cpu_does_and_resumes(tmp_path, name, half_pools):
    trial = Trial(CANDIDATES[name], tmp_path)
    task = trial.pooled(schedule_steps=1000, half_pools=half_pools)
    steps = 128 if name == "ppo" else 256  # one round of updates
    with jax.default_matmul_precision("highest"):
        runs = [trial.train(task, x, device=x, total_steps=steps) for x in ("cpu", "auto")]
    chex.assert_trees_all_close(*(saved_state(run).policy for run in runs), atol=1e-2)
    trial.train(task, "auto", total_steps=2 * steps)
    assert read_events(runs[1])[-2].kind == "resumed exactly"


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX finds no GPU.")
def test_an_accelerator_repeats_itself_when_asked(tmp_path, monkeypatch):
    line = (
        "-m experiments.ppo_atari --repeatable --total-steps 256 --num-envs 4 "
        "--agent.rollout-length 32 --agent.network.torso impala --run-dir"
    )
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "false")  # each chooses its own kernels
    runs = [subprocess.Popen([sys.executable, *line.split(), tmp_path / x]) for x in "ab"]
    assert [run.wait() for run in runs] == [0, 0]
    chex.assert_trees_all_equal(*(saved_state(tmp_path / x) for x in "ab"))
