"""What a config asks for, built and checked before any run folder is touched."""

from dataclasses import replace
from typing import Any

import jax

from jaxrl.core import PyTree, State
from jaxrl.envs.make import find_spec
from jaxrl.envs.seeds import Stream, derive_key
from jaxrl.errors import require
from jaxrl.hosts import Hosts
from jaxrl.training.config import Config
from jaxrl.training.layout import Layout
from jaxrl.training.memory import require_envs_fit, require_rollout_fits, require_state_fits
from jaxrl.training.recorded import Recordings
from jaxrl.training.replayed import make_ring
from jaxrl.training.warm_start import initial_policy


class Job:
    def __init__(
        self, config: Config[Any], seeds: int, device: Any, hosts: Hosts, learners: int | None
    ) -> None:
        self.config, self.hosts = config, hosts
        self.spec = find_spec(config, config.num_envs)
        self.agent = config.agent.build(self.spec)
        self.plan = plan = self.agent.plan
        self._require_crew_suits()
        if seeds > 1:
            self._require_seeds_suit()
        learners = config.devices or (1 if plan.restarts else learners)
        self.layout = Layout(device, learners, config.actor_devices, hosts)
        if hosts.count > 1:
            self._require_hosts_suit()
        own_envs = config.num_envs // hosts.count
        require_rollout_fits(replace(self.spec, num_envs=own_envs * seeds), plan, config.lag)
        require_envs_fit(config, own_envs * seeds)

        self._init = jax.jit(self.agent.init)
        self.template: State = self._init.eval_shape(derive_key(0, Stream.PARAMETERS))
        require_state_fits(self.template, seeds)
        policy = self.template.policy
        make_ring(config, self.agent, policy, self.spec, hosts.count, seeds)
        self.inputs: dict[str, str] = {}  # fingerprints of the files that it reads
        self.recordings: Recordings | None = None
        self._given_policy: PyTree = None
        if plan.cloning or config.demonstrations:
            self.recordings = Recordings(config, self.agent, policy, self.spec)
            self.inputs["demonstrations"] = self.recordings.fingerprint
        if config.init_from:
            given, self.inputs["init-from"] = initial_policy(config, plan, self.spec, policy)
            self._given_policy = given

    @property
    def rollout_steps(self) -> int:
        return self.plan.rollout_length * self.config.num_envs

    def initial_state(self, seed: int) -> State:
        state: State = self._init(derive_key(seed, Stream.PARAMETERS))
        return state._replace(
            policy=jax.tree.map(jax.numpy.copy, self._given_policy) or state.policy
        )

    def _require_crew_suits(self) -> None:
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
        config = self.config
        obstacles = {
            "--lag": config.lag,
            "--actors": config.actors > 1,
            "several devices": (config.devices or 1) > 1 or config.actor_devices,
            "several hosts": self.hosts.count > 1,
            "--total-episodes": config.total_episodes,
            "cloning": self.plan.cloning,
        }
        found = [name for name, present in obstacles.items() if present]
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
            size % self.layout.size == 0,
            f"{self.layout.size} devices cannot share a batch of {size} equally. Change {flag}.",
        )
