"""Refuses a rollout that cannot fit in this machine's memory."""

import os

import jax
import numpy as np

from jaxrl.core import Box, Plan, Spec
from jaxrl.errors import require


def require_rollout_fits(spec: Spec, plan: Plan) -> None:
    row = sum(
        space.size * np.dtype(space.dtype).itemsize if isinstance(space, Box) else 4
        for space in jax.tree.leaves(spec.obs)
    )
    # Two rollouts exist for a moment, the old one and the new.
    needed = 2 * row * spec.num_envs * (plan.rollout_length + 1)
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    require(
        needed <= installed,
        f"Rollouts of {spec.num_envs} environments x {plan.rollout_length} steps need "
        f"{needed / 1e9:,.1f} GB for their observations, and this machine has "
        f"{installed / 1e9:,.1f} GB. Lower --num-envs or --agent.rollout-length.",
    )
