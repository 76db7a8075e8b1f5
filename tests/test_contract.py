import pytest

from jaxrl.testing import Trial, checks_for
from tests.candidates import CANDIDATES

# These checks are mostly about the loop, so by default one agent for each of its paths takes them.
ABOUT_THE_LOOP = (
    *("a_new_process", "another_config", "both_rollout", "budgets_", "dict_key", "episodes_are"),
    *("evaluation_does", "intervals_", "nan_stops", "nothing_recompiles", "resume_is"),
)
ONE_FOR_EACH_PATH = "ppo", "dqn", "impala", "cem"


def marks(name, check):
    repeats = check.__name__.startswith(ABOUT_THE_LOOP) and name not in ONE_FOR_EACH_PATH
    return [pytest.mark.thorough] if repeats else []


@pytest.mark.parametrize(
    ("candidate", "check"),
    [
        pytest.param(candidate, check, id=f"{name}-{check.__name__}", marks=marks(name, check))
        for name, candidate in CANDIDATES.items()
        for check in checks_for(candidate)
    ],
)
def test_contract(candidate, check, tmp_path):
    check(Trial(candidate, tmp_path))
