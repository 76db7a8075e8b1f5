import json
import shutil
from dataclasses import dataclass, replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from tensorboardX.proto.event_pb2 import Event

from jaxrl import Config, InputError, RunError, evaluate, train_seeds
from jaxrl.agents.ppo import PPOConfig
from jaxrl.agents.uniform import RandomAgent, RandomConfig
from jaxrl.config import WandbConfig
from jaxrl.core import Plan, State
from jaxrl.envs import ids
from jaxrl.parallel.hosts import Hosts
from jaxrl.parallel.runtime import jax_option
from jaxrl.process.console import Display
from jaxrl.runs.checkpoints import Checkpoints
from jaxrl.runs.folder import claim
from jaxrl.testing import probe
from jaxrl.testing.trial import logged_episodes, logged_metrics
from jaxrl.training.banner import banner
from jaxrl.training.setup import Setup


def test_the_run_folder(run, tmp_path):
    run_dir = run(
        agent=RandomConfig(rollout_length=100), total_steps=4000, log_every=1000, tensorboard=True
    )
    text = (run_dir / "config.json").read_text()
    stored = json.loads(text)
    assert (stored["format_version"], stored["agent"]) == (2, "random")
    assert stored["config"]["schedule_steps"] == 4000
    assert stored["spec"]["action"] == {"type": "Discrete", "size": 2}
    assert stored["versions"]["jax"] == jax.__version__
    files = [path for path in run(run_dir=tmp_path / "ppo").rglob("*") if path.is_file()]
    assert not any(bytes(tmp_path) in path.read_bytes() for path in files)
    assert (run_dir / "episodes.csv").read_text().startswith("step,env,return,length,seconds\n")

    episodes, metrics = logged_episodes(run_dir), logged_metrics(run_dir)
    assert [row["step"] for row in metrics] == [1200, 2000, 3200, 4000]
    last = metrics[-1]
    assert last["episodes"] == len(episodes) > 100 and last["steps_per_second"] > 0
    assert last["mean_return"] == pytest.approx(np.mean([row["return"] for row in episodes[-100:]]))
    assert last["action/frequency_0"] + last["action/frequency_1"] == pytest.approx(1)

    [events] = (run_dir / "tensorboard").iterdir()
    data, scalars = events.read_bytes(), {}
    while data:  # a record is its length, a checksum, the event and a checksum
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        scalars |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    assert scalars[4000, "episodes/mean_return"] == pytest.approx(last["mean_return"])
    assert {tag.split("/")[0] for _, tag in scalars} == {"episodes", "speed", "action"}
    lengths = [row["length"] for row in episodes if row["step"] > 3200]
    assert last["episode_length"] == pytest.approx(np.mean(lengths))


def test_a_run_says_what_it_trains_unless_it_is_quiet_and_starts_afresh_on_request(run, capsys):
    run_dir = run()
    said = capsys.readouterr().err
    assert "Observations: 4 floats. Actions: a choice of 2\n" in said
    assert f"Network: mlp, layers of 8, {2 * 40 + 18 + 9} parameters" in said
    assert logged_metrics(run_dir)[-1]["gradient_norm"] > 0
    (run_dir / "notes.txt").touch()
    run(seed=2, total_steps=64, quiet=True, fresh=True)
    assert not capsys.readouterr().err and (run_dir / "notes.txt").exists()
    assert [row["step"] for row in logged_metrics(run_dir)] == [64]
    run(seed=2)
    assert "Resuming from step 64" in capsys.readouterr().err


def test_the_progress_line_has_digits_and_leaves_out_compiling(capsys, monkeypatch):
    clock = iter([100, 110])
    monkeypatch.setattr(
        "jaxrl.process.console.time", SimpleNamespace(monotonic=lambda: next(clock))
    )
    display = Display("steps", 0, 100)
    display.update(10, 0.9612, 10)
    display.update(20, 1234.56, 20)
    assert capsys.readouterr().err.splitlines() == [
        "10/100 steps  score 0.961",
        "20/100 steps  score 1234.6  1 steps/s  0:01:20 left",
    ]


@pytest.mark.parametrize(
    "unit, updates, line",
    [
        (
            "steps",
            [(0, 1, 1), (1, 500, 500), (51, 600, 600), (101, 700, 700)],
            "2 steps/s  0:02:30",
        ),
        ("episodes", [(0, 0, 9), (100, 1, 909), (200, 1, 1809)], "9 steps/s  2 days, 7:30:00"),
    ],
)
def test_the_estimate_forgets_a_fast_warm_up_and_outlasts_a_long_episode(
    capsys, monkeypatch, unit, updates, line
):
    display = Display(unit, 0, 1000)
    for now, done, steps in updates:
        monkeypatch.setattr(
            "jaxrl.process.console.time", SimpleNamespace(monotonic=lambda now=now: now)
        )
        display.update(done, None, steps)
    assert capsys.readouterr().err.endswith(f"  {line} left\n")


def test_an_image_in_an_mlp_is_warned_of():
    config = ids.resolve(Config(env="Pong", agent=PPOConfig(), num_envs=1, schedule_steps=10**6))
    lines = banner(Setup([config], jax.devices()[0], Hosts(), 1), config)
    assert lines[-1].startswith("Warning: an image of 4 x 84 x 84 is flattened")


def test_action_statistics_are_in_the_environment_s_units(run):
    options = {"env": probe("Const"), "env_option": ("box=true",)}
    row = logged_metrics(run(agent=RandomConfig(rollout_length=500), total_steps=2000, **options))[
        -1
    ]
    found = [row[f"action/{name}"] for name in ("mean_0", "mean_1", "std_0", "std_1")]
    np.testing.assert_allclose(found, [4, -20, 4 / 12**0.5, 20 / 12**0.5], rtol=0.05)


def test_a_budget_in_episodes(run):
    settings = {"agent": RandomConfig(rollout_length=6), "max_episode_steps": 5, "total_steps": 1}
    assert len(logged_episodes(run(total_episodes=20, **settings))) == 20
    assert len(logged_episodes(run(total_episodes=28, **settings))) == 28


def test_a_finished_run_is_left_alone_and_a_moved_one_goes_on(run, tmp_path, capsys):
    run_dir = run()
    before = logged_metrics(run_dir), (run_dir / "config.json").read_text()
    run(total_steps=64)
    assert (logged_metrics(run_dir), (run_dir / "config.json").read_text()) == before
    assert "complete at step 128" in capsys.readouterr().err
    moved = run_dir.rename(tmp_path / "a [moved] run, ünicode $HOME")
    run(run_dir=moved, total_steps=256)
    assert evaluate(moved, episodes=1).step == 256


def test_logs_are_cut_back_to_the_checkpoint(run):
    run_dir = run(total_steps=384, checkpoint_every=192, log_every=1)
    kept = [row for row in logged_episodes(run_dir) if row["step"] <= 192]
    shutil.rmtree(run_dir / "checkpoints/384")
    for name, torn in ("episodes.csv", "1"), ("metrics.jsonl", '{"step": 4'):
        with (run_dir / name).open("a") as file:
            file.write(torn)
    run(total_steps=384, log_every=1)
    assert [row["step"] for row in logged_metrics(run_dir)] == [64, 128, 192, 256, 320, 384]
    episodes = logged_episodes(run_dir)
    assert episodes[: len(kept)] == kept and (np.diff([row["step"] for row in episodes]) > 0).all()


def test_resuming_loses_neither_kept_checkpoints_nor_orphaned_logs(run):
    run(keep_checkpoints="all", checkpoint_every=1)
    run_dir = run(total_steps=192)
    assert Checkpoints(run_dir).steps() == [0, 64, 128, 192]
    shutil.rmtree(run_dir / "checkpoints")
    with pytest.raises(InputError, match="holds no checkpoint"):
        run(total_steps=256)
    assert logged_metrics(run_dir)[-1]["step"] == 192


def test_a_start_that_failed_at_once_does_not_hold_the_folder(run):
    with pytest.raises(RunError):
        run(env=probe("Const"), env_option=("nan_from=1",), agent=RandomConfig(rollout_length=32))
    assert Checkpoints(run(agent=RandomConfig(rollout_length=32))).steps() == [0, 128]


def test_a_closed_pipe_does_not_cost_the_checkpoint(run, monkeypatch):
    def write(text):
        raise BrokenPipeError

    with monkeypatch.context() as patch:
        patch.setattr("sys.stderr.write", write)
        run_dir = run(agent=RandomConfig(rollout_length=32))
    assert Checkpoints(run_dir).choose("latest") == 128


def test_each_difference_from_the_stored_run_is_shown(run):
    run(agent=PPOConfig(rollout_length=16))
    with pytest.raises(InputError) as refusal:
        run(agent=PPOConfig(rollout_length=16, discount=0.5), env="Acrobot-v1")
    assert "--agent.discount: 0.99 in the folder, 0.5 now" in str(refusal.value)
    assert "--env: CartPole-v1 in the folder, Acrobot-v1 now" in str(refusal.value)
    with pytest.raises(InputError, match="agent ppo, not random"):
        run(agent=RandomConfig())


def test_a_folder_in_use_or_with_other_files_is_refused(run, tmp_path):
    with claim(tmp_path / "run"), pytest.raises(InputError, match="Another process"):
        run()
    (tmp_path / "run/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="holds files but no config"):
        run()
    (tmp_path / "run/config.json").write_text('{"another": "program"}')
    with pytest.raises(InputError, match="format_version"):
        run()
    with pytest.raises(InputError, match="Cannot use"):
        run(run_dir=tmp_path / "run/notes.txt")


def test_values_of_the_wrong_type_are_refused_from_python_too(run):
    with pytest.raises(InputError, match="learning_rate_schedule"):
        run(agent=PPOConfig(learning_rate_schedule="cosine"))


@dataclass(frozen=True)
class Diverging(RandomAgent):
    def init(self, key):
        return State(jnp.float32(2.5), ())

    def learn(self, state, batch, progress, key):
        return State(state.policy - 1, ()), {"loss": jnp.log(state.policy - 1)}, None


@dataclass(frozen=True)
class DivergingConfig:
    def build(self, spec):
        return Diverging(Plan(16), spec.action)


def test_a_diverging_update_is_named_and_never_saved(run, tmp_path):
    with pytest.raises(RunError, match=r"update \(loss\), between steps 128 and 192.*step 128"):
        run(agent=DivergingConfig(), total_steps=640, checkpoint_every=1)
    assert Checkpoints(tmp_path / "run").load(128, "policy", jnp.zeros(())) == 0.5


def test_the_update_donates_the_state(run, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "jaxrl.training.callbacks.Watchers.score_and_film",
        lambda _, group, state, stop: seen.append(jax.tree.leaves(state.agent)[0]),
    )
    run(total_steps=192)
    assert [x.is_deleted() for x in seen] == [True, True, True, False]


def test_the_update_is_cached_on_disk_and_the_rollout_is_not(run, tmp_path, request):
    request.addfinalizer(reset_cache)
    reset_cache()  # for a folder that no other test writes to
    with jax_option("jax_compilation_cache_dir", str(cache := tmp_path / "cache")):
        run()
    assert any(cache.glob("*learn*")) and not any(cache.glob("*rollout*"))


def test_wandb_gets_the_run_s_labels_and_metrics(run, monkeypatch, tmp_path):
    for name in "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = WandbConfig(project="my-project", tags=("my-tag",), notes="my notes")
    config = Config(env="CartPole", agent=PPOConfig(rollout_length=8), wandb=wandb, total_steps=1)
    train_seeds(replace(config, run_dir=tmp_path / "runs"), [1, 2])
    for seed in 1, 2:
        [log] = tmp_path.glob(f"runs/seed{seed}/wandb/offline-run-*/*.wandb")
        for word in b"my-project", b"my-tag", b"my notes", b"value_loss":
            assert word in log.read_bytes()
