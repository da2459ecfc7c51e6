"""No decision is lost: sheets that are old or copied, several reviewers, moved folders, and files of 28e0dde."""

import csv
import json
import random
import shutil
from pathlib import Path
from unicodedata import normalize

import pytest
import torch
from colour_table import chain, prepared  # noqa: F401

from conesep_lib import ConeSepError, train
from conesep_lib._support.digests import digest
from conesep_lib.audit import Audit, Review, prepare_table, read_cleaned, write_audit, write_cleaned
from conesep_lib.datasets.base import ABSENT

RELEASED = Path(__file__).with_name("released") / "review"


class Spreadsheet:
    """A sheet that someone has open. It knows nothing of what happens to the file afterwards."""

    def __init__(self, path):
        with path.open(encoding="utf-8-sig", newline="") as file:
            self.rows = {int(row["line"]): row for row in csv.DictReader(file)}

    def save(self, path, typed=None):
        for line, cell in (typed or {}).items():
            self.rows[line]["decision"] = cell
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, self.rows[2])
            writer.writeheader()
            writer.writerows(self.rows.values())
        return path


class Desk:
    def __init__(self, experiment):
        """With an audit that found nothing, which takes no training."""
        dataset, rows = experiment.dataset, len(experiment.dataset.rows)
        evidence = (torch.zeros(rows, width) for width in (4, 4, 7))
        oddness, repairs = torch.zeros(len(dataset.images)), torch.full((rows, 2), ABSENT)
        self.result = Audit(dataset, torch.zeros(rows), *evidence, torch.ones(8) / 8, 0.5, oddness, repairs)
        self.experiment, self.review = experiment, Review(experiment)
        self.sheet = Path(experiment.config.run_dir) / "audit.csv"

    def open_new_audit(self):
        write_audit(self.experiment, self.result, self.review)
        return Spreadsheet(self.sheet)

    def decided(self):
        return decided(Review(self.experiment))


def decided(review):
    return {line: each for line, each in enumerate(review.decisions, 2) if each}


@pytest.fixture
def desk(prepared):
    return Desk(prepared(chain(40) + chain(1) * 2))  # lines 42 and 43 repeat line 2


def test_saving_a_sheet_that_was_left_open_erases_nothing(desk):
    left_open, clicks = desk.open_new_audit(), dict.fromkeys(range(3, 33), "drop")
    desk.review.decide(clicks)
    desk.open_new_audit()
    left_open.save(desk.sheet, {40: "keep"})
    assert desk.decided() == clicks | {40: "keep"}
    desk.open_new_audit()
    left_open.save(desk.sheet, {40: "exchange"})  # a second thought about one's own cell is no conflict
    assert desk.decided() == clicks | {40: "exchange"} and not desk.review.conflicts


@pytest.mark.parametrize("second_name", ["a.csv", "b.csv"])
def test_two_reviewers_copies_merge_and_a_conflict_keeps_both(desk, tmp_path, capsys, second_name):
    desk.review.decide({3: "keep", 6: "keep"})
    a, b = desk.open_new_audit(), desk.open_new_audit()
    desk.review.read_typed(a.save(tmp_path / "a.csv", {3: "drop", 5: "text: new", 6: "drop"}))
    desk.review.read_typed(b.save(tmp_path / second_name, {4: "drop", 5: "target: 50.png", 6: "exchange"}))
    assert desk.decided() == {3: "drop", 4: "drop", 5: "text: new; target: 50.png", 6: "drop"}
    assert desk.review.conflicts == {6: ["drop", "exchange"]}
    assert "line 6 has 'drop' and 'exchange'" in capsys.readouterr().err

    third = desk.open_new_audit()
    assert third.rows[6]["other_decisions"] == "exchange"
    third.save(desk.sheet, {6: "exchange"})
    assert desk.decided()[6] == "exchange" and not desk.review.conflicts


def test_a_decision_beside_one_repeat_counts_for_all_every_time(desk, tmp_path):
    desk.review.decide({2: "keep"})
    sheet = desk.open_new_audit()
    sheet.save(desk.sheet, {42: "drop"})
    assert [len(read_cleaned(write_cleaned(desk.review, tmp_path / "clean.csv"))) for _ in range(3)] == [39] * 3
    sheet.save(desk.sheet, {43: "exchange"})
    assert Review(desk.experiment).conflicts == dict.fromkeys([2, 42, 43], ["drop", "exchange"])


def test_undo_takes_back_only_ones_own_step_and_a_double_click_is_one(desk):
    first, second = desk.review, Review(desk.experiment)
    first.decide({3: "drop"})
    first.decide({3: "drop"})
    second.decide({4: "keep"})
    desk.open_new_audit().save(desk.sheet, {5: "drop"})
    first.read_typed()
    assert first.undo() == [3] and first.undo() == [] and desk.decided() == {4: "keep", 5: "drop"}


def test_a_colleague_cannot_undo_ones_steps(desk, monkeypatch, tmp_path):
    desk.review.decide({3: "drop"})
    monkeypatch.setenv("HOME", str(tmp_path / "colleague"))
    assert Review(desk.experiment).undo() == [] and desk.decided() == {3: "drop"}


def test_a_text_and_a_target_are_both_carried_out(desk, tmp_path):
    desk.review.decide({3: "text: new; really", 4: "Target: 50.png, text: has a text: SALE"})
    desk.review.decide({3: "target: 51.png"})
    rows = read_cleaned(write_cleaned(desk.review, tmp_path / "clean.csv")).to_numpy().tolist()
    assert rows[1:3] == [["1.png", "new; really", "51.png"], ["2.png", "has a text: SALE", "50.png"]]


def test_a_new_target_follows_its_file_or_is_named_when_gone(prepared, tmp_path):
    desk = Desk(prepared(chain(12)))
    desk.review.decide({3: "target: 9.png", 4: "target: 50.png"})
    desk.open_new_audit()
    (tmp_path / "9.png").rename(tmp_path / "nine.png")
    review = Review(prepared([[cell.replace("9.png", "nine.png") for cell in row] for row in chain(12)]))
    assert read_cleaned(write_cleaned(review, tmp_path / "clean.csv"))["target"][1] == "nine.png"
    (tmp_path / "50.png").unlink()
    with pytest.raises(ConeSepError, match="line 4: its new target, 50.png, is gone"):
        write_cleaned(review, tmp_path / "clean.csv")


def test_typed_decisions_outlive_training_on_an_edited_table(desk, prepared):
    desk.open_new_audit().save(desk.sheet, {3: "drop"})
    edited = prepared(chain(41))
    train(edited)
    assert decided(Review(edited)) == {3: "drop"}


def test_a_sheet_restores_the_decisions_that_it_shows_if_their_file_is_lost(desk):
    desk.review.decide({3: "drop"})
    desk.open_new_audit()
    desk.review.path.unlink()
    assert desk.decided() == {3: "drop"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",drop,", ",text: a, b,", "'b' is not a row_id"),
        (",drop,", ",proposal,", "no proposal"),
        ("row_id", "id", "header"),
    ],
)
def test_a_spoilt_sheet_is_named_and_nothing_is_taken(desk, old, new, message):
    sheet = desk.open_new_audit()
    sheet.rows[3]["proposal"] = ""
    text = sheet.save(desk.sheet, {3: "drop", 4: "keep"}).read_text("utf-8")
    desk.sheet.write_text(text.replace(old, new), "utf-8")
    with pytest.raises(ConeSepError, match=f"audit.csv.*{message}"):
        desk.review.read_typed()
    assert not decided(desk.review)


def test_a_sheet_as_another_program_saves_it_has_the_same_untouched_cells(desk):
    desk.review.decide({3: "text: très\nbien"})
    text = desk.open_new_audit().save(desk.sheet, {4: "drop"}).read_text("utf-8-sig")
    desk.review.decide({3: "keep"})
    text = normalize("NFD", f"My review\n{text}").replace("row_id,written_from", "Row Id,Written From")
    desk.sheet.write_text(text, "utf-8", newline="\r\n")
    assert desk.decided() == {3: "keep", 4: "drop"} and not desk.review.conflicts
    desk.sheet.write_text(normalize("NFC", text), "cp1252")
    with pytest.raises(ConeSepError, match='not UTF-8 text. A sheet of decisions must be saved as "CSV UTF-8"'):
        desk.decided()


def test_a_very_long_cell_does_not_shut_the_review(prepared):
    desk = Desk(prepared([(*row, "x" * 140_000) for row in chain(10)], ("reference", "text", "target", "notes")))
    desk.review.decide({3: "drop"})
    write_audit(desk.experiment, desk.result)
    assert desk.decided() == {3: "drop"}


def in_project(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.delenv("CONESEP_RUNS", raising=False)
    return prepare_table(data_root="table.csv", backbone="small", device="cpu", epochs=1, run_dir="runs/mine")


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_project_that_is_moved_or_copied_keeps_its_decisions(prepared, tmp_path, monkeypatch, carry):
    here, there = shutil.copytree(RELEASED, tmp_path / "here"), tmp_path / "far" / "there"
    desk = Desk(in_project(here, monkeypatch))
    sheet = desk.open_new_audit()
    desk.review.decide({3: "target: 40.png"})
    desk.review.read_typed(sheet.save(here / "ann.csv", {4: "drop"}))
    assert str(tmp_path) not in desk.review.path.read_text()
    there.parent.mkdir()
    carry(here, there)
    sheet.save(there / "ann.csv", {5: "keep"})
    review = Review(in_project(there, monkeypatch))
    assert decided(review) == {3: "target: 40.png", 4: "drop", 5: "keep"} and review.path.resolve().is_relative_to(
        there
    )


def test_another_table_of_the_same_name_has_its_own_decisions(desk, tmp_path):
    desk.review.decide({3: "drop"})
    other = shutil.copytree(RELEASED, tmp_path / "other") / "table.csv"
    assert not decided(Review(prepare_table(data_root=other, backbone="small")))


@pytest.mark.parametrize("made_in", ["project", "elsewhere"])
def test_the_files_of_28e0dde_open_whole(prepared, tmp_path, monkeypatch, made_in):
    """That commit wrote them, and only its folder was replaced, by PROJECT. Lines 2 and 10 were typed and not read."""
    project, old = shutil.copytree(RELEASED, tmp_path / "project"), tmp_path / made_in
    stored = project / "runs" / "reviews" / f"table-{digest(str(old / 'table.csv'))[:8]}.json"
    for name, path in (("decisions.json", stored), ("audit.csv", project / "runs" / "mine" / "audit.csv")):
        path.parent.mkdir(parents=True)
        path.write_text((RELEASED / name).read_text("utf-8").replace("PROJECT", old.as_posix()), "utf-8")
    left_open, desk = Spreadsheet(path), Desk(in_project(project, monkeypatch))
    expected = {2: "drop", 4: "exchange", 5: "text: =是红色的; target: none", 6: "target: 40.png", 7: "keep"}
    expected |= {8: "text: typed", 9: "drop", 10: "exchange"}
    assert decided(desk.review) == expected and not desk.review.conflicts
    assert json.loads(stored.read_text())["format"] == "decisions 2"
    assert read_cleaned(write_cleaned(desk.review, "clean.csv"))["text"][2] == "=是红色的; target: none"

    desk.open_new_audit()
    left_open.save(desk.sheet, {11: "keep"})
    assert desk.decided() == expected | {11: "keep"}
    assert [desk.review.undo() for _ in range(4)] == [[9], [3, 7], [7, 8], [6]]
    assert [desk.decided().get(line) for line in (3, 6, 7, 9)] == ["drop", "text: first", None, None]


class Model:
    """What should happen, told by someone who sees every keystroke, and so needs to read nothing from a sheet."""

    def __init__(self):
        self.log = []  # who, line, decision, the decisions that conflict with it

    def state(self, line):
        entries = [entry for entry in self.log if entry[1] == line]
        decision = next((entry[2] for entry in reversed(entries) if entry[2] is not None), "")
        return decision, [each for each in entries[-1][3] if each != decision] if entries else []

    def click(self, who, line, decision):
        self.log.append((who, line, decision, []))

    def undo(self, who):
        own = [at for at, entry in enumerate(self.log) if entry[0] == who]
        return [self.log.pop(own[-1])[1]] if own else []

    def edit(self, line, shown, typed):
        (now, others), (was, seen) = self.state(line), shown
        others = [each for each in others if each not in seen]
        if typed and now not in ("", was):
            self.log.append(("sheet", line, None, [*others, typed]))
        else:
            self.log.append(("sheet", line, typed if typed or now == was else None, others))


@pytest.mark.parametrize("seed", range(3))
def test_any_interleaving_of_clicks_audits_copies_and_saves(prepared, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("os.fsync", lambda _: None)
    desk, model, choose = Desk(prepared(chain(10))), Model(), random.Random(seed).choice
    reviewers, lines, copies, conflicts = [desk.review, Review(desk.experiment)], range(2, 6), [], 0
    desk.open_new_audit()
    written = (desk.sheet.read_bytes(), {line: model.state(line) for line in lines})
    cleared = set()
    for moment in range(120):
        who, line, text = choose([0, 1]), choose(lines), f"text: {moment}"  # each decision is its own, to be traced
        match choose(["click", "click", "undo", "audit", "copy", "type", "type", "type", "save"]):
            case "click":
                reviewers[who].decide({line: text})
                model.click(who, line, text)
            case "undo":
                assert reviewers[who].undo() == model.undo(who)
            case "audit":
                desk.open_new_audit()
                written = (desk.sheet.read_bytes(), {line: model.state(line) for line in lines})
            case "copy":
                (path := tmp_path / f"copy {moment}.csv").write_bytes(written[0])
                reviewers[who].note_written(path)
                copies.append((Spreadsheet(path), path, dict(written[1])))
            case "type" if copies:
                sheet, path, untouched = choose(copies[-4:])
                if shown := untouched.pop(line, None):
                    source = (line, sheet.rows[line]["written_from"])  # the same edit in two copies is one edit
                    if shown[0] and source not in cleared and choose(range(4)) == 0:
                        text = ""
                        cleared.add(source)
                    sheet.save(path, {line: text})
                    model.edit(line, shown, text)
                    reviewers[who].read_typed()
            case "save" if copies:  # an old window is saved over audit.csv
                choose(copies)[0].save(desk.sheet)
                reviewers[who].read_typed()
        states = {line: model.state(line) for line in lines}
        assert decided(reviewers[who]) == {line: now for line, (now, _) in states.items() if now}, moment
        assert reviewers[who].conflicts == {line: [now, *rest] for line, (now, rest) in states.items() if rest}, moment
        conflicts += bool(reviewers[who].conflicts)
    assert conflicts
