"""Times jaxrl through `jaxrl.train`, with its logs and TensorBoard on."""

import tempfile
from pathlib import Path

from benchmarks.rows import LEARNING_RATE, Row
from jaxrl import Config, train
from jaxrl.agents.ppo import PPOConfig
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.testing.trial import logged_metrics


def interval_ends(row: Row, intervals: int, threads: int) -> list[float]:
    """Seconds from the first rollout's start to the end of each interval."""
    agent = PPOConfig(
        rollout_length=row.rollout_length,
        epochs=row.epochs,
        num_minibatches=row.rollout_size // row.minibatch_size,
        learning_rate=LEARNING_RATE,
        shared_torso=row.pixels,
        network=NetworkConfig("nature", (512,), "relu") if row.pixels else NetworkConfig(),
    )
    interval = row.jaxrl_rollouts * row.rollout_size
    with tempfile.TemporaryDirectory() as run_dir:
        config = Config(
            env=row.env,
            num_envs=row.num_envs,
            agent=agent,
            xla_threads=threads,
            total_steps=intervals * interval,
            log_every=interval,
            checkpoint_every=intervals * interval,  # the peers save nothing while they are timed
            run_dir=run_dir,
        )
        train(config)
        return [line["seconds"] for line in logged_metrics(Path(run_dir))]
