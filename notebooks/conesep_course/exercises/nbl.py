"""Checks for the exercises of lesson 02."""

import torch
from torch.nn.functional import softplus

from conesep_course.exercises.checking import Attempt, check, expect_close
from conesep_lib.nbl import inter_loss, robust_loss


@check
def check_batch_band(attempt: Attempt) -> None:
    for size in (2, 7):
        similarity = 0.4 * torch.rand(size, size) + 0.5 * torch.eye(size)
        matching = similarity.trace()
        expected = [(similarity.sum() - matching) / (size * (size - 1)), matching / size]
        slips = {"Leave the diagonal out of α₁.": [similarity.mean(), expected[1]], "α₁ comes first.": expected[::-1]}
        hint = "α₁ is the mean off the diagonal, and α₂ the mean on the diagonal."
        expect_close(attempt(similarity), expected, hint, slips=slips)


@check
def check_balanced_inter_loss(attempt: Attempt) -> None:
    for size, tau in ((3, 0.5), (8, 0.07)):
        negative_to_target = torch.rand(size, size) - 0.4
        logits = negative_to_target / tau
        own = softplus(logits.diagonal()).mean()
        others = (softplus(-logits).sum() - softplus(-logits).trace()) / (size * (size - 1))
        slips = {
            "That still gives every pair the same weight.": inter_loss(negative_to_target, tau),
            "Each of the two means should carry half of the weight.": own + others,
            "On the diagonal, the logit has a minus sign.": (softplus(-logits.diagonal()).mean() + others) / 2,
        }
        hint = "Compare each of your two means with the terms of L_inter in section 2."
        expect_close(attempt(negative_to_target, tau), (own + others) / 2, hint, slips=slips)


@check
def check_robust_gradient(attempt: Attempt) -> None:
    for size, tau in ((3, 0.5), (6, 0.2)):
        given = torch.rand(size, size)
        expected = torch.func.grad(robust_loss)(given, tau)
        slips = {
            "The loss is a mean over B rows.": size * expected,
            "The chain rule leaves a factor of 1/τ.": tau * expected,
            "Divide by τ for the logits, and by B for the mean over the rows.": size * tau * expected,
            "That is the gradient of InfoNCE.": ((given / tau).softmax(1) - torch.eye(size)) / (tau * size),
        }
        hint = "Compare your result with autograd's, entry by entry. Each S_ik changes every p_ij of its row."
        expect_close(attempt(given, tau), expected, hint, slips=slips)
