"""No decision is lost: sheets that are old or copied, several reviewers, moved folders, and released files."""

import json
import random
import shutil
from pathlib import Path
from unicodedata import normalize

import pytest
from colour_table import chain, prepared  # noqa: F401
from review_desk import Desk, Spreadsheet, decided

from conesep_lib import ConeSepError, train
from conesep_lib._support.digests import digest
from conesep_lib.audit import Review, prepare_table, read_cleaned, write_audit, write_cleaned
from conesep_lib.audit.decisions import Decision

RELEASED = Path(__file__).with_name("released") / "review"


@pytest.fixture
def desk(prepared):
    return Desk(prepared(chain(40) + chain(1) * 2))  # lines 42 and 43 repeat line 2


def test_saving_a_sheet_that_was_left_open_erases_nothing(desk):
    left_open = desk.open_new_audit()
    clicks = dict.fromkeys(range(3, 33), "drop")
    desk.review.decide(clicks)
    desk.open_new_audit()
    left_open.save(desk.sheet, {40: "keep"})
    assert desk.decided() == clicks | {40: "keep"}
    left_open.save(desk.sheet, {40: "exchange"})  # nothing tells this from a colleague's copy
    assert desk.decided() == clicks | {40: "keep"} and desk.review.conflicts == {40: ["keep", "exchange"]}


def test_two_reviewers_copies_merge_and_a_conflict_keeps_both(desk, tmp_path, capsys):
    desk.review.decide({3: "keep", 6: "keep"})
    ann, bob = desk.open_new_audit(), desk.open_new_audit()
    desk.review.read_typed(ann.save(tmp_path / "ann.csv", {3: "drop", 5: "text: new", 6: "drop", 7: "drop"}))
    desk.review.read_typed(bob.save(tmp_path / "bob.csv", {4: "drop", 5: "target: 50.png", 6: "exchange", 7: "drop"}))
    assert desk.decided() == {3: "drop", 4: "drop", 5: "text: new", 6: "drop", 7: "drop"}
    assert desk.review.conflicts == {5: ["text: new", "target: 50.png"], 6: ["drop", "exchange"]}
    assert "line 6 has 'drop' and 'exchange'" in capsys.readouterr().err

    third = desk.open_new_audit()
    assert third.rows[6]["other_decisions"] == "exchange"
    third.save(desk.sheet, {6: "exchange"})
    desk.review.decide({5: "target: 50.png"})
    assert [desk.decided()[line] for line in (5, 6)] == ["target: 50.png", "exchange"] and not desk.review.conflicts


def test_a_new_image_and_a_new_text_for_one_pair_conflict(prepared, tmp_path):
    desk = Desk(prepared([row[:2] for row in chain(20)], ("image", "caption")))
    sheet = desk.open_new_audit().save(tmp_path / "ann.csv", {3: "target: 50.png", 4: "target: 50.png"})
    desk.review.decide({3: "text: new"})
    desk.review.read_typed(sheet)
    desk.review.decide({4: "text: new"})
    assert desk.review.conflicts == {3: ["text: new", "target: 50.png"], 4: ["target: 50.png", "text: new"]}


def test_a_decision_beside_one_repeat_counts_for_all_every_time(desk, tmp_path):
    desk.review.decide({2: "keep"})
    sheet = desk.open_new_audit()
    sheet.save(desk.sheet, {42: "drop"})
    assert [len(read_cleaned(write_cleaned(desk.review, tmp_path / "clean.csv"))) for _ in range(3)] == [39] * 3
    sheet.save(desk.sheet, {43: "exchange"})
    assert Review(desk.experiment).conflicts == dict.fromkeys([2, 42, 43], ["drop", "exchange"])


def test_undo_takes_back_only_ones_own_step_and_a_repeat_is_no_step(desk):
    desk.review.decide({3: "drop"})
    desk.review.decide({3: "drop"})
    Review(desk.experiment).decide({4: "keep"})
    desk.open_new_audit().save(desk.sheet, {5: "drop"})
    desk.review.refresh()
    assert Review(desk.experiment).undo() == []
    assert desk.review.undo() == [3] and desk.review.undo() == [] and desk.decided() == {4: "keep", 5: "drop"}


@pytest.mark.parametrize("is_named", [True, False])
def test_an_edit_that_was_undone_returns_only_when_its_sheet_is_asked_for(desk, tmp_path, is_named):
    desk.open_new_audit().save(desk.sheet, {3: "drop"})
    path = desk.sheet if is_named else ""
    desk.review.read_typed(path)
    assert desk.review.undo() == [3]
    write_cleaned(desk.review, tmp_path / "clean.csv")
    assert desk.decided() == {}
    desk.review.read_typed(path)
    assert desk.decided() == {3: "drop"}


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


def test_decisions_typed_into_the_folder_of_other_settings_are_found(prepared):
    desk = Desk(prepared(chain(12), run_dir=""))
    desk.open_new_audit().save(desk.sheet, {3: "drop"})
    later = Desk(prepared(chain(12), run_dir="", epochs=2))
    assert later.sheet != desk.sheet and later.decided() == {3: "drop"}


def test_a_sheet_restores_a_lost_file_of_decisions_and_a_named_file_starts_afresh(desk, tmp_path):
    desk.review.decide({3: "drop"})
    desk.open_new_audit()
    assert not decided(Review(desk.experiment, tmp_path / "fresh.json"))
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


def in_project(folder, monkeypatch, run_dir="runs/mine"):
    monkeypatch.chdir(folder)
    monkeypatch.delenv("CONESEP_RUNS", raising=False)
    return prepare_table(data_root="table.csv", backbone="small", device="cpu", epochs=1, run_dir=run_dir)


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_project_that_is_moved_or_copied_keeps_its_decisions(prepared, tmp_path, monkeypatch, carry):
    here = shutil.copytree(RELEASED, tmp_path / "here")
    there = tmp_path / "far" / "there"
    desk = Desk(in_project(here, monkeypatch))
    desk.open_new_audit().save(desk.sheet, {4: "drop"})
    desk.review.decide({3: "target: 40.png"})
    assert str(tmp_path) not in desk.review.path.read_text()
    there.parent.mkdir()
    carry(here, there)
    review = Review(in_project(there, monkeypatch))
    assert decided(review) == {3: "target: 40.png", 4: "drop"} and review.path.resolve().is_relative_to(there)


def test_another_table_of_the_same_name_has_its_own_decisions(prepared, tmp_path):
    desk = Desk(prepared(chain(12), run_dir=""))
    desk.review.decide({3: "drop"})
    desk.open_new_audit().save(desk.sheet, {4: "drop"})
    other = shutil.copytree(RELEASED, tmp_path / "other") / "table.csv"
    assert not decided(Review(prepare_table(data_root=other, backbone="small")))


def released_project(tmp_path, made_in, places):
    """Put stored files where a release left them. Only its folder was replaced in them, by PROJECT."""
    project = shutil.copytree(RELEASED, tmp_path / "project")
    old = tmp_path / made_in
    for name, place in places.items():
        path = project / place.format(digest(str(old / "table.csv"))[:8])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text((RELEASED / name).read_text("utf-8").replace("PROJECT", old.as_posix()), "utf-8")
    return project


def test_the_sheet_of_9f23f18_has_no_decisions_and_is_kept(prepared, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "audit.csv").write_text(
        "line,doubt,suspect,reference,text,target\n2,0.5,text,0.png,mine,1.png\n"
    )
    desk = Desk(prepared(chain(12)))
    desk.open_new_audit()
    assert desk.decided() == {} and "mine" in next(tmp_path.glob("run/superseded/audit*.csv")).read_text()


@pytest.mark.parametrize("made_in", ["project", "elsewhere"])
def test_the_files_of_28e0dde_open_whole(prepared, tmp_path, monkeypatch, made_in):
    """Lines 2 and 10 were typed and not read."""
    places = {"decisions.json": "runs/reviews/table-{}.json", "audit.csv": "runs/mine/audit.csv"}
    project = released_project(tmp_path, made_in, places)
    left_open = Spreadsheet(project / "runs/mine/audit.csv")
    desk = Desk(in_project(project, monkeypatch))
    expected = {2: "drop", 4: "exchange", 5: "text: =是红色的; target: none", 6: "target: 40.png", 7: "keep"}
    expected |= {8: "text: typed", 9: "drop", 10: "exchange"}
    assert decided(desk.review) == expected and not desk.review.conflicts
    assert read_cleaned(write_cleaned(desk.review, "clean.csv"))["text"][2] == "=是红色的; target: none"

    desk.open_new_audit()
    desk.review.read_typed(left_open.save(desk.sheet, {11: "keep"}))
    assert desk.decided() == expected | {11: "keep"} and not desk.review.conflicts


@pytest.mark.parametrize("made_in", ["project", "elsewhere"])
def test_the_files_of_0ccddc1_open_whole(prepared, tmp_path, monkeypatch, made_in):
    """Lines 2 and 10 of audit.csv and line 11 of ann.csv were typed and not read. bob.csv was read, and undone."""
    folder = "runs/table-conesep-sigma0.0-seed0-f020affa"  # that release's default folder
    places = {"decisions.json": "runs/reviews/table-{}.json", "ann.csv": "ann.csv", "bob.csv": "bob.csv"}
    places |= {name: f"{folder}/{name}" for name in ("audit.csv", "run.json")}
    project = released_project(tmp_path, made_in, {f"0ccddc1/{name}": place for name, place in places.items()})
    desk = Desk(in_project(project, monkeypatch, run_dir=""))
    expected = {2: "drop", 3: "drop", 4: "exchange", 5: "text: 是红色的; target: 40.png"}  # as that release reads them
    expected |= {6: "text: clicked; target: 0.png", 7: "keep", 9: "drop", 10: "exchange", 11: "keep"}
    assert decided(desk.review) == expected and desk.review.conflicts == {4: ["exchange", "drop"]}
    assert json.loads(desk.review.path.read_text())["format"] == "decisions 3"

    Spreadsheet(project / folder / "audit.csv").save(project / folder / "audit.csv", {3: "keep"})
    assert desk.decided() == expected | {3: "keep"}
    desk.review.read_typed("ann.csv")
    desk.review.read_typed("bob.csv")
    assert desk.decided() == expected | {3: "keep", 8: "drop"} and desk.review.conflicts == {4: ["exchange", "drop"]}


class Model:
    """The rule, applied by someone who watches every reviewer, and so needs to read no stamp and no file."""

    def __init__(self):
        self.log = []  # who, line, decision, what became of it, and the cell that held it
        self.changes = dict.fromkeys(range(2, 5), 0)  # by line
        self.read_before = set()

    def sides(self, line):
        sides = []
        for _, _, decision, outcome, _ in (entry for entry in self.log if entry[1] == line):
            if outcome == "settles":
                sides = [decision]
            elif outcome == "taken":
                sides = [decision, *(side for side in sides[1:] if side != decision)]
            elif decision not in sides:
                sides.append(decision)
        return sides or [""]

    def view(self, line):
        return self.sides(line)[0], self.changes[line]

    def edit(self, who, line, decision, view, is_cell=False, asked=False):
        cell = (line, decision, view) if is_cell else None
        now, *others = self.sides(line)
        outcome = "settles" if view == self.view(line) else "taken" if now in (view[0], decision) else "conflict"
        if is_cell:
            is_recorded = any(entry[4] == cell for entry in self.log) if asked else cell in self.read_before
            self.read_before.add(cell)
        else:
            is_recorded = decision in others if outcome == "conflict" else decision == now
            is_recorded = is_recorded and not (outcome == "settles" and others)
        if not is_recorded:
            self.log.append((who, line, decision, outcome, cell))
            self.changes[line] += 1

    def undo(self, who):
        own = [at for at, entry in enumerate(self.log) if entry[0] == who]
        if not own:
            return []
        line = self.log.pop(own[-1])[1]
        self.changes[line] += 1
        return [line]


@pytest.mark.parametrize("seed", range(4))
def test_any_interleaving_of_clicks_sheets_and_undos_follows_the_rule(prepared, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("os.fsync", lambda _: None)
    choose = random.Random(seed).choice
    desk = Desk(prepared(chain(10)))
    model = Model()
    reviewers = [desk.review, Review(desk.experiment)]
    screens, sheets, edited = [], [], []  # each with what it showed
    conflicts = 0
    for moment in range(150):
        who = choose([0, 1])
        line = choose(list(model.changes))
        written = choose(["keep", "drop", "", f"text: {moment}"])
        review = reviewers[who]
        before = model.sides(line)
        views = {each: model.view(each) for each in model.changes}
        match choose(["look", "click", "click", "undo", "undo", "audit", "type", "type", "again", "again"]):
            case "look":
                screens.append((review.states(), views))
            case "click" if screens:
                states, shown = choose(screens[-3:])
                review.edit(review.ids[line - 2], Decision.parse(written, bool), states[line - 2].stamp)
                model.edit(who, line, written, shown[line])
                now = review.conflicts.get(line, [review.decisions[line - 2]])
                assert written in now  # whatever the model says, the click is kept,
                assert before[0] in [*now, shown[line][0]] or not before[0]  # and replaces only what was on the screen
            case "undo":
                assert review.undo() == model.undo(who)
            case "audit":
                desk.open_new_audit()
                sheets.append((desk.sheet.read_bytes(), views))
            case "type" | "again" as action if sheets:
                content, shown = choose(sheets[-3:])
                if action == "again" and edited:
                    content, shown, line, written = choose(edited[-6:])
                edited.append((content, shown, line, written))
                asked = choose([True, False])
                path = tmp_path / "copy.csv" if asked else desk.sheet
                path.write_bytes(content)
                Spreadsheet(path).save(path, {line: written})
                review.read_typed(path) if asked else Review(desk.experiment)
                if written != shown[line][0]:
                    model.edit(who if asked else None, line, written, shown[line], is_cell=True, asked=asked)
        sides = {each: model.sides(each) for each in model.changes}
        assert decided(review) == {each: now for each, (now, *_) in sides.items() if now}, moment
        assert review.conflicts == {each: both for each, both in sides.items() if len(both) > 1}, moment
        conflicts += bool(review.conflicts)
    assert 0 < conflicts < 150
