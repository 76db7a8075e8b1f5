"""The real commands, in a real window on a virtual display, with real key presses."""

import os
import re
import shutil
import subprocess
import sys
import time

import ale_py
import numpy as np
import pytest
from gymnasium import spaces

from jaxrl.agents.uniform import RandomConfig
from jaxrl.envs.convert.actions import Actions
from jaxrl.envs.envpool.registry import families, import_envpool, is_atari
from jaxrl.envs.task import Task
from jaxrl.interactive.keymaps import atari_actions, keymap


class Desktop:
    def __init__(self, display):
        self.env = os.environ | {"DISPLAY": display, "SDL_VIDEODRIVER": "x11"}

    def start(self, *args):
        command = [sys.executable, "-m", "jaxrl", *map(str, args)]
        self.process = subprocess.Popen(command, env=self.env, stderr=subprocess.PIPE, text=True)
        self.until(r"step \d")

    def xdotool(self, *args):
        return subprocess.run(
            ["xdotool", *args], env=self.env, capture_output=True, text=True
        ).stdout

    def until(self, pattern):
        """Waits for the window's title to match."""
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            assert self.process.poll() is None, self.process.stderr.read()
            title = self.xdotool("getwindowfocus", "-f", "getwindowname")
            if found := re.search(pattern, title):
                return found
            time.sleep(0.05)
        raise TimeoutError(f"{title!r} never matched {pattern!r}")

    def quit(self):
        self.xdotool("key", "Escape")
        log = self.process.communicate(timeout=60)[1]
        assert self.process.returncode == 0, log
        return log


@pytest.fixture
def desktop():
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        pytest.skip("needs Xvfb and xdotool")
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        desktop = Desktop(f":{server.stdout.readline().strip()}")
        yield desktop
        if hasattr(desktop, "process"):
            desktop.process.kill()
        server.terminate()


def test_watch_pauses_steps_changes_speed_follows_the_run_and_leaves_it_alone(desktop, run):
    def watch_beside(progress):
        if progress.step == 0:
            desktop.start("watch", progress.run_dir)
            desktop.xdotool("key", "p")
            step = int(desktop.until(r"checkpoint 0 \| step (\d+) .* paused")[1])
            time.sleep(0.3)
            desktop.xdotool("key", "n")
            desktop.until(rf"step {step + 1} .*value.* paused")
            desktop.xdotool("key", "p", "plus", "plus", "minus")
            desktop.until(r"\| 2x")
        if progress.step == 128:
            desktop.until("checkpoint 128")
            assert "Playing the policy of step 128" in desktop.quit()

    run_dir = run([watch_beside], env="HalfCheetah", checkpoint_every=64, total_steps=192)
    assert (run_dir / "checkpoints/192").is_dir()


def test_play_records_the_keys_of_good_episodes_and_quitting_loses_none(desktop, tmp_path):
    flags = "--transform.frame-stack 2 --seed 0 --min-return 12 --speed 0.5 --backend gymnasium"
    desktop.start("play", "--env", "CartPole", "--record", tmp_path / "demos", *flags.split())
    desktop.until("step 0 .* press a key")
    desktop.xdotool("key", "p")
    desktop.until("step 0 .* paused")
    for step, key in enumerate(["Left", "Right"] * 6, 1):
        desktop.xdotool("key", key, "n")
        desktop.until(f"step {step} ")
    desktop.xdotool("key", "p")  # the pole falls
    desktop.until("step 0 .* press a key")
    desktop.xdotool("key", "Left")  # and falls at once
    time.sleep(0.2)
    desktop.until("step 0 .* press a key")
    assert "Recorded 1 of 2 episodes" in desktop.quit()
    [episode] = map(np.load, (tmp_path / "demos").glob("*.npz"))
    actions, obs = episode["actions"].tolist(), episode["observations"]
    assert actions == [0, 1] * 6 + [1] * (len(actions) - 12) and episode["player"] == "keyboard"
    assert obs.shape == (len(actions) + 1, 8) and (obs[1:, :4] == obs[:-1, 4:]).all()
    assert (np.diff(obs[:, 5]) > 0).tolist() == actions  # a push to the right speeds the cart up


def test_without_a_display_there_is_one_message(run):
    env = {name: value for name, value in os.environ.items() if "DISPLAY" not in name}
    command = [
        sys.executable,
        "-m",
        "jaxrl",
        "watch",
        run(agent=RandomConfig(rollout_length=1), total_steps=1),
    ]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (
        result.returncode == 2 and "no display" in result.stderr and result.stderr.count("\n") == 1
    )


def test_keys_mean_what_they_do_on_the_console_and_in_a_car():
    pong = keymap(Task(env="Pong-v5"), Actions(spaces.Discrete(6))).choose
    chords = set(), {"space"}, {"right"}, {"left", "space"}, {"up", "p"}
    assert list(map(pong, chords)) == [0, 1, 2, 5, 0]
    car = keymap(Task(env="CarRacing-v3"), Actions(spaces.Box(-1, 1, (3,)))).choose
    assert car({"left", "up"}).tolist() == [-1, 1, -1] and car(set()).tolist() == [0, -1, -1]


def test_the_table_of_atari_actions_agrees_with_the_emulators():
    for env in sorted(filter(is_atari, families()))[::12]:
        assert len(atari_actions(Task(env=env))) == import_envpool().make_spec(env).action_space.n
    emulator = ale_py.ALEInterface()
    emulator.loadROM(ale_py.roms.get_rom_path("qbert"))
    assert atari_actions(Task(env="Qbert-v5")) == [x.value for x in emulator.getMinimalActionSet()]
