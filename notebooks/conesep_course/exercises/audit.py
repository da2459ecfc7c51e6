"""Checks for the exercises of lesson 06."""

import torch

from conesep_course.exercises.checking import Attempt, WrongAnswer, as_numbers, check, expect_close


@check
def check_precision_at(attempt: Attempt) -> None:
    doubt = torch.tensor([-2.0, 3.0, 0.5, -1.0, 4.0, 1.0, -3.0])
    wrong = torch.tensor([False, True, True, True, True, False, False])
    for count, expected, of_lowest in ((1, 1, 0), (3, 2 / 3, 1 / 3), (5, 4 / 5, 3 / 5)):
        slips = {"You read the lowest doubts, where the highest are wanted.": of_lowest}
        slips |= {
            "Divide by the number of rows read.": expected * count,
            "Give a share, not a percentage.": 100 * expected,
        }
        expect_close(
            attempt(doubt, wrong, count), expected, "Of the rows that you read, what share is wrong?", slips=slips
        )


@check
def check_assign_folds(attempt: Attempt) -> None:
    pairs = torch.combinations(torch.arange(12))  # 66 different pairs
    rows = torch.cat([pairs, pairs, pairs.flip(1)])
    order = torch.randperm(len(rows))
    answer = as_numbers(attempt(rows[order], 4))
    if answer.shape != (len(rows),):
        raise WrongAnswer("Return one fold number for each row.")
    first, repeated, turned = answer[order.argsort()].split(len(pairs))
    if not first.equal(repeated):
        raise WrongAnswer("A row and its repeat are in different folds.")
    if not first.equal(turned):
        raise WrongAnswer("The rows (a, b) and (b, a) are in different folds. Sort each pair first.")
    if sorted(int((first == fold).sum()) for fold in range(4)) != [16, 16, 17, 17]:
        raise WrongAnswer("Number the folds from 0, and deal the pairs out so that the folds differ by at most one.")


@check
def check_noise_shares(attempt: Attempt) -> None:
    shares = torch.tensor([0.7, 0.05, 0.15, 0.1])
    kinds = torch.multinomial(shares, 20_000, replacement=True)
    # Each row is a point drawn around its kind's centre, so its evidence under every kind is known exactly.
    centres = 1.5 * torch.eye(4)
    points = centres[kinds] + torch.randn(len(kinds), 4)
    log_evidence = -(points[:, None] - centres).square().sum(2) / 2
    slips = {"That is one step from equal shares. Use the new shares, and repeat.": log_evidence.softmax(1).mean(0)}
    expect_close(attempt(log_evidence), shares, "One more step from your shares would change them.", 0.015, slips)
