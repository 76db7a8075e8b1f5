"""Refuses environments, networks, rollouts and replay that cannot fit in this machine's memory."""

from contextlib import closing

import jax

from jaxrl.core import Plan, ReplayConfig, Spec, State
from jaxrl.envs.make import make_pool
from jaxrl.envs.task import Task
from jaxrl.errors import require
from jaxrl.machine import available_bytes, resident_bytes
from jaxrl.replay.ring import Ring
from jaxrl.spaces import placeholders

SAMPLE = 32  # environments
PRIORITY_BYTES = 32  # for each slot, at most


def require_envs_fit(task: Task, count: int) -> None:
    """A few environments are opened, to see what each takes."""
    if count > 16 * SAMPLE:
        before = resident_bytes()
        with closing(make_pool(task, range(SAMPLE))) as pool:
            pool.reset()
            each = (resident_bytes() - before) / SAMPLE
        # Part of that is the pool's own, so only a clear excess is refused.
        require_fits(int(each * count * 0.75), f"{count:,} environments need over", "--num-envs")


def require_state_fits(state: State, seeds: int) -> None:
    leaves, size = jax.tree.leaves(state), sum(x.size for x in jax.tree.leaves(state.policy))
    require_fits(
        2 * seeds * sum(x.size * x.dtype.itemsize for x in leaves),  # and a copy, as it is saved
        f"A policy of {size:,} numbers and its learner need",
        "--agent.network.hidden-sizes",
    )


def require_rollout_fits(spec: Spec, plan: Plan, lag: int) -> None:
    obs = placeholders(spec.obs, plan.rollout_length + 1, spec.num_envs)
    require_fits(
        # Those in flight, and for a moment the old and the new.
        (lag + 2) * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(obs)),
        f"Rollouts of {spec.num_envs} environments x {plan.rollout_length} steps need",
        "--num-envs or --agent.rollout-length",
    )


def require_replay_fits(ring: Ring, config: ReplayConfig, seeds: int) -> None:
    require_fits(
        seeds * (ring.nbytes + config.prioritised * PRIORITY_BYTES * ring.length * ring.num_envs),
        f"A replay of {config.capacity * seeds:,} steps needs",
        "--agent.replay.capacity",
    )
    require_fits(
        # Two draws, on the host and on the device.
        4 * seeds * ring.window_bytes * config.batch_size,
        f"Batches of {config.batch_size:,} windows of {ring.window} steps need",
        "--agent.replay.batch-size or --agent.n-steps",
    )


def require_fits(needed: int, subject: str, flags: str) -> None:
    installed = available_bytes()
    require(
        needed <= installed,
        f"{subject} {needed / 1e9:,.1f} GB, and this machine has {installed / 1e9:,.1f} GB. "
        f"Lower {flags}.",
    )
