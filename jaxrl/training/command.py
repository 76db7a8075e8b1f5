"""An experiment's command line, which means the same for a run after the defaults have changed."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from jaxrl.runs import agent_names
from jaxrl.runs.folder import Defaults, read_manifest
from jaxrl.training import stored
from jaxrl.training.config import Config


@dataclass(frozen=True)
class Command:
    name: str  # of the experiment, its preset and its algorithm
    defaults: Config[Any]
    alternatives: Sequence[Config[Any]]  # the defaults of every preset and algorithm
    apply_flags: Callable[[Config[Any]], Config[Any]]

    @property
    def record(self) -> Defaults:
        """What a new run stores."""
        return Defaults(self.name, stored.learning_fields(asdict(self.defaults)))

    def config_for(self, run_dir: Path) -> Config[Any]:
        """The flags, applied to the defaults with which the folder's run began.

        Today's defaults apply if it began otherwise, such as from another preset.
        """
        manifest, agent = read_manifest(run_dir), type(self.defaults.agent)
        defaults = self.defaults
        if manifest.defaults and manifest.agent == agent_names.name_of(agent):
            # These three say which run is meant.
            own = {name: getattr(defaults, name) for name in ("env", "backend", "seed")}
            fields = asdict(defaults) | stored.learning_fields(manifest.defaults.config) | own
            earlier = stored.config_from(run_dir, fields, agent)
            if manifest.defaults.name == self.name or (
                manifest.defaults.name is None and self._is_nearest_to(earlier)
            ):
                defaults = earlier
        return self.apply_flags(defaults)

    def _is_nearest_to(self, config: Config[Any]) -> bool:
        """A run of format 1 does not name its preset, so the most similar one is taken for it."""
        rivals = [x for x in self.alternatives if type(x.agent) is type(config.agent)]
        own, *others = (
            len(stored.learning_changes(config, replace(x, env=config.env)))
            for x in (self.defaults, *rivals)
        )
        return own <= min(others, default=own)
