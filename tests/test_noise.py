"""The noise against a plain loop that draws the same random numbers, since a seed must keep its noise for ever."""

import math

import pytest
import torch

from conesep_lib.noise import ALL_KINDS, KINDS, hard_noise, mixed_noise, noisy_count, pair_noise, record_of


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def distinct(count):
    return torch.arange(3 * count).view(count, 3)


def assert_passed_round(found, triplets, rows_by_column):
    """In each list of rows, every row must have got the part of the row before it, and the record must say so."""
    clean, noisy = triplets.tolist(), triplets.tolist()
    kinds, donors = ["clean"] * len(clean), list(range(len(clean)))
    for column, rows in rows_by_column.items():
        for at, row in enumerate(rows):
            noisy[row][column] = clean[rows[at - 1]][column]
            if noisy[row] != clean[row]:
                kinds[row], donors[row] = ["reference", "text", "target"][column], rows[at - 1]
    shuffled, record = found
    assert shuffled.tolist() == noisy and record.donor.tolist() == donors
    assert [KINDS[kind] for kind in record.kind.tolist()] == kinds
    assert record.is_clean.tolist() == [kind == "clean" for kind in kinds]


@pytest.mark.parametrize("values", [3, 999], ids=["with repeats", "without"])
def test_mixed_noise_equals_a_naive_loop(values):
    for seed in range(30):
        count, percent = 1 + seed**2 % 97, seed * 100 // 29
        triplets = torch.randint(values, (count, 3), generator=seeded(seed))
        chosen = torch.randperm(count, generator=seeded(seed)).tolist()[: count * percent // 100]
        first, second = math.ceil(len(chosen) / 3), len(chosen) - len(chosen) // 3
        parts = {0: chosen[:first], 1: chosen[first:second], 2: chosen[second:]}
        assert_passed_round(mixed_noise(triplets, percent / 100, seeded(seed)), triplets, parts)


def test_pair_noise_shuffles_the_texts_of_random_rows():
    rows = torch.randperm(200, generator=seeded()).tolist()[:80]
    assert_passed_round(pair_noise(distinct(200), 0.4, seeded()), distinct(200), {1: rows})


def test_hard_noise_shuffles_the_texts_of_the_most_alike_pairs_and_takes_the_first_of_a_tie():
    likeness = torch.randint(4, (200,), generator=seeded(1)).float()
    most_alike = sorted(range(200), key=lambda row: -likeness.tolist()[row])[:80]
    rows = [most_alike[at] for at in torch.randperm(80, generator=seeded())]
    assert_passed_round(hard_noise(distinct(200), 0.4, likeness, seeded()), distinct(200), {1: rows})


@pytest.mark.parametrize(
    ("sigma", "parts"), [(0, [0, 0, 0]), (0.29, [10, 10, 9]), (1, [34, 33, 33]), (0.04, [2, 0, 0])]
)
def test_every_chosen_item_moves_unless_it_is_alone(sigma, parts):
    _, record = mixed_noise(distinct(100), sigma, seeded())
    assert [record.of_kind(kind).sum() for kind in ("reference", "text", "target")] == parts


def test_the_count_is_rounded_down_unless_it_falls_short_by_less_than_a_millionth():
    assert [noisy_count(sigma, 3) for sigma in (0.5, 0.333333, 0.3333333)] == [1, 0, 1]


def test_a_record_made_by_comparing_names_each_kind():
    rows = {  # before and after
        "reference": ([1, 2, 3], [9, 2, 3]),
        "text": ([1, 2, 3], [1, 9, 3]),
        "target": ([1, 2, 3], [1, 2, 1]),
        "reversed": ([1, 2, 3], [3, 2, 1]),
        "several": ([1, 2, 3], [3, 9, 3]),
        "clean": ([1, 2, 1], [1, 2, 1]),
    }
    record = record_of(*torch.tensor(list(rows.values())).unbind(1))
    assert [ALL_KINDS[kind] for kind in record.kind] == list(rows) and record.donor.tolist() == list(range(6))


def test_the_kinds_keep_the_numbers_and_names_that_runs_store():
    assert " ".join(ALL_KINDS) == "clean reference text target reversed several wrong_word near_target vague_text"


@pytest.mark.parametrize("sigma", [-0.1, 1.1, math.nan])
def test_an_impossible_share_is_refused(sigma):
    with pytest.raises(ValueError, match="sigma"):
        mixed_noise(distinct(9), sigma, seeded())
