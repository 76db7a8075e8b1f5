"""A researcher's folder, in which commands run as if each had a process of its own."""

import importlib
import io
import os
import runpy
import shlex
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

FILES = {
    "physics.py": "COST = -1.0\n",
    "walk.py": '''
import jax
import jax.numpy as jnp
from gymnasium import spaces


class Walk:
    """Step left or right."""

    observation_space, action_space = spaces.Box(-30, 30, (1,)), spaces.Discrete(2)
    max_episode_steps = 4

    def reset(self, key):
        x = jax.random.uniform(key, (1,), minval=-8, maxval=8)
        return x, x

    def step(self, x, action, key):
        import physics

        x += 2 * action - 1
        return x, x, physics.COST * 1.0, jnp.abs(x[0]) < 1, False, {}
''',
    "fork.py": """
from dataclasses import dataclass

from jaxrl import Config, run_experiment
from jaxrl.agents.uniform import RandomConfig


@dataclass(frozen=True)
class ForkConfig(RandomConfig):
    rate: float = 0.5

    def build(self, spec):
        assert self.rate > 0.0
        return super().build(spec)


DEFAULTS = Config(
    agent=ForkConfig(rollout_length=8), backend="jax", num_envs=2,
    total_steps=32, checkpoint_every=16,
)

if __name__ == "__main__":
    run_experiment(DEFAULTS)
""",
}


class Outcome(NamedTuple):
    status: int
    said: str


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def snapshot(root="."):
    return {x: x.is_file() and x.read_bytes() for x in Path(root).rglob("*")}


def forget_modules():
    for name, module in [*sys.modules.items()] if Path("fork.py").exists() else ():
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        if name != "__main__" and file.startswith(os.getcwd()):  # noqa: PTH109
            del sys.modules[name]
    importlib.invalidate_caches()


def execute(words):
    """Runs `python WORDS` in this process, with the folder's modules imported anew."""
    before = sys.argv, dict(sys.modules)
    forget_modules()
    try:
        if words[0] == "-m":
            sys.argv = ["", *words[2:]]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = [*words]
            runpy.run_path(str(Path(words[0]).absolute()), run_name="__main__")
    except SystemExit as exit_:
        return exit_.code
    finally:
        forget_modules()
        sys.argv = before[0]
        sys.modules.update(before[1])
    return 0


def python(line):
    with redirect_stdout(said := io.StringIO()), redirect_stderr(said):
        status = execute(shlex.split(line.replace("jaxrl ", "-m jaxrl ", line.startswith("jaxrl"))))
    return Outcome(status, said.getvalue())


class InThisThread:
    def __init__(self, count):
        self.map = map

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


def open_folder(folder, monkeypatch):
    def call(command, environment, log, stop):
        words = [x for x in command[command.index(sys.executable) + 1 :] if x != "-P"]
        with redirect_stdout(log), redirect_stderr(log):
            try:
                return execute(words)
            except Exception as error:
                print(repr(error))
                return 1

    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [str(folder), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # it misses two edits in one second
    monkeypatch.setattr("jaxrl.sweeps.local._call", call)
    monkeypatch.setattr("jaxrl.sweeps.local.ThreadPoolExecutor", InThisThread)
    for name, text in FILES.items():
        Path(name).write_text(text)
