"""The speed benchmark runs on today's jaxrl."""

import time
from contextlib import closing
from dataclasses import replace

from benchmarks import time_jaxrl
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
