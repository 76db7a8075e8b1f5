"""The speed benchmarks run on today's jaxrl."""

import json
import time
from contextlib import closing
from dataclasses import replace

from benchmarks import half_pools, time_jaxrl
from benchmarks.rows import ROWS
from benchmarks.timing import Contestant


def test_every_row_has_a_config():
    for row in ROWS.values():
        assert time_jaxrl.config_for(row).agent.rollout_length == row.rollout_length


def test_the_rest_between_turns_is_not_timed():
    row = replace(ROWS["ppo-cartpole"], jaxrl_rollouts=3)
    with closing(Contestant("jaxrl", row, threads=1, shareable=True)) as contestant:
        contestant.take_turn()
        time.sleep(2)
        contestant.take_turn()
    last = contestant.intervals[-1]
    assert last.steps == 3 * row.rollout_size and last.seconds < 2
    assert 0.05 < last.collect_share < 1


def test_half_pools_are_timed_beside_bare_steps_without_losing_step(tmp_path):
    half_pools.main(num_envs=2, length=2, turns=1, out=(out := tmp_path / "results.json"))
    results = json.loads(out.read_text())
    assert [*results] == ["compiled", "from Python"]
    for way in results.values():
        [turn] = way["steps_per_second"]
        assert way["ratio"] == turn["halves"] / turn["one pool"]
