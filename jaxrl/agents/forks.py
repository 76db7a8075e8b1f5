"""The hooks that a fork of any gradient agent has: state of its own, and an intrinsic reward."""

from dataclasses import dataclass, field

from jaxrl.core import Array, Metrics, PyTree, State, Trajectory


@dataclass(frozen=True)
class Forkable:
    """A base class of agents. `Normalised` calls its hooks, and stores `auxiliary` in the policy.

    `auxiliary` is state that the agent's gradient does not train. Every method can read it.
    """

    auxiliary: PyTree = field(default=None, kw_only=True)

    def initial_auxiliary(self, key: Array) -> PyTree:
        """Returns the first `auxiliary`; by default there is none."""
        return None

    def update_auxiliary(
        self, state: State, batch: Trajectory, key: Array
    ) -> tuple[PyTree, Metrics]:
        """Returns the next `auxiliary` and its metrics, after `learn` made `state` from `batch`."""
        return self.auxiliary, {}

    def intrinsic_reward(self, batch: Trajectory) -> Array | None:
        """Returns what is added to each transition's reward, [T, B], or None for nothing."""
        return None
