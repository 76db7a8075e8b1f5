"""What one iteration asks of an accelerator, counted on a CPU."""

import itertools
import re
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from jaxrl import Task, evaluate
from jaxrl.agents.bc import BCConfig
from jaxrl.agents.dqn import DQNConfig
from jaxrl.core import CloningConfig
from jaxrl.envs import ids
from jaxrl.envs.make import make_pool
from jaxrl.ops.loops import update_if
from jaxrl.spaces.shapes import placeholders
from jaxrl.testing import Candidate, Trial
from tests.candidates import CANDIDATES, DQN, SAC
from tests.imitation import Accelerator, waits_in
from tests.jax_probes import JaxTrial

KINDS = "calls", "reads", "sends", "loops", "branches"
# For a rollout of 16 steps, and for an update. Only loops whose length depends on data count.
ROWS = {
    "EnvPool, compiled": (1, 1, 16, 0, 0),
    "EnvPool, compiled, half-pools": (1, 1, 32, 0, 0),
    "From Python": (17, 17, 0, 0, 0),
    "From Python, half-pools": (32, 33, 0, 0, 0),
    "JAX environment": (1, 1, 0, 1, 0),
    "PPO, A2C, IMPALA, PQN": (1, 1, 0, 0, 0),
    "TRPO": (1, 1, 0, 1, 0),  # the loop is its line search
    "CEM, CMA-ES": (2, 1, 0, 0, 0),  # one call starts the generation
    "Prioritised replay on the device": (1, 1, 0, 1, 0),  # the loop skips learning in the warm-up
    "Uniform replay on the device": (1, 1, 0, 2, 0),  # another redraws samples across episodes
    "Replay on the host": (1, 2, 0, 0, 0),  # each further 16 MB of batches adds a call and a read
    "Cloning": (2, 3, 0, 0, 0),  # one call tests on held-out steps
}

PATHS = {
    "compiled": ("EnvPool, compiled", {}),
    "halves": ("EnvPool, compiled, half-pools", {"half_pools": True}),
    "python": ("From Python", {"compile_rollout": False}),
    "python-halves": ("From Python, half-pools", {"compile_rollout": False, "half_pools": True}),
    "jax": ("JAX environment", {}),
}
ON_POLICY, UNIFORM, PRIORITISED = (
    "PPO, A2C, IMPALA, PQN",
    "Uniform replay on the device",
    "Prioritised replay on the device",
)
NOISY = replace(CANDIDATES["dqn"], agent=replace(DQN, exploration="parameter-noise"))
HINDSIGHT = replace(SAC, replay=replace(SAC.replay, hindsight="future"))
CLONE = Candidate(BCConfig(rollout_length=16, cloning=CloningConfig(batch_size=8, updates=4)))
AGENTS = {
    **{x: (ON_POLICY, CANDIDATES[x]) for x in ("ppo", "ppo-box", "a2c", "impala", "pqn")},
    **{x: (UNIFORM, CANDIDATES[x]) for x in ("ddpg", "sac", "xqc")},
    **{x: (PRIORITISED, CANDIDATES[x]) for x in ("dqn", "td3", "hiro", "rainbow")},
    **{f"{x}-host": ("Replay on the host", CANDIDATES[x]) for x in ("dqn", "sac", "td3")},
    **{x: ("CEM, CMA-ES", CANDIDATES[x]) for x in ("cem", "cma-es")},
    "dqn-noisy": (PRIORITISED, NOISY),
    "hindsight": (UNIFORM, replace(CANDIDATES["sac"], agent=HINDSIGHT, goals=True)),
    "trpo": ("TRPO", CANDIDATES["trpo"]),
    "bc": ("Cloning", CLONE),
}
# Custom calls that each platform's runtime has. EnvPool names its own after the pool's address.
TARGETS = {
    "gpu": (
        "cuda",
        r"cu_threefry2x32_ffi|cu_lu_pivots_to_permutation|cusolver_\w+_ffi|\w+_\d+_(send|recv)",
    ),
    "tpu": ("tpu", r"Eigh|Qr|LuDecomposition|ProductOfElementaryHouseholderReflectors"),
}
BY_DEFAULT = (
    "ppo-halves-gpu",
    "ppo-python-tpu",
    "dqn-jax-gpu",
    "td3-compiled-gpu",
    "dqn-host-python-halves-gpu",
)


def cases():
    for agent in AGENTS:
        for path, platform in itertools.product(PATHS, TARGETS):
            name = f"{agent}-{path}-{platform}"
            is_compiled, is_fused = path in ("compiled", "halves"), path == "jax"
            cannot_fuse = agent.endswith(("host", "bc", "hindsight"))  # no probe has compute_reward
            if not ((is_compiled and platform == "tpu") or (is_fused and cannot_fuse)):
                marks = [] if name in BY_DEFAULT else pytest.mark.thorough
                yield pytest.param(agent, path, platform, id=name, marks=marks)


def budget_of(row):
    return Counter(dict(zip(KINDS, ROWS[row], strict=True)))


class Watched(BaseException):
    """Ends a run without its last checkpoint."""


def watch(trial, task, device):
    """Trains, with the device watching the fourth iteration."""
    steps = trial.candidate.num_envs * trial.candidate.agent.rollout_length

    def callback(progress):
        if progress.step == 4 * steps:
            raise Watched
        device.watching = progress.step == 3 * steps

    with suppress(Watched):
        trial.train(task, total_steps=10**6, callbacks=callback)
    device.watching = False


def bytes_of_a_step(task):
    """Of one environment's observation and action."""
    own = {name: task[name] for name in ("env", "backend", "env_option") if name in task}
    with closing(make_pool(ids.resolve(Task(**own)), [0])) as pool:
        leaves = jax.tree.leaves(placeholders(pool.observations.space))
        return sum(x.size * x.dtype.itemsize for x in leaves), 4 * pool.actions.idle.size


def bytes_for_the_host_s_batches(candidate, obs, action):
    """The batches go up. The rollout comes down, and so do the errors for priorities."""
    config = candidate.agent
    replay = getattr(config, "replay", None)
    # The return so far, and DQN's Q or a clone's log-probability.
    extras = 4 + 4 * isinstance(config, DQNConfig | BCConfig)

    def sequence(length):  # with its weight
        return (length + 1) * (obs + 7) + length * (action + extras) + 4

    down = candidate.num_envs * sequence(16)
    if not replay:
        return (config.cloning.updates + 1) * config.cloning.batch_size * sequence(1), down
    samples = int(16 * candidate.num_envs / replay.steps_per_update) * replay.batch_size
    return samples * sequence(config.n_steps), down + 4 * samples * replay.prioritised


@pytest.mark.parametrize(("agent", "path", "platform"), list(cases()))
def test_an_iteration_keeps_its_budget_and_lowers(agent, path, platform, tmp_path, monkeypatch):
    (update, candidate), (rollout, settings) = AGENTS[agent], PATHS[path]
    agent_config = replace(candidate.agent, rollout_length=16)
    candidate = replace(candidate, agent=agent_config, actors=1, lag=0)
    trial = (JaxTrial if path == "jax" else Trial)(candidate, tmp_path)
    task = trial.pooled(**settings, replay_on="host" if agent.endswith("host") else "auto")
    if agent == "bc":
        teacher = Trial(CANDIDATES["random"], tmp_path).train(trial.pooled(), "teacher")
        evaluate(teacher, episodes=4, record=tmp_path / "demonstrations")
        task["demonstrations"] = str(tmp_path / "demonstrations")
    obs, action = bytes_of_a_step(task)
    device = Accelerator(platform, monkeypatch)
    watch(trial, task, device)

    expected, counts = budget_of(rollout) + budget_of(update), device.counts
    if path == "jax":  # the update is in the rollout's call
        expected["calls"] = expected["reads"] = 1
    kinds = KINDS if platform == "gpu" else KINDS[:3]  # a TPU branches by itself
    assert {x: counts[x] for x in kinds} == {x: expected[x] for x in kinds}

    steps, from_python = 16 * candidate.num_envs, path.startswith("python")
    up, down = steps * (obs + 24) * from_python, steps * (action + 7 + action * from_python)
    down += 4 * candidate.num_envs * (path in ("compiled", "halves"))
    if update in (UNIFORM, PRIORITISED) and path != "jax":
        up += steps
    elif update == "CEM, CMA-ES" and path != "jax":
        up += candidate.num_envs * (obs + 15)
    elif update in ("Replay on the host", "Cloning"):
        more_up, more_down = bytes_for_the_host_s_batches(candidate, obs, action)
        up, down = up + more_up, down + more_down
    assert 0 < counts["up"] - up <= 100 and 0 < counts["down"] - down <= 100

    name, targets = TARGETS[platform]
    for program in device.programs.values():
        text = program.lower(lowering_platforms=(name,)).as_text()
        assert not [
            x for x in re.findall(r"custom_call @(\w+)", text) if not re.fullmatch(targets, x)
        ]


@pytest.mark.parametrize(("numbers", "branches"), [(10**6, 0), (10**8, 1)])
def test_a_gpu_branches_only_around_a_large_update(monkeypatch, numbers, branches):
    monkeypatch.setattr("jaxrl.ops.switch.platform", lambda: "gpu")
    program = jax.make_jaxpr(lambda due, x: update_if(due, jnp.sin, x))
    jaxpr = program(True, jax.ShapeDtypeStruct((numbers,), "float32")).jaxpr
    assert waits_in(jaxpr)["branches"] == branches


def test_waits_are_counted_through_scans():
    def program(x):
        def step(x, _):
            x = jax.lax.cond(x > 0, jnp.sin, jnp.cos, x)
            return jax.lax.fori_loop(0, 9, lambda _, x: x + 1, x), None

        x, _ = jax.lax.scan(jax.jit(step), x, length=3)
        return jax.lax.while_loop(lambda x: x < 5, jnp.exp, x)

    assert +waits_in(jax.make_jaxpr(program)(1.0).jaxpr) == {"branches": 3, "loops": 1}
