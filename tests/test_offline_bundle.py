import io
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path

import pytest

from jaxrl.runs.folder import read_manifest
from jaxrl.testing import Trial
from jaxrl.version import VERSION
from tests.candidates import CANDIDATES

OFFLINE = Path(__file__).parents[1] / "benchmarks" / "offline"
HERE = "{}.{}".format(*sys.version_info)
STEP = """
import envpool, numpy
for env, action in ("HalfCheetah-v5", numpy.zeros((1, 6))), ("Pong-v5", numpy.zeros(1, "i")):
    pool = envpool.make_gymnasium(env)
    pool.reset()
    pool.step(action)
print(envpool.__file__)
"""


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / "bundle.tgz"


def pack(bundle, version):
    """Gives the names of its files, having checked that it is small."""
    subprocess.run([OFFLINE, "pack", bundle, version], check=True)
    with tarfile.open(bundle) as archive:
        names = " ".join(archive.getnames())
    assert "libQt" not in names and bundle.stat().st_size < 20e6
    return names


def test_the_bundle_s_envpool_plays_the_benchmarks_tasks(bundle, tmp_path):
    pack(bundle, HERE)
    played = subprocess.check_output(
        [OFFLINE, "run", bundle, sys.executable, "-c", STEP], text=True
    )
    assert Path(played.splitlines()[-1]).is_relative_to(tmp_path)


def test_a_checkout_that_was_never_installed_trains(tmp_path, monkeypatch):
    discover = metadata.Distribution.discover

    def others(**wanted):
        return (x for x in discover(**wanted) if x.name != "jaxrl")

    monkeypatch.setattr(metadata.Distribution, "discover", others)
    trial = Trial(CANDIDATES["ppo"], tmp_path)
    manifest = read_manifest(trial.train(trial.pooled(), total_steps=1))
    assert manifest.versions["jaxrl"] == VERSION


def test_a_bundle_for_another_python_is_refused(bundle):
    with tarfile.open(bundle, "w:gz") as archive:
        (entry := tarfile.TarInfo("python-version")).size = 3
        archive.addfile(entry, io.BytesIO(b"3.9"))
    ran = subprocess.run([OFFLINE, "run", bundle, "true"], capture_output=True, text=True)
    assert ran.returncode == 2 and f"for Python 3.9. Pack it again for {HERE}" in ran.stderr


@pytest.mark.thorough  # it downloads the packages
def test_a_bundle_is_packed_for_the_python_that_is_named(bundle):
    other = "3.13" if HERE == "3.12" else "3.12"
    names = pack(bundle, other)
    assert f"cpython-{other.replace('.', '')}" in names
    assert f"cpython-{HERE.replace('.', '')}" not in names
