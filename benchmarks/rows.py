"""The throughput rows: one task and one set of hyperparameters for all libraries."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    env: str
    num_envs: int
    rollout_length: int
    epochs: int
    minibatch_size: int
    # Rollouts in one timed interval, so that it lasts a few seconds.
    jaxrl_rollouts: int
    peer_rollouts: int
    # The Nature CNN shared by both heads, or else two 64x64 tanh networks.
    pixels: bool = False

    @property
    def rollout_size(self) -> int:
        return self.num_envs * self.rollout_length


ROWS = {
    "ppo-pong": Row("Pong-v5", 8, 128, 4, 256, 2, 1, pixels=True),
    "ppo-cartpole": Row("CartPole-v1", 8, 128, 4, 256, 150, 10),
    "ppo-halfcheetah-1": Row("HalfCheetah-v5", 1, 2048, 10, 64, 10, 1),
    "ppo-halfcheetah-64": Row("HalfCheetah-v5", 64, 64, 4, 1024, 15, 6),
}

LEARNING_RATE = 3e-4
