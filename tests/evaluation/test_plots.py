import numpy as np

from jaxrl.evaluation.plots import moving_average


def test_the_moving_average_by_hand():
    assert moving_average(np.array([2, 4, 9, 2]), 3).tolist() == [2, 3, 5, 5]
