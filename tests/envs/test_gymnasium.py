import subprocess
import sys

import pytest

from jaxrl import InputError, evaluate
from jaxrl.testing import probe
from jaxrl.testing.trial import logged_episodes, rollout

SOURCE = """
import gymnasium
import numpy
from gymnasium import spaces, wrappers


def shape(env):
    return wrappers.TransformReward(env, lambda reward: numpy.array(reward + 10))


class Duel(gymnasium.Env):
    observation_space = spaces.Tuple([spaces.Discrete(2)] * 2)
    action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

    def reset(self, seed=None, options=None):
        return (0, 1), {}

    def step(self, actions):
        return (0, 1), (-3.0, 3.0), True, False, {}


class SecondSeat(gymnasium.Wrapper):
    observation_space = action_space = spaces.Discrete(2)

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0][1], {}

    def step(self, action):
        obs, rewards, *rest = self.env.step((0, action))
        return obs[1], rewards[1], *rest


class OwnScore(gymnasium.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {"raw_reward": -2.0}


def forgets_to_return(env):
    pass


gymnasium.register(__name__ + "-v0", Duel)
"""


def logged_returns(run_dir):
    return {row["return"] for row in logged_episodes(run_dir)}


def test_the_agent_gets_shaped_rewards_and_the_scores_stay_raw(run, user_module):
    run_dir = run(env=probe("Const"), wrapper=f"{user_module(SOURCE)}:shape")
    assert rollout(run_dir)[0].steps.reward.max() == 11
    assert logged_returns(run_dir) == {5}
    assert evaluate(run_dir, episodes=2, trust=True).returns == [5, 5]


def test_a_wrapper_can_state_the_score(run, user_module):
    assert logged_returns(run(env=probe("Const"), wrapper=f"{user_module(SOURCE)}:OwnScore")) == {
        -10
    }


def test_one_seat_of_a_two_player_game(run, user_module, tmp_path):
    module = user_module(SOURCE)
    with pytest.raises(InputError, match="Pick one player's with a --wrapper"):
        run(env=f"{module}:{module}-v0", run_dir=tmp_path / "both")
    assert logged_returns(run(env=f"{module}:{module}-v0", wrapper=f"{module}:SecondSeat")) == {3}


def test_bad_modules_are_named_and_leave_no_folder(run, user_module, tmp_path):
    module = user_module(SOURCE)
    for settings, message in [
        ({"wrapper": "absent:wrap"}, "Cannot import the wrapper absent:wrap"),
        ({"wrapper": f"{module}:absent"}, "Cannot import the wrapper"),
        ({"wrapper": f"{module}:forgets_to_return"}, "must return a Gymnasium environment"),
        ({"env": "absent:Thing-v0"}, "cannot make absent:Thing-v0"),
        ({"env": f"{module}:Thing-v0"}, "cannot make"),
        ({"backend": "gymnasium", "env_option": ("gravity=3",)}, "gravity"),
        ({"env": "FrozenLake", "backend": "gymnasium", "env_option": ("map_name=9x9",)}, "9x9"),
        ({"wrapper": "gymnasium.wrappers:TimeLimit"}, "as its one argument"),
    ]:
        with pytest.raises(InputError, match=message):
            run(**settings)
    assert not (tmp_path / "run").exists()


SCRIPT = """
import gymnasium, jaxrl
from jaxrl.agents.uniform import RandomConfig

def pay_two(env):
    class Paying(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"raw_reward": 2.0}

    return Paying(env)

if __name__ == "__main__":
    settings = {"num_envs": 1, "env_workers": 1, "total_steps": 64, "run_dir": "run"}
    agent = RandomConfig(rollout_length=16)
    jaxrl.train(jaxrl.Config(agent=agent, env="CartPole", wrapper=pay_two, **settings))
"""


def test_a_script_s_own_wrapper_reaches_workers_and_another_process(tmp_path, monkeypatch):
    (tmp_path / "paying_script.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    subprocess.run([sys.executable, "paying_script.py"], check=True)
    rows = logged_episodes(tmp_path / "run")
    assert rows and all(row["return"] == 2 * row["length"] for row in rows)
    with pytest.raises(InputError, match="paying_script:pay_two"):
        evaluate("run")
    result = evaluate("run", episodes=1, trust=True)
    assert result.returns == [2 * result.lengths[0]]
