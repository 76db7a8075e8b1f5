import sys

import pytest

from benchmarks.time_to_score import race


def logs(text, then="import time; time.sleep(600)"):
    write = f"import sys; print({text!r}, end='', file=open(sys.argv[2] + '/episodes.csv', 'w'))"
    return [sys.executable, "-c", f"{write}; {then}"]


def rows(returns):
    return "step,return\n" + "".join(f"{10 * i},{x}\n" for i, x in enumerate(returns, 1))


def test_a_race_ends_at_the_first_twenty_episodes_that_average_the_goal():
    # One lucky first episode is no score. Episodes 22 to 41 have the mean 31.5.
    outcome = race(logs(rows([100, *range(2, 60)])), 31)
    assert (outcome.reached, outcome.step, outcome.score) == (True, 410, 31.5)


def test_a_run_that_ends_short_of_the_goal_has_not_reached_it():
    outcome = race(logs(rows([1] * 20) + "210,99999", then="pass"), 31)  # a line cut short
    assert (outcome.reached, outcome.step, outcome.score) == (False, 200, 1)


def test_a_run_is_stopped_when_patience_ends():
    assert not race(logs(rows([1] * 20)), 31, patience=0).reached


def test_a_failure_is_no_result():
    with pytest.raises(RuntimeError, match="failed:\nno such task"):
        race(logs(rows([]), then="sys.exit('no such task')"), 31)
