import json
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jaxrl import InputError, evaluate
from jaxrl.agents.uniform import RandomConfig
from jaxrl.evaluation.human_scores import human_normalised
from jaxrl.evaluation.result import mean_interval
from jaxrl.testing import probe

PONG = Path(__file__).parents[2] / "benchmarks/results/ppo_atari/Pong/seed1"


def test_short_episodes_get_no_extra_weight_and_the_cap_is_counted(run):
    run_dir = run(env=probe("Uneven"))
    whole = evaluate(run_dir, episodes=60, num_envs=30, trust=True)
    assert set(whole.lengths) == {1, 60} and 20 <= whole.lengths.count(60) <= 40
    assert whole.capped == 0
    cut = evaluate(run_dir, episodes=60, max_episode_steps=55, trust=True)
    assert cut.lengths == [min(length, 55) for length in whole.lengths]
    assert cut.capped == whole.lengths.count(60)
    assert evaluate(run_dir, episodes=9, max_episode_steps=61, trust=True).capped == 0


def test_the_cap_takes_the_place_of_the_run_s_time_limit(run):
    run_dir = run(agent=RandomConfig(rollout_length=32), max_episode_steps=5)
    limited = evaluate(run_dir, episodes=4)
    assert (limited.lengths, limited.capped, limited.max_episode_steps) == ([5] * 4, 4, 5)
    whole = evaluate(run_dir, episodes=4, max_episode_steps=500)
    assert min(whole.lengths) > 5 and whole.capped == 0


def test_seeds_and_kinds_of_action(run):
    run_dir = run(env=probe("Uneven"))

    def paid_per_step(**settings):
        result = evaluate(run_dir, episodes=10, trust=True, **settings)
        return [r / n for r, n in zip(result.returns, result.lengths, strict=True)]

    assert len(set(paid_per_step())) == 1
    sampled = paid_per_step(actions="sampled")
    assert len(set(sampled)) > 3
    assert sampled == paid_per_step(actions="sampled") != paid_per_step(actions="sampled", seed=1)


def test_atari_games_are_whole_and_raw(run):
    result = evaluate(
        run(env="SpaceInvaders", agent=RandomConfig(rollout_length=2), total_steps=1), episodes=3
    )
    assert result.actions == "sampled"
    assert all(score % 5 == 0 for score in result.returns) and result.mean_return > 40
    assert min(result.lengths) > 250  # one life is shorter


def test_each_evaluation_gets_a_folder_and_a_used_one_is_refused(run):
    run_dir = run(checkpoint_every=64, keep_checkpoints="all")
    first, second = (evaluate(run_dir, episodes=2, checkpoint=step) for step in (0, 64))
    assert (first.step, second.step) == (0, 64)
    assert (first.out, second.out) == tuple(str(run_dir / f"evaluation/00{n}") for n in (1, 2))
    assert json.loads(Path(second.out, "result.json").read_text())["returns"] == second.returns
    with pytest.raises(InputError, match="not empty"):
        evaluate(run_dir, out=first.out)
    with pytest.raises(InputError, match=r"no checkpoint at step 5. The run has \[0, 64, 128\]"):
        evaluate(run_dir, checkpoint=5)


def edit_config(run_dir, edit):
    stored = json.loads((run_dir / "config.json").read_text())
    edit(stored)
    (run_dir / "config.json").write_text(json.dumps(stored))


def test_modules_that_the_folder_names_are_imported_only_with_trust(run, user_module, tmp_path):
    original, witness = run(), tmp_path / "imported"
    module = user_module(f"open({str(witness)!r}, 'w').close()")
    for index, edit in enumerate(
        [
            lambda stored: stored.update(agent=f"{module}:Agent"),
            lambda stored: stored["config"].update(env=f"{module}:Env-v0"),
            lambda stored: stored["config"].update(wrapper=f"{module}:wrap"),
        ]
    ):
        run_dir = shutil.copytree(original, tmp_path / str(index))
        edit_config(run_dir, edit)
        with pytest.raises(InputError, match=f"{module}.*--trust"):
            evaluate(run_dir)
    assert not witness.exists()
    with pytest.raises(InputError, match=f"Cannot import the agent {module}:Agent"):
        evaluate(tmp_path / "0", trust=True)
    assert witness.exists()


def test_damage_is_named(run, tmp_path):
    def truncate(run_dir, pattern):
        for path in run_dir.glob(pattern):
            if path.is_file():
                path.write_bytes(path.read_bytes()[:20])

    original = run()
    damages = [
        (shutil.rmtree, "not a run folder"),
        (lambda d: truncate(d, "config.json"), "config.json is damaged"),
        (lambda d: edit_config(d, lambda c: c.update(format_version=99)), "Upgrade jaxrl"),
        (lambda d: edit_config(d, lambda c: c["config"].update(seed="x")), "is damaged.*seed"),
        (lambda d: edit_config(d, lambda c: c["config"].update(env="Acrobot-v1")), "has changed"),
        (lambda d: shutil.rmtree(d / "checkpoints"), "holds no checkpoint"),
        (lambda d: shutil.rmtree(d / "checkpoints/128/policy"), "policy is damaged"),
        (lambda d: truncate(d, "checkpoints/128/policy/**/*"), "policy is damaged"),
        (lambda d: truncate(d, "checkpoints/128/policy/*kernel/0.0"), "policy is damaged"),
        (lambda d: next(d.glob("checkpoints/128/policy/*kernel/0.0")).unlink(), "is damaged"),
    ]
    for index, (damage, message) in enumerate(damages):
        run_dir = shutil.copytree(original, tmp_path / str(index))
        damage(run_dir)
        with pytest.raises(InputError, match=message):
            evaluate(run_dir, checkpoint=128)
    assert evaluate(run_dir, episodes=1).step == 0  # the latest that is sound


def test_the_published_pong_run_opens_and_wins(tmp_path):
    result = evaluate(PONG, episodes=10, max_episode_steps=200, out=tmp_path)
    assert result.mean_return >= 0  # random play is far behind by then
    assert result.human_normalised == pytest.approx((result.mean_return + 20.7) / 35.3)
    assert sum(path.stat().st_size for path in PONG.rglob("*") if path.is_file()) < 8e6


def test_the_published_driving_run_opens_and_drives(tmp_path):
    run_dir = PONG.parents[2] / "ddpg_pixels/CarRacing-v3/seed1"
    assert evaluate(run_dir, episodes=2, max_episode_steps=50, out=tmp_path).mean_return > 40


def test_the_summary_by_hand():
    radius = 2.776 * np.sqrt(2.5 / 5)
    assert mean_interval([1, 2, 3, 4, 5]) == pytest.approx((3 - radius, 3 + radius), abs=1e-3)
    assert mean_interval([1]) is None
    assert human_normalised("Breakout-v5", 30.5) == 1 and human_normalised("Ant-v5", 3) is None


def test_a_budget_of_steps_plays_the_fewest_whole_episodes_that_reach_it(run):
    run_dir = run(agent=RandomConfig(rollout_length=32))
    result = evaluate(run_dir, steps=300, num_envs=4)
    assert sum(result.lengths[:-1]) < 300 <= sum(result.lengths)
    assert result.returns == evaluate(run_dir, episodes=len(result.returns)).returns
    assert result.median_return == np.median(result.returns)
    with pytest.raises(InputError, match="--episodes or --steps, not both"):
        evaluate(run_dir, steps=300, episodes=3)


def test_all_checkpoints_make_a_curve(run):
    run_dir = run(checkpoint_every=64, keep_checkpoints="all")
    result = evaluate(run_dir, episodes=3, checkpoint="all")
    assert [point.step for point in result.curve] == [0, 64, 128] and result.step == 128
    assert result.curve[1].mean_return == evaluate(run_dir, episodes=3, checkpoint=64).mean_return
    assert len(Path(result.out, "curve.csv").read_text().splitlines()) == 4
    assert np.std(Image.open(Path(result.out, "curve.png"))) > 5


def test_following_scores_each_new_checkpoint_until_the_run_stops(run, tmp_path):
    out, results = tmp_path / "followed", []
    follower = threading.Thread(
        target=lambda: results.append(evaluate(tmp_path / "run", episodes=2, follow=True, out=out))
    )

    def wait_for_the_follower(progress):
        if progress.step == 0:
            follower.start()
            return
        while follower.is_alive() and not (out / f"step-{progress.step - 64}/result.json").exists():
            time.sleep(0.05)

    run(callbacks=[wait_for_the_follower], checkpoint_every=64, total_steps=192)
    follower.join()
    assert [point.step for point in results[0].curve] == [0, 64, 128, 192]
