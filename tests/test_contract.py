import pytest

from jaxrl.agents.normalise import NormaliseConfig
from jaxrl.agents.ppo import PPOConfig
from jaxrl.agents.uniform import RandomConfig
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.testing import Candidate, Trial, checks_for

PPO = PPOConfig(
    rollout_length=16,
    discount=0.9,
    learning_rate=1e-2,
    learning_rate_schedule="linear",
    initial_log_std=-0.5,
    normalise_values=True,
    network=NetworkConfig(hidden_sizes=(16,)),
    normalise=NormaliseConfig(observations=True),
)

# An agent joins the suite with one line here.
CANDIDATES = {
    "ppo": Candidate(PPO),
    "ppo-box": Candidate(PPO, box=True),
    "random": Candidate(RandomConfig(16), learns=False),
    "random-box": Candidate(RandomConfig(16), box=True, learns=False),
}


@pytest.mark.parametrize(
    ("candidate", "check"),
    [
        pytest.param(candidate, check, id=f"{name}-{check.__name__}")
        for name, candidate in CANDIDATES.items()
        for check in checks_for(candidate)
    ],
)
def test_contract(candidate, check, tmp_path):
    check(Trial(candidate, tmp_path))
