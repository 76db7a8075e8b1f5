"""Runs the commands that a score comes from, as a user would type them."""

import subprocess
import sys
from typing import Any


def run_module(*words: object, **options: Any) -> Any:
    """Runs `python -m WORDS` and returns any captured output. Exits if the command fails."""
    done = subprocess.run([sys.executable, "-m", *map(str, words)], **options)
    if done.returncode:
        sys.exit(done.returncode)  # it has said why
    return done.stdout
