"""Lesson 08: its exercises."""

import pytest
import torch
from lesson_tools import hint, solutions

from conesep_course.exercises import studies as checks


@pytest.mark.parametrize("name", ["shares_kept", "chance_strength", "without_links"])
def test_the_solution_passes(name, capsys):
    getattr(checks, f"check_{name}")(solutions("08_which_part_is_wrong")[name])
    assert capsys.readouterr().out == "Correct.\n"


@pytest.mark.parametrize(
    ("name", "mistake", "words"),
    [
        ("shares_kept", lambda shares: shares[0].repeat(3), "third part"),
        ("chance_strength", lambda n, p, q: (p / n) ** 0.5, "largest singular value"),
        ("chance_strength", lambda n, p, q: (2 * (p + q) / n) ** 0.5, "largest singular value"),
        ("chance_strength", lambda n, p, q: 2 * (p * q) ** 0.25 / n**0.5, "largest singular value"),
        ("chance_strength", lambda n, p, q: 2 * (q / n) ** 0.5, "largest singular value"),
        ("chance_strength", lambda n, p, q: (p**0.5 + q**0.5) / n**0.5, "the formula for c itself"),
        ("without_links", lambda joined, covariance, wrong: torch.zeros(len(joined)), "two terms"),
    ],
)
def test_a_mistake_gets_its_hint(name, mistake, words):
    assert words in hint(getattr(checks, f"check_{name}"), mistake)


@pytest.mark.parametrize("seed", range(3))
def test_a_simulation_of_only_three_trials_passes(seed, capsys):
    generator = torch.Generator().manual_seed(seed)

    def simulated(n, p, q):
        x, y = torch.randn(3, p, n, generator=generator), torch.randn(3, n, q, generator=generator)
        return torch.linalg.matrix_norm(x @ y / n, 2).mean()

    checks.check_chance_strength(simulated)
    assert capsys.readouterr().out == "Correct.\n"
