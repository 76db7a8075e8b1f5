"""Shows which pixels a Pong policy heeds: python saliency.py [RUN] [PICTURE]"""

import sys

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxrl
from jaxrl.core import Array

RUN = "benchmarks/results/ppo_atari/Pong/seed1"


def saliency(run: str, steps: range) -> tuple[np.ndarray, np.ndarray]:
    """The screens at these steps of a game, and how much each pixel sways the choice of action."""
    policy = jaxrl.load(run)
    stacks = jaxrl.rollout(policy, max_episode_steps=steps.stop).observations[0, steps]

    def confidence(stack: Array) -> Array:
        pi = policy.distribution(stack)
        return pi.log_prob(pi.mode())

    # Bytes have no gradient, so the pixels go in as floats from 0 to 255.
    gradients = jax.jit(jax.vmap(jax.grad(confidence)))(stacks.astype(np.float32))
    return stacks[:, -1], np.abs(gradients).sum(axis=1)


def main(run: str = RUN, picture: str = "saliency.png") -> None:
    screens, maps = saliency(run, range(40, 120, 10))
    figure, axes = plt.subplots(2, 4, figsize=(10, 5), layout="constrained")
    for panel, screen, heat in zip(axes.flat, screens, maps, strict=True):
        panel.imshow(screen, cmap="gray")
        panel.imshow(heat, cmap="autumn", alpha=heat / heat.max())
        panel.set_axis_off()
    figure.savefig(picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
