from dataclasses import replace

import cma
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments import cem_control, cma_es_control
from jaxrl import InputError, evaluate, train
from jaxrl.agents.cem import CEMConfig
from jaxrl.agents.cma_es import CMAESConfig
from jaxrl.agents.evolution import Cloud, Evolution
from jaxrl.core import Box, Discrete, Spec, TimeStep
from jaxrl.envs.envpool.registry import import_envpool
from jaxrl.envs.seeds import Stream, derive_seed
from jaxrl.evaluation.saved import load_policy
from jaxrl.testing import probe
from jaxrl.testing.trial import extra, logged_episodes, logged_metrics, rollout

SPEC = Spec(Box((4,)), Discrete(2), 8, time_limit=10)


def sphere(x):
    return (x**2).sum(-1)


def rosenbrock(x):
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(-1)


def ellipsoid(x):
    return sphere(x * np.logspace(0, 2, 10)[(None,) * (x.ndim - 1)])


def generation(search, function, carry):
    cloud, memory, key, count, _ = carry
    key, draw_key = jax.random.split(key)
    z = jax.random.normal(draw_key, (10, len(cloud.mean)))
    costs = function(cloud.mean[None] + cloud.offsets(z))
    return *search.update(cloud, memory, z[costs.argsort()], 0.0), key, count + 10, costs.min()


@pytest.mark.parametrize(
    ("function", "start", "diagonal"),
    [(sphere, 1.0, False), (rosenbrock, 0.0, False), (ellipsoid, 1.0, True)],
)
def test_cma_es_needs_about_as_many_evaluations_as_the_cma_package(function, start, diagonal):
    """Medians over 7 seeds, in 10 dimensions, to a cost of 1e-8."""
    search = CMAESConfig(diagonal=diagonal).search(10, 10)

    @jax.jit
    def ours(seed):
        return jax.lax.while_loop(
            lambda carry: (carry[3] < 30_000) & (carry[4] > 1e-8),
            lambda carry: generation(search, function, carry),
            (*search.start(jnp.full(10, start)), jax.random.key(seed), 0, jnp.inf),
        )[3]

    def theirs(seed):
        options = {"seed": seed, "ftarget": 1e-8, "verbose": -9, "CMA_diagonal": diagonal}
        es = cma.CMAEvolutionStrategy(np.full(10, start), 0.5, options | {"popsize": 10})
        return es.optimize(function).countevals

    needed = [np.median([count(seed) for seed in range(1, 8)]) for count in (ours, theirs)]
    assert needed[0] <= 1.3 * needed[1]


@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize("function", [sphere, lambda x: 0 * x[:, 0], lambda x: x[:, 0]])
def test_cma_es_stays_finite_when_it_has_converged_is_blind_or_runs_away(function, diagonal):
    search = CMAESConfig(diagonal=diagonal).search(10, 3)
    start = *search.start(jnp.ones(3)), jax.random.key(0), 0, 0.0
    end = jax.lax.fori_loop(0, 5000, lambda _, carry: generation(search, function, carry), start)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(end[:2]))


@pytest.mark.parametrize(("progress", "extra_variance"), [(0, 4), (0.25, 2), (0.9, 0)])
def test_cem_refits_to_its_elite_by_hand(progress, extra_variance):
    search = CEMConfig(elite_fraction=0.5, extra_std=2, extra_fraction=0.5).search(4, 2)
    z = jnp.array([[1.0, 0], [3, 0], [50, 50], [-50, 9]])
    cloud, _ = search.update(Cloud(jnp.array([10.0, 20]), jnp.array([2.0, 1])), (), z, progress)
    np.testing.assert_allclose(cloud.mean, [14, 20])
    np.testing.assert_allclose(cloud.root**2, [4 + extra_variance, extra_variance], rtol=1e-6)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [2, 6]), ({"discount": 0.5}, [1.375, 4]), ({"ranking": "mean-less-error"}, [1, 4])],
)
def test_fitness_counts_first_episodes_only(settings, expected):
    """Two candidates, whose episodes pay 1 and 1 + 1 + 1, then 0 + 8 and 4 + 0."""
    reward = np.float32([[0, 0, 0, 0], [1, 1, 0, 4], [0, 1, 8, 0], [9, 1, 0, 0], [9, 0, 9, 9]])
    last = np.arange(5)[:, None] == np.array([[1, 3, 2, 2]])
    agent = Evolution(CEMConfig(evaluations=2, **settings), SPEC, None, None)
    found = agent.fitness(TimeStep(None, reward, last, last, last))
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("env", ["CartPole-v1", "AntMaze", probe("Count")])
def test_generations_start_afresh_with_shared_candidates_and_all_steps_count(run, env):
    agent = CEMConfig(evaluations=2, rollout_length=7)
    run_dir = run(
        env=env, agent=agent, num_envs=8, max_episode_steps=4, total_steps=112, log_every=1
    )
    assert [row["step"] for row in logged_metrics(run_dir)] == [56, 112]
    episodes = logged_episodes(run_dir)
    assert [row["step"] for row in episodes] == [*range(25, 33), *range(81, 89)]
    assert {row["length"] for row in episodes} == {4}
    z = extra(rollout(run_dir)[0].carry, "z")
    assert (z[::2] == z[1::2]).all() and len(np.unique(z[:, 0])) == 4


def test_cma_es_learns_cartpole_and_the_saved_mean_is_what_is_scored(run):
    run_dir = run(agent=CMAESConfig(initial_std=1.0), num_envs=20, total_steps=300_000)
    assert evaluate(run_dir, episodes=5).mean_return > 400
    early = run(agent=CMAESConfig(), num_envs=20, total_steps=1, run_dir=run_dir.parent / "early")
    bias, kernel = np.split(np.array(load_policy(early, "latest", False).policy.agent.mean), [2])
    env = import_envpool().make_gymnasium(
        "CartPole-v1", seed=[derive_seed(0, Stream.EVALUATION_ENVS, 0)]
    )
    (obs, _), length, over = env.reset(), 0, False
    while not over:
        obs, _, ended, cut, _ = env.step((obs @ np.reshape(kernel, (4, 2)) + bias[None]).argmax(1))
        length, over = length + 1, ended or cut
    assert evaluate(early, episodes=1).returns == [length]


def test_the_experiments_report_the_saved_policy_s_score(tmp_path):
    for module in cem_control, cma_es_control:
        config = replace(module.DEFAULTS, total_steps=1, run_dir=tmp_path / module.__name__)
        result = train(replace(config, tensorboard=False, max_episode_steps=60))
        assert result.mean_return == evaluate(result.run_dir, episodes=10, seed=1).mean_return


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_envs": 3}, "population of at least 4"),
        ({"num_envs": 9, "agent": CEMConfig(evaluations=2)}, "population of at least 4"),
        ({"env": probe("Const")}, "no time limit"),
        ({"agent": CEMConfig(rollout_length=9), "total_episodes": 5}, "--total-steps"),
        ({"lag": 1}, "--lag 0"),
        ({"actors": 2}, "--actors 1"),
        ({"env": "Pong", "agent": CMAESConfig(rollout_length=5)}, "--agent.diagonal"),
    ],
)
def test_what_cannot_evolve_is_refused(run, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        run(**{"agent": CEMConfig()} | settings)
    assert not (tmp_path / "run").exists()
