"""Deciding on rows, the cleaned table, and the comparison of before and after."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from colour_table import chain, colour_changes, prepared  # noqa: F401

from conesep_course.plots.review_widgets import ReviewWidget
from conesep_lib import ConeSepError, comparing, load_run, train
from conesep_lib.audit import (
    Review,
    audit,
    compare,
    prepare_table,
    read_cleaned,
    train_best,
    write_audit,
    write_cleaned,
)
from conesep_lib.audit.proof import SMALLEST_GAP, Comparison, like_for_like
from conesep_lib.experiment import Experiment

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
    assert again.undo() == [3] and review.decisions[:2] == ["keep", "drop"]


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


@pytest.mark.parametrize("content", ["{", *(json.dumps({"format": f"decisions {n}"}) for n in (2, 3))])
def test_a_file_of_decisions_that_cannot_be_read_is_left_alone(prepared, tmp_path, content):
    (tmp_path / "mine.json").write_text(content)
    with pytest.raises(ConeSepError, match="mine.json"):
        Review(prepared(chain(12)), tmp_path / "mine.json")
    assert (tmp_path / "mine.json").read_text() == content


def test_typed_decisions_count_once_and_outlive_a_new_audit(prepared, tmp_path):
    experiment, path = prepared(chain(12)), tmp_path / "run" / "audit.csv"
    result = audit(experiment, 2)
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


def half_reversed():
    triplets, names, texts = colour_changes()
    rows = [(names[r], texts[t], names[y]) for r, t, y in triplets[::2].tolist()]
    return [row[::-1] if at % 2 else row for at, row in enumerate(rows)]


@pytest.mark.slow
def test_correcting_rows_raises_the_score(prepared, tmp_path):
    triplets, names, texts = colour_changes()
    true = [(names[r], texts[t], names[y], "train" if at % 9 else "val") for at, (r, t, y) in enumerate(triplets[::2])]
    wrong = [at for at in range(len(true)) if at % 3]
    rows = [(*row[:2], true[at - 100][2], row[3]) if at in wrong else row for at, row in enumerate(true)]
    experiment = prepared(rows, ("reference", "text", "target", "split"), epochs=6, batch_size=32, method="robust")
    review = Review(experiment)
    review.decide({at + 2: f"target: {true[at][2]}" for at in wrong})
    found = compare(experiment, write_cleaned(review, tmp_path / "clean.csv"), seeds=2)
    means = found.runs.groupby(["model", "table"])["score"].mean()
    assert list(found.table.index) == ["untrained", "infonce", "robust"] and len(found.runs) == 12
    assert means["infonce", "after"] > means["infonce", "before"] + 3 and "on the cleaned table" in found.advice
    best = load_run(train_best(experiment, tmp_path / "clean.csv", found).path)
    assert best.path == tmp_path / "run" / f"{found.best[0]}-cleaned" and best.config.method == found.best[0]
    assert Path(best.config.data_root).name == "clean.csv"


def test_nothing_done_to_held_out_rows_moves_the_score(prepared, tmp_path, monkeypatch):
    experiment = prepared(half_reversed()[:120], method="infonce")
    review, held = Review(experiment), experiment.dataset.held_out.nonzero()[:, 0].tolist()
    review.decide({row + 2: ["drop", "exchange", "text: easy", "target: 63.png"][row % 4] for row in held})
    trained, trainer = [], Experiment.trainer
    monkeypatch.setattr(
        Experiment, "trainer", lambda self, **how: trained.append(self.data.triplets) or trainer(self, **how)
    )
    found = compare(experiment, write_cleaned(review, tmp_path / "clean.csv"), seeds=2)
    assert all(torch.equal(each, trained[0]) for each in trained) and found.queries == len(held)
    assert (found.table["before"] == found.table["after"]).all()


@pytest.mark.parametrize(
    ("scores", "advice"),
    [
        ([50, 50, 30, 31, 40, 41], "Use the untrained model"),
        (
            [10, 10, 30, 50, 40, 41],
            "Use infonce, trained on the cleaned table. It leads mine by 9.0 ± 0.0. Cleaning helped infonce "
            "(+20.0 ± 0.0). Cleaning helped mine (+1.0 ± 0.0).",
        ),
        (
            [10, 10, 30, 30, 45, 41],
            "Use mine, trained on the original table. It leads infonce by 15.0 ± 0.0. Cleaning hurt mine (-4.0 ± 0.0). "
            "Cleaning made no clear difference to infonce (+0.0 ± 0.0, which is within noise).",
        ),
        (
            [10, 10, 30, 40.3, 35, 40],
            "Use infonce, trained on the cleaned table. It leads mine by 0.3 ± 0.0, which is tri",
        ),
    ],
)
def test_the_advice_follows_the_scores(scores, advice):
    cells = [(model, table) for model in ("untrained", "infonce", "mine") for table in ("before", "after")]
    runs = [(*cell, seed, score + seed) for cell, score in zip(cells, scores, strict=True) for seed in range(3)]
    assert SMALLEST_GAP == comparing.SMALLEST_POINTS
    assert Comparison(pd.DataFrame(runs, columns=["model", "table", "seed", "score"]), 9).advice.startswith(advice)


def test_a_table_edited_in_place_keeps_its_folder_and_gets_a_like_for_like_score(prepared):
    header = ("reference", "text", "target", "split")
    rows = [(*row, "train" if at < 260 else "val") for at, row in enumerate(half_reversed()[:300])]
    rows = rows[:260] * 2 + rows[260:]
    first = prepared(rows, header)
    run = train(first)
    write_audit(first, audit(first, 2))
    assert like_for_like(first, run.composer) == ""
    fewer = prepared(rows[20:-15], header)
    composer = train(fewer).composer
    assert fewer.config.batch_size == first.config.batch_size == 16
    expected = f"On the 40 rows held out at first, this model scores {first.evaluate(composer).score:.1f}"
    assert expected in like_for_like(fewer, composer)
    write_audit(fewer, audit(fewer, 2))
    assert expected in like_for_like(fewer, composer)


def test_the_widget_reaches_every_row_and_shows_text_as_text(prepared):
    rows = [*chain(11), ("20.png", "<b>$5 是</b>", "21.png"), ("1.png", "lost", "gone.png")]
    experiment = prepared(rows, missing_images="skip")
    widget, pages = ReviewWidget(audit(experiment, 2), Review(experiment)), []
    for page in (1, 2, 3):
        widget.page.value = page
        pages += [box.children[0].value for box in widget.rows.children]
    assert len(set(pages)) == len(rows) and "cannot be read" in pages[-1]
    assert sum("&lt;b&gt;$5 是&lt;/b&gt;" in html for html in pages) >= 1 and not any("<b>$5" in html for html in pages)


def test_the_widget_saves_what_is_typed_and_refuses_beside_the_box(prepared):
    experiment = prepared(chain(12))
    review = Review(experiment)
    widget = ReviewWidget(audit(experiment, 2), review)
    card, row = widget.cards[1], widget.cards[1].row
    card.boxes["text"].value, card.boxes["target"].value = "is red", "nowhere.png"
    assert "nowhere.png does not exist" in card.message.value and card.boxes["target"].value == "nowhere.png"
    widget.page.value = 2
    assert f"Not saved: line {row + 2}" in widget.status.value and not card.message.value
    assert [each for each in review.decisions if each] == ["text: is red"]  # turning the page decided nothing
    widget.page.value = 1
    card.boxes["target"].value = "40.png"
    assert review.decisions[row] == "text: is red; target: 40.png" and "Not saved" not in widget.status.value
