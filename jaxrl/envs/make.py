"""Opens a pool for a resolved task."""

from collections.abc import Sequence

from jaxrl.core import Spec
from jaxrl.envs.envpool_pool import EnvPool
from jaxrl.envs.gymnasium_pool import GymnasiumPool
from jaxrl.envs.pool import Pool
from jaxrl.envs.task import Task


def make_pool(
    task: Task, seeds: Sequence[int], *, threads: int | None = None, render: bool = False
) -> Pool:
    """One environment for each seed."""
    if task.backend == "gymnasium":
        return GymnasiumPool(task, seeds, render)
    return EnvPool(task, seeds, threads, render)


def spec_of(pool: Pool, num_envs: int) -> Spec:
    return Spec(pool.observations.space, pool.actions.space, num_envs)
