import numpy as np
import pytest

from jaxrl import InputError
from jaxrl.core import State
from jaxrl.parallel.hosts import Hosts
from jaxrl.runs import replay_files
from jaxrl.runs.checkpoints import Checkpoints, Record
from jaxrl.runs.replay_files import ReplayFiles, SavedReplay

LENGTH = 20


def ring(newest):
    """Each row holds its number. Only the newest is marked, so a save changes it afterwards."""
    rows = np.arange(max(newest + 1 - LENGTH, 0), newest + 1)
    columns = {"row": np.zeros((LENGTH, 1), int), "newest": np.zeros((LENGTH, 1), int)}
    columns["row"][rows % LENGTH, 0], columns["newest"][newest % LENGTH] = rows, 1
    return SavedReplay(columns, newest, {"steps": np.array(newest)})


def save(checkpoints, *steps):
    for step in steps:
        checkpoints.save(Record(step), State((), ()), ring(step))
        checkpoints.prune("all")


def assert_loads(folder, step):
    state = Checkpoints(folder).load_replay(step, ring(0).columns)
    np.testing.assert_equal(state, ring(step))


@pytest.fixture(autouse=True)
def four_rows_a_file(monkeypatch):
    monkeypatch.setattr(replay_files, "SEGMENT_BYTES", 64)


def test_the_latest_two_load_and_only_their_rows_stay_on_disk(tmp_path):
    checkpoints, steps = Checkpoints(tmp_path), [3, 4, 15, 26, 90, 95]
    for index, step in enumerate(steps):
        save(checkpoints, step)
        for kept in steps[max(index - 1, 0) : index + 1]:
            assert_loads(tmp_path, kept)
    assert min(int(path.name.split("-")[0]) for path in tmp_path.glob("replay/*")) == 71
    assert sorted(path.parent.name for path in tmp_path.glob("checkpoints/*/replay")) == [
        "90",
        "95",
    ]


def test_a_save_writes_the_new_rows_only_after_a_resume_too(tmp_path):
    save(Checkpoints(tmp_path), 15)
    before = {path: path.stat().st_ino for path in tmp_path.glob("replay/*")}
    resumed = Checkpoints(tmp_path)
    resumed.load_replay(15, ring(0).columns)
    save(resumed, 17)
    assert before == {path: path.stat().st_ino for path in before}
    [new] = set(tmp_path.glob("replay/*")) - set(before)
    assert new.name.startswith("15-18-")
    assert_loads(tmp_path, 17)


@pytest.mark.parametrize("damage", [lambda p: p.unlink(), lambda p: p.write_bytes(b"\x80\x04K")])
def test_a_damaged_file_is_named_and_the_checkpoint_before_still_loads(tmp_path, damage):
    save(Checkpoints(tmp_path), 5, 7)
    damage(next(tmp_path.glob("replay/5-8-*")))
    step, fault = Checkpoints(tmp_path).latest_sound(to_resume=True)
    assert step == 5 and "5-8-" in fault
    assert_loads(tmp_path, 5)
    assert Checkpoints(tmp_path).latest_sound() == (7, "")  # evaluation needs no replay
    damage(next(tmp_path.glob("replay/0-4-*")))  # which both need
    with pytest.raises(InputError, match=r"0-4-.*evaluated but not trained"):
        Checkpoints(tmp_path).latest_sound(to_resume=True)


@pytest.mark.parametrize(("before", "now"), [(2, 1), (1, 3), (2, 3)])
def test_another_number_of_hosts_takes_over_the_environments(tmp_path, before, now):
    whole = np.arange(LENGTH * 6).reshape(LENGTH, 6)
    items = [tmp_path / f"item{rank}" for rank in range(before)]
    for rank, item in enumerate(items):
        own = whole[:, Hosts(rank, before).share(6)]
        state = SavedReplay({"x": own}, 25, {"priorities": -own, "highest": np.array(rank)})
        ReplayFiles(tmp_path, Hosts(rank, before)).save(state, item)
    for hosts in (Hosts(rank, now) for rank in range(now)):
        own, files = whole[:, hosts.share(6)], ReplayFiles(tmp_path, hosts)
        state = files.load(items, {"x": np.zeros_like(own)})
        np.testing.assert_equal((state[:2], state.other["priorities"]), (({"x": own}, 25), -own))
        files.save(state, again := tmp_path / f"again{hosts.rank}")
        np.testing.assert_equal(ReplayFiles(tmp_path).load([again], {"x": 0 * own}), state)
