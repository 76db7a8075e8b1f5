"""What `jaxrl envs` lists: ids, with their spaces or the reason why one is refused."""

import fnmatch
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from jaxrl.core import PyTree
from jaxrl.envs import ids
from jaxrl.envs.convert.observations import Observations
from jaxrl.envs.envpool.options import opening, pool_arguments
from jaxrl.envs.envpool.pool import actions_of
from jaxrl.envs.envpool.registry import families, import_envpool
from jaxrl.envs.jax.suites import SUITES
from jaxrl.envs.make import find_spec
from jaxrl.envs.task import Task
from jaxrl.envs.tasks import ant_maze
from jaxrl.errors import InputError, near_matches, require


class Entry(NamedTuple):
    """One line of `jaxrl envs`: an id with its spaces, or with the reason why it is refused."""

    env: str
    family: str
    observations: str = ""
    actions: str = ""
    refused: str = ""


def entries(pattern: str) -> Iterator[Entry]:
    """Lists a family's ids, or else those that contain the pattern, in which * is any text."""
    typed = pattern.strip().lower()
    suite, _, rest = typed.partition("/")
    if suite in SUITES:  # without their spaces, since making some would download data
        matching = [x for x in SUITES[suite].ids() if fnmatch.fnmatch(x.lower(), f"*{rest}*")]
        require(matching, f"No id matches {pattern!r}. `jaxrl envs {suite}` lists them all.")
        yield from (Entry(f"{suite}/{name}", suite) for name in matching)
        return
    known = families() | {ant_maze.ID: "jaxrl"}
    found = [env for env, family in known.items() if typed in (family, *family.split("."))] or [
        env for env in known if fnmatch.fnmatch(env.lower(), f"*{typed}*")
    ]
    if not found and (pooled := ids.find_in_envpool(typed)):
        found = [pooled]
    names = sorted(set(known.values()))
    require(
        found,
        f"No id matches {pattern!r}.{near_matches(typed, [*map(ids.short_name, known), *names])} "
        f"The families are {', '.join(names)}.",
    )
    for env in sorted(found, key=lambda env: (known[env], env.lower())):
        try:
            yield Entry(env, known[env], *map(_described, _spaces(env)))
        except InputError as error:
            yield Entry(env, known[env], refused=str(error))


def _spaces(env: str) -> tuple[PyTree, PyTree]:
    """Reads the spaces from EnvPool's spec, since starting each simulator would take an hour."""
    task = ids.resolve(Task(env=env))
    if env == ant_maze.ID:
        spec = find_spec(task, 1)
        return spec.obs, spec.action
    with opening(env), warnings.catch_warnings(action="ignore"):
        native = import_envpool().make_spec(env, **pool_arguments(task))
        observed, action = native.gymnasium_observation_space, native.gymnasium_action_space
        return Observations(observed).space, actions_of(task, observed, action, native).space


def _described(space: PyTree) -> str:
    if isinstance(space, dict):
        return "{" + ", ".join(f"{key}: {_described(x)}" for key, x in space.items()) + "}"
    if space.sizes:
        return f"{type(space).__name__}({', '.join(map(str, space.sizes))})"
    return f"{space.dtype}[{'x'.join(map(str, space.shape))}]"
