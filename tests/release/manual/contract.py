import pytest
from my_idea import RewardPPOConfig

from jaxrl.agents.normalise import NormaliseConfig
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.testing import Candidate, Trial, checks_for

SMALL = RewardPPOConfig(
    rollout_length=16,
    discount=0.9,
    learning_rate=1e-2,
    learning_rate_schedule="linear",
    normalise_values=True,
    network=NetworkConfig(hidden_sizes=(16,)),
    normalise=NormaliseConfig(observations=True),
)
CANDIDATE = Candidate(SMALL)


@pytest.mark.parametrize("check", checks_for(CANDIDATE))
def test_contract(check, tmp_path):
    check(Trial(CANDIDATE, tmp_path))
