"""SAC with resets (arXiv:2205.07802) that logs its dormant units: python sac_resets.py"""

from dataclasses import dataclass, replace

import jaxrl
from experiments import sac_control
from jaxrl.agents.sac import SAC, SACConfig
from jaxrl.core import Agent, Array, Metrics, Spec, State, Trajectory
from jaxrl.networks.inputs import Prepare


@dataclass(frozen=True, kw_only=True)
class ResetConfig(SACConfig):
    reset_every: int = 20_000
    """Updates between two resets."""
    kept: float = 0.0
    """The share of each weight that stays. Above 0, this is shrink and perturb."""

    def make_agent(self, spec: Spec, prepare: Prepare) -> Agent:
        return ResetSAC(self, spec, prepare)


@dataclass(frozen=True)
class ResetSAC(SAC):
    config: ResetConfig

    @property
    def weights_period(self) -> int:
        return self.config.reset_every

    def change_weights(self, state: State, key: Array) -> State:
        kept, fresh = self.config.kept, self.init(key)  # its optimisers and temperature are new too
        return self.map_weights(lambda _, new, old: (1 - kept) * new + kept * old, fresh, state)

    def update_fork_state(self, state: State, batch: Trajectory, _: Array) -> tuple[None, Metrics]:
        dormant = {}  # units with under a tenth of their layer's mean activity (arXiv:2302.12902)
        for layer, x in self.activations(state, batch).items():
            activity = abs(x).mean(axis=-2)
            dormant[f"dormant/{layer}"] = (activity <= activity.mean(-1, keepdims=True) / 10).mean()
        return None, dormant


AGENT = ResetConfig(**vars(sac_control.DEFAULTS.agent))
DEFAULTS = replace(sac_control.DEFAULTS, experiment="sac_resets", agent=AGENT)

if __name__ == "__main__":
    jaxrl.run_experiment(DEFAULTS)
