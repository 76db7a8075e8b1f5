import chex
import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from jaxrl import InputError
from jaxrl.agents.dqn import DQNConfig
from jaxrl.agents.sac import SACConfig
from jaxrl.core import Box, Discrete, Hybrid, MultiDiscrete, Spec
from jaxrl.envs.convert.actions import Actions
from jaxrl.envs.convert.observations import Observations


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.Box(-0.4, 0.4, (2,), np.float64),
        spaces.Box(np.float32([0, -np.inf]), np.float32([np.inf, np.inf])),
        spaces.Box(0, 9, (2, 1), np.int64),
    ],
    ids=str,
)
@given(value=st.floats(width=32))
def test_any_output_becomes_a_legal_action(space, value):
    actions = Actions(space)
    shape = (1,) if isinstance(space, spaces.Discrete) else (1, 2)
    legal = np.asarray(actions.legalise(np.full(shape, value, np.float32)))
    assert np.isfinite(legal).all() and space.contains(legal.astype(space.dtype)[0])


def test_the_unit_range_spans_the_bounds_and_unbounded_actions_pass_through():
    actions = Actions(spaces.Box(np.float32([2, -np.inf]), np.float32([6, np.inf])))
    legal = actions.legalise(np.float32([[-1, -5], [0, 0], [0.5, 7], [3, 1]]))
    np.testing.assert_array_equal(legal, [[2, -5], [4, 0], [5, 7], [6, 1]])


def test_nested_observations_become_flat_and_32_bit():
    inner = spaces.Dict({"n": spaces.Discrete(3, start=10), "none": spaces.Box(0, 1, (0,))})
    outer = spaces.Dict({"a": inner, "x": spaces.Box(0, 1, (), np.float64)})
    observations = Observations(outer)
    assert observations.space == {"a/n": Discrete(3), "x": Box(())}
    converted = observations.convert({"x": 0.5, "a": {"n": 12, "none": np.zeros(0)}})
    assert converted == {"a/n": 2, "x": 0.5}
    assert [x.dtype for x in jax.tree.leaves(converted)] == [np.int32, np.float32]


@pytest.mark.parametrize("adapter", [Observations, Actions])
def test_other_spaces_are_refused_by_name_and_place(adapter):
    with pytest.raises(InputError, match=r"space Text \(at 1/name\) is not supported"):
        adapter(spaces.Tuple([spaces.Discrete(2), spaces.Dict(name=spaces.Text(3))]))


def test_tuples_and_several_choices_are_observed_from_0_and_become_one_hot():
    grid = spaces.MultiDiscrete([[2, 3], [1, 2]], start=[[5, 0], [-1, 0]])
    observations = Observations(spaces.Tuple([grid, spaces.Dict(on=spaces.MultiBinary(2))]))
    assert observations.space == {"0": MultiDiscrete((2, 3, 1, 2)), "1/on": Box((2,))}
    seen = observations.checked(([[6, 2], [-1, 0]], {"on": [1, 0]}), "It")
    assert jax.tree.map(np.ndarray.tolist, seen) == {"0": [1, 2, 0, 0], "1/on": [1, 0]}
    assert observations.space["0"].to_floats(seen["0"]).tolist() == [0, 1, 0, 0, 1, 1, 1, 0]
    with pytest.raises(InputError, match=r"declares observations of MultiDiscrete.* at 0"):
        observations.checked(([[6, 3], [-1, 0]], {"on": [1, 0]}), "It")


MIXED = spaces.Dict(
    aim=spaces.Box(2, 6, (2, 1)),
    gear=spaces.Discrete(3, start=-1),
    rest=spaces.Tuple([spaces.MultiBinary((1, 2)), spaces.Box(0, 9, (), np.int64)]),
)


@pytest.mark.parametrize(
    ("space", "seen"),
    [
        (spaces.MultiDiscrete([[2, 3]], start=[[1, -4]]), MultiDiscrete((2, 3))),
        (spaces.MultiBinary(3), MultiDiscrete((2, 2, 2))),
        (spaces.Tuple([spaces.Discrete(4)]), Discrete(4)),
        (spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Box(-3, 3, ())), Box((3,))),
        (MIXED, Hybrid((3, 2, 2), 3)),
    ],
    ids=str,
)
def test_structured_actions_are_legal_and_survive_the_round_trip(space, seen):
    actions = Actions(space)
    assert actions.space == seen
    space.seed(0)
    for native in [space.sample() for _ in range(10)]:
        again = actions.legalise(actions.as_agent(actions.checked(native)[None]))
        chex.assert_trees_all_close(actions.as_native(np.asarray(again)[0]), native, atol=1e-6)
    for wild in np.nan, 1e9, -1e9:
        legal = actions.legalise(np.full((1, *seen.shape), wild))
        assert space.contains(actions.as_native(np.asarray(legal)[0]))


@pytest.mark.parametrize(("agent", "fits"), [(DQNConfig, "discrete"), (SACConfig, "continuous")])
@pytest.mark.parametrize("space", [MultiDiscrete((2, 3)), Hybrid((2,), 1)], ids=str)
def test_an_agent_that_cannot_take_them_names_one_that_can(agent, fits, space):
    with pytest.raises(InputError, match=f"needs {fits} actions.* Use experiments.ppo_control"):
        agent().build(Spec(Box((1,)), space, 1))


def test_an_unbounded_action_is_noticed_until_it_is_given_bounds():
    actions = Actions(spaces.Box(np.float32([-1, 0]), np.float32([1, np.inf])))
    assert not actions.bounded and actions.within((), (1.0, 50.0)).bounded
    assert actions.within((), (1.0, 50.0)).legalise(np.float32([[0, 1]])).tolist() == [[0, 50]]
