"""Checks for the exercises of lesson 00. Each works its answer out with plain loops."""

from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import normalize

from conesep_course.exercises.checking import Attempt, check, expect_close


@check
def check_purity(attempt: Attempt) -> None:
    losses = 5 * torch.rand(40)
    is_clean = losses + 3 * torch.randn(40) < 3  # loosely tied to the loss, so that mistakes give different answers
    by_loss = [clean for _, clean in sorted(zip(losses.tolist(), is_clean.tolist(), strict=True))]
    for keep in (13, 25, 40):
        slips = {
            "You kept the largest losses, but the smallest are wanted.": fmean(by_loss[-keep:]),
            "That is the share of wrong triplets. Purity is the share of clean ones.": 1 - fmean(by_loss[:keep]),
            "Divide by the number kept, and not by the number that are clean.": sum(by_loss[:keep]) / sum(by_loss),
            "Give a share, not a percentage.": 100 * fmean(by_loss[:keep]),
        }
        hint = "What share of the kept triplets is clean?"
        expect_close(attempt(losses, is_clean, keep), fmean(by_loss[:keep]), hint, slips=slips)


@check
def check_recall_at(attempt: Attempt) -> None:
    similarity = 2 * torch.rand(200, 8) - 1  # cosines of both signs, and enough queries to tell mistakes apart
    references = torch.randint(8, (200,))
    targets = (references + torch.randint(1, 8, (200,))) % 8
    similarity[torch.arange(0, 200, 2), references[::2]] += 1  # a query is often nearest to its own reference
    for k in (1, 3, 5):
        hits = []
        for row, reference, target in zip(similarity.tolist(), references.tolist(), targets.tolist(), strict=True):
            hits.append(sum(value > row[target] for image, value in enumerate(row) if image != reference) < k)
        with_reference, zeroed_reference = (
            100 * (ranked.topk(k).indices == targets[:, None]).any(1).double().mean()
            for ranked in (similarity, similarity.scatter(1, references[:, None], 0))
        )
        slips = {
            "Leave each query's own reference out of its ranking.": with_reference,
            "Cosines can be negative, so a reference with a similarity of 0 is still ranked.": zeroed_reference,
            "Answer in percent.": fmean(hits),
        }
        hint = "A query is a hit if fewer than k images, not counting its reference, rank above its target."
        expect_close(attempt(similarity, references, targets, k), 100 * fmean(hits), hint, slips=slips)


@check
def check_text_gain(attempt: Attempt) -> None:
    mixing = torch.randn(7, 5)

    def query(reference: Tensor, text: Tensor) -> Tensor:
        return normalize(torch.cat([reference, text], dim=-1).matmul(mixing).tanh(), dim=-1)

    for count in (6, 2):
        references = torch.randn(count, 4)
        texts = torch.randn(count, 3)
        targets = normalize(torch.randn(count, 5))
        expected = []
        for i in range(count):
            under_text = [float(query(references[i], text) @ targets[i]) for text in texts]
            expected.append(under_text[i] - fmean(under_text[:i] + under_text[i + 1 :]))
        slips = {"Leave text i out of the mean.": [gain * (count - 1) / count for gain in expected]}
        hint = "Compare your result with a double loop: for each i, keep reference i and target i, and vary the text."
        expect_close(attempt(query, references, texts, targets), expected, hint, slips=slips)
