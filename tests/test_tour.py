"""The tour is short, stands on its own, and proves that it is the library's method. nbval runs it."""

import ast
import re

import jupytext
import pytest
import torch
from lesson_tools import NOTEBOOKS, names_of

from conesep_lib import Config

CELLS = jupytext.read(NOTEBOOKS / "tour.py").cells
FOLDED = [cell.source for cell in CELLS if cell.metadata.get("jupyter", {}).get("source_hidden")]
VISIBLE = [cell.source for cell in CELLS if cell.cell_type == "code" and cell.source not in FOLDED]
CODE = "\n".join(VISIBLE)
(PROOF,) = [source for source in FOLDED if source.startswith("# Proof")]


def definitions(code):
    """The tour's functions, classes and constants, over a little random data in place of wardrobe's features."""

    def is_wanted(node):
        is_constant = isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).isupper()
        is_torch = isinstance(node, ast.Import | ast.ImportFrom) and "conesep_lib" not in ast.unparse(node)
        return is_constant or is_torch or isinstance(node, ast.FunctionDef | ast.ClassDef)

    torch.manual_seed(0)
    names = {"images": torch.randn(64, 960) + torch.randn(960), "texts": torch.randn(64, 384)}
    names |= {"triplets": torch.randint(64, [32, 3]), "device": torch.device("cpu")}
    exec(compile(ast.Module(list(filter(is_wanted, ast.parse(code).body)), []), "tour", "exec"), names)
    return names


def test_at_most_200_lines_are_visible_blank_ones_included():
    assert 100 < len(CODE.splitlines()) <= 200
    assert max(map(len, CODE.splitlines())) <= 120


def test_it_takes_only_data_features_and_plots_from_the_library():
    imported = set()
    for node in ast.walk(ast.parse(CODE)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {prefix + alias.name for alias in node.names}
    others = {name for name in imported if not name.startswith(("torch", "conesep_course.plots."))}
    assert others == {"conesep_lib.Config", "conesep_lib.prepare"}
    assert CODE.count("prepare(") == 1 and set(re.findall(r"\bwardrobe\.(\w+)", CODE)) == {"dataset", "features"}


def test_no_visible_cell_needs_a_folded_one():
    assert names_of(CODE)[0] & names_of("\n".join(FOLDED))[1] == set()


def test_its_settings_are_the_librarys_defaults():
    names, defaults = definitions(CODE), Config().model_dump()
    ours = {name.lower(): value for name, value in names.items() if name.isupper()}
    ours["boundary_samples"] = ours.pop("k")
    del ours["sigma"], ours["examples"]
    assert ours == {name: defaults[name] for name in ours}


def test_the_proof_passes():
    exec(PROOF, definitions(CODE))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("1 - 2 * torch.eye", "2 * torch.eye"),  # the warm-up alone
        ("c.abs() - 0.02", "c - 0.02"),
        ("torch.log(1 - p)", "torch.log(1 + p)"),
        ("(matching - level)", "(matching + level)"),
        ("target.mean(dim=0) + ", ""),
        ("fidelities.mean()", "fidelities.max()"),
        ("robust_loss(S, clean)", "robust_loss(S, clean | ~clean)"),
        ("S.detach() / TAU", "S / TAU"),  # a gradient through w
        ("1 - Z, hard_labels(~clean)", "1 - Z, hard_labels(clean)"),
        ("Fc @ Fneg.T], dim=1", "Fneg @ Fc.T], dim=1"),
        ("iterations=20", "iterations=2"),
        ("@torch.no_grad()  # labels", "# labels"),  # the same loss, but another gradient
    ],
)
def test_the_proof_fails_when_the_maths_is_wrong(right, wrong):
    assert CODE.count(right) == 1
    with pytest.raises(AssertionError, match="not close"):
        exec(PROOF, definitions(CODE.replace(right, wrong)))


def test_the_made_up_batch_is_what_the_text_says_whatever_the_constants():
    names = definitions(CODE)
    names |= {name: 0 for name in names if name.isupper()}
    for source in VISIBLE:
        if source.startswith("toy_"):
            exec(source.partition("style.show")[0], names)
    assert names["toy_clean"].tolist() == [True, True, False, False] and names["toy_Y"][2, 3] > 0.2


def test_gfq_and_the_cone_come_first():
    opening = "\n".join(cell.source for cell in CELLS).partition("$$")[0]
    assert "GFQ" in re.search(r"^## .*", opening, re.MULTILINE)[0] and "cone_figure" in opening
    assert len(opening.split()) < 400  # about two screens, with the figure
