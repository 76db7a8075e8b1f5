import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from jaxrl import InputError
from jaxrl.core import Box, Discrete
from jaxrl.envs.spaces import Actions, Observations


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
@pytest.mark.parametrize(
    "space",
    [spaces.MultiDiscrete([2, 2]), spaces.MultiBinary(2), spaces.Tuple([spaces.Discrete(2)])],
    ids=str,
)
def test_other_spaces_are_refused_by_name(adapter, space):
    with pytest.raises(InputError, match=f"space {type(space).__name__} is not supported"):
        adapter(space)


def test_an_unbounded_action_is_noticed_until_it_is_given_bounds():
    actions = Actions(spaces.Box(np.float32([-1, 0]), np.float32([1, np.inf])))
    assert not actions.bounded and actions.within((), (1.0, 50.0)).bounded
    assert actions.within((), (1.0, 50.0)).legalise(np.float32([[0, 1]])).tolist() == [[0, 50]]
