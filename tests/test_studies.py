"""The grid, its tables, and the comparisons drawn from them."""

import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import synthetic
from lesson_tools import ROOT
from scipy import stats
from tiny_datasets import own_cache, write_embeddings, write_image  # noqa: F401

from conesep_lib import ConeSepError, Config, prepare, train
from conesep_lib.comparing import gap
from conesep_lib.studies import grid
from conesep_lib.studies.__main__ import main
from conesep_lib.studies.grid import Bench, Grid
from conesep_lib.studies.plans import Selection
from conesep_lib.studies.tables import gaps_to, read_table, rows, summary

RELEASED = ROOT / "tests" / "released" / "grid"
ONE_CELL = {"studies": "main", "methods": "robust", "sigmas": 0.8, "seeds": 0}
COMMAND = ["main", "--dataset=embeddings", "--data-root=a.npz", "--epochs=1", "--batch-size=128", "--device=cpu"]
COMMAND += ["--methods=infonce", "--sigmas=0.8", "--seeds=0,1", "--workers=1"]
METHOD = "from conesep_lib.methods.baselines import InfoNCE\nclass Mine(InfoNCE):\n    options = {'a_%': 0}\n"
NETWORK = """
from torch import nn
class Net(nn.Module):
    def __init__(self, image_width, text_width):
        super().__init__()
        self.image = nn.Linear(image_width, text_width)
    def query(self, reference, text):
        return self.image(reference) + text
    def target(self, image):
        return self.image(image)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Each test works in a folder of its own, with two sets of vectors and some code of the user's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CONESEP_RUNS", raising=False)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)  # the command would change it for later tests
    write_embeddings(tmp_path / "a.npz")
    write_embeddings(tmp_path / "b.npz", texts=lambda texts: -texts)
    (tmp_path / "mine.py").write_text(METHOD)
    (tmp_path / "net.py").write_text(NETWORK)


@pytest.fixture
def base():
    return synthetic.on_embeddings("a.npz", epochs=1, batch_size=128)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "runs" / "studies"


@pytest.fixture
def trained(monkeypatch):
    """In place of training, each run gets its number as its score."""
    trials = []

    def numbered(self, trial):
        trials.append(trial)
        return {"score": float(len(trials)), "R@1": 0.0}

    monkeypatch.setattr(Bench, "measure", numbered)
    return trials


@pytest.fixture
def command(capsys):
    def run(*changes):
        main([*COMMAND, *changes])
        return capsys.readouterr().out

    return run


def test_the_rate_is_chosen_on_held_out_training_data(base, folder, monkeypatch):
    def scored(self, trial):  # the evaluation set prefers the lowest rate, and the held-out rows the highest
        return {"score": trial.config.learning_rate * (1 if trial.config.holdout else -1)}

    monkeypatch.setattr(Bench, "measure", scored)
    (row,) = Grid(base, folder).run(Selection(**ONE_CELL))["main"].to_dict("records")
    assert (row["learning_rate"], row["holdout"]) == (2 * base.learning_rate, 0)
    assert read_table(folder, "tuning")[["holdout", "sigma", "seed"]].to_numpy().tolist() == [[0.2, 0.8, 100]] * 3


def test_only_what_is_missing_is_trained(base, folder, trained, tmp_path):
    def run(config=base, **selection):
        trained.clear()
        Grid(config, folder).run(Selection(**ONE_CELL | selection))
        return len(trained)

    assert [run(), run(), run(seeds="0, 1")] == [4, 0, 1]
    assert run(base.replace(data_root=shutil.copy("a.npz", "moved.npz"))) == 0
    assert [run(methods="conesep"), run(studies="sweeps", methods="conesep")] == [4, 15]  # 7 of 22 are the defaults
    assert str(tmp_path) not in (folder / "main.csv").read_text()


@pytest.mark.slow
def test_the_command_reads_a_table_as_the_main_job_is_told_to(command, trained, folder, tmp_path):
    for number in range(20):
        write_image(tmp_path / "photos" / f"{number}.png")
    lines = ["bild,wort", *(f"{number}.png,grün {number}" for number in range(20))]
    (tmp_path / "pairs.csv").write_text("\n".join(lines), encoding="cp1252")
    reading = ["--columns=bild,wort", "--encoding=cp1252", f"--image-folder={tmp_path / 'photos'}"]
    command("--dataset=table", "--data-root=pairs.csv", "--batch-size=4", *reading)
    assert len(read_table(folder, "main")) == 2 and str(tmp_path) not in (folder / "main.csv").read_text()


def test_a_row_has_the_scores_of_the_same_run_alone(folder):
    base = Config(dataset="embeddings", data_root="a.npz", epochs=1, device="cpu")  # the rest is left at auto
    (row,) = Grid(base, folder).run(Selection(**ONE_CELL))["main"].to_dict("records")
    run = train(prepare(base.replace(method="robust", sigma=0.8, learning_rate=row["learning_rate"])))
    assert row["score"] == pytest.approx(run.metrics["score"], abs=1e-4)
    assert {row["batch_size"], *read_table(folder, "tuning")["batch_size"]} == {run.config.batch_size}


def test_an_arm_is_conesep_unless_it_says_otherwise_and_designs_keep_off_the_reported_seeds(base):
    planned = Selection("ablations,partitions").trials(base)
    assert {trial.config.method for trial in planned["ablations"]} == {"conesep"}
    assert [{trial.config.seed for trial in trials} for trials in planned.values()] == [{0, 1, 2}, {100, 101, 102}]


def test_only_publishing_touches_the_published_tables(command, trained, folder, tmp_path, monkeypatch):
    published = tmp_path / "data" / "results"
    monkeypatch.setattr(grid, "shipped", lambda name: published)
    command("--publish")
    before = (published / "main.csv").read_bytes()
    command("--epochs=2")
    with pytest.raises(SystemExit, match="holds the published tables"):
        command("--epochs=2", "--results-dir=data/results/../results")
    assert (published / "main.csv").read_bytes() == before and len(read_table(folder, "main")) == 2
    command("--epochs=2", "--seeds=1", "--publish")
    assert read_table(published, "main")[["seed", "epochs"]].to_numpy().tolist() == [[0, 1], [1, 2]]


@pytest.mark.parametrize("other", ["--data-root=b.npz", "--epochs=2", "--batch-size=64"])
def test_other_data_or_settings_replace_no_row_and_are_not_compared(other, command, trained, folder):
    command()
    first = read_table(folder, "main")
    with pytest.raises(SystemExit, match="has no row 'infonce' with this command's data"):
        command(other, "--methods=robust", "--against=infonce")
    assert "infonce" not in (folder / "main.tex").read_text()
    command(other)
    assert len(trained) == 15  # each was tuned for itself
    pd.testing.assert_frame_equal(read_table(folder, "main").head(2), first)
    assert "+15.0 ± 0.0, higher" in command("--methods=robust", "--against=infonce")
    assert "−5.0 ± 0.0, lower" in command(other, "--methods=robust", "--against=infonce")
    with pytest.raises(ConeSepError, match="different data, settings or code"):
        summary(read_table(folder, "main"))


def test_a_network_is_compared_with_an_earlier_commands_built_in_one(command, trained):
    command()
    assert re.search(r"composer net.py:Net +\+5.0 ± 0.0", command("--composer=net.py:Net", "--against=infonce"))


def test_an_arm_that_needs_the_built_in_prompts_is_left_out_for_a_users_network(base):
    built_in, own = (Selection("ablations").trials(base.replace(composer=each)) for each in ("auto", "net.py:Net"))
    left_out = {trial.label for trial in built_in["ablations"]} - {trial.label for trial in own["ablations"]}
    assert left_out == {"the negative prompt"}


def test_the_versions_of_a_users_file_are_all_kept_and_never_mixed(command, trained, folder, tmp_path):
    command("--methods=mine.py:Mine")  # the scores are 4 and 5
    (tmp_path / "mine.py").write_text(METHOD + "EDITED = True\n")
    command("--methods=mine.py:Mine", "--seeds=0")
    assert "needs two shared seeds" in command("--against=mine.py:Mine")
    (tmp_path / "mine.py").write_text(METHOD)
    assert re.search(r"Mine +4.5 ±", command("--methods=mine.py:Mine"))
    assert len(rows(read_table(folder, "main"), label="mine.py:Mine")) == 3


@pytest.mark.parametrize(
    ("file", "first", "second"),
    [
        ("net.py", ["--composer=net.py:Net"], ["--composer=net.py:Net", "--methods=robust"]),
        ("mine.py", ["--methods=mine.py:Mine"], ["--methods=mine.py:Mine", '--options={"a_%": 1}']),
    ],
)
def test_rows_of_a_files_earlier_version_do_not_stand_beside_its_new_ones(file, first, second, command, trained):
    command(*first)
    assert command(*second).count(".5 ± 0.7") == 2
    with Path(file).open("a") as code:
        code.write("EDITED = True\n")
    assert command(*second).count(".5 ± 0.7") == 1


def test_an_edit_while_the_grid_runs_changes_no_row(command, folder, tmp_path, monkeypatch):
    command("--composer=net.py:Net", "--results-dir=untouched")
    measure = Bench.measure

    def edit_and_measure(self, trial):
        (tmp_path / "net.py").write_text(NETWORK.replace("+ text", "- text"))
        return measure(self, trial)

    monkeypatch.setattr(Bench, "measure", edit_and_measure)
    command("--composer=net.py:Net")
    edited, untouched = (read_table(each, "main").drop(columns="seconds") for each in (folder, tmp_path / "untouched"))
    pd.testing.assert_frame_equal(edited, untouched)


def test_a_worker_refuses_what_changed_after_its_parent_read_it(base):
    (trial,) = Selection(**ONE_CELL).trials(base)["main"]
    run = Bench(prepare(base)).identify(trial)
    shutil.copy("b.npz", "a.npz")
    with pytest.raises(ConeSepError, match="changed while the grid ran"):
        grid._measure_in_worker(base, trial, run)


def test_a_recorded_noise_gives_a_table(base, command, folder):
    first = train(prepare(base.replace(method="infonce", sigma=0.5, seed=7, run_dir="first")))
    command("--noises=first/noise.csv", "--sigmas=all")
    table = read_table(folder, "main")
    assert len(table) == 2 and table["noise"].str.startswith("recorded").all()
    assert set(table["wrong_share"]) == {first.config.sigma} == set(read_table(folder, "tuning")["sigma"])


def test_each_value_of_options_keeps_its_row_in_the_latex_table(command, trained, folder):
    command("--methods=mine.py:Mine", '--options={"a_%": 1}')
    command("--methods=mine.py:Mine", '--options={"a_%": 2}', '--options={"a_%": 3}')
    text = (folder / "main.tex").read_text()
    assert [rf"& mine.py:Mine \{{a\_\%: {value}\}} &" in text for value in (1, 2, 3)] == [True] * 3


def test_a_label_that_looks_like_a_formula_has_one_row(command, trained, folder):
    shutil.copy("mine.py", "-mine.py")
    for _ in range(2):
        command("--methods=-mine.py:Mine")
    assert read_table(folder, "main")["label"].tolist() == ["-mine.py:Mine"] * 2 and len(trained) == 5
    assert ",-mine" not in (folder / "main.csv").read_text()


def test_whatever_is_told_the_truth_is_never_the_best(command, trained, folder, tmp_path):
    (tmp_path / "told.py").write_text("from conesep_lib.methods.baselines import Oracle\nclass Told(Oracle): pass")
    command("--methods=infonce,told.py:Told")
    lines = {line.split(" & ")[1]: line for line in (folder / "main.tex").read_text().splitlines() if " & " in line}
    assert lines["infonce"].count("textbf") == 2 and "textbf" not in lines["told.py:Told"]


@pytest.mark.slow
def test_a_killed_parallel_grid_resumes_and_agrees_with_one_worker(command, folder, tmp_path):
    changes = ["--methods=text_only,mine.py:Mine", "--seeds=3,7", "--sigmas=0.4", "--against=text_only"]
    with subprocess.Popen([sys.executable, "-m", "conesep_lib.studies", *COMMAND, *changes]) as first:
        while first.poll() is None and not (folder / "tuning.csv").exists():
            time.sleep(0.01)
        first.kill()
    before = read_table(folder, "tuning")
    printed = command(*changes, "--workers=2")
    assert 0 < len(before) == len(before[["run", "seconds"]].merge(read_table(folder, "tuning")))
    command(*changes, "--results-dir=one")
    one, two = (read_table(each, "main").drop(columns="seconds") for each in (tmp_path / "one", folder))
    pd.testing.assert_frame_equal(one, two, atol=1e-3)

    assert two[["sigma", "seed"]].to_numpy().tolist() == [[0.4, 3], [0.4, 3], [0.4, 7], [0.4, 7]]
    mine, theirs = (rows(two, label=label).set_index("seed")["score"] for label in ("mine.py:Mine", "text_only"))
    assert f"{mine.mean():.1f} ± {mine.std():.1f}" in printed and str(gap(mine - theirs)) in printed
    assert re.search(
        rf"Mine &.* (\S+{{)?{mine.mean():.1f}}}? \$\\pm\$ {mine.std():.1f} ", (folder / "main.tex").read_text()
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no pdflatex")
def test_the_latex_table_compiles(command, trained, folder):
    command("--methods=infonce,mine.py:Mine", '--options={"a_%": "é & [~]"}')
    subprocess.run(["pdflatex", "-halt-on-error", "main.tex"], cwd=folder, check=True, stdin=subprocess.DEVNULL)
    assert (folder / "main.pdf").exists()


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"studies": "mian"}, "studies: 'mian' is not valid; give all, or some of main"),
        ({"sigmas": "0,8"}, "sigmas: '8' is not valid"),
        ({"methods": "Conesep"}, "methods: 'Conesep' is not valid"),
        ({"studies": "sweeps", "methods": "tme"}, "they hold no run"),
        ({"options": ("{}",)}, "options: they belong to a method of your own"),
        ({"studies": "ablations"}, "ablations needs a reference image"),
        ({"methods": "text_only"}, "text_only cannot train on pairs"),
    ],
)
def test_a_bad_selection_is_named(selection, message):
    task = "triplets" if "sweeps" in selection.values() else "pairs"
    with pytest.raises(ConeSepError, match=message):
        Selection(**selection).trials(Config(), task=task)


@pytest.mark.parametrize("release", ["9f23f18", "28e0dde", "0ccddc1"])
def test_a_releases_tables_open_whole_and_stay_beside_new_rows(release, command, trained, folder):
    shutil.copytree(RELEASED / release, folder)
    stored = {path.stem: pd.read_csv(path, dtype={"variant": str}) for path in folder.glob("*.csv")}
    assert all(len(summary(read_table(folder, study))) for study in stored)
    assert command().count(" ± ") == 2  # the heading and the new row: nothing says which data the old rows had
    for study, table in stored.items():
        kept = read_table(folder, study)[table.columns].head(len(table))
        pd.testing.assert_frame_equal(kept, table, check_dtype=False)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text.replace(",", ";"), "separated by commas"),
        (lambda text: text.replace("\n1,", "\n3,"), "format is not 1 or 2"),
        (lambda text: text[: text.index("\n") + 30], "not a number"),
        (lambda text: text.replace(",0.8,", ",#VALUE!,"), "a sigma that is not a number"),
        (lambda text: "", "Could not read"),
    ],
)
def test_a_spoiled_table_stops_the_grid_and_is_left_alone(spoil, message, tmp_path):
    text = spoil((RELEASED / "28e0dde" / "main.csv").read_text())
    (tmp_path / "main.csv").write_text(text)
    with pytest.raises(ConeSepError, match=message):
        Grid(Config(), tmp_path)
    assert (tmp_path / "main.csv").read_text() == text


@pytest.mark.parametrize("kept", [0, 3])
def test_rows_cleared_in_a_spreadsheet_count_as_not_run(kept, tmp_path):
    table = read_table(RELEASED / "28e0dde", "main")
    cleared = "," * (table.shape[1] - 1) + "\r\n"
    (tmp_path / "main.csv").write_text(table.head(kept).to_csv(index=False) + cleared, encoding="utf-8-sig")
    assert read_table(tmp_path, "main")["run"].tolist() == table["run"].head(kept).tolist()


def runs(label, sigma, scores):
    return pd.DataFrame(
        {"label": label, "noise": "mixed", "sigma": sigma, "seed": scores.keys(), "score": scores.values()}
    )


def test_means_and_gaps_come_from_shared_seeds():
    theirs = [runs("b", 0.2, {0: 10, 1: 20, 2: 30}), runs("b", 0.8, {0: 5})]
    mine = [runs("m", 0.2, {2: 33, 1: 23, 0: 13, 7: 99}), runs("m", 0.8, {0: 1, 1: 2}), runs("m", 0, {0: 2, 7: 4})]
    table = pd.concat([*theirs, *mine, runs("unmeasured", 0.2, {0: float("nan")})])
    assert summary(table).to_dict("split", index=False) == {
        "columns": ["σ = 0", "σ = 0.2", "σ = 0.8"],
        "data": [["", "20.0 ± 10.0", "5.0"], ["3.0 ± 1.4", "23.0 ± 10.0", "1.0"], ["", "", ""]],
    }
    assert gaps_to(table, "b").loc["m"].tolist()[1:] == ["+3.0 ± 0.0, higher", "needs two shared seeds"]


def test_a_gap_is_students_paired_interval():
    first, second = pd.Series([50.0, 61, 40]), pd.Series([48.5, 59, 38.9])
    found, expected = gap(first - second), stats.ttest_rel(first, second).confidence_interval()
    assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx(expected)
    verdicts = [gap(each).verdict for each in (first - second, second - first, first - 50, first[:1])]
    assert verdicts == ["holds", "does not hold here", "within noise", "within noise"]
