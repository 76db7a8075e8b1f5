"""--init-from: starts a run from the latest policy of another run."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from jaxrl.config import Config
from jaxrl.core import Plan, PyTree, Spec
from jaxrl.errors import require
from jaxrl.runs import folder, stored
from jaxrl.runs.checkpoints import Checkpoints
from jaxrl.runs.trees import by_path

# With other values, the same weights would compute something else.
_MUST_MATCH = "agent.network.", "agent.normalise.", "agent.shared-torso", "transform."


def initial_policy(
    config: Config[Any], plan: Plan, spec: Spec, template: PyTree
) -> tuple[PyTree, str]:
    """Loads the latest policy of the --init-from run, and returns it with its fingerprint.

    Raises if that run's spaces, network or preprocessing differ from this one's.
    """
    source = Path(config.init_from or "").expanduser()
    require(
        plan.replay is None and not plan.restarts,
        "--init-from is for agents that keep no targets, critics or covariance beside their "
        "policy, such as PPO.",
    )
    require(
        source.exists(),
        f"--init-from {source} is not a run folder. Correct it, or leave the flag out to resume a "
        "run that started from it.",
    )
    manifest, checkpoints = folder.read_manifest(source), Checkpoints(source)
    require(
        manifest.spec == stored.spec_as_json(spec),
        f"{source} played {manifest.config.get('env')}, whose spaces differ from this run's. "
        "Give its --env and --transform flags.",
    )
    theirs, ours = stored.by_flag(manifest.config), stored.by_flag(asdict(config))
    changes = [
        f"\n  --{flag}: {theirs[flag]} there, {value} here"
        for flag, value in ours.items()
        if flag.startswith(_MUST_MATCH)
        and "reward" not in flag
        and theirs.get(flag, value) != value
    ]
    require(not changes, f"{source} has other settings:{''.join(changes)}\nGive both the same.")
    step = checkpoints.choose("latest")
    needed = by_path(template).keys()
    require(
        needed and needed == checkpoints.names(step, "policy"),
        f"The policy of {source} ({manifest.agent}) is not of this agent's kind. Start from a "
        "run of experiments.bc, or of this agent.",
    )
    return checkpoints.load(step, "policy", template), checkpoints.fingerprint(step, "policy")
