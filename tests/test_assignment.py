"""The assignment, built and marked by Otter as an instructor would do it."""

import re
import zipfile

import jupytext
import nbformat
import ot
import pytest
import torch
from lesson_tools import NOTEBOOKS
from otter import assign
from otter.api import grade_submission
from otter.test_files import ExceptionTestFile

from conesep_course import copy_notebooks
from conesep_lib import btu, gfq

pytestmark = pytest.mark.slow

FOLDER = NOTEBOOKS / "assignment"
SOURCE = (FOLDER / "assignment.py").read_text(encoding="utf-8")
POINTS = {"gfq": 20, "sinkhorn": 30, "soft_labels": 20, "btu_loss": 10, "experiment": 10}
WITHOUT_LOGS = """G, b = (-cost / epsilon).exp() * ~forbidden, torch.ones_like(v)
    for _ in range(iterations):
        a = u / (G @ b)
        b = v / (G.T @ a)
    return a[:, None] * G * b
    log_G = """
BORROWED = """from conesep_lib import gfq
    return gfq.fidelity(matching, boundary)
    squared = """


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assignment")
    jupytext.write(jupytext.reads(SOURCE, "py:percent"), folder / "assignment.ipynb")
    (folder / "own_work.py").write_bytes((FOLDER / "own_work.py").read_bytes())
    assign.main(folder / "assignment.ipynb", folder, no_run_tests=True)  # the first test marks the solution
    return folder


def autograder(built):
    (path,) = (built / "autograder").glob("*.zip")
    return path


def functions(source):
    """What the notebook defines, without its experiment."""
    names = {}
    for cell in jupytext.reads(source, "py:percent").cells:
        if cell.cell_type == "code" and not cell.source.startswith("recalls ="):
            exec(cell.source.replace("torch.set_num_threads(1)", ""), names)
    return names


def test_the_solution_gets_full_marks(built):
    results = grade_submission(str(built / "autograder" / "assignment.ipynb"), str(autograder(built)), quiet=True)
    assert {name: results.get_score(name) for name in results.test_files} == POINTS, results.summary()


@pytest.mark.parametrize(
    ("question", "right", "wrong"),
    [
        ("gfq", ".clamp(0, 1 / math.sqrt(2))", ".clamp(0, 1)"),  # not held at its peak
        ("gfq", "fidelities >= omega", "fidelities > omega"),
        ("gfq", "omega * fidelities.mean()", "fidelities.quantile(omega)"),  # a fixed share
        ("gfq", "squared = ", BORROWED),
        ("sinkhorn", "log_G = ", WITHOUT_LOGS),
        ("soft_labels", "hard.roll(len(Z), dims=1)", "torch.zeros_like(hard)"),  # no route is forbidden
        ("soft_labels", "(1 - anchor_share) * u, anchor_share * u", "u / 2, u / 2"),
        ("btu_loss", "Y = soft_labels(Z.detach(), clean)\n", "Y = soft_labels(Z, clean).clamp_min(1e-30)\n"),
        ("btu_loss", "(Y.xlogy(Y) - Y * ", "(-Y * "),  # a cross-entropy
    ],
    ids=lambda text: text.splitlines()[0][:30],
)
def test_a_plausible_wrong_answer_loses_its_question(question, right, wrong, built, monkeypatch):
    """With Otter's own runner on the autograder's test file, which spares starting a kernel for each answer."""
    monkeypatch.syspath_prepend(built / "student")
    assert SOURCE.count(right) == 1
    scores = []
    for source in (SOURCE, SOURCE.replace(right, wrong)):
        tests = ExceptionTestFile.from_string(zipfile.Path(autograder(built), f"tests/{question}.py").read_text())
        tests.run(functions(source))
        scores.append(tests.score)
    assert scores == [POINTS[question], 0]
    assert "AssertionError" in tests.summary(), "the wrong answer must run, and be found wrong"


def test_the_students_copy_has_no_solution_and_no_hidden_test(built):
    assert sorted(path.name for path in (built / "student").glob("*.*")) == ["assignment.ipynb", "own_work.py"]
    notebook = nbformat.read(built / "student" / "assignment.ipynb", 4)
    everything = "\n".join([*(cell.source for cell in notebook.cells), *notebook.metadata.otter.tests.values()])
    solutions = re.findall(r"    # BEGIN SOLUTION\n(.*?)    # END SOLUTION", SOURCE, re.DOTALL)
    secrets = [line.strip() for line in "".join(solutions).splitlines()] + re.findall(r"= (.*)  # SOLUTION", SOURCE)
    hidden = re.findall(r"# HIDDEN\ndef (\w+)", SOURCE)
    assert len(solutions) == 5 and len(hidden) >= len(POINTS)
    assert [secret for secret in [*secrets, *hidden, "Marking guide"] if secret in everything] == []
    assert notebook.metadata.otter.tests.keys() == POINTS.keys() and "def sinkhorn(" in everything


def test_the_solution_agrees_with_pot_and_with_the_library():
    ours = functions(SOURCE)
    torch.manual_seed(0)
    cost, u, v = torch.rand(5, 7), torch.randn(5).softmax(0), torch.randn(7).softmax(0)
    plan = ours["sinkhorn"](cost, torch.zeros(5, 7, dtype=torch.bool), u, v, 0.2, 100)
    torch.testing.assert_close(plan, ot.sinkhorn(u.double(), v.double(), cost.double(), 0.2, stopThr=1e-6).float())

    Fc, Ft, Fneg = torch.nn.functional.normalize(torch.randn(3, 8, 16), dim=2)
    Z = btu.joint_similarity(Fc @ Ft.T, Fc @ Fneg.T)
    clean = gfq.partition(gfq.fidelity(Z.diagonal(), -0.4), 0.5)
    assert ours["partition"](ours["fidelity"](Z.diagonal(), -0.4), 0.5).equal(clean)
    labels = btu.soft_labels(btu.transport(Z, btu.forbidden_routes(clean), 0.05).plan, clean, 0.7)
    torch.testing.assert_close(ours["btu_loss"](Fc, Ft, Fneg, clean), btu.unlearning_loss(Z, labels, 0.07))


def test_the_course_is_handed_out_with_the_tour_and_without_the_assignment(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["conesep-notebooks", str(tmp_path)])
    copy_notebooks.main()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert tmp_path / "tour.ipynb" in files
    assert [path for path in files if "BEGIN SOLUTION" in path.read_text(encoding="utf-8")] == []
