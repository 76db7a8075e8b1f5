import json
from contextlib import closing
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import InputError, TransformConfig, evaluate
from jaxrl.envs import ids
from jaxrl.envs.make import find_spec, make_pool
from jaxrl.envs.pool import EnvStep
from jaxrl.envs.task import Task
from jaxrl.envs.transforms import Transform
from jaxrl.testing import probe


def test_lives_and_rewards_over_two_games():
    transform = Transform(life_loss=True, clip_rewards=True)

    def outcome(reward, lives, over=False):
        fields = reward, reward, over, False, lives, 0
        return EnvStep(None, *(np.array([field]) for field in fields))

    position, seen = transform.start(outcome(0.0, 3)), []
    # An extra life, a lost one, the last one ahead of the game's end, and a new game with fewer.
    for row in (25.0, 4), (-0.25, 3), (-7.0, 0), (0.0, 5, True), (0.0, 3):
        position = transform.advance(position, outcome(*row))
        seen.append((position.step.reward[0], position.step.terminal[0], position.game_over[0]))
    assert seen == [(1, 0, 0), (-0.25, 1, 0), (-1, 0, 0), (0, 1, 1), (0, 0, 0)]


def observe(config, *frames, over=()):
    """What the agent sees of one environment that shows these frames and pays 2 a step."""
    transform, position, seen = Transform(config), None, []
    for time, frame in enumerate(frames):
        reward = 0.0 if time == 0 or time - 1 in over else 2.0
        fields = frame, reward, reward, time in over, False, 0, 0
        outcome = EnvStep(*jax.tree.map(lambda x: jnp.asarray(x)[None], fields))
        position = transform.advance(position, outcome) if position else transform.start(outcome)
        seen.append(jax.tree.map(lambda x: np.asarray(x[0]), position.step))
    return seen


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)], ids=["channels last", "channels first"])
def test_crop_grey_and_resize(order):
    image = np.zeros((23, 30, 3), np.uint8)
    image[1:21, 4:14], image[1:21, 14:24] = (255, 0, 0), (0, 200, 100)
    config = TransformConfig(crop=(1, 2, 4, 6), grey=True, resize=(5, 10))
    [step] = observe(config, image.transpose(order))
    # 0.299 x 255, and 0.587 x 200 + 0.114 x 100, with an eighth of each across the edge.
    expected = np.tile(np.uint8([76] * 4 + [83, 122] + [129] * 4)[None, :, None], (5, 1, 1))
    np.testing.assert_array_equal(step.obs, expected.transpose(order), strict=True)


def test_stacks_slide_and_never_cross_a_game():
    frames = [
        {"image": np.full((2, 5, 6), n, np.uint8), "x": np.float32([n, -n]), "n": n}
        for n in range(5)
    ]
    seen = observe(TransformConfig(frame_stack=3), *frames, over=[2])
    stacks = [[0, 0, 0], [0, 0, 1], [0, 1, 2], [3, 3, 3], [3, 3, 4]]
    assert [step.obs["image"][:, 0, 0, 0].tolist() for step in seen] == stacks
    assert seen[0].obs["image"].shape == (3, 5, 6, 2)
    assert seen[2].obs["x"].tolist() == [0, 0, 1, -1, 2, -2]
    assert [step.obs["n"] for step in seen] == list(range(5))


def test_only_the_kept_entries_are_seen():
    [step] = observe(TransformConfig(keep=(0, 2), frame_stack=2), np.float32([1, 2, 3, 4]))
    assert step.obs.tolist() == [1, 3, 1, 3]
    for wrong in np.zeros(2), np.zeros((3, 3)), {"x": np.zeros(4)}:
        with pytest.raises(InputError, match="places in a vector"):
            observe(TransformConfig(keep=(0, 2)), wrong)


def test_rewards_are_scaled_and_then_shifted():
    seen = observe(TransformConfig(reward_scale=0.25, reward_shift=-3), 0, 0, 0, 0, over=[1])
    assert [step.reward for step in seen] == [0, -2.5, 0, -2.5]


def test_action_repeat_sums_rewards_and_stops_at_an_end():
    task = ids.resolve(Task(env=probe("Count"), transform=TransformConfig(action_repeat=3)))
    with closing(make_pool(task, [0])) as pool:
        pool.reset()
        outcomes = [pool.step(np.array([action])) for action in (5, 6, 7, 5)]
        assert pool._pool._envs[0].unwrapped.actions == [5, 5, 5, 6, 6, 5, 5, 5]
    found = [(*o.obs[0, 1:], o.reward[0], o.score[0], o.truncated[0]) for o in outcomes]
    assert found == [(0, 3, 3, 3, 0), (0, 5, 2, 2, 1), (1, 0, 0, 0, 0), (1, 3, 3, 3, 0)]


@pytest.mark.parametrize("backend", ["envpool", "gymnasium"])
def test_each_environment_of_a_repeating_pool_plays_as_it_would_alone(backend):
    plain = ids.resolve(Task(env="CartPole", backend=backend, max_episode_steps=20))
    task = replace(plain, max_episode_steps=5, transform=TransformConfig(action_repeat=4))
    actions = np.random.default_rng(0).integers(2, size=(30, 3), dtype=np.int32)
    with closing(make_pool(task, [7, 8, 9])) as pool:
        pool.reset()
        together = [pool.step(row) for row in actions]
    assert {0, 4} < {outcome.score[0] for outcome in together}
    for env in range(3):
        with closing(make_pool(plain, [7 + env])) as alone:
            over = alone.reset().terminated
            for row, outcome in zip(actions, together, strict=True):
                score = 0
                for _ in range(1 if over else 4):
                    step = alone.step(row[env : env + 1])
                    score += step.score[0]
                    if over := step.terminated[0] or step.truncated[0]:
                        break
                np.testing.assert_array_equal(step.obs[0], outcome.obs[env])
                assert (score, over) == (
                    outcome.score[env],
                    (outcome.terminated | outcome.truncated)[env],
                )


def test_narrowed_actions_span_the_new_bounds():
    config = TransformConfig(action_low=(0.0,), action_high=(1.0, 0.5, 0.0))
    with closing(make_pool(ids.resolve(Task(env="CarRacing", transform=config)), [0])) as pool:
        legal = pool.actions.legalise(jnp.array([[-9.0] * 3, [0.0] * 3, [9.0] * 3]))
    assert legal.tolist() == [[0, 0, 0], [0.5, 0.25, 0], [1, 0.5, 0]]


def test_the_evaluator_applies_the_transform_and_reports_raw_scores(run):
    config = TransformConfig(
        frame_stack=2, action_repeat=2, action_high=(3.0, -29.0), reward_scale=0.0
    )
    run_dir = run(env=probe("Uneven"), env_option=("box=true",), transform=config)
    result = evaluate(run_dir, episodes=8, trust=True)
    assert set(result.lengths) == {1, 30}
    per_step = np.divide(result.returns, [1 if n == 1 else 60 for n in result.lengths])
    assert (per_step >= 2 + 29).all() and (per_step <= 3 + 30).all()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole", {"resize": (8, 8)}, "need images"),
        ("CarRacing", {"crop": (50, 50, 0, 0)}, "leaves less than 5x5 of a 96x96"),
        ("CarRacing", {"crop": (-1, 0, 0, 0)}, "pixels to remove"),
        ("CarRacing", {"resize": (0, 64)}, "between 5 and"),
        ("CarRacing", {"action_high": (1.0, 1.0)}, "one value, or 3"),
        ("CarRacing", {"action_low": (-1.0,)}, "within the environment's bounds"),
        ("CarRacing", {"action_low": (float("nan"),)}, "within the environment's bounds"),
        ("CartPole", {"action_high": (0.0,)}, "need continuous actions"),
        ("Pong", {"action_repeat": 2}, "--atari.frame-skip"),
    ],
)
def test_transforms_that_do_not_suit_the_environment_are_refused(env, settings, message):
    with pytest.raises(InputError, match=message):
        find_spec(ids.resolve(Task(env=env, transform=TransformConfig(**settings))), 1)


def test_a_table_beside_a_camera_is_no_image():
    config = TransformConfig(grey=True, resize=(8, 8), frame_stack=2)
    table = np.arange(35, dtype=np.float32).reshape(5, 7)
    frame = {"camera": np.zeros((20, 20, 3), np.uint8), "table": table}
    frame["depth"] = np.ones((40, 40), np.float32)
    seen = Transform(config).first_observation(jax.tree.map(lambda x: x[None], frame))
    assert seen["camera"].shape == seen["depth"].shape == (1, 2, 8, 8, 1)
    assert seen["table"].tolist() == [[*range(35)] * 2]
    assert Transform(config).first_observation(table[None]).shape == (1, 2, 8, 8, 1)


def test_a_run_of_format_1_keeps_its_table_as_an_image(run, user_module):
    module = user_module("""
import gymnasium, numpy
from gymnasium.spaces import Box, Dict

def with_table(env):
    space = Dict(camera=Box(0, 255, (8, 8, 3), numpy.uint8), table=Box(0, 1, (5, 7)))
    return gymnasium.wrappers.TransformObservation(env, lambda _: space.sample(), space)
""")
    old = TransformConfig(resize=(6, 6), tables_as_images=True)
    folder = run(wrapper=f"{module}:with_table", transform=old, total_steps=64)
    manifest = json.loads((folder / "config.json").read_text()) | {"format_version": 1}
    del manifest["config"]["transform"]["tables_as_images"]
    (folder / "config.json").write_text(json.dumps(manifest))
    assert evaluate(folder, episodes=1, trust=True).step == 64
