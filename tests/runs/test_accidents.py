"""What a kill, a careless copy or a stray line does to a run folder."""

import gc
import resource
import shutil
import threading

import jax
import numpy as np
import pytest

from jaxrl import InputError, evaluate
from jaxrl.parallel.runtime import uncached
from jaxrl.runs.events import Event, add_event, read_events
from jaxrl.runs.logs import Logs
from jaxrl.runs.orbax_items import save_item
from jaxrl.sweeps.status import statuses


def test_a_copy_without_empty_files_and_with_a_stray_last_line_resumes(run):
    folder = run(schedule_steps=256)
    for path in [x for x in folder.rglob("*") if x.is_file() and not x.stat().st_size]:
        path.unlink()
    for name in "metrics.jsonl", "episodes.csv":
        with (folder / name).open("ab") as log:
            log.write(b"\xff garbage\n")
    assert read_events(run(total_steps=256))[-2].kind == "resumed exactly"
    assert "garbage" not in (folder / "metrics.jsonl").read_text()


def test_an_event_that_was_cut_short_does_not_take_the_next_with_it(tmp_path):
    add_event(tmp_path, Event("started", 0))
    add_event(tmp_path, Event("failed", 5))
    log = tmp_path / "events.jsonl"
    log.write_bytes(log.read_bytes()[:-9])
    add_event(tmp_path, Event("done", 9))
    assert [event.kind for event in read_events(tmp_path)] == ["started", "done"]
    assert len(log.read_text().splitlines()) == 3


def test_a_stray_line_among_the_rows_that_are_kept_is_damage(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(text := 'garbage\n{"step": 5}\n')
    with pytest.raises(InputError, match="is damaged"):
        Logs(tmp_path, 5)
    assert (tmp_path / "metrics.jsonl").read_text() == text and not list(tmp_path.glob(".*"))


def test_a_damaged_checkpoint_is_left_out_of_a_curve(run, capsys):
    folder = run()
    (folder / "checkpoints/0/policy/checksums.json").write_text("")
    assert [point.step for point in evaluate(folder, checkpoint="all", episodes=1).curve] == [128]
    assert "step 0 is left out" in capsys.readouterr().err


def test_a_run_that_was_killed_as_it_started_is_stale(run):
    folder = run()
    shutil.rmtree(folder / "checkpoints")
    for name in "episodes.csv", "metrics.jsonl", "events.jsonl":
        (folder / name).unlink()
    assert [status.state for status in statuses([folder])] == ["stale"]


def test_threads_that_leave_in_any_order_leave_the_compilation_cache_on():
    name = "jax_persistent_cache_min_compile_time_secs"
    before, entered, left = jax.config.values[name], threading.Event(), threading.Event()

    def other():
        with uncached():
            entered.set()
            left.wait()

    with uncached():
        (thread := threading.Thread(target=other)).start()
        entered.wait(0.2)
    left.set()
    thread.join()
    assert jax.config.values[name] == before


def test_a_write_that_fails_is_one_short_error(tmp_path, caplog):
    weights = np.random.default_rng(0).random(2**21)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, limits[1]))
    try:
        with pytest.raises(OSError, match=r"^\[Errno 27\] File too large$"):
            save_item(tmp_path / "policy", dict.fromkeys("abcd", weights))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    gc.collect()
    assert "Traceback" not in caplog.text
