"""What the assignment's tests share. Keep this file beside the notebook."""

import sys

import torch

NOT_ALLOWED = {"conesep_lib", "ot"}  # the course's library, and POT


class NotYet(Exception):
    """An answer is wrong, and the message says how."""


def require(condition, hint):
    if not condition:
        raise NotYet(hint)


def call(function, *arguments):
    """Return the tensor that a student's function gives, unless it fails or borrows from a package that has it."""
    packages, earlier = set(), sys.getprofile()
    sys.setprofile(lambda frame, event, argument: packages.add(frame.f_globals.get("__name__", "").partition(".")[0]))
    try:
        result = function(*arguments)
    except Exception as error:
        raise NotYet(f"Your code stopped with this {type(error).__name__}: {error}") from error
    finally:
        sys.setprofile(earlier)
    borrowed = ", ".join(sorted(packages & NOT_ALLOWED))
    require(not borrowed, f"Your answer calls {borrowed}. Write it yourself, with PyTorch alone.")
    require(torch.is_tensor(result), f"Your function must return a tensor, but it returns {result!r}.")
    return result


def compare(answer, expected, hint, slips=None, tolerance=1e-3):
    """Fail unless `answer` is close to `expected`. `slips` maps a better hint to the wrong answer that calls for it."""
    answer, expected = torch.as_tensor(answer).detach(), torch.as_tensor(expected).detach()
    shapes = f"We expected the shape {list(expected.shape)}, but yours is {list(answer.shape)}."
    require(answer.shape == expected.shape, shapes)

    def is_close(other):
        return torch.allclose(answer.double(), torch.as_tensor(other).double(), rtol=0, atol=tolerance)

    if not is_close(expected):
        hint = next((better for better, wrong in (slips or {}).items() if is_close(wrong)), hint)
        if expected.numel() <= 8:  # few enough to read
            wanted, given = (each.double().round(decimals=4).tolist() for each in (expected, answer))
            hint += f" We expected {wanted}, but got {given}."
        raise NotYet(hint)
