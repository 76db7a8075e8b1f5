"""Refuses rollouts and replay that cannot fit in this machine's memory."""

import jax

from jaxrl.core import Plan, ReplayConfig, Spec
from jaxrl.errors import require
from jaxrl.machine import available_bytes
from jaxrl.replay.ring import Ring
from jaxrl.spaces import placeholders

PRIORITY_BYTES = 32  # for each slot, at most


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
