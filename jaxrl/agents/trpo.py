"""Trust region policy optimisation (Schulman et al. 2015, arXiv:1502.05477).

Beyond the paper: generalised advantages, standardised over the rollout, and returns that
bootstrap at time limits. The neural critic has no trust region of its own.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxrl.agents.on_policy import OnPolicy, OnPolicyConfig, Policy, explained_variance
from jaxrl.agents.wrapper import wrap
from jaxrl.core import Agent, Array, Metrics, Plan, PyTree, Spec, State, Trajectory
from jaxrl.errors import require, require_range
from jaxrl.maths import schedules, trust_region
from jaxrl.maths.distributions import Distribution
from jaxrl.maths.optimisation import mean_gradient, require_minibatches, shuffled_epochs
from jaxrl.maths.optimisers import Optimiser
from jaxrl.maths.returns import generalised_advantages, transitions
from jaxrl.maths.statistics import masked_mean, standardise
from jaxrl.networks.actor_critic import Critic, Output, Sequences, as_samples
from jaxrl.networks.inputs import Prepare, to_floats
from jaxrl.networks.linear_baseline import LinearBaseline
from jaxrl.spaces.shapes import select

MAX_LINEAR_INPUTS = 2000


@dataclass(frozen=True, kw_only=True)
class TRPOConfig(OnPolicyConfig):
    """Trust region policy optimisation."""

    max_kl: float = 0.01
    """Delta: the largest KL divergence of one step of the policy, as a mean over its rollout."""
    final_fraction: float = 1.0
    """That limit falls linearly to this fraction of its start."""
    damping: float = 0.1
    """Added to the Fisher matrix's diagonal."""
    cg_iterations: int = 10
    """Of the conjugate gradient method."""
    fisher_fraction: float = 1.0
    """The share of the rollout that estimates the Fisher matrix."""
    backtracks: int = 10
    """Steps that the line search tries."""
    backtrack_factor: float = 0.8
    """Each is this much of the one before."""
    entropy_weight: float = 0.0
    """Weight of the entropy bonus."""
    baseline: Literal["neural", "linear"] = "neural"
    """A second network, or a least-squares fit to the observations and their squares."""
    learning_rate: float = 1e-3
    """The learning rate, for the neural baseline."""
    epochs: int = 5
    """Its passes over each rollout."""
    num_minibatches: int = 8
    """Its gradient steps per pass."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "cg_iterations backtracks epochs num_minibatches", 1, 10**6)
        require_range(self, "damping entropy_weight learning_rate", 0)
        require_range(self, "max_kl", 1e-12)
        require_range(self, "final_fraction", 0, 1)
        require_range(self, "fisher_fraction", 0.001, 1)
        require_range(self, "backtrack_factor", 0.01, 0.99)

    def build(self, spec: Spec) -> Agent:
        """Builds the agent, wrapped in observation and reward normalisation."""
        if self.baseline == "neural":
            recurrent = self.network.memory != "none"
            require_minibatches(spec.num_envs, self.rollout_length, self.num_minibatches, recurrent)
        else:
            size = _inputs(spec)
            require(
                size <= MAX_LINEAR_INPUTS,
                f"The linear baseline takes observations of up to {MAX_LINEAR_INPUTS:,} numbers, "
                f"not {size:,}. Use --agent.baseline neural.",
            )
        return wrap(self, spec)

    def make_agent(self, spec: Spec, prepare: Prepare) -> Agent:
        """Builds the inner agent. Override it to use a subclass of `TRPO`."""
        return TRPO(spec, prepare, self)


class Sample(NamedTuple):
    """The surrogate objective's input: transitions [N, L] with standardised advantages."""

    seen: Sequences
    action: Array
    advantage: Array
    valid: Array


def _inputs(spec: Spec) -> int:
    return sum(space.size for space in jax.tree.leaves(select(spec.obs, spec.critic_keys)))


def _split(params: PyTree) -> tuple[PyTree, PyTree]:
    """Splits the parameters into the policy's and the critic's."""
    critic = {name: x for name, x in params["params"].items() if name.startswith("value")}
    return {name: x for name, x in params["params"].items() if name not in critic}, critic


@dataclass(frozen=True)
class TRPO(OnPolicy):
    """The TRPO agent."""

    config: TRPOConfig

    @property
    def plan(self) -> Plan:
        """Asks for fresh rollouts from the current policy, with no lag."""
        return Plan(self.config.rollout_length, tolerates_lag=False)

    @property
    def _critic_place(self) -> Critic:
        """The network has a separate critic, unless the baseline is linear."""
        return "none" if self.config.baseline == "linear" else "separate"

    @property
    def optimiser(self) -> Optimiser:
        """The config's, for the neural baseline."""
        return Optimiser(self.config)

    def init(self, key: Array) -> State:
        """Initialises the policy and the baseline."""
        policy = self.initial_policy(key)
        if self.config.baseline == "linear":
            params = policy.params["params"] | {"value": LinearBaseline.empty(_inputs(self.spec))}
            return State(policy._replace(params={"params": params}), ())
        return State(policy, self.optimiser.init(_split(policy.params)[1]))

    def forward(self, params: PyTree, seen: Sequences) -> Output:
        """Applies the network. With a linear baseline, the values come from that."""
        output = super().forward(params, seen)
        if self.config.baseline == "neural":
            return output
        value = params["params"]["value"].predict(self._baseline_inputs(seen), seen.first.shape)
        return output._replace(value=value)

    def _baseline_inputs(self, seen: Sequences) -> PyTree:
        return select(to_floats(self.spec, seen.obs), self.spec.critic_keys)

    def improve(
        self, params: PyTree, sample: Sample, max_kl: Array, key: Array
    ) -> tuple[PyTree, Metrics]:
        """Updates the policy: maximises the surrogate in the trust region (eq. 14, appendix C)."""
        config, (actor, critic) = self.config, _split(params)
        start, unravel = ravel_pytree(actor)

        def policy(flat: Array, seen: Sequences) -> Distribution:
            return self.forward({"params": unravel(flat) | critic}, seen).pi

        def objective(pi: Distribution, old: Distribution, sample: Sample) -> Array:
            ratio = jnp.exp(pi.log_prob(sample.action) - old.log_prob(sample.action))
            chex.assert_equal_shape([ratio, sample.advantage])
            return ratio * sample.advantage + config.entropy_weight * pi.entropy()

        def objective_at_start(flat: Array, sample: Sample) -> tuple[Array, Metrics]:
            pi = policy(flat, sample.seen)
            return objective(pi, jax.lax.stop_gradient(pi), sample), {"entropy": pi.entropy()}

        gradient, metrics = mean_gradient(objective_at_start, start, sample, sample.valid)

        few, size = sample, len(sample.valid)
        if (count := max(round(config.fisher_fraction * size), 1)) < size:
            rows = jax.random.permutation(key, size)[:count]
            few = jax.tree.map(lambda x: x[rows], sample)
        fisher = trust_region.fisher_product(partial(policy, seen=few.seen), start, few.valid)

        def damped(vector: Array) -> Array:
            return fisher(vector) + config.damping * vector

        direction = trust_region.conjugate_gradient(damped, gradient, config.cg_iterations)
        old = policy(start, sample.seen)

        def judge(step: Array) -> tuple[Array, Array]:
            pi = policy(start + step, sample.seen)
            gain = objective(pi, old, sample) - objective(old, old, sample)
            return masked_mean(gain, sample.valid), masked_mean(old.kl(pi), sample.valid)

        full_step = trust_region.longest_step(damped, direction, max_kl)
        found = trust_region.line_search(
            judge, full_step, max_kl, config.backtrack_factor, config.backtracks
        )
        metrics |= {"gain": found.gain, "kl": found.kl, "step_fraction": found.fraction}
        return {"params": unravel(start + found.step) | critic}, metrics

    def fit(self, state: State, sample: Sample, target: Array, key: Array) -> State:
        """Fits the baseline to the value targets `target` [T, B]."""
        config, (params, scale) = self.config, state.policy
        actor, critic = _split(params)
        target = as_samples(target, sample.seen.memory)
        if config.normalise_values:
            scale = scale.update(target, sample.valid)
        target = scale.normalise(target)
        if config.baseline == "linear":
            line = LinearBaseline.fit(self._baseline_inputs(sample.seen), target, sample.valid)
            return state._replace(policy=Policy({"params": actor | {"value": line}}, scale))
        samples = (sample.seen, target), sample.valid

        def loss(critic: PyTree, pair: tuple[Sequences, Array]) -> tuple[Array, Metrics]:
            return (self.forward({"params": actor | critic}, pair[0]).value - pair[1]) ** 2, {}

        def gradient_step(carry: PyTree, rows: Array) -> tuple[PyTree, None]:
            critic, optimiser = carry
            gradient, _ = mean_gradient(loss, critic, *jax.tree.map(lambda x: x[rows], samples))
            return self.optimiser.step(critic, gradient, optimiser, config.learning_rate), None

        minibatches = shuffled_epochs(key, len(target), config.num_minibatches, config.epochs)
        (critic, optimiser), _ = jax.lax.scan(gradient_step, (critic, state.learner), minibatches)
        return State(Policy({"params": actor | critic}, scale), optimiser)

    def learn(
        self, state: State, batch: Trajectory, progress: Array, key: Array
    ) -> tuple[State, Metrics, None]:
        """Takes one trust-region step of the policy, then fits the baseline."""
        config, (fisher_key, fit_key) = self.config, jax.random.split(key)
        moves, values = transitions(batch.steps, config.discount), self.values(state.policy, batch)
        advantage = generalised_advantages(moves, values, config.gae_lambda)
        rows = batch.action, standardise(advantage, moves.valid), moves.valid
        memory = batch.carry
        sample = Sample(Sequences.of_moves(batch.steps, memory), *as_samples(rows, memory))

        max_kl = config.max_kl * schedules.linear(1.0, config.final_fraction, progress)
        params, metrics = self.improve(state.policy.params, sample, max_kl, fisher_key)
        state = state._replace(policy=state.policy._replace(params=params))
        target = values[:-1] + advantage
        metrics["explained_variance"] = explained_variance(target, values[:-1], moves.valid)
        return self.fit(state, sample, target, fit_key), metrics, None
