"""The main job's sentences, on made-up runs."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from conesep_course import report
from conesep_lib import Config
from conesep_lib.datasets.base import PAIR_PROTOCOL, RECALL_PROTOCOL, SUBSET_PROTOCOL, Protocol
from conesep_lib.evaluation import Scores, detection
from conesep_lib.methods.base import Verdict
from conesep_lib.noise import NoiseRecord


def record_of(kinds):
    return NoiseRecord(torch.tensor(kinds), torch.arange(len(kinds)))


def made_up_experiment(kinds=(0, 0, 0, 2, 3), protocol=SUBSET_PROTOCOL, categories=None, **settings):
    pairs = protocol.of_pairs
    return SimpleNamespace(
        config=Config(**settings),
        record=record_of(kinds),
        can_stop_early=True,
        source=SimpleNamespace(text_counts={"empty": 0, "over_long": 0}),
        untrained=Scores(10.0, {"R@10": 4.0}, categories or {}),
        dataset=SimpleNamespace(
            protocol=protocol,
            counts={"queries": 1650, "gallery": 1980},
            of_pairs=pairs,
            task="pairs" if pairs else "triplets",
        ),
    )


def made_up_run(method, *scores, categories=None, concerns=()):
    return SimpleNamespace(
        config=SimpleNamespace(method=method),
        path=Path("runs", method),
        task="triplets",
        history=[{"epoch": epoch, "score": score} for epoch, score in enumerate(scores, 1)],
        metrics={"score": scores[-1], "recall": {"R@10": 7.0}, "by_category": categories or {}}
        | {"concerns": concerns, "device": "the CPU"},
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (50.0, 38.5, "11.5 points above infonce (38.5). It is 40.0 points above the untrained model (10.0)."),
        (8.0, 38.5, "30.5 points below infonce (38.5). It is 2.0 points below the untrained model (10.0)."),
        (49.96, 50.04, "50.0, which is level with infonce (50.0)"),
        (50.06, 50.04, "50.1, which is 0.1 points above infonce (50.0)"),
        (50.0, None, "tme scores 50.0, which is 40.0 points above the untrained model (10.0)."),
    ],
)
def test_the_result_follows_the_scores_and_says_that_it_is_one_seed(ours, theirs, expected):
    runs = [made_up_run("tme", ours), *([made_up_run("infonce", theirs)] if theirs else [])]
    sentence = report.result(made_up_experiment(seed=3), runs)
    assert expected in sentence and "one seed (seed 3)" in sentence
    assert ("wins" in sentence) == ("below infonce" in sentence)


def test_the_best_baseline_comes_first_and_one_that_wins_is_named_with_its_folder():
    baselines = [made_up_run("infonce", 30.0), made_up_run("infonce_early", 41.0)]
    ahead = report.result(made_up_experiment(), [made_up_run("conesep", 44.0), *baselines])
    assert ahead.startswith("conesep scores 44.0, which is 3.0 points above infonce_early (41.0), the best baseline.")
    assert "14.0 points above infonce (30.0)" in ahead and "wins" not in ahead
    behind = report.result(made_up_experiment(), [made_up_run("conesep", 40.0), *baselines])
    assert "infonce_early wins" in behind and str(baselines[1].path) in behind


def test_what_was_run_counts_the_noise_that_was_really_made_and_the_epochs_that_were_really_trained():
    runs = [made_up_run("conesep", 1, 2, 3), made_up_run("infonce", 1, 2, 3), made_up_run("infonce_early", 1)]
    experiment = made_up_experiment(sigma=0.8, noise="hard")
    assert "made 2 of the 5 training triplets wrong on purpose (hard noise, σ = 0.8)" in report.noise_added(experiment)
    text = report.what_was_run(experiment, runs)
    assert "conesep for 3 epochs on the CPU" in text and "infonce and infonce_early" in text
    assert "we chose" not in text and "the text is" not in text
    assert text.count("stops early") == 1 and "best after 1 epoch," in text


def test_on_a_users_table_it_says_which_method_was_chosen_and_that_no_noise_was_added():
    table = {"dataset": "table", "data_root": "data/{mine}.csv"}
    experiment = made_up_experiment((0, 0), **table)
    experiment.source.text_counts["over_long"] = 1
    text = report.what_was_run(experiment, [made_up_run("conesep_plus", 1)])
    assert all(words in text for words in ("({mine}.csv)", "we chose conesep_plus", "siglip", "In 1 of the triplets"))
    assert "no noise" in report.noise_added(experiment)
    assert "we chose" not in report.what_was_run(made_up_experiment(method="tme", **table), [made_up_run("tme", 1)])


def test_the_scoring_is_explained_from_the_datasets_protocol():
    kept_in = Protocol((10, 50), ("R@10", "R@50"), exclude_reference=False, note="val gallery")
    subset, plain, other = (
        report.how_it_is_scored(made_up_experiment(protocol=each))
        for each in (SUBSET_PROTOCOL, RECALL_PROTOCOL, kept_in)
    )
    assert "mean of R@5 and Rsubset@1" in subset and "Rsubset@k" in subset and "Rsubset" not in plain
    assert "mean of R@1, R@10 and R@50," in plain
    assert "cannot retrieve" in plain and "can retrieve" in other and "val gallery" in other


def test_a_fall_and_a_concern_are_mentioned_only_where_there_is_one():
    assert "reached" not in report.course_of_training([made_up_run("conesep", 20.0, 50.2, 50.0)])
    runs = [made_up_run("tme", 5.0, concerns=["It is blind."]), made_up_run("infonce", 20, 45, 30)]
    runs[0].metrics["score"] = 1.0  # as on a test split, while the curve is on val
    text = report.course_of_training(runs)
    assert "infonce reached 45.0 in epoch 2, and further training took it down to 30.0" in text
    assert "tme reached" not in text and "It is blind." in report.result(made_up_experiment(), runs)


@pytest.mark.parametrize(
    ("kinds", "kept", "expected"),
    [
        ((0, 0, 0, 2), (1, 0, 0, 0), "3 triplets noisy, of which we had made 1 wrong. It calls 1 clean, of which"),
        ((0, 3, 0, 2), (1, 1, 1, 0), "It calls 3 clean, of which we had made 1 wrong."),
        ((0, 3, 0, 2), None, "probability of 0.750."),
        ((0, 0, 0, 0), (1, 1, 0, 0), "We made none of the triplets wrong"),
        ((1, 2, 3, 2), (0, 0, 0, 0), "We made all of the triplets wrong"),
    ],
)
def test_the_noise_found_follows_the_record(kinds, kept, expected):
    run, trust = made_up_run("mine", 50.0), torch.tensor([4.0, 3, 2, 1])
    run.record, run.verdict = record_of(kinds), Verdict(trust, trust, trust, kept and torch.tensor(kept).bool())
    run.metrics["detection"] = detection(run.verdict, run.record)
    assert expected in report.noise_found(run)


def test_the_table_has_every_model_and_category():
    categories = {"dress": {"R@10": 3.0}}
    table = report.scores_table(
        made_up_experiment(categories=categories), [made_up_run("tme", 5, categories=categories)]
    )
    assert table.T.to_dict("list") == {
        "tme": ["5.0", "7.0"],
        "tme, dress": ["", "3.0"],
        "untrained": ["10.0", "4.0"],
        "untrained, dress": ["", "3.0"],
    }


def test_a_report_on_pairs_has_both_directions_and_rsum_and_no_word_of_triplets():
    experiment, run = made_up_experiment(protocol=PAIR_PROTOCOL, dataset="wardrobe_pairs"), made_up_run("ncr", 5.0)
    run.metrics["recall"] = dict.fromkeys(PAIR_PROTOCOL.score_of, 5.0)
    experiment.untrained = Scores(1.0, dict.fromkeys(PAIR_PROTOCOL.score_of, 1.0), {})
    assert report.scores_table(experiment, [run])["rSum"].tolist() == ["30.0", "6.0"]
    shown = []
    report.show_result(SimpleNamespace(update=lambda bundle, raw: shown.append(bundle)), experiment, [run])
    text = shown[0]["text/plain"] + report.what_was_run(experiment, [run]) + report.files([run])
    assert "5 training pairs" in text and "i2t" in text and PAIR_PROTOCOL.rule in text
    assert not any(word in text for word in ("triplet", "reference", "Rsubset"))


def test_a_users_names_stay_text(monkeypatch):
    shown = []
    monkeypatch.setattr(report, "display", lambda bundle, raw: shown.append(bundle))
    report.say({"Files": report.files([made_up_run("<img>", 1.0)])})
    assert "<img>" in shown[0]["text/plain"] and "<img>" not in shown[0]["text/html"]
