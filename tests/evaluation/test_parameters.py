from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from jaxrl import InputError, evaluate
from jaxrl.agents.uniform import RandomConfig
from jaxrl.envs import ids
from jaxrl.envs.make import make_pool
from jaxrl.envs.task import Task
from jaxrl.evaluation.parameters import read_parameters, task_for


def read(tmp_path, content, name="rows.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_parameters(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        "gravity,wind\n-9.5,1\n0.5,\n",
        '\ufeff"gravity","wind",,\r\n"-9.50",1,,\r\n,,,\r\n5E-01,,,\r\n,,,\r\n',
        "\n gravity , wind\r\N{MINUS SIGN}9.5, +1\r.5",
        "sep=;\nWorlds\n\ngravity;wind\n-9,5;1\n0,5;",
        "Run 3, 2026\ngravity\twind\n-9.5\t1\n0.5\n".encode("utf-16"),
        ",gravity,wind\n0,-9.5,1.0\n1,0.5,\n",
        ",Unnamed: 0,gravity,wind\n0,0,-9.5,1.0\n1,1,0.5,\n",
        "\ufeffgravity,wind\n-9.5,1\n\ufeffgravity,wind\n0.5,\n",
        "Gravity, Wind\ngravity,wind\n-9.5,1\n0.5,\n",
        "# gravity,wind\n-9.500000000000000000e+00,1.000000000000000000e+00\n0.5,\n",
    ],
)
def test_a_file_from_a_spreadsheet_reads_like_a_clean_one(tmp_path, content):
    assert read(tmp_path, content) == [{"gravity": -9.5, "wind": 1}, {"gravity": 0.5}]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("Worlds\ngravity\n9,5\n", [{"gravity": 9.5}]),
        ("Planets\n,gravity\n0,9.810\n", [{"gravity": 9.81}]),
        ("Modes,\n,mode\n0,hard\n", [{"mode": "hard"}]),
        ("Unnamed: 0,gravity\n0,9.5\n", [{"gravity": 9.5}]),
        ("Gravity sweep\ngravity\n9.810\n", [{"gravity": 9.81}]),
        ("Gravity sweep\ngravity\n1 000\n", [{"gravity": 1000}]),
        ("Gravity, sweep\ngravity\n9.5\n", [{"gravity": 9.5}]),
        ("Lakes\nis_slippery\nTRUE\n", [{"is_slippery": True}]),
        ("mode,g\nhard,\neasy,3\n", [{"mode": "hard"}, {"mode": "easy", "g": 3}]),
        ("# a b\n1 2\n", [{"a": 1, "b": 2}]),
        ("My worlds\nmode\nhard\neasy\n", [{"mode": "hard"}, {"mode": "easy"}]),
        ('on,size\nTRUE,"(1, 2)"\n', [{"on": True, "size": [1, 2]}]),
    ],
)
def test_titles_are_told_from_names_and_names_from_values(tmp_path, content, rows):
    assert read(tmp_path, content) == rows


@pytest.mark.parametrize("title", ["", "Maps\n", "Maps, small\n", "Lakes\nmaps\n"])
def test_the_environment_s_names_tell_a_title_above_a_column_of_text(tmp_path, title):
    task = ids.resolve(Task(env="FrozenLake-v1", backend="gymnasium"))
    rows = read(tmp_path, f"{title}map_name\n4x4\n")
    assert task_for(task, rows, Path())[1] == [{"map_name": "4x4"}]


@pytest.mark.parametrize(("env", "name"), [("HalfCheetah", "gravity"), ("Pendulum", "g")])
def test_a_name_takes_the_environment_s_letter_case(env, name):
    assert task_for(ids.resolve(Task(env=env)), [{name.upper(): 5}], Path())[1] == [{name: 5}]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("gravity,wind\n9,5,1", "a.csv", "Line 2 .* more cells"),
        ("gravity,\n9,5", "a.csv", "Line 2 .* has a value under no name"),
        ("gravity\n9.5\n9,5\n3.7", "a.csv", "Line 3 .* has '9,5'"),
        ("gravity\twind\n9,810\t1", "a.csv", "decimals or thousands"),
        ("gravity\n(12.5)", "a.csv", "Line 2 .* plain number"),
        ("9.5\n3", "a.csv", "no header with parameters' names"),
        ("g\n1\n#DIV/0!", "a.csv", "Row 2 .* where others have a number"),
        ("g,g\n1,2", "a.csv", "two columns for g"),
        ('g,sizes\n12.345,"64,64"', "a.csv", "decimals or thousands"),
        ("gravity\ninf\n3", "a.csv", "gravity is inf"),
        ("gravity\nNaN", "a.csv", "gravity is nan"),
        ("gravity\n", "a.csv", "holds no parameters"),
        ('{"gravity": 1}', "a.json", "a list such as"),
        ('[{"gravity": 1},]', "a.json", "line 1"),
    ],
)
def test_other_files_get_their_cause(tmp_path, content, name, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, name)


@pytest.mark.parametrize(
    ("env", "name", "own"), [("HalfCheetah", "gravity", 9.81), ("Pendulum", "g", 10)]
)
def test_two_gravities_give_different_trajectories(run, tmp_path, env, name, own):
    backend = "gymnasium" if env == "Pendulum" else "envpool"
    run_dir = run(
        env=env, agent=RandomConfig(rollout_length=1), total_steps=1, max_episode_steps=20
    )

    def observations(*gravities, **settings):
        (tmp_path / "rows.csv").write_text("\n".join(map(str, [name, *gravities])))
        result = evaluate(run_dir, env_params=tmp_path / "rows.csv", trajectories=True, **settings)
        return result, [np.load(x)["observations"] for x in sorted(Path(result.out).glob("*.npz"))]

    mixed, (usual, light, _) = observations(own, 2, episodes=3)
    assert [row.returns for row in mixed.rows] == [mixed.returns[::2], mixed.returns[1:2]]
    assert mixed.rows[1].parameters == {name: 2}
    _, (same, heavy) = observations(own, 20)
    assert (same == usual).all() and (light[0] == heavy[0]).all()
    assert np.abs(light[-1] - heavy[-1]).max() > 0.1
    if backend == "envpool":
        assert evaluate(run_dir, episodes=1).returns == mixed.returns[:1]


def fall(env, parameters, backend="auto"):
    task = ids.resolve(Task(env=env, backend=backend))
    with closing(make_pool(task, [0], parameters=parameters)) as pool:
        first = pool.reset().obs[0]
        return first, [pool.step(pool.actions.idle[None]).obs[0] for _ in range(20)]


def test_each_mujoco_parameter_has_its_effect():
    """The cheetah starts in the air. Its speeds along x and z are entries 8 and 9."""
    first, (plain, *_, rested) = fall("HalfCheetah", {"gravity": 0})
    for parameters, change in (
        ({"gravity": -4}, (0, -0.2)),
        ({"gravity": 4, "slope": 90}, (-0.2, 0)),
    ):
        assert fall("HalfCheetah", parameters)[1][0][8:10] - plain[8:10] == pytest.approx(
            change, abs=0.02
        )
    for medium in "air_density", "viscosity":
        blown = fall("HalfCheetah", {"gravity": 0, "wind": 10, medium: 2})[1][-1]
        assert blown[8] > rested[8] + 0.1
    slid, held = (fall("HalfCheetah", {"slope": 20, "friction": f})[1][-1][8] for f in (0.01, 2))
    assert slid < held - 1 and first[8] != 0


def test_a_row_s_wind_blows_in_the_task_s_own_air():
    task = ids.resolve(Task(env="HalfCheetah", env_param="air_density=1.2"))
    assert task_for(task, [{"wind": 5}], Path()) == (task, [{"wind": 5}])


def test_reset_options_and_setters(user_module):
    first, _ = fall("Pendulum", {"reset.x_init": 1e-9, "reset.y_init": 1e-9}, "gymnasium")
    assert first == pytest.approx([1, 0, 0], abs=1e-6)
    module = user_module(
        "import gymnasium\n"
        "from gymnasium.envs.classic_control import PendulumEnv\n"
        "class Own(PendulumEnv):\n"
        "    def set_gravity(self, g): self.g = g\n"
        "gymnasium.register(__name__ + '-v0', Own)"
    )
    by_setter = fall(f"{module}:{module}-v0", {"call.set_gravity": 3})
    np.testing.assert_array_equal(by_setter[1], fall("Pendulum", {"g": 3}, "gymnasium")[1])


@pytest.mark.parametrize(
    ("env", "row", "message"),
    [
        ("HalfCheetah", {"gravty": 1}, "Row 2 of rows.csv.*Did you mean gravity"),
        ("HalfCheetah", {"friction": "ice"}, "takes a number"),
        ("HalfCheetah", {"wind": 5}, "vacuum"),
        ("Pendulum", {"gravity": 1}, "'gravity'"),
        ("Pendulum", {"g": "moon"}, "raised TypeError"),
        ("Pendulum", {"reset.angle": 1}, "ignores the reset option 'angle'"),
        ("Pendulum", {"call.set_g": 1}, "no method 'set_g'"),
        ("dm.cheetah.run", {"gravity": 1}, "takes no parameters"),
        ("AntMaze", {"gravity": 1}, "takes no parameters"),
    ],
)
def test_unknown_parameters_are_refused(env, row, message):
    with pytest.raises(InputError, match=message):
        task_for(ids.resolve(Task(env=env)), [{}, row], Path("rows.csv"))
