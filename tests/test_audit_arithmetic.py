"""The audit's arithmetic against plain loops, scipy and scikit-learn. test_audit.py tests what it finds in a table."""

import math
import statistics
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import naive
import numpy as np
import pandas as pd
import pytest
import synthetic
import torch
from colour_table import chain, prepared  # noqa: F401
from scipy import optimize, stats
from sklearn.metrics import roc_auc_score
from torch.testing import assert_close

from conesep_lib.audit import clues, compare, doubt, folds
from conesep_lib.audit.comparison import Comparison
from conesep_lib.audit.doubt import MISTAKES, PROBLEMS, Audit, weigh
from conesep_lib.datasets.base import ABSENT
from conesep_lib.experiment import Experiment
from conesep_lib.methods import links
from conesep_lib.training import Trainer

TAU, COUNT, KINDS = 0.3, 20, list(MISTAKES)
PARTS = ["reference", "text", "target"]


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def close(expected):
    return pytest.approx(expected, rel=1e-4, abs=1e-4)


def spy(monkeypatch, owner, name, instead=None):
    """A list that gains the arguments, and then the result, of each call."""
    calls, function = [], instead or getattr(owner, name)

    def recorded(*given):
        calls.append((*given, function(*given)))
        return calls[-1][-1]

    monkeypatch.setattr(owner, name, recorded)
    return calls


class Model:
    """A judge over a tiny set, with its vectors as lists, one row at a time."""

    def __init__(self, tokens=None):
        data, self.composer = synthetic.tiny_set(COUNT), synthetic.Tiny(tokens=tokens)
        self.features, self.rows = data.features, data.triplets
        self.parts = list(torch.randn(3, COUNT, 2, generator=seeded()))
        self.covariance = np.corrcoef(torch.randn(6, 12, generator=seeded(1)).numpy())
        self.others, self.query, self.target = self.rows[14:], cache(self._query), cache(self._target)
        self.judge = clues.Judge(self.composer, torch.tensor(self.covariance).float(), self.features, self.others, TAU)

    def _query(self, reference, text):
        images, texts = self.features.images, self.features.texts
        return self.composer.query(images[torch.tensor([reference])], texts[torch.tensor([text])])[0].tolist()

    def _target(self, image):
        return self.composer.target(self.features.images[torch.tensor([image])]).view(-1, 4).tolist()

    def s(self, reference, text, image):
        return naive.s(self.query(reference, text), self.target(image))

    def lift(self, reference, text, target):
        odds = [math.exp(self.s(reference, text, y) / TAU) for y in (target, *self.others[:5, 2].tolist())]
        return odds[0] / naive.mean(odds[1:])

    def log_density(self, reference, text, target, alone=None):
        """Of three whitened parts, of which the part `alone` is independent of the other two."""
        cut = np.arange(6) // 2 == alone
        return stats.multivariate_normal.logpdf(
            [*reference, *text, *target], cov=self.covariance * (cut[:, None] == cut)
        )


@pytest.fixture(params=[None, 2], ids=["one token", "two"])
def model(request, monkeypatch):
    monkeypatch.setattr(doubt, "RIVALS", 5)  # of the 6 other rows
    monkeypatch.setattr(doubt, "STAND_INS", 3)
    return Model(request.param)


def test_evidence_and_doubt(model):
    found, stand_ins = doubt.evidence(model.composer, model.features, model.rows[:9], model.others, TAU), range(14, 17)
    for at, (r, t, y) in enumerate(model.rows[:9].tolist()):
        wrong = [
            naive.mean(model.lift(o, t, y) for o in stand_ins),
            naive.mean(model.lift(r, o, y) for o in stand_ins),
            1,
        ]
        assert found[at].exp().tolist() == close([model.lift(r, t, y), *wrong])
        assert doubt.doubt(found)[at] == close(math.log(naive.mean(wrong) / model.lift(r, t, y)))


def test_a_judges_clues(model):
    found = model.judge.clues(model.rows[:9], [part[:9] for part in model.parts])
    assert found.pop("network").equal(doubt.evidence(model.composer, model.features, model.rows[:9], model.others, TAU))
    for at, (r, t, y) in enumerate(model.rows[:9].tolist()):
        reference, text, target = (part[at].numpy() for part in model.parts)
        clean = model.log_density(reference, text, target)
        foretold = text @ model.covariance[2:4, 4:] - text @ model.covariance[2:4, :2]
        middle = np.mean(model.target(r), axis=0)
        expected = {
            "links": [0, *(model.log_density(reference, text, target, part) - clean for part in range(3))],
            "links backwards": model.log_density(target, text, reference) - clean,
            "change foretold": naive.cosine(foretold, target - reference),
            "similarity": model.s(r, t, y),
            "similarity backwards": model.s(y, t, r),
            "lift backwards": math.log(model.lift(y, t, r)),
            "query to reference": model.s(r, t, r),
            "backwards to target": model.s(y, t, y),
            "pictures alike to the network": max(middle @ token for token in model.target(y)),
        }
        assert {name: values[at].tolist() for name, values in found.items()} == {
            name: close(value) for name, value in expected.items()
        }


def test_the_surroundings_of_each_image_and_text():
    data, composer, copies = synthetic.tiny_set(COUNT), synthetic.Tiny(), torch.arange(2 * COUNT)
    composer.knows_alignment, copies[21], rows, phrases = True, 1, data.triplets[:15], range(15, 20)
    near = clues.Surroundings(composer, data.features, rows, copies, torch.tensor(phrases))

    def cosines(first, second):
        return [[naive.cosine(a, b) for b in second] for a in first]

    def deviations(values, used):
        usual = statistics.median(values[at] for at in used)
        spread = stats.median_abs_deviation([values[at] for at in used], scale="normal")
        return [(value - usual) / spread for value in values]

    images, texts = data.features.images[torch.arange(2 * COUNT)], data.features.texts[torch.arange(COUNT)]
    images, texts = (images - images[:15].mean(0)).tolist(), (texts - texts[:15].mean(0)).tolist()
    alike, similar, across = cosines(images, images), cosines(texts, texts), cosines(texts, images)
    pool = rows[:, ::2].flatten().tolist()
    nearest = [
        sorted((j for j in pool if copies[j] != copies[i]), key=lambda j: -row[j])[:12] for i, row in enumerate(alike)
    ]
    odd = deviations([-naive.mean(alike[i][j] for j in each) for i, each in enumerate(nearest)], range(20, 35))
    empty = [naive.mean(sorted(row[j] for j in phrases if j != i)[-4:]) for i, row in enumerate(similar)]
    empty = deviations(empty, range(15))
    assert near.look_alikes.tolist() == nearest and near.oddness.tolist() == close(odd)
    assert near.similar_texts(torch.tensor([0]))[0].tolist() == sorted(range(1, 15), key=lambda j: -similar[0][j])[:12]
    assert near.emptiness.tolist() == close(empty)

    near.oddness[[0, 20]], near.emptiness[0] = 99, 99  # which the clues cut off
    odd[0], odd[20], empty[0] = 6, 6, 4
    for at, (r, t, y) in enumerate(rows.tolist()):
        expected = {"pictures alike": alike[r][y], "odd reference": odd[r], "odd target": odd[y], "emptiness": empty[t]}
        expected |= {"text names reference": across[t][r], "text names target": across[t][y]}
        assert {name: values[at].item() for name, values in near.clues(rows).items()} == close(expected)


def test_a_better_text_is_the_networks_choice_among_the_linear_models_eight(model):
    triplets, rows, donors = model.rows.clone(), torch.arange(1, 12), torch.arange(6, COUNT)
    triplets[:, 1] = triplets[:, 1].flip(0).where(torch.arange(COUNT) % 2 == 0, triplets[:, 1])
    (references, texts, targets), expected = (part.numpy() for part in model.parts), []
    for row in rows.tolist():
        r, own, y = triplets[row].tolist()
        fit = {
            donor: model.log_density(references[row], texts[donor], targets[row]) + texts[donor] @ texts[donor] / 2
            for donor in donors.tolist()
        }
        short_list = triplets[sorted(fit, key=fit.get)[-8:], 1].tolist()
        lift, best = max((model.lift(r, text, y), text) for text in short_list)
        expected.append(best if lift > model.lift(r, own, y) else ABSENT)
    assert model.judge.better_texts(triplets, model.parts, rows, donors).tolist() == expected
    assert 0 < expected.count(ABSENT) < len(expected)


def test_a_better_target_is_the_best_image_that_is_no_copy_of_the_rows_own(model):
    pool, copies, expected = torch.arange(3, 2 * COUNT), torch.arange(2 * COUNT) % 7, []
    for r, t, y in model.rows.tolist():
        allowed = [image for image in pool.tolist() if image % 7 not in (r % 7, y % 7)]
        similarity, best = max((model.s(r, t, image), image) for image in allowed)
        expected.append(best if similarity > model.s(r, t, y) else ABSENT)
    assert model.judge.better_targets(model.rows, pool, copies).tolist() == expected
    assert 0 < expected.count(ABSENT) < len(expected)


def test_a_better_caption_is_the_text_that_fits_the_image_best(model):
    composer, features, pairs, pool = (
        model.judge.composer,
        model.judge.features,
        model.rows.clone(),
        torch.arange(3, COUNT),
    )
    pairs[:, 0] = 0  # as if there were no reference: the query depends on the text alone
    expected = []
    for _, own, image in pairs.tolist():
        similarity, best = max((model.s(0, text, image), text) for text in pool.tolist())
        expected.append(best if similarity > model.s(0, own, image) else ABSENT)
    features = replace(features, of_pairs=True)
    composer._fuse = lambda _, words, prompts, fuse=composer._fuse: fuse(features.images[pairs[:1, 0]], words, prompts)
    assert clues.better_captions(composer, features, pairs, pool).tolist() == expected
    assert 0 < expected.count(ABSENT) < len(expected)


def test_the_classifier_reaches_the_optimum_that_scipy_finds():
    random, count, mistake = np.random.default_rng(0), 100, np.arange(7).repeat(np.arange(8, 15))
    kind = np.concatenate([np.where(np.arange(count) < 20, 0, 7), mistake])  # a fifth of the table is reversed
    centres = np.array([[3, 0], [1, 3], [-2, 0], [-1, 0], [0, -2], [-2, -2], [0, -1], [0, 0]])
    raw = 5 + 3 * (centres[kind] + random.normal(size=(len(kind), 2)))
    raw[-1, 1], source = -200, random.integers(count, size=len(mistake))
    values = ((raw - raw[:count].mean(0)) / raw[:count].std(0, ddof=1)).clip(-8, 8)

    def model(fitted):
        weights, odds = fitted[:14].reshape(2, 7).copy(), np.exp(fitted[21:])
        weights[0, KINDS.index("empty phrase")] = 0
        odds[[KINDS.index("similar text"), KINDS.index("similar target")]] = 0.02
        ratio, shares = np.exp(values @ weights + fitted[14:21]), np.append(1, odds) / (1 + odds.sum())
        return ratio, shares, shares[0] + ratio @ shares[1:]  # the last is the table's density over a clean row's

    def surprise(fitted, trust):
        ratio, shares, table = model(fitted)
        copies = ratio * np.bincount(mistake, trust)
        everything = count * table + copies.sum(1)
        right_pile = np.append(count * table[:count], copies[np.arange(count, len(kind)), mistake]) / everything
        prior = 0.002 * count * np.log(shares).sum() - fitted[:14] @ fitted[:14]
        return -np.append(np.ones(count), trust) @ np.log(right_pile) - prior

    fitted, trust = np.append(np.zeros(21), np.full(7, -4.0)), np.ones(len(mistake))
    for _ in range(2):
        fitted = optimize.minimize(surprise, fitted, (trust,), tol=1e-3).x
        ratio, shares, table = model(fitted)
        trust = shares[0] / table[source]
    given = dict(zip(["other", "emptiness"], torch.tensor(raw).float().T, strict=True))
    found_ratio, found_shares = weigh(given, torch.tensor(mistake), torch.tensor(source), tuple(MISTAKES))
    assert found_shares.tolist() == pytest.approx(shares, rel=0.02)
    assert np.abs(found_ratio.numpy() - np.log(ratio)).max() < 0.05


def audit_with(shares, rows=500, separation=0.75):
    log_ratio, by_network, of_swaps = 2 * torch.randn(3, rows, 7, generator=seeded())
    dataset = SimpleNamespace(of_pairs=False, rows=torch.zeros(rows, 3, dtype=torch.long), usable=slice(None))
    evidence = by_network[:, :4], of_swaps[:, :4], log_ratio, torch.tensor(shares)
    return Audit(dataset, torch.zeros(rows), *evidence, separation, None, torch.tensor([False]), None, tuple(KINDS))


@pytest.mark.parametrize(
    ("shares", "say"),
    [
        ([0.8, 0.05, 0.04, 0.03, 0.02, 0.01, 0.035, 0.015], 0.45**2 / 2),  # swapped images are 22.5% of the mistakes
        ([0.7, 0.01, 0.02, 0.03, 0.01, 0.1, 0.11, 0.02], 0.5),  # and here over half
    ],
)
def test_the_blend_and_what_is_read_from_it(shares, say):
    result = audit_with(shares, rows=30)
    for at, ratios in enumerate(result.log_ratio.exp().tolist()):
        by_part, by_problem = dict.fromkeys(PARTS, 0), dict.fromkeys(PROBLEMS, 0)
        for (problem, part), share, ratio in zip(MISTAKES.values(), shares[1:], ratios, strict=True):
            by_part[part] += share * ratio
            by_problem[problem] += share * ratio
        clean, *swapped = result.of_swaps[at].exp().tolist()
        learned = [3 * by_part[part] / (1 - shares[0]) for part in PARTS]
        blend = [ours ** (1 - say) * (theirs / clean) ** say for ours, theirs in zip(learned, swapped, strict=True)]
        wrong, problem = (1 - shares[0]) * naive.mean(blend), max(by_problem, key=by_problem.get)
        assert result.evidence[at].exp().tolist() == close([1, *blend])
        assert result.doubt[at] == close(math.log(naive.mean(blend)))
        assert result.problems[at] == (problem if wrong / (wrong + shares[0]) >= 0.25 else "")
        assert (PROBLEMS[result.problem[at]], PARTS[result.suspect[at]]) in MISTAKES.values()
        assert PROBLEMS[result.problem[at]] == problem
    assert result.doubt[result.worst_first].tolist() == sorted(result.doubt.tolist(), reverse=True)


def test_the_rows_with_a_chance_of_a_quarter_are_flagged_unless_the_audit_is_blind():
    result = audit_with([0.93, *[0.01] * 7])
    worth_reading = [0.07 * ratio / (0.07 * ratio + 0.93) >= 0.25 for ratio in result.doubt.exp().tolist()]
    assert result.flagged.tolist() == worth_reading and 0 < result.stop_after == sum(worth_reading) < 500
    assert f"the worst {sum(worth_reading)} of 500" in result.advice and "%" not in result.advice
    assert replace(result, separation=0.74).stop_after == 0


def test_each_row_and_its_planted_copies_are_judged_and_repaired_by_the_other_folds_alone(prepared, monkeypatch):
    def any_weighing(given, mistake, source, kinds):
        return torch.randn(count + len(mistake), 7, generator=seeded()), torch.full((8,), 1 / 8)

    def any_covariance(parts, vouching):  # so few rows would show no link at all
        return torch.eye(sum(part.shape[1] for part in parts)) + 0.1 * len(fitted) + 0.1

    same_pair = [("1.png", "back", "0.png"), ("copy.png", "again", "1.png")]  # as that of row 0
    rows = [(*row, "train" if at % 4 else "val") for at, row in enumerate(chain(18) + same_pair)]
    experiment = prepared(rows, (*PARTS, "split"), epochs=2, batch_size=8, method="infonce")
    count = len(rows)
    monkeypatch.setattr(folds, "PLANTED", 6)
    trained, judges = spy(monkeypatch, Experiment, "trainer"), spy(monkeypatch, folds, "Judge")
    planted, whitened = spy(monkeypatch, folds, "_judge"), spy(monkeypatch, links, "whitened_parts")
    fitted, weighed = (
        spy(monkeypatch, links, "clean_covariance", any_covariance),
        spy(monkeypatch, folds, "weigh", any_weighing),
    )
    lent, offered = spy(monkeypatch, clues.Judge, "better_texts"), spy(monkeypatch, clues.Judge, "better_targets")
    result = folds.audit(experiment, folds=3)
    triplets, fold, parts = result.triplets, result.fold, whitened[0][-1]
    (*_, every, _, near, _), (found, _, sources, _, (log_ratio, _)) = planted[0], weighed[0]
    everything, source, mistake = every.triplets, every.source, every.mistake

    assert fold[:18].bincount().tolist() == [6, 6, 6] and fold[0] == fold[18] == fold[19]
    assert not fold.equal(folds.image_pairs(experiment.dataset) % 3), "the pairs must be dealt at random"
    assert everything[:count].equal(triplets) and source.tolist() == [*range(count), *sources.tolist()]
    assert (everything[count:] == triplets[sources]).any(1).all()
    assert not any(row in triplets.tolist() for row in everything[count:].tolist())
    in_training = [at for at in range(18) if at % 4]  # the last two rows have the images of a held-out one
    teaches = torch.isin(torch.arange(count), torch.tensor(in_training))
    donors = sorted(in_training, key=lambda at: near.emptiness[triplets[at, 1]])[:10]  # 1 + three quarters of 13
    for held, (*_, judge) in enumerate(judges):
        own, judged, (_, data, trainer) = fold == held, fold[source] == held, trained[1 + held]
        assert (
            data.triplets.equal(triplets[teaches & ~own]) and trainer.epoch == 2 and judge.composer is trainer.composer
        )
        assert fitted[held][1].any(1).nonzero().equal((teaches & ~own).nonzero())
        assert judge.covariance is fitted[held][-1]
        assert judge.tau == experiment.config.tau and sorted(judge.others.tolist()) == sorted(triplets.tolist())
        assert mistake[judged[count:]].bincount().max() == 1 + 6 * int(own.sum()) // count
        assert set(everything[judged, 0].tolist()) <= set(triplets[own, ::2].flatten().tolist())

        expected = judge.clues(everything[judged], [part[judged] for part in parts]) | near.clues(everything[judged])
        network, linear = expected.pop("network"), expected.pop("links")
        expected |= {f"network {at}": network[:, at] for at in (0, 1, 2)} | {"doubt": doubt.doubt(network + linear)}
        expected |= {f"links {at}": linear[:, at] for at in (1, 2, 3)}
        assert_close({name: values[judged] for name, values in found.items()}, expected)
        assert_close(
            [result.by_network[own], result.of_swaps[own]], [each[: own.sum()] for each in (network, network + linear)]
        )

        (*_, asked, lenders, texts), (_, repaired, pool, _, targets) = lent[held], offered[held]
        assert triplets[asked].equal(triplets[own]) and repaired.equal(triplets[own])
        assert lenders.tolist() == donors and set(pool.tolist()) == set(triplets[donors, ::2].flatten().tolist())
        assert result.repairs[own].equal(torch.stack([texts, targets], dim=1))

    plain = [KINDS.index(kind) for kind in ("reversed", "random text", "random reference", "random target")]
    scores = log_ratio[:, plain].exp().sum(1).tolist()
    of_copies = [score for score, kind in zip(scores[count:], mistake.tolist(), strict=True) if kind in plain]
    assert result.separation == close(roc_auc_score([0] * count + [1] * len(of_copies), scores[:count] + of_copies))
    assert len(judges) == 3 and result.log_ratio.equal(log_ratio[:count])


def test_a_gain_is_paired_by_seed_and_has_students_interval():
    scores = {
        ("ours", "before"): [40, 52, 61, 45],
        ("ours", "after"): [46, 55, 69, 49],
        ("rival", "before"): [41, 50, 63, 47],
        ("rival", "after"): [44, 49, 60, 48],
        ("untrained", "before"): [30, 31, 32, 33],
        ("untrained", "after"): [30, 31, 32, 33],
    }
    runs = [(*key, seed, score) for key, values in scores.items() for seed, score in enumerate(values)]
    found = Comparison(
        pd.DataFrame(runs, columns=["model", "table", "seed", "score"]).sample(frac=1, random_state=0), 9
    )

    def gap(first, second):
        low, high = stats.ttest_rel(scores[first], scores[second]).confidence_interval(0.95)
        return f"{(low + high) / 2:+.1f} ± {(high - low) / 2:.1f}".replace("-", "−")

    for model in ("ours", "rival"):
        means = [
            f"{statistics.mean(each):.1f} ± {statistics.stdev(each):.1f}"
            for each in (scores[model, "before"], scores[model, "after"])
        ]
        assert found.table.loc[model].tolist() == [*means, gap((model, "after"), (model, "before"))]
    assert found.advice.startswith("Use ours, trained on the cleaned table")
    assert f"lead over rival is {gap(('ours', 'after'), ('rival', 'after'))}" in found.advice


@pytest.mark.parametrize(
    ("scores", "advice"),
    [
        ([50, 50, 30, 31, 40, 41], "Use the untrained model"),
        (
            [10, 10, 30, 50, 40, 41],
            "Use infonce, trained on the cleaned table. Its lead over mine is +9.0 ± 0.0. Cleaning helped infonce "
            "(+20.0 ± 0.0). Cleaning helped mine (+1.0 ± 0.0).",
        ),
        (
            [10, 10, 30, 30, 45, 41],
            "Use mine, trained on the original table. Its lead over infonce is +15.0 ± 0.0. Cleaning hurt mine "
            "(−4.0 ± 0.0). Cleaning made no clear difference to infonce (+0.0 ± 0.0, which is within noise).",
        ),
        ([10, 10, 30, 30, 40.3, 40], "Use mine, trained on the cleaned table."),
        ([10, 10, 30, 30, 42, (44, 38, 39)], "Use mine, trained on the cleaned table."),
    ],
)
def test_the_cleaned_table_is_advised_unless_cleaning_clearly_hurt(scores, advice):
    cells = [(model, table) for model in ("untrained", "infonce", "mine") for table in ("before", "after")]
    by_seed = [np.add(score, range(3)) for score in scores]
    runs = [(*cell, seed, each[seed]) for cell, each in zip(cells, by_seed, strict=True) for seed in range(3)]
    assert Comparison(pd.DataFrame(runs, columns=["model", "table", "seed", "score"]), 9).advice.startswith(advice)


def test_no_form_of_a_held_out_row_trains_in_a_comparison(prepared, tmp_path, monkeypatch):
    def seen(experiment, composer):
        """In place of a score: what decided it."""
        names, texts = experiment.dataset.images.names, experiment.dataset.texts
        rows = {(names[r], texts[t], names[y]) for r, t, y in experiment.data.triplets.tolist()}
        return SimpleNamespace(score=(experiment.config.seed, experiment.config.method, rows))

    before, held_out = chain(12), [("20.png", "held", "21.png", "val"), ("0.png", "kept", "23.png", "val")]
    changed = [("21.png", "exchanged", "20.png"), ("20.png", "held", "30.png"), ("copy.png", "new text", "23.png")]
    after = [*before[2:], ("20.png", "another query", "31.png")]
    experiment = prepared([*((*row, "train") for row in before), *held_out], (*PARTS, "split"), batch_size=4, seed=7)
    pd.DataFrame(after + changed, columns=PARTS).to_csv(tmp_path / "cleaned.csv", index=False)
    monkeypatch.setattr(Experiment, "evaluate", seen)
    fits = spy(monkeypatch, Trainer, "fit", lambda trainer: trainer)
    runs = compare(experiment, tmp_path / "cleaned.csv", seeds=2).runs
    assert len(runs) == 12 and len(fits) == 8 and set(runs["seed"]) == {7, 8}
    for model, table, seed, score in runs.values:
        assert score == (seed, model.replace("untrained", "infonce"), set(before if table == "before" else after))
