"""Every random stream of a run or an evaluation, derived from one seed."""

from enum import IntEnum

import jax
import numpy as np

from jaxrl.core import Array


class Stream(IntEnum):
    """Stored runs are reproduced through these numbers, so they never change."""

    PARAMETERS = 0
    LEARNING = 1
    ACTING = 2
    TRAINING_ENVS = 3
    EVALUATION_ACTING = 4
    EVALUATION_ENVS = 5
    REPLAY = 6


def derive_seed(seed: int, stream: Stream, *indices: int) -> int:
    """A hash of the arguments, so neighbouring seeds share nothing. It fits EnvPool's int32."""
    sequence = np.random.SeedSequence(seed, spawn_key=(stream, *indices))
    return int(sequence.generate_state(1)[0] >> 1)


def derive_key(seed: int, stream: Stream, *indices: int) -> Array:
    return jax.random.key(derive_seed(seed, stream, *indices))
