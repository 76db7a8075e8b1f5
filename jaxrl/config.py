"""A run's config: what is learned, which is fixed, and how the run operates, which is free."""

import importlib.util
import math
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from jaxrl.core import AgentConfig
from jaxrl.envs.task import Task
from jaxrl.errors import require, require_range

DeviceName: TypeAlias = Literal["auto", "cpu", "gpu", "tpu"]
ReplayPlace: TypeAlias = Literal["auto", "device", "host"]
AgentConfigT = TypeVar("AgentConfigT", bound=AgentConfig)

MAX_ENVS = 65_536
MAX_ACTORS = 256
MAX_LAG = 64
MAX_THREADS = 1024
MAX_EPISODES = 10**6  # of an evaluation


@dataclass(frozen=True, kw_only=True)
class HostsConfig:
    """Under srun or mpirun, or on a TPU pod, these are found by themselves."""

    count: int | None = None
    """Processes that train this run together. 1 trains alone, even under srun or mpirun."""
    rank: int | None = None
    """This process's number, from 0. Host 0 writes the logs."""
    coordinator: str | None = None
    """HOST:PORT at which host 0 listens for the others."""

    def __post_init__(self) -> None:
        require_range(self, "count", 1)
        require_range(self, "rank", 0, (self.count or math.inf) - 1)
        require(
            (self.rank is None) == (self.coordinator is None) and (self.count or self.rank is None),
            "Give --hosts.count, --hosts.rank and --hosts.coordinator together.",
        )
        name, _, port = (self.coordinator or "any:1").rpartition(":")
        require(
            name and port.isdecimal() and 0 < int(port) < 2**16,
            f"--hosts.coordinator takes HOST:PORT, such as node1:12355, not {self.coordinator}.",
        )


@dataclass(frozen=True, kw_only=True)
class WandbConfig:
    """Weights & Biases, which needs the wandb extra."""

    project: str | None = None
    """Naming a project turns tracking on."""
    entity: str | None = None
    """The team or user that owns the project."""
    tags: tuple[str, ...] = ()
    """Labels for the run."""
    notes: str | None = None
    """A description of the run."""

    def check(self) -> None:
        """Refuses options without a project, and a project without the package."""
        require(
            self.project or self == WandbConfig(), "The --wandb options need a --wandb.project."
        )
        require(
            not set(self.project or "") & set("/\\#?%:"),
            f"A --wandb.project has none of / \\ # ? % : in it, unlike {self.project}. Name its "
            "team with --wandb.entity.",
        )
        require(
            not self.project or importlib.util.find_spec("wandb"),
            '--wandb.project needs the wandb extra. In the checkout: pip install ".[wandb]"',
        )


@dataclass(frozen=True, kw_only=True)
class Operation:
    """These may change when a run resumes."""

    total_steps: int = 1_000_000
    """The budget in agent steps over all environments, rounded up to whole rollouts."""
    total_episodes: int | None = None
    """A budget in finished episodes, which takes the place of total-steps."""
    total_updates: int | None = None
    """An offline run's budget. It learns from --dataset alone, and its steps are its updates."""
    run_dir: str | None = None
    """None is runs/<experiment>/<env>/seed<N>."""
    experiment: str = "custom"
    """Names the default run folder."""
    device: DeviceName = "auto"
    """Auto takes an accelerator if JAX finds one."""
    devices: int | None = None
    """How many of each host's devices learn. None is one accelerator, or all on several hosts."""
    actor_devices: int = 0
    """How many of them only act. With 0 the actors use the learner's."""
    repeatable: bool = False
    """A GPU uses only operations that give the same bits in every run, which is slower."""
    hosts: HostsConfig = HostsConfig()
    xla_threads: int | None = None
    """XLA's CPU threads. None is one per CPU; 1 is faster for small networks and batches."""
    cpu_devices: int = 1
    """Without --devices, a CPU learns as up to this many, each with a thread. For large batches."""
    cpu_kernel: bool = True
    """A CPU computes layers with jaxrl's C++ kernel, built on first use, instead of with XLA."""
    env_threads: int | None = None
    """EnvPool's threads. None is one per CPU, or one in all for the cheapest environments."""
    env_workers: int = 0
    """Processes that step Gymnasium environments, for each pool. With 0, this one does."""
    compile_rollout: bool = True
    """Step the environments from within a compiled rollout, where the device can."""
    iterations_per_call: int | None = None
    """The most iterations in one call, on JAX environments. None aims at half a second."""
    replay_on: ReplayPlace = "auto"
    """Where replay is kept. Auto is where a resumed run had it, or else the device if it fits."""
    log_every: int = 10_000
    """Steps between rows of metrics.jsonl."""
    checkpoint_every: int | None = None
    """Steps between checkpoints; None is a tenth of total-steps."""
    checkpoint_seconds: float = 600.0
    """Also save when the last checkpoint is this old."""
    keep_checkpoints: int | Literal["all"] | None = None
    """How many of the latest to keep beside the best. None is 2, or what the run kept so far."""
    exact_resume_seconds: float = 1800.0
    """The longest that a resume may replay actions for. Past it, or at 0, episodes start afresh."""
    evaluate_every: int | None = None
    """Steps between evaluations, beside the first and last step. They pick the best checkpoint."""
    evaluate_episodes: int = 10
    """Episodes in each."""
    video_every: int | None = None
    """Steps between videos of the policy, from step 0 on."""
    video_every_episodes: int | None = None
    """Or finished training episodes between them."""
    demonstrations: str | None = None
    """Or --dataset: recorded episodes, a run folder's replay, or a Minari folder or id."""
    init_from: str | None = None
    """A run whose latest policy, and with replay its critics too, this one starts from."""
    tensorboard: bool = True
    """Also write the metrics for TensorBoard."""
    wandb: WandbConfig = WandbConfig()
    quiet: bool = False
    """Print only warnings and errors."""
    fresh: bool = False
    """Start again. The folder's run is deleted once the new one has trained an iteration."""
    allow_edits: bool = False
    """A finished run's result stands although your code has been edited since it trained."""
    debug: bool = False
    """Run without jit, and stop with a traceback at the first NaN. It is very slow."""
    profile: bool = False
    """Write a JAX trace of about a second of training, after the first update, into profile/."""

    @property
    def last_step(self) -> int:
        """The budget in the run's steps, which are updates if it is offline."""
        return self.total_updates or self.total_steps


@dataclass(frozen=True, kw_only=True)
class Config(Operation, Task, Generic[AgentConfigT]):
    """Train an agent. The same command again resumes the run."""

    agent: AgentConfigT
    seed: int = 1
    """Determines the whole run. On the command line, several seeds train together."""
    num_envs: int = 8
    """Environments that step together, over all hosts."""
    actors: int = 1
    """Threads that share a host's environments, each with a pool of its own."""
    half_pools: bool = False
    """Half of the environments step while the others' actions are computed. For accelerators."""
    lag: int = 0
    """Rollouts that the actors play ahead of the learner. From 1 on, the two work at once."""
    schedule_steps: int | None = None
    """Schedules end here and then hold their last value. None is total-steps at the first start."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "seed checkpoint_seconds exact_resume_seconds actor_devices", 0)
        require_range(self, "num_envs env_threads cpu_devices", 1, MAX_ENVS)
        require_range(self, "xla_threads", 1, MAX_THREADS)
        require_range(self, "env_workers", 0, MAX_THREADS)
        require_range(self, "evaluate_episodes", 1, MAX_EPISODES)
        require_range(self, "actors", 1, MAX_ACTORS)
        require_range(self, "lag", 0, MAX_LAG)
        require(
            self.num_envs % self.actors == 0,
            f"{self.actors} actors cannot share {self.num_envs} environments equally. "
            "Change --actors or --num-envs.",
        )
        require_range(self, "total_steps total_episodes total_updates schedule_steps", 1, 10**18)
        require(
            not (self.total_updates and self.total_episodes),
            "An offline run plays no episodes. Give --total-updates alone.",
        )
        require_range(self, "log_every checkpoint_every evaluate_every iterations_per_call", 1)
        require_range(self, "video_every video_every_episodes devices", 1)
        require(
            not isinstance(self.keep_checkpoints, int) or self.keep_checkpoints >= 1,
            f"keep-checkpoints must be at least 1, or all, not {self.keep_checkpoints}.",
        )

    @property
    def schedule_horizon(self) -> int:
        """The step at which the schedules end."""
        return self.schedule_steps or self.last_step


def config_type(agent_config: type) -> type[Config[Any]]:
    """`Config` with its agent's class filled in, for parsing flags and JSON."""
    return Config[agent_config]  # type: ignore[valid-type]
