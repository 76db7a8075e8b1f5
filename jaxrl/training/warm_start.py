"""--init-from: a run whose first policy is another run's last."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from jaxrl.core import Plan, PyTree, Spec
from jaxrl.errors import require
from jaxrl.runs import folder
from jaxrl.runs.checkpoints import Checkpoints, by_path
from jaxrl.training import stored
from jaxrl.training.config import Config

# With other values, the same weights would compute something else.
_MUST_MATCH = "network", "normalise", "shared_torso"


def initial_policy(
    config: Config[Any], plan: Plan, spec: Spec, template: PyTree
) -> tuple[PyTree, str]:
    """The policy, and a fingerprint of it."""
    source = Path(config.init_from or "").expanduser()
    require(
        plan.replay is None and not plan.restarts,
        "--init-from is for agents that keep no targets, critics or covariance beside their "
        "policy, such as PPO.",
    )
    manifest, checkpoints = folder.read_manifest(source), Checkpoints(source)
    require(
        manifest.spec == stored.spec_as_json(spec),
        f"{source} played {manifest.config.get('env')}, whose spaces differ from this run's. "
        "Give its --env and --transform flags.",
    )
    theirs, ours = manifest.config.get("agent", {}), asdict(config.agent)
    for name in set(_MUST_MATCH) & set(theirs) & set(ours):
        wanted = msgspec.json.decode(msgspec.json.encode(ours[name]))
        found = wanted | theirs[name] if isinstance(wanted, dict) else theirs[name]
        require(
            found == wanted,
            f"{source} has --agent.{name.replace('_', '-')} {found}, and this run {wanted}. "
            "Give both the same.",
        )
    step = checkpoints.choose("latest")
    needed = by_path(template).keys()
    require(
        needed and needed == checkpoints.names(step, "policy"),
        f"The policy of {source} ({manifest.agent}) is not of this agent's kind. Start from a "
        "run of experiments.bc, or of this agent.",
    )
    return checkpoints.load(step, "policy", template), checkpoints.fingerprint(step, "policy")
