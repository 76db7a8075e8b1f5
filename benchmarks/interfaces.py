"""Each interface beside its bare loop, on small and large inputs: python -m benchmarks.interfaces

A case makes two functions, which each time one turn: jaxrl's and its reference's. Caches are warm.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import gymnasium
import numpy as np
import tyro

import jaxrl
from benchmarks import bare_loops as bare
from benchmarks.bare_loops import seconds_of
from benchmarks.rows import ROWS
from benchmarks.start_up import IMPORTS
from benchmarks.time_jaxrl import config_for
from benchmarks.timing import apart, software, write_json
from jaxrl.agents.ppo import PPOConfig
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.testing.trial import logged_metrics

Turn: TypeAlias = Callable[[], float]  # gives seconds

PENDULUM = partial(gymnasium.make, "Pendulum-v1")
PPO = jaxrl.Config(
    agent=PPOConfig(rollout_length=128, epochs=4, num_minibatches=4),
    env="Pendulum-v1",
    num_envs=8,
    xla_threads=1,
)
SHORT = "--env", "gymnax/CartPole-v1", "--total-steps", "50000"
LONG_SECONDS = 40  # of turns, after which a case takes no more than it must


def _training(config: jaxrl.Config[Any], rollouts: int, *callbacks: Any) -> Turn:
    """Times a step, over the last three quarters of a run."""
    steps = rollouts * config.num_envs * config.agent.rollout_length
    config = replace(config, total_steps=steps, log_every=steps // 4, checkpoint_every=10**9)

    def turn() -> float:
        run = jaxrl.train(replace(config, run_dir=tempfile.mkdtemp(dir="."), quiet=True), callbacks)
        rows = logged_metrics(Path(run.run_dir))[1:]
        return 1 / statistics.median(row["steps_per_second"] for row in rows)

    return turn


def _command(*words: object, out: str = "out") -> Turn:
    def turn() -> float:
        shutil.rmtree(out, ignore_errors=True)
        began = time.perf_counter()
        subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)
        return time.perf_counter() - began

    return turn


def _trained(env: str, **settings: Any) -> str:
    config = replace(PPO, env=env, total_steps=1, run_dir="trained", quiet=True, **settings)
    return jaxrl.train(config).run_dir


def _start() -> tuple[Turn, Turn]:
    flags = "--total-steps", 1, "--run-dir", "out"
    return _command("-m", "experiments.ppo_control", *flags), _command("-c", IMPORTS)


def _callback(row: str, rollouts: int, **settings: Any) -> tuple[Turn, Turn]:
    config = replace(config_for(ROWS[row], xla_threads=1), iterations_per_call=None, **settings)
    return _training(config, rollouts, lambda _: None), _training(config, rollouts)


def _in_python(rollouts: int, wrapper: Any = None, **settings: Any) -> tuple[Turn, Turn]:
    config = replace(PPO, backend="gymnasium", wrapper=wrapper, **settings)
    steps = bare.stepping(lambda: wrapper(PENDULUM()) if wrapper else PENDULUM())
    return _training(config, rollouts), lambda: seconds_of(steps) / 1000


def _network(twin: Any, shape: tuple[int, ...], rollouts: int, **network: Any) -> tuple[Turn, Turn]:
    """`shape` is that of one observation. The bare loop has no environment, loss or logs."""
    in_time, is_pong = "memory" in network, len(shape) > 1
    agent = replace(PPO.agent, shared_torso=True, network=NetworkConfig(**network))
    agent = replace(agent, rollout_length=32) if is_pong else agent
    config = replace(PPO, env="Pong" if is_pong else PPO.env, agent=agent)
    config = config if in_time else replace(config, xla_threads=None)
    os.environ["PJRT_NPROC"] = str(config.xla_threads or len(os.sched_getaffinity(0)))
    length, steps = agent.rollout_length, 8 * agent.rollout_length
    act = bare.forward(twin, (8, 1, *shape) if in_time else (8, *shape))
    learn = bare.gradient_step(twin, (2, length, *shape) if in_time else (steps // 4, *shape))
    return _training(config, rollouts), lambda: seconds_of(act) / 8 + 16 * seconds_of(learn) / steps


def _one_observation(exported: bool) -> tuple[Turn, Turn]:
    source = _trained("Pendulum-v1")
    if exported:
        _command("-m", "jaxrl", "export", source, "--out", source := "policy.zip")()
    policy, obs, call = jaxrl.load(source), np.ones(3, np.float32), bare.forward(bare.MLP(), (3,))
    return partial(seconds_of, lambda: policy(obs)), partial(seconds_of, call)


def _evaluation(episodes: int, backend: str) -> tuple[Turn, Turn]:
    """Pendulum's episodes have 200 steps. The bare loop plays them together."""
    run = _trained("Pendulum-v1", backend=backend)
    act = bare.forward(bare.MLP(), (episodes, 3))

    def play() -> None:
        envs: Any
        if backend == "envpool":
            import envpool

            envs = envpool.make_gymnasium("Pendulum-v1", num_envs=episodes, num_threads=1)
        else:
            envs = gymnasium.vector.SyncVectorEnv([PENDULUM] * episodes)
        envs.reset()
        for _ in range(200):
            envs.step(np.asarray(act())[:, :1])

    score = partial(jaxrl.evaluate, run, episodes=episodes)
    return partial(seconds_of, score), partial(seconds_of, play)


def _study(*words: object) -> tuple[Turn, Turn]:
    command = "-m", "jaxrl", words[0], "ppo_control", *SHORT[:2], *words[1:], "--dir", "out"
    seeds = "--seed", *range(1, 9), "--run-dir", "out"
    return _command(*command, "--", *SHORT[2:]), _command(
        "-m", "experiments.ppo_control", *SHORT, *seeds
    )


def _comparison(count: int) -> tuple[Turn, Turn]:
    """Of copies of one run of 100,000 steps: two methods, with half of the seeds each."""
    config = replace(PPO, env="CartPole-v1", total_steps=100_000, run_dir="one", quiet=True)
    jaxrl.evaluate(jaxrl.train(config).run_dir)
    text = Path("one/config.json").read_text()
    for i in range(count):
        copy = shutil.copytree("one", Path(f"study/{'ab'[i % 2]}/{i}"), copy_function=os.link)
        (copy / "config.json").unlink()
        (copy / "config.json").write_text(text.replace('"seed": 1,', f'"seed": {i},'))
    read = (
        "import glob, numpy, matplotlib.pyplot as plt\n"
        "for x in glob.glob('study/*/*/episodes.csv'):\n"
        "    plt.plot(*numpy.loadtxt(x, delimiter=',', skiprows=1, usecols=(0, 2)).T)\n"
        "plt.savefig('curves.png')"
    )
    command = "-m", "jaxrl", "compare", "a=study/a", "b=study/b", "--out", "out"
    return _command(*command), _command("-c", read)


class Case(NamedTuple):
    interface: str
    input: str
    reference: str
    make: Callable[[], tuple[Turn, Turn]]


_FLAX, _CALL, _ALONE = "Flax and Optax alone", "A jitted MLP", "The environment alone"
_SEEDS, _PLOT = "Eight seeds in one command", "Plotting each run's episodes"
_ATARI = bare.ResNet(), (4, 84, 84), 4
CASES = {
    "start": Case("Command line", "`ppo_control`, one rollout", "Importing the libraries", _start),
    "python": Case("`train`, a step", "Gymnasium, 8 environments", _ALONE, partial(_in_python, 60)),
    "python-1024": Case("", "Gymnasium, 1,024", _ALONE, partial(_in_python, 4, num_envs=1024)),
    "dict": Case("", "A Dict observation", _ALONE, partial(_in_python, 40, bare.Stations)),
    "wide": Case(
        "",
        "Two layers of 1,024",
        _FLAX,
        partial(_network, bare.MLP(1024), (3,), 8, hidden_sizes=(1024, 1024)),
    ),
    "memory": Case(
        "", "An LSTM", _FLAX, partial(_network, bare.Recurrent(), (3,), 40, memory="lstm")
    ),
    "impala": Case(
        "",
        "IMPALA's torso",
        _FLAX,
        partial(_network, *_ATARI, torso="impala", hidden_sizes=(256,), activation="relu"),
    ),
    "own-torso": Case(
        "",
        "The same as your own module",
        _FLAX,
        partial(_network, *_ATARI, torso=bare.ResNet, hidden_sizes=()),
    ),
    "callback-ppo": Case(
        "A callback, a step",
        "`jax-ppo-cartpole`",
        "No callback",
        partial(_callback, "jax-ppo-cartpole", 600),
    ),
    "callback-sac": Case(
        "",
        "`python-sac` on gymnax",
        "No callback",
        partial(_callback, "python-sac", 8000, env="gymnax/Pendulum-v1", backend="jax"),
    ),
    "load": Case("`load`'s policy", "One observation", _CALL, partial(_one_observation, False)),
    "export": Case("", "The same from an export", _CALL, partial(_one_observation, True)),
    "evaluate": Case(
        "`evaluate`", "100 episodes on EnvPool", "A loop", partial(_evaluation, 100, "envpool")
    ),
    "evaluate-1000": Case("", "1,000 on EnvPool", "A loop", partial(_evaluation, 1000, "envpool")),
    "evaluate-python": Case(
        "", "100 on Gymnasium", "A loop", partial(_evaluation, 100, "gymnasium")
    ),
    "sweep": Case(
        "`sweep`", "Eight short runs, scored", _SEEDS, partial(_study, "sweep", "--seeds", "1-8")
    ),
    "tune": Case(
        "`tune`",
        "Eight trials, then five seeds",
        _SEEDS,
        partial(
            _study,
            "tune",
            "--trials",
            8,
            "--seeds",
            1,
            "--search",
            "agent.learning-rate",
            "1e-4..1e-2",
        ),
    ),
    "compare": Case("`compare`", "10 runs", _PLOT, partial(_comparison, 10)),
    "compare-1000": Case("", "1,000 runs", _PLOT, partial(_comparison, 1000)),
}


def _time(name: str, turns: int) -> dict[str, Any]:
    os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parent.parent)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # errors travel as exceptions
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        both = CASES[name].make()
        pairs: list[list[float]] = []
        while len(pairs) <= turns and (len(pairs) < 2 or np.sum(pairs) < LONG_SECONDS):
            pairs.append([turn() for turn in both])
    del pairs[0]
    seconds, reference = np.median(pairs, axis=0).tolist()
    return {"seconds": seconds, "reference_seconds": reference, "ratios": [b / a for a, b in pairs]}


def main(
    cases: tuple[str, ...] = tuple(CASES), turns: int = 3, out: Path = Path("runs/interfaces.json")
) -> None:
    """Time each case and its reference in turns, in a process of their own. Run nothing else.

    Args:
        cases: Which to time.
        turns: Of each, after one that warms the caches. Long cases take fewer.
        out: The results as JSON, written after each case.
    """
    if unknown := {*cases} - {*CASES}:
        sys.exit(f"error: There is no case {', '.join(unknown)}. There are: {', '.join(CASES)}.")
    results: dict[str, Any] = software() | {"cases": {}}
    for name in cases:
        found, words = apart(_time, name, turns), CASES[name]._asdict()
        results["cases"][name] = {x: words[x] for x in ("interface", "input", "reference")} | found
        write_json(out, results)
        times = f"{found['seconds']:.3g} s against {found['reference_seconds']:.3g} s"
        print(f"{name:16} {times}: {statistics.median(found['ratios']):.2f}x", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
