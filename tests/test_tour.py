"""The tour is short, stands on its own, and proves that it is the library's method. nbval runs it."""

import ast
import re

import jupytext
import pytest
import torch
from lesson_tools import NOTEBOOKS, names_of
from nbconvert import SlidesExporter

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
        ("(-0.02 - c)", "(0.02 - c)"),
        ("torch.log(1 - p)", "torch.log(1 + p)"),
        ("(matching - level)", "(matching + level)"),
        ("target.mean(dim=0) + ", ""),
        ("fidelities.mean()", "fidelities.max()"),
        ("robust_loss(S, clean)", "robust_loss(S, clean | ~clean)"),
        ("S.detach() / TAU", "S / TAU"),  # a gradient through w
        ("forbidden=hard_labels(~clean)", "forbidden=hard_labels(clean)"),
        ("Fc @ Fneg.T], dim=1", "Fneg @ Fc.T], dim=1"),
        ("iterations=20", "iterations=2"),
        ("@torch.no_grad()  # labels", "# labels"),  # the same loss, but another gradient
    ],
)
def test_the_proof_fails_when_the_maths_is_wrong(right, wrong):
    assert CODE.count(right) == 1
    with pytest.raises(AssertionError, match="not close"):
        exec(PROOF, definitions(CODE.replace(right, wrong)))


@pytest.mark.slow
def test_the_slides_show_every_figure_and_no_folded_cell():
    page, _ = SlidesExporter().from_filename(str(NOTEBOOKS / "tour.ipynb"))
    text = re.sub(r"<[^>]*>", "", page)
    assert page.count('src="data:image/png') == CODE.count("show(") and "def conesep_loss" in text
    assert [source for source in FOLDED if source.splitlines()[0] in text] == []
    assert page.count("<section") > 30 and not re.search(r'href="[^"]*\.(ipynb|md)"', page)
