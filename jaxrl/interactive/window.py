"""A pygame window that shows episodes as they are played, at a pace that keys control."""

import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrl.envs.pool import EnvStep, Pool
from jaxrl.errors import InputError, require_extra, require_range
from jaxrl.evaluation.frames import caption
from jaxrl.evaluation.players import Choice, EpisodePlayer

CONTROLS = "P pauses, N steps while paused, + and - change the speed, Esc quits."
SPEEDS = 1 / 16, 64
HEIGHT = 630  # small pictures grow by whole factors toward this
MAX_DRAWS_PER_SECOND = 60


@dataclass(frozen=True, kw_only=True)
class WindowOptions:
    """How fast and how long episodes are shown."""

    speed: float = 1.0
    """1 is real time."""
    episodes: int | None = None
    """Close after this many. None goes on until you quit."""

    def __post_init__(self) -> None:
        require_range(self, "speed", *SPEEDS)
        require_range(self, "episodes", 1)


class Closed(Exception):
    """Raised when the user closes the window or presses Esc."""


class Window:
    """A pygame window that shows frames, reads the keyboard and paces the steps."""

    def __init__(self, speed: float) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        # With it, SDL would take the thread's GL context away from MuJoCo.
        os.environ.setdefault("SDL_FRAMEBUFFER_ACCELERATION", "0")
        require_extra("viewer", "pygame", "A window")
        import pygame

        no_display = InputError(
            "There is no display for a window. Set DISPLAY (ssh -X does), or write a video with "
            "jaxrl evaluate --video."
        )
        if sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
            raise no_display  # before SDL's attempts print their own errors
        try:
            pygame.display.init()
        except pygame.error as error:
            raise no_display from error
        if pygame.display.get_driver() in ("offscreen", "dummy"):
            pygame.display.quit()
            raise no_display
        self._pygame, self.title, self.speed = pygame, "jaxrl", speed
        self.paused = self.waiting = False  # `waiting` ends with any key
        self.held: set[str] = set()
        self.tapped: set[str] = set()  # since the last step, however briefly
        self._due = self._drawn = 0.0

    def wants_frame(self) -> bool:
        """Whether to render this step. At a high speed, rendering them all would slow it down."""
        recent = time.monotonic() - self._drawn < 1 / MAX_DRAWS_PER_SECOND
        return self.paused or self.waiting or self.speed <= 1 or not recent

    def draw(self, frame: np.ndarray) -> None:
        """Shows an RGB frame [H, W, 3], and opens the window if it is not open."""
        pygame, (height, width, _) = self._pygame, frame.shape
        if not (pygame.display.get_init() and pygame.display.get_surface()):
            pygame.display.init()  # a Gymnasium environment that closes takes the window along
            self.held.clear()
            factor = max(HEIGHT // height, 1)
            pygame.display.set_mode((width * factor, height * factor), pygame.RESIZABLE)
        self._picture = pygame.image.frombytes(frame.tobytes(), (width, height), "RGB")
        self._paint()
        self._drawn = time.monotonic()

    def wait(self, seconds: float, status: str) -> None:
        """Handles keys and shows `status` until the next step is due.

        At speed 1, that is `seconds` after the last step. Raises `Closed` if the user quits.
        """
        self._due = max(self._due + seconds / self.speed, time.monotonic() - 0.1)
        while True:
            single_step = self._read_keys()
            state = (
                "press a key" if self.waiting else "paused" if self.paused else f"{self.speed:g}x"
            )
            self._pygame.display.set_caption(f"{self.title} | {status} | {state}")
            left = self._due - time.monotonic()
            if single_step or not (self.paused or self.waiting or left > 0):
                return
            if self.paused or self.waiting:
                self._due, left = time.monotonic(), 1
            time.sleep(min(left, 0.01))

    def close(self) -> None:
        """Closes the window."""
        self._pygame.display.quit()

    def _paint(self) -> None:
        screen: Any = self._pygame.display.get_surface()
        area = self._picture.get_rect().fit(screen.get_rect())
        screen.fill("black")
        screen.blit(self._pygame.transform.scale(self._picture, area.size), area)
        self._pygame.display.flip()

    def _read_keys(self) -> bool:
        pygame, single_step = self._pygame, False
        for event in pygame.event.get():
            if event.type == pygame.QUIT:
                raise Closed
            if event.type in (pygame.WINDOWEXPOSED, pygame.WINDOWSIZECHANGED):
                self._paint()
            elif event.type == pygame.KEYUP:
                self.held.discard(pygame.key.name(event.key))
            elif event.type == pygame.KEYDOWN:
                key = pygame.key.name(event.key)
                if key == "escape":
                    raise Closed
                factor = {"+": 2, "=": 2, "-": 0.5}.get(event.unicode, 1)
                self.speed = float(np.clip(self.speed * factor, *SPEEDS))
                self.paused, self.waiting = self.paused ^ (key == "p"), False
                single_step |= key == "n" and self.paused
                self.held.add(key)
                self.tapped.add(key)
        return single_step


class WindowPlayer:
    """Wraps a player so that its episodes are shown in a window, one at a time."""

    def __init__(self, player: EpisodePlayer, window: Window) -> None:
        self._player, self._window = player, window

    def begin(self, pool: Pool, episodes: Sequence[int]) -> None:
        """Resets the score and the step count, and starts the wrapped player."""
        self._pool, self._seconds = pool, 1 / pool.frame_rate()
        self._score, self._time, self._value = 0.0, 0, np.zeros(0)
        self._player.begin(pool, episodes)

    def act(self, rows: np.ndarray, outcome: EnvStep) -> Choice:
        """Shows the frame, waits until the step is due, and lets the wrapped player act."""
        self._score += float(outcome.score[0])
        if not self._time or self._window.wants_frame():
            self._window.draw(self._pool.render())
        self._window.wait(self._seconds, f"step {self._time}   {caption(self._score, self._value)}")
        action, extras = self._player.act(rows, outcome)
        self._time, self._value = self._time + 1, extras.get("value", np.zeros(0))
        return action, extras
