import numpy as np

from jaxrl.envs.pool import Outcome
from jaxrl.envs.transforms import Transform


def test_lives_and_rewards_over_two_games():
    transform = Transform(life_loss=True, clip_rewards=True)

    def outcome(reward, lives, over=False):
        fields = reward, reward, over, False, lives
        return Outcome(None, *(np.array([field]) for field in fields))

    position, seen = transform.start(outcome(0.0, 3)), []
    # An extra life, a lost one, the last one ahead of the game's end, and a new game with fewer.
    for row in (25.0, 4), (-0.25, 3), (-7.0, 0), (0.0, 5, True), (0.0, 3):
        position = transform.advance(position, outcome(*row))
        seen.append((position.step.reward[0], position.step.terminal[0], position.game_over[0]))
    assert seen == [(1, 0, 0), (-0.25, 1, 0), (-1, 0, 0), (0, 1, 1), (0, 0, 0)]
