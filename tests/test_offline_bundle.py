import subprocess
import sys
from pathlib import Path

OFFLINE = Path(__file__).parents[1] / "benchmarks" / "offline"
STEP = """
import envpool, numpy
for env, action in ("HalfCheetah-v5", numpy.zeros((1, 6))), ("Pong-v5", numpy.zeros(1, "i")):
    pool = envpool.make_gymnasium(env)
    pool.reset()
    pool.step(action)
print(envpool.__file__)
"""


def test_the_bundle_s_envpool_plays_the_benchmarks_tasks(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    bundle = tmp_path / "bundle.tgz"
    subprocess.run([OFFLINE, "pack", bundle], check=True)
    played = subprocess.check_output(
        [OFFLINE, "run", bundle, sys.executable, "-c", STEP], text=True
    )
    assert Path(played.splitlines()[-1]).is_relative_to(tmp_path)
