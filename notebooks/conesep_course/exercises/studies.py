"""Checks for lessons 05 and 08."""

import math

import torch

from conesep_course.exercises.checking import Attempt, WrongAnswer, as_numbers, check, expect_close
from conesep_lib.methods import links


@check
def check_standard_errors(attempt: Attempt) -> None:
    for seeds in (4, 7):  # with four alone, n / 2 would pass for √n
        ours, root = 50 + 10 * torch.randn(seeds), seeds**0.5
        theirs = ours + torch.randn(seeds)
        paired, unpaired = (ours - theirs).std() / root, (ours.var() + theirs.var()).sqrt() / root
        slips = {
            "Return the paired standard error first.": [unpaired, paired],
            "A standard error is a standard deviation divided by √n.": [root * paired, root * unpaired],
            "Add the two variances, and not the two deviations.": [paired, (ours.std() + theirs.std()) / root],
        }
        hint = "Each is a standard deviation, with n − 1 in its denominator, divided by √n."
        expect_close(attempt(ours, theirs), [paired, unpaired], hint, slips=slips)


@check
def check_optimism(attempt: Attempt) -> None:
    largest = {1: 0.0, 3: 0.8463, 20: 1.8675}  # the mean of the largest of so many standard normal draws
    for count, deviation in ((1, 2.0), (3, 2.0), (20, 3.0)):
        hint = "Take the largest of `count` draws, and average that over many trials."
        slips = {"Scale the draws by `deviation`.": largest[count]}
        expect_close(attempt(count, deviation), deviation * largest[count], hint, 0.03, slips)


@check
def check_seeds_needed(attempt: Attempt) -> None:
    for deviation, margin, needed, normal in ((1.0, 1.0, 7, 4), (0.5, 2.0, 3, 1), (2.0, 0.5, 64, 62)):
        slips = {"That is the normal quantile, 1.96. With few seeds Student's is larger.": normal}
        hint = "Count up from n = 2, and take the quantile of section 1 afresh for each n."
        expect_close(attempt(deviation, margin), needed, hint, slips=slips)


@check
def check_without_links(attempt: Attempt) -> None:
    parts = [torch.randn(50, axes) for axes in (2, 3, 2)]
    mixing = torch.randn(7, 7)
    covariance = mixing @ mixing.T / 7 + torch.eye(7)
    expected = links.log_likelihoods(parts, covariance)
    for column, wrong in enumerate(torch.arange(7).split([2, 3, 2]), start=1):
        hint = "Compare each of your two evidences with the formula for log E, which has two terms."
        answer = attempt(torch.cat(parts, dim=1), covariance.clone(), torch.isin(torch.arange(7), wrong))
        expect_close(answer, expected[:, column] - expected[:, 0], hint, 1e-3)


@check
def check_shares_kept(attempt: Attempt) -> None:
    for shares, kept in (([0.7, 0.1, 0.15, 0.05], [0.75, 0.85, 0.8]), ([0.2, 0.5, 0.0, 0.3], [0.5, 0.2, 0.7])):
        slips = {"A triplet that is wrong only in its third part still holds the pair.": [shares[0]] * 3}
        slips |= {"That is the share lost, and not the share kept.": [1 - each for each in kept]}
        hint = "For each pair, add up the kinds of triplet in which its two parts belong together."
        expect_close(attempt(torch.tensor(shares)), kept, hint, slips=slips)


@check
def check_chance_strength(attempt: Attempt) -> None:
    for count, first, second in ((400, 30, 20), (1600, 4, 200), (900, 150, 5)):  # many formulas agree where p = q
        trials = [torch.randn(count, first).T @ torch.randn(count, second) for _ in range(20)]
        expected = torch.linalg.matrix_norm(torch.stack(trials) / count, 2).mean()
        hint = "Draw two unrelated parts, and take the largest singular value of their cross-covariance."
        slips = {"Divide the product by the number of triplets.": expected * count}
        answer = as_numbers(attempt(count, first, second))
        expect_close(answer, expected, hint, 0.03, slips)
    if math.isclose(answer.item(), (first**0.5 + second**0.5) / count**0.5, rel_tol=1e-6):
        raise WrongAnswer("That is the formula for c itself. Draw random parts, to see how close the formula comes.")
