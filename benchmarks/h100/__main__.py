"""Counts what a step and an update launch on an H100, as a table: python -m benchmarks.h100

Nothing runs, so these are counts and not speeds. An operation is a kernel, a copy or a library
call. A launch is what the host issues: one operation, or a command buffer that replays many.

Three things keep a loop from being one command buffer: EnvPool's send and recv, which wait for
the host; convolutions, which XLA leaves out by default; and the copy of Atari's frames into the
rollout, which gets a stream of its own. Most transposes put the convolutions' weights and their
optimiser's moments into cuDNN's layout and back, once in an update.
"""

from collections.abc import Iterator

import jax

from benchmarks.h100.programs import programs_of
from benchmarks.h100.thunks import Thunk, count, loops_in, parse

LINES = "ppo_atari", "dqn_atari", "sac_control --env HalfCheetah"
COLUMNS = "launches", "operations", "copies", "transposes"


def _busiest_loop(program: Thunk) -> Thunk:
    return max(loops_in(program), key=lambda loop: count(loop)["operations"])


def rows_of(line: str) -> Iterator[str]:
    """An experiment's rows. Its steps are the passes of each program's busiest loop."""
    programs = programs_of(line, thunks=True)
    rollout, update = (parse(programs[name].thunks) for name in ("rollout", "update"))
    for part, thunk in {
        "A step": _busiest_loop(rollout),
        "A gradient step": _busiest_loop(update),
        "An update, outside its loops": update,
    }.items():
        counts = count(thunk)
        yield f"| `{line}` | {part} | {' | '.join(str(counts[x]) for x in COLUMNS)} |"


if __name__ == "__main__":
    print(f"| JAX {jax.__version__} | Part | {' | '.join(COLUMNS).title()} |\n{'|---' * 6}|")
    for line in LINES:
        print(*rows_of(line), sep="\n", flush=True)
