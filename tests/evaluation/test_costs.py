"""Numbers logged with --log-info are results of an evaluation."""

import csv
import json
from pathlib import Path

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl import InputError, TransformConfig
from jaxrl.agents.uniform import RandomConfig
from jaxrl.cli import evaluate, export
from jaxrl.sweeps.progress import evaluation_at

RANDOM = {"agent": RandomConfig(rollout_length=4), "total_steps": 1}


class Toll(gymnasium.Env):
    """Six steps. Each pays its action, costs `price` times that, and takes 1 of time."""

    observation_space, action_space = spaces.Box(0, 6, (1,)), spaces.Discrete(9)

    def __init__(self, price=2.0, render_mode=None):
        self.price = float(price)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1), {}

    def step(self, action):
        self.time += 1
        info = {"cost": self.price * action, "time": 1}
        return np.zeros(1), float(action), self.time == 6, False, info


class Free(Toll):
    def step(self, action):
        return *super().step(action)[:4], {"time": 1}


class PureToll:
    observation_space, action_space = Toll.observation_space, Toll.action_space

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, time, action, key):
        return time + 1, jnp.zeros(1), action, time == 5, False, {"cost": 2 * action, "time": 1}


@pytest.mark.parametrize("repeat", [1, 4])
@pytest.mark.parametrize("task", [{"env": Toll}, {"env": PureToll, "backend": "jax"}])
def test_each_episode_s_sum_is_reported_with_their_mean(run, task, repeat):
    run_dir = run(
        **task, **RANDOM, log_info="cost", transform=TransformConfig(action_repeat=repeat)
    )
    result = jaxrl.evaluate(run_dir, episodes=5, log_info="time", trust=True)
    cost, time = result.info["cost"], result.info["time"]
    assert cost.sums == [2 * x for x in result.returns] and len(set(cost.sums)) > 1
    assert (cost.mean, time.sums) == (2 * result.mean_return, [6] * 5)
    assert cost.interval == pytest.approx([2 * x for x in result.interval])
    stored = json.loads(Path(result.out, "result.json").read_text())["info"]["time"]
    assert stored == {"mean": 6, "interval": [6, 6], "sums": [6] * 5}


def test_envpool_s_info_adds_up_to_the_return_for_a_run_that_did_not_log_it(run, capsys):
    repeated = TransformConfig(action_repeat=2)
    run_dir = run(env="HalfCheetah-v4", max_episode_steps=5, transform=repeated, **RANDOM)
    line = f"{run_dir} --episodes 3 --json --log-info reward_run --log-info reward_ctrl"
    evaluate.run(line.split())
    result = json.loads(capsys.readouterr().out)
    parts = [x["sums"] for x in result["info"].values()]
    np.testing.assert_allclose(np.sum(parts, 0), result["returns"], atol=1e-4)
    with pytest.raises(InputError, match="has no 'cots'"):
        jaxrl.evaluate(run_dir, log_info="cots")


def test_costs_are_on_screen_in_curves_in_training_and_in_exports(run, capsys):
    settings = {
        "evaluate_every": 16,
        "keep_checkpoints": "all",
        "agent": RandomConfig(rollout_length=4),
    }
    run_dir = run(env=Toll, log_info=("cost", "time"), total_steps=32, **settings)
    periodic = [json.loads(x) for x in (run_dir / "evaluations.jsonl").read_text().splitlines()]
    assert [(x["info/cost"] / x["mean_return"], x["info/time"]) for x in periodic] == [(2, 6)] * 3

    curve = jaxrl.evaluate(run_dir, checkpoint="all", episodes=3, trust=True)
    rows = list(csv.DictReader(Path(curve.out, "curve.csv").read_text().splitlines()))
    assert [point.info["time"].mean for point in curve.curve] == [6] * len(rows)
    assert float(rows[-1]["info/cost high"]) == pytest.approx(2 * float(rows[-1]["high"]))

    export.run([str(run_dir), "--trust"])
    evaluate.run([str(run_dir / "policy-32.zip"), "--trust", "--episodes", "3"])
    assert "info/time: mean 6.00 an episode (95% interval 6.00 to 6.00)" in capsys.readouterr().out


def test_another_task_reports_the_keys_that_it_has(run, tmp_path, capsys):
    run_dir = run(env=Toll, log_info=("cost", "time"), **RANDOM)
    dear = jaxrl.evaluate(run_dir, env_option={"price": 5}, episodes=2, trust=True)
    assert dear.info["cost"].mean == 5 * dear.mean_return
    free = jaxrl.evaluate(run_dir, env=Free, episodes=2, trust=True)
    assert list(free.info) == ["time"] and "info/cost is left out" in capsys.readouterr().err
    (tmp_path / "prices.csv").write_text("price\n3\n7\n")
    rows = jaxrl.evaluate(run_dir, env_params=tmp_path / "prices.csv", trust=True).rows
    assert [row.info["cost"].mean / row.mean_return for row in rows] == [3, 7]


def test_a_sum_that_is_not_finite_is_left_out_and_the_score_stays(run, capsys):
    run_dir = run(env=Toll, env_option={"price": "nan"}, log_info=("cost", "time"), **RANDOM)
    result = jaxrl.evaluate(run_dir, episodes=2, trust=True)
    assert "info/cost is left out, as it is NaN" in capsys.readouterr().err
    assert list(evaluation_at(run_dir, result.step).info) == ["time"]
