"""The hooks that a fork of any gradient agent has: state of its own, and an intrinsic reward."""

from dataclasses import dataclass, field

from jaxrl.core import Array, Metrics, PyTree, State, Trajectory


@dataclass(frozen=True)
class Forkable:
    """A base class of agents. `Normalised` calls its hooks, and stores `fork_state` in the policy.

    `fork_state` is state that the agent's gradient does not train. Every method can read it.
    """

    fork_state: PyTree = field(default=None, kw_only=True)

    def initial_fork_state(self, key: Array) -> PyTree:
        """Returns the first `fork_state`; by default there is none."""
        return None

    def update_fork_state(
        self, state: State, batch: Trajectory, key: Array
    ) -> tuple[PyTree, Metrics]:
        """Returns the next `fork_state` and metrics, after `learn` made `state` from `batch`."""
        return self.fork_state, {}

    def added_to_rewards(self, batch: Trajectory) -> Array | None:
        """Returns an intrinsic reward for each transition, [T, B], or None for none."""
        return None
