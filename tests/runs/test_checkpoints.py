import chex
import jax.numpy as jnp
import pytest

from jaxrl import InputError, RunError
from jaxrl.core import State
from jaxrl.runs import checkpoints as module
from jaxrl.runs.checkpoints import Checkpoints, Record

STATE = State({"a/b": jnp.arange(3.0), "c": (jnp.int32(7), None)}, {"m": jnp.ones((2, 2))})


def save_scores(folder, scores, keep):
    checkpoints = Checkpoints(folder)
    for step, score in enumerate(scores):
        checkpoints.save(Record(step, recent_returns=() if score is None else (score,)), STATE)
        checkpoints.prune(keep)
    return checkpoints


@pytest.mark.parametrize(
    ("keep", "steps"), [(1, [1, 4]), (2, [1, 3, 4]), (3, [1, 2, 3, 4]), ("all", [0, 1, 2, 3, 4])]
)
def test_the_latest_and_the_best_are_kept(tmp_path, keep, steps):
    checkpoints = save_scores(tmp_path, [None, -1.0, -5.0, -3.0, -4.0], keep)
    assert checkpoints.steps() == steps
    assert (checkpoints.choose("best"), checkpoints.choose("latest")) == (1, 4)
    chex.assert_trees_all_equal(checkpoints.load(1, "policy", STATE.policy), STATE.policy)
    chex.assert_trees_all_equal(checkpoints.load(4, "learner", STATE.learner), STATE.learner)
    with pytest.raises(InputError, match="policy only"):
        checkpoints.load(1, "learner", STATE.learner)


def test_arrays_of_another_shape_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"m is \(2, 2\), where the config needs \(3,\)"):
        save_scores(tmp_path, [0.0], 2).load(0, "learner", {"m": jnp.ones(3)})


def test_one_changed_byte_is_noticed(tmp_path):
    checkpoints = save_scores(tmp_path, [0.0], 2)
    chunk = tmp_path / "checkpoints/0/learner/m/0.0"
    *head, last = chunk.read_bytes()
    chunk.write_bytes(bytes([*head, last ^ 1]))
    with pytest.raises(InputError, match="has changed since it was saved"):
        checkpoints.load(0, "learner", STATE.learner)


def test_a_failed_save_is_an_error_and_costs_no_checkpoint(tmp_path, monkeypatch):
    checkpoints = save_scores(tmp_path, [0.0], 1)

    def disk_full(record):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(module, "as_json", disk_full)
        checkpoints.save(Record(1), STATE)
    assert checkpoints.steps() == [0]
    checkpoints.save(Record(1), STATE)
    assert checkpoints.steps() == [0, 1]
