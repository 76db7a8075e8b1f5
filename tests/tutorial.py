"""Runs the tutorial in the current folder: python tests/tutorial.py [--brief]

With --brief, every run and search is as short as it can be.
"""

import re
import subprocess
import sys
from pathlib import Path

TEXT = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()
BRIEF = {
    r"--total-steps \d+": "--total-steps 2000 --agent.epochs 1",
    r"--trials \d+ --rungs 2": "--trials 2 --rungs 1 --episodes 1",
    r"--seeds 11-14": "--seeds 11-12 --episodes 1",
    r"--video": "--video --episodes 1",
}

if __name__ == "__main__":
    for kind, code in re.findall(r"```(python|bash)\n(.*?)```", TEXT, re.DOTALL):
        if kind == "python":
            Path(code.splitlines()[0].removeprefix("# ")).write_text(code)
            continue
        for long, short in BRIEF.items() if "--brief" in sys.argv else []:
            code = re.sub(long, short, code)
        subprocess.run(["bash", "-exc", code], check=True)
