"""Deciding on rows, from Python and in the lesson's widget, and the cleaned table."""

import json
from dataclasses import replace

import pandas as pd
import pytest
from colour_table import chain, prepared  # noqa: F401
from review_desk import Desk, decided

from conesep_course.plots.review_widgets import ReviewWidget
from conesep_lib import ConeSepError
from conesep_lib.audit import Review, prepare_table, read_cleaned, write_audit, write_cleaned

LABELS = [(f"{number}.png", ["cat", "dog", "truck"][number % 3]) for number in range(18)]
DECISIONS = {2: "keep", 3: "drop", 4: "exchange", 5: "text: =是红色的, 🙂", 6: "target: 40.png"}


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def test_decisions_survive_a_restart_and_edits_and_can_be_undone(prepared, tmp_path, capsys):
    review, before = Review(prepared(chain(12))), (tmp_path / "table.csv").read_bytes()
    for line, decision in DECISIONS.items():
        review.decide({line: decision})
    review.decide({2: "DROP "})
    assert (tmp_path / "table.csv").read_bytes() == before

    edited = [
        ("50.png", "new", "51.png"),
        ("copy.png", "text 0", "1.png"),
        *chain(12)[:1:-1],
    ]  # moved, renamed, deleted
    again = Review(prepared(edited))
    assert "no longer has: 1" in capsys.readouterr().err
    assert again.decisions == ["", "drop", *[""] * 7, DECISIONS[6], DECISIONS[5], "exchange"]
    assert review.undo() == [2] and again.decisions[:2] == ["", "keep"]


@pytest.mark.parametrize(
    ("decisions", "message"),
    [({2: "delete"}, "not a decision"), ({2: "text:"}, "not a decision"), ({2: "target: no.png"}, "does not exist")]
    + [({2: "keep", 99: "keep"}, "starts on line 99")],
)
def test_a_bad_decision_saves_nothing(prepared, decisions, message):
    review = Review(prepared(chain(12)))
    with pytest.raises(ConeSepError, match=message):
        review.decide(decisions)
    assert not any(review.decisions)


@pytest.mark.parametrize("content", ["{", *(json.dumps({"format": f"decisions {n}"}) for n in (2, 3, 4))])
def test_a_file_of_decisions_that_cannot_be_read_is_left_alone(prepared, tmp_path, content):
    (tmp_path / "mine.json").write_text(content)
    with pytest.raises(ConeSepError, match="mine.json"):
        Review(prepared(chain(12)), tmp_path / "mine.json")
    assert (tmp_path / "mine.json").read_text() == content


def test_typed_decisions_count_once_and_outlive_a_new_audit(prepared, tmp_path):
    desk = Desk(prepared(chain(12)))
    experiment, result, path = desk.experiment, desk.result, desk.sheet
    write_audit(experiment, result)
    sheet = read(path).set_index("line")
    sheet.loc[["3", "4"], "decision"] = ["Drop", "proposal"]
    sheet.loc["4", "proposal"] = "exchange"
    sheet.sort_values("text").to_csv(path, sep=";")
    review = Review(experiment)
    assert review.decisions[:4] == ["", "drop", "exchange", ""]
    review.decide({3: "keep"})
    assert Review(experiment).decisions[1] == "keep"  # the cell that still says Drop is no news
    assert write_audit(experiment, result).set_index("line")["decision"][[3, 4]].tolist() == ["keep", "exchange"]

    sheet = read(path).set_index("line")
    sheet.loc[["3", "5"], "decision"] = ["", "remove"]
    sheet.to_csv(path)
    with pytest.raises(ConeSepError, match=r"line \d+: 'remove' is not a decision"):
        Review(experiment)
    sheet.replace("remove", "").to_csv(path)
    sheet.replace("remove", "text: new").to_excel(tmp_path / "copy.xlsx")
    review.read_typed(tmp_path / "copy.xlsx")
    assert Review(experiment).decisions[:4] == ["", "", "exchange", "text: new"]


def test_the_cleaned_table_has_the_users_columns_and_works_from_anywhere(prepared, tmp_path):
    review = Review(prepared([(*row, "007") for row in chain(12)], ("Candidate", "caption", "target", "id")))
    review.decide(DECISIONS)
    path = write_cleaned(review, tmp_path / "far" / "away" / "clean.csv")
    assert list(read(path)) == ["Candidate", "caption", "target", "id"] and set(read(path)["id"]) == {"007"}
    assert read(path)["caption"][2].startswith("'=") and read_cleaned(path)["caption"][2] == "=是红色的, 🙂"
    cleaned = prepare_table(data_root=path, backbone="small").dataset
    rows = [(cleaned.images.paths[r].name, cleaned.texts[t], cleaned.images.paths[y].name) for r, t, y in cleaned.rows]
    changed = [("3.png", "text 2", "2.png"), ("3.png", "=是红色的, 🙂", "4.png"), ("4.png", "text 4", "40.png")]
    assert rows == [chain(1)[0], *changed, *chain(12)[5:]]

    path.write_text("my edits")
    write_cleaned(review, path)
    assert [each.read_text() for each in (path.parent / "superseded").iterdir()] == ["my edits"]
    with pytest.raises(ConeSepError, match="your own table"):
        write_cleaned(review, tmp_path / "table.csv")


def test_a_text_and_a_target_add_up_and_a_text_may_speak_of_a_target(prepared, tmp_path):
    review = Review(prepared(chain(12)))
    review.decide({3: "text: new; really", 4: "Target: 50.png, text: has a text: SALE", 5: "text: red, target: 52.png"})
    review.decide({3: "target: 51.png", 6: "text: is red, target: a younger buyer"})
    rows = read_cleaned(write_cleaned(review, tmp_path / "clean.csv"))[["text", "target"]].to_numpy().tolist()
    assert rows[1:4] == [["new; really", "51.png"], ["has a text: SALE", "50.png"], ["red", "52.png"]]
    assert rows[4] == ["is red, target: a younger buyer", "5.png"]
    with pytest.raises(ConeSepError, match="mistyped.png does not exist"):
        review.decide({7: "text: red; target: mistyped.png"})


def test_a_label_is_one_of_the_tables_own(prepared):
    desk = Desk(prepared(LABELS, ("image", "label")))
    with pytest.raises(ConeSepError, match="'trcuk' is not one of the table's labels. The nearest are 'truck'"):
        desk.review.decide({2: "text: trcuk"})
    desk.review.decide({2: "text: Dog"})
    card = ReviewWidget(desk.result, desk.review).cards[1]
    assert card.boxes["text"].options == ("cat", "dog", "truck") and "Exchange" not in card.buttons
    card.boxes["text"].value = "truck"
    assert desk.decided() == {2: "text: dog", 3: "text: truck"}


@pytest.fixture
def desk(prepared):
    """Its ranking is the table's order, so the first card shows line 2."""
    return Desk(prepared(chain(12)))


def test_the_widget_reaches_every_row_and_shows_text_as_text(prepared):
    desk = Desk(
        prepared(
            [*chain(11), ("20.png", "<b>$5 是</b>", "21.png"), ("1.png", "lost", "gone.png")], missing_images="skip"
        )
    )
    widget = ReviewWidget(desk.result, desk.review)
    pages = []
    for page in (1, 2, 3):
        widget.page.value = page
        pages += [card.view.value for card in widget.cards]
    assert len(set(pages)) == 13 and "cannot be read" in pages[-1]
    assert "&lt;b&gt;$5 是&lt;/b&gt;" in pages[-2] and not any("<b>$5" in html for html in pages)


def test_the_widget_saves_what_is_typed_and_refuses_beside_the_box(desk):
    widget = ReviewWidget(desk.result, desk.review)
    card = widget.cards[1]
    card.boxes["text"].value = "is red; target: 9.png"
    card.boxes["target"].value = "nowhere.png"
    assert "nowhere.png does not exist" in card.message.value and card.boxes["target"].value == "nowhere.png"
    widget.page.value = 2
    assert "Not saved: line 3" in widget.status.value
    widget.page.value = 1
    widget.cards[1].boxes["target"].value = "40.png"
    assert desk.review.states()[1].decision[:3] == ("", "is red; target: 9.png", "40.png")
    assert list(desk.decided()) == [3] and "Not saved" not in widget.status.value


def test_keep_keeps_a_new_text_and_any_other_loss_is_shown(desk):
    first, second, *_ = ReviewWidget(desk.result, desk.review).cards
    first.boxes["text"].value = "is red"
    first.buttons["Keep"].click()
    second.buttons["Exchange"].click()
    second.boxes["text"].value = "is blue"
    assert desk.decided() == {2: "text: is red", 3: "text: is blue"}
    assert "replaced" not in first.view.value and "This replaced “exchange”" in second.view.value


def test_a_click_that_arrives_after_the_page_has_turned_reaches_its_own_row(desk):
    widget = ReviewWidget(desk.result, desk.review)
    drop = widget.cards[0].buttons["Drop"]
    widget.page.value = 2
    drop.click()
    assert desk.decided() == {2: "drop"} and "Line 2 is “drop”" in widget.status.value


def test_a_click_on_a_row_that_a_colleague_has_decided_is_a_conflict_with_a_button_for_each_side(desk, tmp_path):
    widget = ReviewWidget(desk.result, desk.review)
    widget.page.value = 2
    desk.review.read_typed(desk.open_new_audit().save(tmp_path / "ann.csv", {8: "drop"}))
    widget.cards[0].buttons["Keep"].click()  # this must not count as a look at the next card
    widget.cards[1].buttons["Keep"].click()
    widget.cards[1].buttons["Keep"].click()
    assert desk.review.conflicts == {8: ["drop", "keep"]}

    widget.page.value = 1
    widget.to_conflicts.click()
    (card,) = widget.cards
    assert [button.description for button in card.sides.children] == ["Use “drop”", "Use “keep”"]
    card.sides.children[0].click()
    assert decided(desk.review) == {7: "keep", 8: "drop"} and not desk.review.conflicts
    assert desk.review.undo() == [8] and desk.review.conflicts == {8: ["drop", "keep"]}


def test_a_proposal_is_taken_as_it_stands(prepared):
    desk = Desk(prepared([("0.png", "red, target: 9.png", "1.png"), *chain(12)[1:]]))
    repairs = desk.result.repairs.clone()
    repairs[:, 0] = desk.review.dataset.rows[0, 1]
    flagged = replace(desk.result, separation=1.0, log_ratio=desk.result.log_ratio + 5, repairs=repairs)
    ReviewWidget(flagged, desk.review).cards[1].buttons["Take proposal"].click()
    assert desk.review.states()[1].decision == ("", "red, target: 9.png", "", "")
