"""A user's environment is held to what it declares."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl import InputError, Task
from jaxrl.agents.uniform import RandomConfig
from jaxrl.envs.convert.actions import Actions
from jaxrl.envs.gymnasium.checks import checked_frame
from jaxrl.envs.make import make_pool

VECTOR, PIXELS = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (2, 2), np.uint8)
NAME, FLATTEN = "Scripted-v0", "gymnasium.wrappers:FlattenObservation"


@pytest.fixture
def scripted(monkeypatch):
    """Registers an environment whose reset and step return what they are given."""

    def register(space, obs=None, **results):
        class Scripted(gymnasium.Env):
            observation_space, action_space = space, spaces.Discrete(2)
            metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

            def __init__(self, render_mode=None):
                self.render_mode = render_mode

            def reset(self, seed=None, options=None):
                return results.get("reset", (space.sample(), None))

            def step(self, action):
                return results.get("step", (obs, 1, np.array([False]), 0, None))

            def render(self):
                return results["frames"].pop(0)

        spec = gymnasium.envs.registration.EnvSpec(NAME, Scripted, max_episode_steps=5)
        monkeypatch.setitem(gymnasium.registry, NAME, spec)
        return Scripted

    return register


class OldReset(gymnasium.Wrapper):
    def reset(self):
        return self.env.reset()


def played(frames=0, wrapper=None):
    task = Task(env=NAME, backend="gymnasium", wrapper=wrapper)
    with closing(make_pool(task, [0], render="fast" if frames else None)) as pool:
        pool.reset()
        obs = pool.step(np.zeros(1, int)).obs
        return [pool.render() for _ in range(frames)] or obs


@pytest.mark.parametrize(
    ("space", "obs", "seen"),
    [
        (spaces.Box(0, 9, (1,)), 4, [4.0]),
        (VECTOR, [[1, 2, 3]], [1.0, 2, 3]),
        (spaces.Discrete(4, start=5), np.array([8.0]), 3),
        (PIXELS, np.full((2, 2), 200.0), [[200, 200]] * 2),
    ],
)
def test_what_is_plainly_meant_is_taken(scripted, space, obs, seen):
    scripted(space, obs)
    assert played()[0].tolist() == seen


@pytest.mark.parametrize(
    ("space", "results", "message"),
    [
        (spaces.Discrete(4), {"obs": 7}, r"Discrete\(4\), and gave .*7"),
        (spaces.Discrete(4), {"obs": 1.5}, "1.5"),
        (PIXELS, {"obs": np.full((2, 2), 0.5)}, r"uint8\), and gave float64 .* from 0.5"),
        (PIXELS, {"obs": np.full((2, 2), 300)}, "to 300"),
        (VECTOR, {"obs": np.zeros(5)}, r"\(3,\).* gave float64 of shape \(5,\)"),
        (PIXELS, {"obs": np.full((2, 2), 1.0001)}, "to 1.0001"),
        (VECTOR, {"step": (np.zeros(3), None, False, False, {})}, "paid None.* Return one"),
        (VECTOR, {"step": (np.zeros(3), (1, 2), False, False, {})}, "one player's"),
        (VECTOR, {"obs": None}, "gave None"),
        (spaces.Dict(a=VECTOR), {"obs": {"b": 1}}, r"at a, and gave the keys \['b'\]"),
        (VECTOR, {"reset": np.zeros(3)}, r"reset .* must return \(obs, info\)"),
        (VECTOR, {"step": (np.zeros(3), 1, False, {})}, "step .* unlike the old Gym"),
        (VECTOR, {"step": (np.zeros(3), 1, "no", False, {})}, "True or False, not 'no'"),
        (VECTOR, {"step": (np.zeros(3), 1, False, False, [])}, "info is a dict"),
    ],
)
def test_the_rest_is_refused_by_name(scripted, space, results, message):
    scripted(space, **results)
    with pytest.raises(InputError, match=message) as refusal:
        played()
    assert NAME in str(refusal.value)


@pytest.mark.parametrize(
    ("space", "obs"),
    [(VECTOR, np.zeros(5)), (spaces.Discrete(4), -1), (spaces.Tuple([spaces.Discrete(4)]), (7,))],
)
def test_a_wrapper_does_not_hide_a_wrong_observation(scripted, space, obs):
    scripted(space, obs)
    with pytest.raises(InputError, match=f"{NAME} declares observations"):
        played(wrapper=FLATTEN)


@pytest.mark.parametrize("wrapper", [None, FLATTEN])
def test_spaces_must_be_gymnasium_s(scripted, wrapper):
    env = scripted({"a": VECTOR})
    with pytest.raises(InputError, match=r"observation_space .*spaces\.Dict.* It has \{'a'"):
        played(wrapper=wrapper)
    del env.observation_space
    with pytest.raises(InputError, match=r"observation_space .* It has none"):
        played(wrapper=wrapper)
    del scripted(VECTOR).action_space
    with pytest.raises(InputError, match=r"action_space .* It has none"):
        played(wrapper=wrapper)


def test_the_old_gym_s_methods_are_named(scripted):
    env = scripted(VECTOR, np.zeros(3))
    with pytest.raises(InputError, match=r"needs Gymnasium's reset.* OldReset has reset\(\)"):
        played(wrapper=OldReset)
    for env.render in (lambda self, mode: None), (lambda self, mode="human": None):
        with pytest.raises(InputError, match=r"needs Gymnasium's render.* has render\(mode"):
            played(frames=1)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("Pure", "--backend jax"),
        ("Plain", "set its observation_space"),
        ("Loose-v0", "must inherit"),
    ],
)
def test_a_class_in_place_of_an_id_is_told_its_way(user_module, monkeypatch, name, advice):
    module = user_module("import gymnasium\nclass Pure: ...\nclass Plain(gymnasium.Env): ...")
    spec = gymnasium.envs.registration.EnvSpec("Loose-v0", f"{module}:Pure")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with pytest.raises(InputError, match=advice):
        make_pool(Task(env=f"{module}:{name}", backend="gymnasium"), [0])


@pytest.mark.parametrize("full", [1, 255])
def test_a_frame_of_floats_may_overshoot_a_little(full):
    frame = checked_frame(np.array([[-0.0001, 0.5, 1.0001]] * 2) * full, NAME)
    assert frame[0, :, 0].tolist() == [0, 127, 255]


def test_frames_become_bytes_of_one_size(scripted):
    frames = [np.full((6, 8, 4), 0.5), np.full((6, 8), 127), np.full((3, 6, 8), 127.0)]
    scripted(VECTOR, np.zeros(3), frames=frames)
    np.testing.assert_array_equal(played(frames=3), np.full((3, 6, 8, 3), 127, np.uint8))
    for message, *frames in [
        ("needs one size", np.zeros((6, 8, 3)), np.zeros((8, 8, 3))),
        ("from -1 to -1", np.full((6, 8, 3), -1)),
        ("no rgb_array", None),
    ]:
        scripted(VECTOR, np.zeros(3), frames=frames)
        with pytest.raises(InputError, match=message):
            played(frames=2)


def test_a_loaded_policy_takes_what_training_took(scripted, run):
    scripted(spaces.Box(0, 9, (1,)), 4)
    assert jaxrl.load(run(env=NAME, agent=RandomConfig(rollout_length=1), total_steps=1))(4) in (
        0,
        1,
    )


def test_vizdoom_s_bounds_let_a_key_be_released():
    space = spaces.Box(np.finfo(float).tiny, np.finfo(float).max, (3,), float)
    assert Actions(space).legalise(np.array([[0, -1, 1.0]])).tolist() == [[0, 0, 1]]


@pytest.mark.parametrize("typed", ["(10,300)", "[10, 300]", "10,300", "(1e1, 3_00)"])
def test_an_option_is_read_as_python_or_json_writes_it(typed):
    assert Task(env_option=(f"bounds={typed}",)).options == {"bounds": [10, 300]}


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("inf", np.inf),
        ("-inf", -np.inf),
        ("(0,inf)", [0, np.inf]),
        ("[-np.inf, float('inf')]", [-np.inf, np.inf]),
        ("{1: 0.5, 'a': {2.5: (true,)}}", {1: 0.5, "a": {2.5: [True]}}),
        ('{"1": "inf"}', {"1": "inf"}),
        ("setup.inf", "setup.inf"),
    ],
)
def test_an_option_keeps_infinities_and_numbers_as_keys(typed, value):
    assert Task(env_option=f"x={typed}").options == {"x": value}
    assert Task(env_option={"x": value}).options == {"x": value}


def test_an_option_with_keys_that_no_run_folder_holds_is_refused():
    with pytest.raises(InputError, match="keys must be text or numbers"):
        Task(env_option="x={(0, 1): 2}").options  # noqa: B018


def test_a_program_may_give_floats_dicts_and_functions(run):
    options = {"g": np.float32(3)}
    settings = {"env": "Pendulum", "backend": "gymnasium", "agent": RandomConfig(rollout_length=1)}
    folder = run(**settings, total_steps=4e0, env_option=options)
    assert jaxrl.load(folder).inference.task.options == options
    with pytest.raises(InputError, match="top level of a module"):
        run(wrapper=lambda env: env)
    with pytest.raises(InputError, match="total_steps"):
        run(total_steps=4.5)
