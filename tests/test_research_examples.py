"""The examples of resets, a cost critic and saliency, and the page on functions."""

import importlib
import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl.cli.main import main
from jaxrl.core import Box, Spec
from jaxrl.testing.trial import logged_metrics
from tests import candidates
from tests.agents.conftest import Plain

ROOT = Path(__file__).parent.parent


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module


def run_script(name, flags, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *flags.split()])
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    assert ending.value.code == 0


@pytest.mark.parametrize("name", ["sac_resets", "cost_ppo", "saliency"])
def test_it_has_at_most_50_lines_and_uses_documented_methods(name):
    text = (ROOT / f"examples/{name}.py").read_text()
    manual = "".join((ROOT / f"docs/{x}.md").read_text() for x in ("api", "extending", "functions"))
    used = re.findall(r"(?:self|policy|pi|sample|steps|seen)\.(\w+)|def (\w+)\(\s*self", text)
    assert len(text.splitlines()) <= 50
    assert not {"".join(x) for x in used} - {"stop"} - set(re.findall(r"\w+", manual))


def test_sac_forgets_at_each_reset_and_logs_its_dormant_units(example, monkeypatch):
    flags = "--agent.network.hidden-sizes 32 --agent.replay.warm-up-steps 50 --log-every 50"
    run_script(
        "sac_resets", f"{flags} --agent.reset-every 200 --total-steps 300 --run-dir a", monkeypatch
    )
    rows = logged_metrics(Path("a"))[1:]
    temperatures = [row["temperature"] for row in rows]
    assert temperatures[3] < temperatures[0] - 0.015
    assert temperatures[4] == pytest.approx(temperatures[0], abs=0.002)
    assert {x for x in rows[0] if "dormant" in x} == {
        f"dormant/{x}/torso/hidden/0" for x in ("actor", "critics/q")
    }


def test_dead_units_are_counted_and_shrinking_keeps_its_share(example):
    network = replace(candidates.SAC.network, activation="relu")
    config = example("sac_resets").ResetConfig(
        **vars(candidates.SAC) | {"network": network}, kept=0.75
    )
    agent, key = config.make_agent(Spec(Box((3,)), Box((2,)), 1), lambda x: x), jax.random.key(0)
    bias, init = jnp.where(jnp.arange(16) < 4, -50.0, 50.0), jax.jit(agent.init)
    state = agent.map_weights(
        lambda name, x: bias if name == "policy.actor.params.torso.Dense_0.bias" else x, init(key)
    )
    _, metrics = agent.update_fork_state(state, Plain.windows(agent.spec, 1), key)
    assert metrics["dormant/actor/torso/hidden/0"] == 0.25
    shrunk = jax.jit(agent.change_weights)(state, key).policy.actor["params"]["torso"]["Dense_0"]
    np.testing.assert_allclose(shrunk["bias"], 0.75 * bias)


class Dash:
    """Each of four steps is run or rested. Running pays 1, and the next step has its speed."""

    observation_space, action_space, max_episode_steps = (
        spaces.Box(0, 1, (1,)),
        spaces.Discrete(2),
        4,
    )

    def reset(self, key):
        return 0.0, jnp.zeros(1)

    def step(self, speed, action, key):
        return 1.0 * action, jnp.ones(1) * action, 1.0 * action, False, False, {"x_velocity": speed}


def test_a_cost_critic_makes_ppo_rest_and_the_table_has_both_numbers(example, monkeypatch, capsys):
    flags = f"--env {__name__}:Dash --backend jax --total-steps 8000 --agent.rollout-length 25"
    flags += " --agent.learning-rate 3e-3 --agent.epochs 4 --agent.network.hidden-sizes 8"
    for name, penalty in ("free", 0), ("fined", 4):
        run_script(
            "cost_ppo", f"{flags} --agent.penalty {penalty} --run-dir study/{name}", monkeypatch
        )
        result = jaxrl.evaluate(f"study/{name}", episodes=2, trust=True)
        assert (result.mean_return, result.info["x_velocity"].mean) == (
            (0, 0) if penalty else (4, 3)
        )
    capsys.readouterr()
    with pytest.raises(SystemExit):
        main(["compare", "free=study/free", "fined=study/fined", "--resamples", "100"])
    table = capsys.readouterr().out
    assert "x_velocity" in table and re.search(r"4\.00(?s:.*)3\.00", table)


def test_the_pong_policy_s_saliency_is_its_slope(example):
    module = example("saliency")
    module.main(run := str(ROOT / module.RUN))
    assert Path("saliency.png").stat().st_size > 20_000
    policy = jaxrl.load(run)
    stack = jaxrl.rollout(policy, max_episode_steps=61).observations[0, 60].astype("f")

    def logit(x):
        return policy.distribution(x).logits[2]

    gradient = jax.grad(logit)(stack)
    nudge = 0.02 * gradient / np.abs(gradient).max()
    moved = jax.jit(logit)(stack + nudge) - jax.jit(logit)(stack - nudge)
    assert float(moved) == pytest.approx(float(2 * (gradient * nudge).sum()), rel=0.1)
    assert float(jax.jit(logit)(stack)) == pytest.approx(logit(stack.astype(np.uint8)), abs=1e-4)


def test_the_page_on_functions_runs_and_its_agent_learns(run, example):
    run(run_dir="runs/api")
    page, names = (ROOT / "docs/functions.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(block, names)
    assert names["saliency"].shape == (100, 4) and jax.tree.leaves(names["slopes"])[-1].any()
    assert names["rewards"][:, 0].max() < 0.7 and names["rewards"][:, -1].min() > 0.85


class Duel:
    """Pays for matching the action of a frozen opponent, which has memory."""

    observation_space, action_space = spaces.Box(-9, 9, (3,)), spaces.Box(-2, 2, (1,))
    max_episode_steps = 3

    def __init__(self, opponent):
        self.opponent = jaxrl.load(opponent)

    def reset(self, key):
        return self.opponent.initial_memory(), jnp.ones(3)

    def step(self, memory, action, key):
        theirs, memory = self.opponent.act(jnp.ones(3), memory)
        return (
            memory,
            jnp.ones(3),
            theirs[0] - abs(action - theirs)[0],
            False,
            False,
            {"theirs": theirs[0]},
        )


def test_a_frozen_opponent_plays_inside_a_jax_environment(run, tmp_path):
    frozen = run(env="Pendulum", agent=replace(candidates.PPO, network=candidates.LSTM))
    task = {"env": Duel, "backend": "jax", "env_option": {"opponent": str(frozen)}}
    duel = run(**task, log_info="theirs", run_dir=tmp_path / "duel")
    policy = jaxrl.load(frozen)
    actions = [policy(np.ones(3, "f"))[0] for _ in range(3)]
    assert len(set(actions)) == 3
    assert logged_metrics(duel)[-1]["info/theirs"] == pytest.approx(sum(actions), abs=1e-5)
