"""The audit, on squares of colour and a backbone small enough to need no download."""

import pytest
import torch
from colour_table import audit_csv, chain, colour_changes, prepared  # noqa: F401

from conesep_course.practice_table import marks, noisy_table
from conesep_course.table_counts import describe_table
from conesep_lib import ConeSepError, load_run, train
from conesep_lib.audit import (
    Review,
    audit,
    by_column,
    compare,
    doubt,
    prepare_table,
    train_best,
    write_cleaned,
)
from conesep_lib.audit.doubt import MISTAKES, weigh
from conesep_lib.audit.report import ranked_rows, write_audit
from conesep_lib.evaluation import auroc
from conesep_lib.experiment import Experiment


@pytest.mark.slow
def test_planted_rows_rise_and_their_part_is_named(prepared):
    table = noisy_table(*colour_changes())
    result = audit(prepared(table.values.tolist(), table.columns, epochs=6, batch_size=32), folds=3)
    marked = marks(ranked_rows(result))
    assert (marked["AUROC"] > 0.8).all() and (marked["suspect right"] > 0.4).all(), marked


@pytest.mark.slow
def test_a_reversed_row_is_named_and_repairs_are_right(prepared):
    triplets, names, texts = colour_changes()
    rows = [[names[r], texts[t], names[y], "ann"] for r, t, y in triplets.tolist()]
    for at in range(0, len(rows), 12):
        rows[at] = [*rows[at][2::-1], "bob"]
        rows[at + 5][1] = texts[triplets[at + 5, 1] ^ 1]
    result = audit(prepared(rows, ("reference", "text", "target", "Author"), epochs=8, method="infonce"))
    found = ranked_rows(result).sort_values("line")
    assert auroc(-result.doubt, torch.arange(len(rows)) % 12 > 5, torch.arange(len(rows)) % 12 == 0) > 0.95
    assert (found["proposal"][found["Author"] == "bob"] == "exchange").mean() > 0.5
    assert (
        result.repairs[5::12, 0]
        == result.triplets.new_tensor([result.dataset.texts.index(texts[t]) for t in triplets[5::12, 1]])
    ).float().mean() > 0.6  # by chance, 1 in 16
    assert by_column(result, "author").index.tolist() == ["bob", "ann"]
    advised = result.worst_first[: result.stop_after] % 12  # most texts that are one level out lie beyond
    assert (advised == 0).sum() == len(rows[::12]) and ((advised == 0) | (advised == 5)).float().mean() > 0.75
    with pytest.raises(ConeSepError, match="no column 'writer'. It has reference, text, target, Author"):
        by_column(result, "writer")


@pytest.mark.slow
def test_correcting_rows_raises_the_score_and_the_cleaned_tables_model_is_saved(prepared, tmp_path):
    triplets, names, texts = colour_changes()
    true = [(names[r], texts[t], names[y], "train" if at % 9 else "val") for at, (r, t, y) in enumerate(triplets[::2])]
    wrong = [at for at in range(len(true)) if at % 3]
    rows = [(*row[:2], true[at - 100][2], row[3]) if at in wrong else row for at, row in enumerate(true)]
    experiment = prepared(rows, ("reference", "text", "target", "split"), epochs=6, batch_size=32, method="infonce")
    review = Review(experiment)
    review.decide({at + 2: f"target: {true[at][2]}" for at in wrong})
    found = compare(experiment, write_cleaned(review, tmp_path / "clean.csv"), seeds=2)
    means = found.runs.groupby(["model", "table"])["score"].mean()
    assert means["infonce", "after"] > means["infonce", "before"] + 3 and found.best == ("infonce", "after")
    best = load_run(train_best(experiment, tmp_path / "clean.csv", found).path)
    assert best.path == tmp_path / "run" / "infonce-cleaned" and best.config.data_root.endswith("clean.csv")
    other = train_best(experiment, write_cleaned(review, tmp_path / "other.csv"), found)
    assert other.config.data_root.endswith("other.csv") and load_run(best.path).config == best.config


def test_the_classifier_recovers_a_known_share_and_evidence():
    random, size = torch.Generator().manual_seed(0), 4000
    mistake = torch.arange(len(MISTAKES)).repeat_interleave(600)
    kinds = torch.cat([torch.where(torch.arange(size) < 600, 0, -1), mistake])  # 15% of the table is reversed
    values = torch.randn(len(kinds), len(MISTAKES), generator=random) + 3 * (
        kinds[:, None] == torch.arange(len(MISTAKES))
    )
    clues = {"emptiness" if name == "empty phrase" else name: values[:, at] for at, name in enumerate(MISTAKES)}
    log_ratio, shares = weigh(clues, mistake, torch.full_like(mistake, size - 1), tuple(MISTAKES))
    assert shares[1] == pytest.approx(0.15, abs=0.02) and shares[[2, 3, 5, 6]].max() < 0.01
    assert (log_ratio[:size, 0] - (3 * values[:size, 0] - 4.5)).abs().median() < 0.6  # of two unit Gaussians, 3 apart


def test_nothing_is_flagged_or_proposed_in_a_table_of_nonsense(prepared):
    drawn = torch.randint(64, (600, 3), generator=torch.Generator().manual_seed(0)).tolist()
    result = audit(prepared([(f"{r}.png", f"text {t}", f"{y}.png") for r, t, y in drawn]), 2)
    assert "can hardly find" in result.advice and result.stop_after == 0
    assert (ranked_rows(result)[["suspect", "problem", "proposal"]] == "").all(axis=None)


def test_rows_with_a_placeholder_come_first_and_name_its_part(prepared):
    rows = [list(row) for row in chain(60)]
    for at in range(0, 60, 3):
        rows[at][2 * (at % 2)] = "63.png"
    ranked = ranked_rows(result := audit(prepared(rows), 2))
    first = ranked.head(20).sort_values("line")
    assert first["line"].tolist() == list(range(2, 62, 3)) and first["suspect"].tolist() == ["reference", "target"] * 10
    assert (ranked["problem"] == "placeholder image").tolist() == [True] * 20 + [False] * 40
    assert result.advice.startswith("The first 20 rows")


def test_texts_that_the_backbone_cannot_read_are_pointed_out(prepared, capsys):
    rows = [
        (r, text, y) for (r, _, y), text in zip(chain(12), ["是红色的", "是蓝色的", "Café", "café"] * 3, strict=True)
    ]
    report = describe_table(prepared(rows))
    assert "equal vectors to 2 texts that differ, such as '是" in capsys.readouterr().err
    assert report["count"]["rows whose text the backbone cannot read"] == 6


def test_a_table_that_asks_for_no_change_is_refused(prepared):
    with pytest.raises(ConeSepError, match="in every training row the target is the same picture as the reference"):
        prepared([("0.png", "a", "copy.png"), *((r, text, r) for r, text, _ in chain(12))])


def test_a_filtered_audit_is_a_table_wherever_it_is_saved(prepared, tmp_path):
    first = prepared([*chain(15), ("20.png", "=1+1", "21.png")])
    write_audit(first, audit(first, folds=2))
    header, *rows = (tmp_path / "run" / "audit.csv").read_text("utf-8-sig").splitlines()
    (tmp_path / "run" / "fewer.csv").write_text("\n".join([header, *(row for row in rows if "text 3," not in row)]))
    again = prepare_table(data_root=tmp_path / "run" / "fewer.csv", backbone="small", epochs=1)
    assert set(again.dataset.texts) == set(first.dataset.texts) - {"text 3"}
    assert list(write_audit(again, audit(again, folds=2)))[-4:] == [
        f"audit_{name}" for name in ("decision", "row_id", "written_from", "paths_from")
    ]


def test_no_row_is_judged_by_a_model_that_saw_its_pictures_together(prepared, monkeypatch):
    repeats = [("0.png", "text 0", "1.png"), ("1.png", "back", "0.png"), ("copy.png", "again", "1.png")]
    rows = [(*row, "val" if number % 3 else "train") for number, row in enumerate(chain(20) + repeats)]
    experiment = prepared(rows, ("reference", "text", "target", "split"))
    trained, judged = [], []
    trainer, evidence = Experiment.trainer, doubt.evidence
    monkeypatch.setattr(
        Experiment, "trainer", lambda self, data, *more: trained.append(data.triplets) or trainer(self, data, *more)
    )
    monkeypatch.setattr(doubt, "evidence", lambda *given: judged.append(given[2]) or evidence(*given))
    result = audit(experiment, folds=4)

    def pairs(triplets):
        return {frozenset(experiment.dataset.images.digests[image] for image in row[::2]) for row in triplets.tolist()}

    del trained[0]  # the untrained model, which pools the features
    judged = [rows[: int((result.fold == fold).sum())] for fold, rows in enumerate(judged)]  # planted copies follow
    assert sorted(torch.cat(judged).tolist()) == sorted(experiment.dataset.rows.tolist())
    assert len(trained) == 4
    assert not any(pairs(seen) & pairs(experiment.dataset.evaluation[0].triplets) for seen in trained)
    assert not any(pairs(seen) & pairs(unseen) for seen, unseen in zip(trained, judged, strict=True))
    assert result.doubt.isfinite().all() and len(result.doubt) == len(rows)


def test_the_file_keeps_every_row_and_column_as_text(prepared, tmp_path, capsys):
    rows = [(*row, "mine", "007", "-3") for row in chain(12)]
    rows[0] = (".\\0.png", "=1+1", "1.png", "très", "NA", "@cmd")
    rows[1] = ("1.png", "lost", "gone.png", "", "", "")
    experiment = prepared(rows, ("Reference", "text", "target", "line", "your_line", "doubt"), missing_images="skip")
    write_audit(experiment, audit(experiment, folds=2))
    header, *found = audit_csv(tmp_path)
    assert header[9:13] == ["problem", "proposal", "odd_picture", "other_decisions"]
    assert header[13:] == ["decision", "row_id", "written_from", "paths_from"]
    assert header[:9] == [
        "line",
        "doubt",
        "suspect",
        "Reference",
        "text",
        "target",
        "your_your_line",
        "your_line",
        "your_doubt",
    ]
    assert (tmp_path / "run" / "audit.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    by_line = {int(row[0]): tuple(row[3:9]) for row in found}
    assert by_line.pop(2) == (".\\0.png", "'=1+1", "1.png", "très", "NA", "'@cmd")
    assert by_line == dict(enumerate(rows[1:], 3))
    doubts = [float(row[1]) for row in found[:-1]]
    assert doubts == sorted(doubts, reverse=True)
    assert found[-1][:3] == ["3", "", "target"]
    assert "not scored for want of an image: 1" in capsys.readouterr().err


def test_the_report_counts_and_names_lines(prepared):
    odd = [("copy.png", "text 0", "1.png"), ("3.png", " ", "3.png"), ("4.png", "x" * 60, "9.png"), ("z", "", "1.png")]
    report = describe_table(prepared(chain(12) + odd, missing_images="skip"))
    assert report["count"][["rows", "images", "images that are a copy of another"]].tolist() == [16, 14, 1]
    assert report["first lines"].tail(7).tolist() == ["17", "14", "14", "15", "15", "16", ""]


def test_no_earlier_audit_is_lost(prepared, tmp_path):
    def run(rows):
        experiment = prepared(rows)
        write_audit(experiment, audit(experiment, folds=2))
        train(experiment)
        return (tmp_path / "run" / "audit.csv").read_bytes()

    def kept():
        return {path.read_bytes() for path in (tmp_path / "run" / "superseded").rglob("audit*.csv")}

    first = run(chain(20))
    assert run(chain(20)) == first and not kept()
    (tmp_path / "run" / "audit.csv").write_bytes(first + b"my notes")
    run(chain(20))
    assert run(chain(21)) != first
    assert kept() == {first, first + b"my notes"}
    with pytest.raises(ConeSepError, match="other settings"):
        prepared(chain(21), seed=1)
    assert len(load_run(tmp_path / "run").search(tmp_path / "0.png", "text 0", tmp_path, top=3)) == 3


def test_a_foreign_audit_is_not_overwritten(prepared, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "audit.csv").write_text("mine")
    experiment = prepared(chain(12))
    write_audit(experiment, audit(experiment, 2))
    assert [path.read_text() for path in (tmp_path / "run" / "superseded").iterdir()] == ["mine"]


def test_the_smallest_table_is_audited_even_if_one_pair_fills_it(prepared):
    experiment = prepared(chain(10) + chain(1) * 30, sigma=0)
    assert experiment.config.method == "conesep_plus"
    assert audit(experiment, folds=2).doubt.isfinite().all()


def test_a_table_that_is_nearly_all_held_out_is_refused(prepared):
    rows = [(*row, "val" if at > 1 else "train") for at, row in enumerate(chain(12))]
    with pytest.raises(ConeSepError, match="Nearly every row is held out"):
        audit(prepared(rows, ("reference", "text", "target", "split")))


@pytest.mark.parametrize(
    ("count", "settings", "message"),
    [
        (9, {}, "9 different pairs of images, and an audit needs at least 10"),
        (12, {"folds": 1}, "folds: 1 is not valid"),
        (12, {"folds": "five"}, "folds: 'five' is not valid"),
        (12, {"sigma": 0.2}, "sigma and holdout must be 0"),
        (12, {"method": "oracle"}, "cannot audit"),
        (12, {"batch_size": 64}, "batch_size: 64 is more than"),
    ],
)
def test_what_cannot_be_audited_is_refused(prepared, count, settings, message):
    with pytest.raises(ConeSepError, match=message):
        prepared(chain(count), **settings)
