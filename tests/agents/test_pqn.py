import jax
import numpy as np

from jaxrl import evaluate
from jaxrl.agents.epsilon import EpsilonConfig
from jaxrl.agents.pqn import PQN, PQNConfig
from jaxrl.agents.q_learner import Extras
from jaxrl.core import Box, Discrete, Spec
from jaxrl.networks.torsos import NetworkConfig

KEY = jax.random.key(0)
SPEC = Spec(Box((3,)), Discrete(4), 12)


def test_the_loss_equals_a_numpy_loop(plain):
    network = NetworkConfig(hidden_sizes=(8,), norm="layer")
    config = PQNConfig(
        rollout_length=6, epochs=1, num_minibatches=1, discount=0.9, q_lambda=0.6, network=network
    )
    agent = PQN(config, SPEC, lambda obs: obs)
    state = jax.jit(agent.init)(KEY)
    params, batch = plain.scrambled(state.policy.params, 1), plain.windows(SPEC, 6)
    obs, reward, _, last, terminal, *_ = jax.device_get(batch.steps)
    head = params["params"]["head"]
    x, norm = plain.layer(head["torso"]["Dense_0"], obs), head["torso"]["LayerNorm_0"]
    x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    q = plain.layer(head["q"], np.tanh(x * norm["scale"] + norm["bias"]))

    errors = []
    for env in range(12):
        later = None
        for t in reversed(range(6)):
            best = q[t + 1, env].max()
            mixed = best if later is None or last[t + 1, env] else 0.4 * best + 0.6 * later
            later = reward[t + 1, env] + (0 if terminal[t + 1, env] else 0.9 * mixed)
            if not last[t, env]:
                errors.append(q[t, env, batch.action[t, env]] - later)

    state = state._replace(policy=state.policy._replace(params=params))
    batch = batch._replace(extras=Extras(q[:-1].max(-1)))
    _, metrics, _ = jax.jit(agent.learn)(state, batch, 0.0, KEY)
    np.testing.assert_allclose(metrics["q_loss"], np.mean(np.square(errors)) / 2, rtol=1e-4)


def test_pqn_learns_cartpole(run):
    agent = PQNConfig(
        num_minibatches=8,
        epochs=4,
        q_lambda=0.9,
        learning_rate=1e-3,
        final_fraction=0.0,
        epsilon=EpsilonConfig(end=0.1, fraction=0.2),
    )
    run_dir = run(agent=agent, num_envs=16, total_steps=40_000)
    assert evaluate(run_dir, episodes=10).mean_return > 120
