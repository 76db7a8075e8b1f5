import csv
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from PIL import Image

from jaxrl import AtariProtocol, InputError
from jaxrl.agents.uniform import RandomConfig
from jaxrl.compare.foreign import read_monitors, read_scores
from jaxrl.compare.scales import choose_scale
from jaxrl.compare.statistics import Estimate
from jaxrl.compare.tables import Table

SCORES = "method,env,seed,score\nb,cartpole,1,-1.5\nb,Own task,2,2e3\n"


def rows(name):
    return list(csv.reader(Path("comparison", name).read_text().splitlines()))[1:]


@pytest.fixture
def compare(jaxrl, monkeypatch):
    for name in "draw_figures", "Chart.draw":
        monkeypatch.setattr(f"jaxrl.cli.compare.{name}", lambda *_: None)
    return lambda line: jaxrl(f"compare {line} --resamples 100")


def write_monitor(path, start, *games, env='"CartPole-v1"'):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    lines = [f'#{{"t_start": {start}, "env_id": {env}}}', "r,l,t", *games, ""]
    Path(path).write_text("\r\n".join(lines))


def test_from_run_folders_to_figures_and_tables(jaxrl, write_run, monkeypatch):
    odd = "_b $x^$"
    for method, scores in ("a", [10, 30]), (odd, [0, 20]):
        for seed, score in enumerate(scores):
            write_run(method, "absent:Task-v0", seed, score)
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: (figures.append(f), save(f, *a, **k)))
    status, out, _ = jaxrl("compare runs/a", f"runs/{odd}", "--resamples=100")
    assert status == 0 and "| absent:Task-v0 | 20.0 [-107.1, 147.1] | 10.0 [" in out
    assert [float(row[1]) for row in rows("aggregates.csv")] == pytest.approx([2 / 3, 1 / 3])
    assert rows("improvement.csv")[0][:3] == ["a", odd, "0.75"]
    assert [x.read_bytes()[:4] for x in Path("comparison").glob("*.pdf")] == [b"%PDF"] * 6
    by_steps, by_time, *_ = figures
    assert by_steps.axes[0].lines[0].get_xydata()[[0, -1]].tolist() == [[50, 0], [100, 20]]
    assert by_time.axes[0].lines[0].get_xydata()[[0, -1]].tolist() == [[1, 0], [2, 20]]
    assert [text.get_text() for text in by_steps.legends[0].texts] == ["a", odd]
    # The curves end at 10 and 30, and all lie between 0 and 30.
    assert rows("curves-iqm.csv")[1][:4] == ["a", "", "100.0", str(2 / 3)]


def test_its_own_scores_read_back_and_are_never_replaced(compare, write_run):
    for seed in 1, 2, 3:
        write_run(seed=seed, score=seed / 7)
    out = compare("runs")[1]
    assert compare("comparison/runs.csv --out again")[1] == out
    assert "would replace comparison/runs.csv" in compare("comparison/runs.csv")[2]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"env": "Pong-v5"}, "b on CartPole-v1 has 1 of 2 seeds. Missing: seed 2."),
        ({"step": 50}, "is at 50 of 100 steps"),
        ({"scored": False}, "has no score at its last step"),
        ({"total_steps": 99}, "Budgets on CartPole-v1 differ"),
        ({"atari": AtariProtocol(sticky_actions=0.25)}, "differ in --atari.sticky-actions"),
        (
            {"agent": RandomConfig(rollout_length=3)},
            "Runs of b on CartPole-v1 differ in --agent.rollout-length",
        ),
    ],
)
def test_an_unfair_comparison_stops_unless_forced(compare, write_run, change, cause):
    write_run("a", seed=1), write_run("a", seed=2), write_run("b", seed=1)
    write_run("b", seed=2, **change)
    status, _, err = compare("runs")
    assert (status, cause in err, Path("comparison").exists()) == (2, True, False)
    assert compare("runs --force")[0] == 0
    assert cause in Path("comparison/warnings.txt").read_text()


def test_methods_may_differ_in_their_own_choices_but_not_in_scoring(
    compare, write_run, write_evaluation
):
    write_run("a")
    other = write_run("b", atari=AtariProtocol(life_loss=False), num_envs=2, log_every=5)
    assert compare("runs")[0] == 0
    assert "are both seed 1 of c" in compare("c=runs --force")[2]
    write_evaluation(other, 1, episodes=3)
    assert "differ in the evaluation's --episodes" in compare("runs")[2]


def test_a_monitor_folder_is_one_run_with_a_training_score(compare, write_run):
    write_monitor("sb3/1/0.monitor.csv", 100, "1,40,1", "5,28,9")
    write_monitor("sb3/1/1.monitor.csv", 103, "3,30,0.5")
    [result] = read_monitors(Path("sb3"), window=2)
    assert [x.tolist() for x in result.episodes] == [[40, 70, 98], [1, 3.5, 9], [1, 3, 5]]
    write_run(score=6)
    assert "--score training" in compare("runs sb3")[2]
    assert compare("runs theirs=sb3 --score training --window 1")[0] == 0
    assert [(row[0], row[3]) for row in rows("runs.csv")] == [("a", "12.0"), ("theirs", "5.0")]
    write_monitor("sb3/1/2.monitor.csv", 103, "3,30,0.5")
    assert "Budgets on CartPole-v1 differ" in compare("runs sb3 --score training")[2]
    write_monitor("other/PongNoFrameskip-v4/1/monitor.csv", 0, "1,1,1", env='"None"')
    assert read_monitors(Path("other"), 1)[0].env == "Pong-v5"


@pytest.mark.parametrize(
    "text",
    [
        SCORES,
        "\ufeff" + SCORES.replace("\n", "\r\n\r\n"),
        "Results, March 2026\n\n" + SCORES.replace(",", ";").replace("1.5", "1,5"),
        "sep=;\n" + SCORES.replace(",", ";").replace("1.5", "1,5").replace("2e3", "2.000"),
        "#" + SCORES.replace(",", "\t").replace("2e3", "2,000.0").replace("\t2\t", "\t2.0\t"),
        ",method,env,seed,score\n0,b,cartpole,01,-1.5\n1,b,Own task,2,2 000\n",
        SCORES.replace("2e3", '"2,000"').replace("5\n", "5\nmethod,env,seed,score\n"),
        SCORES.replace(" ", "\N{NO-BREAK SPACE}"),
        SCORES.replace("method", "Algo"),
        SCORES.replace("5\n", '5\n# then, "b" again\n\ufeffmethod,env,seed,score\n'),
        "# made by hand\n" + SCORES.replace(",", " , ") + ",,,\n",
        'Score,Game,Algorithm,Seed,note\n\N{MINUS SIGN}1.5,CartPole,b,1\n2000,"Own task",b,2,x',
    ],
)
def test_scores_as_people_save_them(text):
    Path("scores.csv").write_bytes(text.encode())
    assert [(x.method, x.env, x.seed, x.score) for x in read_scores(Path("scores.csv"))] == [
        ("b", "CartPole-v1", "1", -1.5),
        ("b", "Own task", "2", 2000),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"time/fps,rollout/ep_rew_mean\n900,20\n", "no header with the columns env, .*time/fps"),
        (b"PK\x03\x04\x14\x00\x06\x00", "not a text file"),
        (SCORES.replace("1.5", "1,5").encode(), "Line 2 .* more cells"),
        (
            SCORES.replace("2e3", '"2,000"').replace(".5", "").encode(),
            "Line 3 .* '2,000'.* or thousands",
        ),
        (SCORES.replace("2e3", "nan").encode(), "Line 3 .* 'nan'"),
        (SCORES.replace("2e3", "").encode(), "Line 3 .* no score"),
        (b"", "holds no scores"),
        (b"env;seed;score\nA;1;12.345\n", "or thousands. Write 12.3450 or 12345"),
        (b"env;seed;score\nA;1;1,234\nA;2;12.345\n", "Line 3 .* or thousands"),
        (b"env,seed,score,kind\nA,1,5,x\nA,2,5,x\nA,3,5,y\n", "column kind .* Rename it method"),
        (b"env,seed,score,kind\nA,1,5,x\nA,1,5,y\n", "column kind .* Rename it method"),
    ],
)
def test_scores_that_cannot_be_read_name_the_cause(content, cause):
    Path("scores.csv").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_scores(Path("scores.csv"))


@pytest.mark.parametrize(
    ("line", "score", "steps"),
    [
        ('A,1,12.345,500000,"64,64"', 12.345, 500_000),
        ('A,1,12,"500,000",x', 12, 500_000),
        ("A;1;12;500.000;x", 12, 500_000),
        ("A;1;12.3450;500.000;64,64", 12.345, 500_000),
        ("A;1;12.345;1.000.000;0.5", 12_345, 1_000_000),
        ("A;1;1.000.000;5e5;x", 1_000_000, 500_000),
    ],
)
def test_only_the_columns_in_use_show_the_decimal_mark(line, score, steps):
    Path("scores.csv").write_text("env,seed,score,steps,net\n".replace(",", line[1]) + line)
    [result] = read_scores(Path("scores.csv"))
    assert (result.score, result.budget.size) == (score, steps)


def test_columns_about_one_run_or_one_task_are_not_taken_for_methods():
    lines = "A,1,5,run1,atari,0.1", "A,2,5,run2,atari,0.2", "B,1,5,run3,dm,0.1"
    Path("scores.csv").write_text("\n".join(["env,seed,score,id,suite,loss", *lines]))
    assert {x.method for x in read_scores(Path("scores.csv"))} == {"scores"}


@pytest.mark.parametrize("cut", ["", "7", "7,1", "7,10,"])
def test_a_monitor_that_was_killed_and_appended_to(cut):
    write_monitor("sb3/monitor.csv", 100, "1,10,5")
    first = (path := Path("sb3/monitor.csv")).read_text() + cut
    path.write_text(first + first.replace("1,10,5", "3,10,2"))
    [result] = read_monitors(path, window=2)
    assert [x.tolist() for x in result.episodes] == [[10, 20], [5, 7], [1, 3]]
    path.write_text(first + first.replace("CartPole", "Acrobot"))
    with pytest.raises(InputError, match="several environments"):
        read_monitors(path, window=2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["é", "Größe", "Año ±5 µs", "naïve “PPO” €"])
def test_accents_survive_each_encoding(encoding, name):
    Path("scores.csv").write_text(SCORES.replace("b,", f"{name},"), encoding)
    assert {x.method for x in read_scores(Path("scores.csv"))} == {name}


def test_accents_survive_excel_s_csv_for_macintosh():
    Path("scores.csv").write_text(SCORES.replace("b,", "Größe,"), "mac_roman", newline="\r")
    assert {x.method for x in read_scores(Path("scores.csv"))} == {"Größe"}


def test_a_utf_16_file_that_was_cut_short_is_refused():
    Path("scores.csv").write_bytes(SCORES.encode("utf-16")[:-1])
    with pytest.raises(InputError, match=r"Cannot read .*truncated"):
        read_scores(Path("scores.csv"))


def test_one_seed_or_task_in_two_spellings_is_one(compare):
    Path("scores.csv").write_text("env,seed,score\nMy Task,1,5\nmy  task,1.0,6\n")
    assert "are both seed 1 of scores on My Task" in compare("scores.csv")[2]


def test_a_name_that_is_no_atari_game_changes_the_scale_aloud(compare):
    Path("scores.csv").write_text("env,seed,score\nPong,1,5\nBreakuot,1,6\n")
    assert "not human-normalised, as Breakuot" in compare("scores.csv")[2]


@pytest.mark.parametrize("name", ["+LSTM", "'+LSTM", "'tis", "RND (β=0.5)", "#1"])
def test_a_method_s_name_survives_the_round_trip(jaxrl, compare, write_run, name):
    write_run()
    assert jaxrl("compare", f"{name}=runs", "--resamples=100")[0] == 0
    assert [x.method for x in read_scores(Path("comparison/runs.csv"))] == [name]


def test_a_monitor_counts_atari_s_frames_and_its_clock_restarts():
    games = "20,8000,1", "20,8000,9", "500,8000,2", "500,8000,3"
    write_monitor("sb3/0.monitor.CSV", 100, *games, env='"PongNoFrameskip-v4"')
    [result] = read_monitors(Path("sb3"), window=2)
    assert (result.score, result.budget.size) == (500, 8000)
    assert result.episodes.seconds.tolist() == [1, 9, 11, 12]


def test_half_a_log_is_refused(compare, write_run):
    (write_run() / "checkpoints/100/record.json").write_text('{"step": 100, "episodes": 3}')
    status, _, err = compare("runs --score training")
    assert status == 2 and "has 2 of the run's 3 episodes" in err


def test_many_methods_make_a_small_figure_and_missing_letters_one_warning(jaxrl):
    lines = "".join(f"方法{i},CartPole,1,{i}\n" for i in range(12))
    Path("scores.csv").write_text(f"method,env,seed,score\n{lines}")
    status, _, err = jaxrl("compare scores.csv --resamples 100 --format png")
    assert status == 0 and err.count("Warning") == 1 and "font" in err
    assert max(Image.open("comparison/improvement.png").size) < 1000


def test_scales():
    atari, mixed = {"Pong-v5": [0, 1]}, {"Pong-v5": [0, 1], "Own": [3, 3]}
    assert choose_scale("auto", atari).normalise("Pong-v5", 14.6) == 1
    assert choose_scale("auto", mixed).bounds == {"Pong-v5": (0, 1), "Own": (3, 3)}
    assert choose_scale("auto", mixed).normalise("Own", 3) == 1
    assert choose_scale("none", mixed).normalise("Own", 3) == 3
    Path("bounds.csv").write_text("env,low,high\npong,-21,21\n")
    assert choose_scale("bounds.csv", atari).normalise("Pong-v5", 0) == 0.5
    for choice in "human", "bounds.csv":
        with pytest.raises(InputError, match="has no scores for Own"):
            choose_scale(choice, mixed)


def test_names_stay_text_in_each_format():
    table = Table("Caption.", ["method"], ["a_b"], [(["=[x]|_$\\\n%"], [Estimate(-1, -2, 0.5)])])
    assert table.markdown().splitlines()[2::2] == [
        "| method           |                    a_b |",
        r"| =\[x\]\|\_\$\\ % | -1.000 [-2.000, 0.500] |",
    ]
    assert [" ".join(x.split()) for x in table.latex().splitlines()[2:7]] == [
        r"\toprule",
        r"method & a\_b \\",
        r"\midrule",
        r"={[}x{]}\textbar{}\_\$\textbackslash{} \% & $-1.000\;[-2.000, 0.500]$ \\",
        r"\bottomrule",
    ]
    assert table.csv() == 'method,a_b,a_b low,a_b high\n"\'=[x]|_$\\\n%",-1,-2,0.5\n'
