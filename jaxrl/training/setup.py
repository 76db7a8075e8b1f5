"""What a config asks for, built and checked before any run folder is touched."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import jax

from jaxrl.config import Config, ReplayPlace
from jaxrl.core import PyTree, State, nbytes
from jaxrl.data.buffer import ReplayBuffer, example_rollout
from jaxrl.data.datasets import Dataset
from jaxrl.data.device import DeviceReplay
from jaxrl.data.host import HostReplay
from jaxrl.envs.goals import goals_of
from jaxrl.envs.make import backend_of, find_spec, interface_of, make_pool, stack_depths
from jaxrl.envs.seeds import Stream, derive_key
from jaxrl.errors import require
from jaxrl.ops import switch
from jaxrl.parallel.hosts import Hosts
from jaxrl.parallel.mesh import DeviceMesh
from jaxrl.process.machine import resident_bytes
from jaxrl.runs.code import code_of
from jaxrl.runs.warm_start import initial_state
from jaxrl.spaces.shapes import placeholders
from jaxrl.training import varied
from jaxrl.training.memory import Memory, Need

SAMPLE = 32  # environments that are opened to measure their size
REPLAY_SHARE = 0.5  # of a device's free memory, up to which replay goes there unless it is told
FEWEST_ROWS = 512  # of a gradient step on each accelerator, for sharing to be worth an all-reduce


class Setup:
    """The agent, the devices and the data that runs share when they train together."""

    def __init__(
        self,
        configs: Sequence[Config[Any]],
        device: Any,
        hosts: Hosts,
        learners: int | None,
        has_callbacks: bool,
    ) -> None:
        config, seeds = configs[0], len(configs)
        self._seeds, self.has_pure_env = seeds, backend_of(config).is_pure
        # A user's callbacks are promised a call after every rollout.
        self.iterations_per_call = config.iterations_per_call or (1 if has_callbacks else None)
        if config.total_episodes or config.video_every_episodes:  # any rollout may reach them
            self.iterations_per_call = 1
        self.config, self.hosts, self.has_callbacks = config, hosts, has_callbacks
        self.pools_per_actor = 2 if config.half_pools and not self.has_pure_env else 1
        self.interface = interface_of(config)
        self.spec = find_spec(config, config.num_envs, self.interface)
        self.checked_spaces = None if config.backend == "envpool" else self.spec.obs
        self.agent = self._plain = config.agent.build(self.spec)
        self.plan = plan = self.agent.plan
        self._varied = None
        if seeds > 1 and (fields := varied.varied_fields(configs, self.spec)):
            self.agent = self._varied = varied.Varied(config.agent, self.spec, plan, fields)
        self._goals = None
        if plan.replay and plan.replay.hindsight != "off":
            self._goals = goals_of(config, self.spec)._replace(moves_endings=not plan.keeps_endings)
        self._require_actors_suit()
        if seeds > 1:
            self._require_seeds_suit()
        learners = config.devices or (1 if plan.restarts else learners)
        self.mesh = DeviceMesh(device, learners, config.actor_devices, hosts)
        if hosts.count > 1:
            self._require_hosts_suit()
        self._memory = Memory(self.mesh)
        self._require_rollouts_fit()

        self._init = jax.jit(self.agent.init)
        self.template: State = self._init.eval_shape(derive_key(0, Stream.PARAMETERS))
        policy = self.template.policy
        numbers = sum(x.size for x in jax.tree.leaves(policy))
        size = 2 * seeds * nbytes(self.template)  # and a copy, as it is updated or saved
        subject = f"A policy of {numbers:,} numbers and its learner need"
        self._memory.add("agent", Need(size, "both", subject, "--agent.network.hidden-sizes"))
        self.replay_buffer()  # which refuses a replay that cannot work
        self.dataset: Dataset | None = None
        self._given = State(None, None)
        if plan.cloning or config.demonstrations:
            self.dataset = Dataset(config, self.agent, policy, self.spec)
            need = Need(self.dataset.nbytes, "host", "The demonstrations need", "their number")
            self._memory.add("demonstrations", need)
            cloning = self.dataset.cloning
            batches = Need(
                2
                * self.dataset.training.buffer.window_bytes
                * cloning.batch_size
                * cloning.updates,
                "both",
                f"{cloning.updates:,} batches of {cloning.batch_size:,} need",
                "--agent.cloning.updates or --agent.cloning.batch-size",
            )
            self._memory.add("batches", batches)
        self.source_step = 0  # of the run that --init-from names
        if config.init_from:
            self._given, self.source_step = initial_state(
                config, plan, self.spec, self.interface, self.template
            )
        self.code = code_of(config)  # last, when all of it is imported

    @property
    def rollout_steps(self) -> int:
        """The steps of one seed's rollout, over all its environments."""
        return self.plan.rollout_length * self.config.num_envs

    def advice(self) -> list[str]:
        """What a user should know about the use of accelerators."""
        mesh, plan = self.mesh, self.plan
        if switch.on_cpu() or self._seeds > 1 or plan.restarts:
            return []
        drawn = plan.replay or plan.cloning
        rows = drawn.batch_size if drawn else self.rollout_steps // plan.minibatches
        if mesh.size > 1 and rows < mesh.size * FEWEST_ROWS:
            return [
                f"Warning: {mesh.size} devices share gradient steps of {rows:,} rows. With under "
                f"{FEWEST_ROWS} rows each, one alone is likely faster. Use larger batches, or "
                "give each device a run of its own with jaxrl sweep."
            ]
        here = mesh.size + mesh.idle
        if mesh.idle and not self.config.devices and rows >= here * FEWEST_ROWS:
            return [f"The batches are large enough for all devices here. Try --devices {here}."]
        return []

    def is_warm_up(self, step: int) -> bool:
        """Whether the rollout that starts at this step only fills replay."""
        return self.plan.replay is not None and step < self.plan.replay.warm_up_steps

    def initial_state(self, config: Config[Any]) -> State:
        """The agent's state at the start of the run with this config."""
        values = [self._varied.values_of(config.agent)] if self._varied else []
        state: State = self._init(derive_key(config.seed, Stream.PARAMETERS), *values)
        given = jax.tree.map(jax.numpy.copy, self._given)
        return State(given.policy or state.policy, given.learner or state.learner)

    def as_trained(self, config: Config[Any], policy: PyTree) -> PyTree:
        """One run's policy as `agent` takes it, which is with any floats of its own."""
        if not self._varied:
            return policy
        values = jax.tree.map(jax.numpy.asarray, self._varied.values_of(config.agent))
        return varied.Policy(values, policy)

    def as_stored(self, policy: PyTree) -> PyTree:
        """Undoes `as_trained`."""
        return policy.agent if self._varied else policy

    def replay_buffer(self, earlier: ReplayPlace = "auto") -> ReplayBuffer | None:
        """One seed's replay: where the config says, or else where it was, or where it fits."""
        plan, hosts, num_envs = self.plan, self.hosts.count, self.config.num_envs
        if plan.replay is None:
            return None
        least = max(plan.rollout_length, 4) * num_envs
        require(
            plan.replay.capacity >= least,
            f"Replay for {num_envs} environments x {plan.rollout_length} steps needs an "
            f"--agent.replay.capacity of at least {least}, not {plan.replay.capacity}.",
        )
        spec = replace(self.spec, num_envs=num_envs // hosts)
        example = example_rollout(self._plain, self.template.policy, spec)
        own = replace(plan.replay, capacity=-(-plan.replay.capacity // hosts))
        shape = example, stack_depths(self.config, spec), own, plan.window, self._goals
        buffer = HostReplay(*shape)
        size = self._seeds * buffer.nbytes  # which the host needs too, to save a device's
        steps = f"A replay of {plan.replay.capacity * self._seeds:,} steps needs"
        self._memory.add("replay", Need(size, "host", steps, "--agent.replay.capacity"))
        batches = Need(
            4 * self._seeds * buffer.window_bytes * own.batch_size,  # two sets, and their copies
            "both",
            f"Batches of {own.batch_size:,} windows of {plan.window} steps need",
            "--agent.replay.batch-size or --agent.n-steps",
        )
        self._memory.add("batches", batches)
        room, place = self._memory.left_on_device(), self.config.replay_on
        needs_python = self._goals and not self._goals.is_traceable
        require(
            not (needs_python and place == "device"),
            "Hindsight calls a Gymnasium environment's compute_reward, which a device cannot do. "
            "Use --replay-on host.",
        )
        fits = size <= room and buffer.length * num_envs < 2**30
        possible = hosts == 1 and fits and not needs_python
        require(
            possible or place != "device",
            f"{steps} {size / 1e9:,.1f} GB. A device can hold it on one host, up to "
            f"a billion steps and the {room / 1e9:,.1f} GB that the rest of the run leaves. Use "
            "--replay-on host.",
        )
        place = earlier if place == "auto" else place
        wanted = place == "device" or (place == "auto" and size <= REPLAY_SHARE * room)
        return DeviceReplay(*shape) if possible and wanted else buffer

    def _require_rollouts_fit(self) -> None:
        count = self.config.num_envs // self.hosts.count * self._seeds
        length = self.plan.rollout_length
        rollouts = Need(
            # Those in flight, and for a moment the old and the new.
            (self.config.lag + 2) * nbytes(placeholders(self.spec.obs, length + 1, count)),
            "device",
            f"Rollouts of {count} environments x {length} steps need",
            "--num-envs or --agent.rollout-length",
        )
        self._memory.add("rollouts", rollouts)
        if count > 16 * SAMPLE:
            # Memory that is freed or reused meanwhile can hide a few environments, but not a 64th
            # of more than fit.
            larger = [count // 64] if count // 64 > SAMPLE and not self.has_pure_env else []
            for sample in SAMPLE, *larger:
                environments = Need(
                    self._bytes_of_environments(sample) * count // sample,
                    "device" if self.has_pure_env else "host",
                    f"{count:,} environments need over",
                    "--num-envs",
                )
                self._memory.add("environments", environments)

    def _bytes_of_environments(self, count: int) -> int:
        """Opens that many environments, and returns a low estimate of their memory."""
        before = resident_bytes()
        with closing(make_pool(self.config, range(count))) as pool:
            if self.has_pure_env and (env := pool.traced()):
                return nbytes(env.state)
            pool.reset()
            return int(0.75 * (resident_bytes() - before))  # part of it is the pool's own

    def _require_actors_suit(self) -> None:
        config, plan = self.config, self.plan
        require(
            plan.tolerates_lag or config.lag == 0,
            "This agent learns only from its latest policy's rollouts. Use --lag 0.",
        )
        require(
            not plan.restarts or config.actors == self.hosts.count == 1,
            "This agent's population plays in one rollout. Use one host, --actors 1, and "
            "--env-threads.",
        )
        require(
            not config.env_workers or config.backend == "gymnasium",
            f"--env-workers is for the Gymnasium back end, and {config.env} runs on "
            f"{backend_of(config).title}, which steps its environments together. Leave it out.",
        )
        pools = self.hosts.count * config.actors * 2
        require(
            self.pools_per_actor == 1 or config.num_envs % pools == 0,
            f"{pools} half-pools cannot share {config.num_envs} environments equally. Change "
            "--num-envs, or use --no-half-pools.",
        )
        short = plan.restarts and plan.rollout_length < (self.spec.time_limit or 0)
        require(
            not (short and config.total_episodes),
            "Generations shorter than the time limit may finish no episode. Use --total-steps.",
        )
        require(
            config.actor_devices <= config.actors,
            f"{config.actors} actors cannot use {config.actor_devices} devices. Raise --actors.",
        )

    def _require_seeds_suit(self) -> None:
        found = varied.obstacles_to_sharing(self.config, self.plan, self.hosts.count)
        require(
            not found,
            f"Several seeds in one process do not go with {' or '.join(found)}. Give one --seed, "
            "or use jaxrl sweep.",
        )

    def _require_hosts_suit(self) -> None:
        config, count, drawn = self.config, self.hosts.count, self.plan.replay or self.plan.cloning
        require(
            config.num_envs % (count * config.actors) == 0,
            f"{count} hosts x {config.actors} actors cannot share {config.num_envs} environments "
            "equally. Change --num-envs.",
        )
        size, flag = (
            (drawn.batch_size, "the batch size") if drawn else (config.num_envs, "--num-envs")
        )
        require(
            size % self.mesh.size == 0,
            f"{self.mesh.size} devices cannot share a batch of {size} equally. Change {flag}.",
        )
