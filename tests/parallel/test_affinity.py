import os
import subprocess
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from jaxrl import Task
from jaxrl.envs import ids
from jaxrl.envs.make import make_pool
from jaxrl.parallel import affinity

pytestmark = pytest.mark.skipif(not affinity.thread_ids(), reason="It needs Linux.")


def test_two_threads_share_a_core_for_a_rollout_and_are_free_after_it(monkeypatch):
    everywhere, done = os.sched_getaffinity(0), threading.Event()
    threads = [threading.Thread(target=done.wait, daemon=True) for _ in range(2)]
    for thread in threads:
        thread.start()
    both = [thread.native_id for thread in threads]
    Path(f"/proc/self/task/{both[0]}/comm").write_text("as XLA")
    monkeypatch.setattr(affinity, "_XLA_NAME", "as XLA\n")
    core = affinity.SharedCore(both[1])
    with pytest.raises(KeyError), core.held():
        first, second = map(os.sched_getaffinity, both)
        assert first == second and len(first) == 1 and os.sched_getaffinity(0) == everywhere
        raise KeyError
    assert [os.sched_getaffinity(thread) for thread in both] == [everywhere] * 2
    done.set()


def test_the_thread_that_a_pool_names_is_the_one_that_steps():
    def nanoseconds(thread):
        return int(Path(f"/proc/self/task/{thread}/schedstat").read_text().split()[0])

    task = ids.resolve(Task(env="HalfCheetah-v5"))
    with closing(make_pool(task, range(8), threads=2)) as pool:
        assert pool.stepping_thread is None
    others = affinity.thread_ids()
    with closing(make_pool(task, range(8), threads=1)) as pool:
        pool.reset()
        for _ in range(50):
            pool.step(np.zeros((8, 6), "f"))
        assert pool.stepping_thread == max(affinity.thread_ids() - others, key=nanoseconds)


def test_what_a_simulator_starts_while_it_is_pinned_is_freed_with_it(monkeypatch):
    everywhere, done = os.sched_getaffinity(0), threading.Event()
    (xla := threading.Thread(target=done.wait, daemon=True)).start()
    Path(f"/proc/self/task/{xla.native_id}/comm").write_text("like XLA")
    monkeypatch.setattr(affinity, "_XLA_NAME", "like XLA\n")
    with affinity.SharedCore(threading.get_native_id()).held():
        (thread := threading.Thread(target=done.wait, daemon=True)).start()
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        started = 0, thread.native_id, child.pid
        assert all(len(os.sched_getaffinity(x)) == 1 for x in started)
    assert all(os.sched_getaffinity(x) == everywhere for x in started)
    done.set()
    child.communicate()
