import shutil

import pytest

from jaxrl import evaluate
from jaxrl.ops import build
from jaxrl.runs.events import read_events
from jaxrl.runs.folder import read_manifest


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """A machine on which nothing is built yet."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(build, "obstacle", build.obstacle.__wrapped__)


def test_a_run_without_a_compiler_says_so_in_one_line(empty_cache, run, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert not read_manifest(run()).cpu_kernel
    [line] = [line for line in capsys.readouterr().err.splitlines() if "kernel" in line]
    assert "run on XLA" in line and "g++" in line


def test_the_flag_turns_the_kernel_off_and_a_resume_may_turn_it_on(run, capsys):
    folder = run(cpu_kernel=False, schedule_steps=256, device="cpu")
    assert not read_manifest(folder).cpu_kernel
    evaluate(folder, episodes=1, cpu_kernel=False, device="cpu")
    assert capsys.readouterr().err.count("because of --no-cpu-kernel") == 2
    assert read_manifest(run(total_steps=256, device="cpu")).cpu_kernel
    assert "the CPU kernel was off and is on" in read_events(folder)[-2].detail


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("CXX", "no-such-compiler", "CXX names no-such-compiler"),
        ("JAXRL_KERNEL_FLAGS", "-no-such-flag", "no-such-flag"),
        ("XDG_CACHE_HOME", __file__, "XDG_CACHE_HOME"),
    ],
)
def test_a_failed_build_names_its_cause_and_leaves_nothing(
    empty_cache, tmp_path, monkeypatch, name, value, message
):
    monkeypatch.setenv(name, value)
    assert message in build.obstacle()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_damaged_library_is_built_again(empty_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "SOURCE", tmp_path / "kernel.cc")
    build.SOURCE.write_text('extern "C" int answer() { return 42; }')
    (path := build.library_path()).parent.mkdir(parents=True)
    path.write_text("not a library")
    assert build.load(path).answer() == 42


def test_each_source_cpu_and_jaxlib_has_its_own_library(tmp_path, monkeypatch):
    paths = [build.library_path()]
    (cpu := tmp_path / "cpuinfo").write_text("flags\t: sse2\n")
    (source := tmp_path / "kernel.cc").write_text("")
    for name, value in ("CPU_INFO", cpu), ("SOURCE", source), ("metadata.version", lambda _: "9"):
        monkeypatch.setattr(f"jaxrl.ops.build.{name}", value)
        paths.append(build.library_path())
    assert len(set(paths)) == 4
