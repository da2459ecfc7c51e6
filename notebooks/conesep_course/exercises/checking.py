"""What every exercise's check shares. A check prints one line, and never a traceback, which could show the answer."""

import traceback
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

Attempt = Callable[..., Any]


class WrongAnswer(Exception):
    """Its message is the hint."""


class NotFinite(WrongAnswer):
    """A compared value is a NaN or an infinity. It may be one that the check derived, from a finite answer."""


def check(examine: Callable[[Attempt], None]) -> Callable[[Attempt], None]:
    """Make a check that passes over an exercise not yet attempted, and leaves the lesson's random numbers alone."""

    @wraps(examine)
    def run(attempt: Attempt) -> None:
        answers: list[Any] = []

        def guarded(*given: Any) -> Any:
            try:  # on copies, so that an answer which works in place cannot spoil what it is compared with
                answers.append(attempt(*(each.clone() if isinstance(each, Tensor) else each for each in given)))
            except NotImplementedError:
                raise
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)[1:]
                where = f" at `{frames[0].line}`" if frames and frames[0].line else ""
                raise WrongAnswer(f"Your function raised {type(error).__name__}{where}: {error}") from None
            return answers[-1]

        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                examine(guarded)
        except NotImplementedError:
            print("Not attempted yet.")
        except NotFinite as hint:
            print(f"Not yet. {'Your answer holds a NaN or an infinity.' if _holds_nan(answers) else hint}")
        except WrongAnswer as hint:
            print(f"Not yet. {hint}")
        else:
            print("Correct.")

    return run


def _holds_nan(answer: Any) -> bool:
    """Or an infinity."""
    if isinstance(answer, list | tuple):
        return any(map(_holds_nan, answer))
    return isinstance(answer, Tensor | np.ndarray | np.floating | float) and not as_numbers(answer).isfinite().all()


def as_numbers(answer: Any) -> Tensor:
    """From a number, an array, a tensor, or a list or tuple of them."""
    if answer is None:
        raise WrongAnswer("Your function returned None. Is a return missing?")
    try:
        if isinstance(answer, list | tuple):
            return torch.stack([as_numbers(each) for each in answer])
        return torch.as_tensor(answer).detach().double()
    except (TypeError, ValueError, RuntimeError):
        raise WrongAnswer(f"Return numbers of one shape; this {type(answer).__name__} holds something else.") from None


def expect_close(
    answer: Any, expected: Any, hint: str, tolerance: float = 1e-4, slips: Mapping[str, Any] | None = None
) -> None:
    """`slips` maps a hint to the answer that a known mistake gives. `hint`, for any other, blames no one mistake."""
    got, wanted = as_numbers(answer), as_numbers(expected)
    if got.numel() == wanted.numel() == 1:
        got = got.reshape(wanted.shape)

    def matches(other: Tensor) -> bool:
        return got.shape == other.shape and torch.allclose(got, other, rtol=tolerance, atol=tolerance)

    if matches(wanted):
        return
    if got.shape != wanted.shape:
        raise WrongAnswer(f"The answer should have the shape {list(wanted.shape)}, and yours has {list(got.shape)}.")
    if not got.isfinite().all():
        raise NotFinite(hint)
    known = {**(slips or {}), "Only the sign is wrong.": -wanted}
    raise WrongAnswer(next((slip for slip, value in known.items() if matches(as_numbers(value))), hint))
