"""An experiment's command line, kept so that a run still resumes after the defaults change."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxrl.config import Config, config_type
from jaxrl.runs import agent_names, migrations, own_code, stored
from jaxrl.runs.folder import Defaults, Manifest, read_manifest
from jaxrl.runs.identity import settings_of

# Never taken from a folder: they say which run is meant, differ by seed, or name code to import.
_OWN = "env", "backend", "seed", "schedule_steps", "wrapper"


@dataclass(frozen=True)
class Command:
    """A command line's flags, and the defaults that they are applied to."""

    name: str  # of the experiment, its preset and its algorithm
    defaults: Config[Any]
    alternatives: Sequence[Config[Any]]  # the defaults of every preset and algorithm
    apply_flags: Callable[[Config[Any]], Config[Any]]
    is_sized_for_cpu: bool = False  # it has no preset, and there is one for accelerators
    without_preset: "Command | None" = None  # if the environment implied it

    @cached_property
    def config(self) -> Config[Any]:
        """The config that the flags give when applied to the defaults."""
        return _plain(self.apply_flags(self.defaults))

    @property
    def record(self) -> Defaults:
        """The defaults that a new run stores in its config.json."""
        return Defaults(self.name, stored.learning_fields(asdict(_plain(self.defaults))))

    def as_it_began(self, run_dir: Path) -> "Command":
        """Returns this command with the defaults that the folder's run started from.

        It is unchanged if the run began otherwise, such as from another preset. A preset that
        nobody asked for gives way to a run that began without it.
        """
        commands, manifest = filter(None, (self, self.without_preset)), read_manifest(run_dir)
        return next(filter(None, (x._if_it_began(run_dir, manifest) for x in commands)), self)

    def _if_it_began(self, run_dir: Path, manifest: Manifest) -> "Command | None":
        agent = type(self.defaults.agent)
        if not manifest.defaults or manifest.agent != agent_names.name_of(agent):
            return None
        now = asdict(_plain(self.defaults))
        then = migrations.with_implied(manifest.defaults.config, Config, agent)
        then = stored.learning_fields(then) | {x: now[x] for x in _OWN}
        earlier = stored.config_from(run_dir, now | then, agent)
        if own_code.program_options(earlier.env_option):
            earlier = replace(earlier, env_option=self.defaults.env_option)
        if not set(own_code.agent_code(asdict(earlier))) <= set(own_code.agent_code(now)):
            return None  # only the user names code to import
        if name := manifest.defaults.name:
            return replace(self, defaults=earlier) if name == self.name else None
        presets = (x for x in (self.defaults, *self.alternatives) if type(x.agent) is agent)
        own, *rivals = (settings_of(_plain(x)) for x in presets)
        began, typed = settings_of(earlier), settings_of(self.config)
        same = migrations.is_its_preset(self.defaults.experiment, began, own, rivals, typed)
        return replace(self, defaults=earlier) if same else None


def _plain(config: Config[Any]) -> Config[Any]:
    return stored.checked(config, config_type(type(config.agent)))
