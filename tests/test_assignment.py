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
SWAPPED_SHARES = "anchor_share * u, (1 - anchor_share) * u"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assignment")
    jupytext.write(jupytext.reads(SOURCE, "py:percent"), folder / "assignment.ipynb")
    (folder / "marking.py").write_bytes((FOLDER / "marking.py").read_bytes())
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


def marked(built, question, names):
    """With Otter's own runner on the autograder's test file, which spares starting a kernel for each answer."""
    tests = ExceptionTestFile.from_string(zipfile.Path(autograder(built), f"tests/{question}.py").read_text())
    tests.run(names)
    failures = [result for result in tests.test_case_results if not result.passed]
    assert all(re.search(r"\nNotYet: \S+( \S+){3}", result.message) for result in failures), "each gives a sentence"
    return tests.score, [result.message.partition("NotYet: ")[2] for result in failures if not result.test_case.hidden]


def answers(source):
    """The notebook's names, with made-up scores in place of the experiment's training."""
    names = functions(source) | {"run": lambda omega, seed: 30 + omega * (20 + 3 * seed)}
    exec(re.search(r"^recalls = .*?(?=^print)", source, re.DOTALL | re.MULTILINE)[0], names)
    return names


@pytest.mark.parametrize(
    ("question", "right", "wrong", "hint"),
    [
        ("gfq", ".clamp(0, 1 / math.sqrt(2))", ".clamp(min=0)", "clamp x from above"),
        ("gfq", ".clamp(0, 1 / math.sqrt(2))", ".clamp(max=0.5**0.5)", "clamp x from below"),
        ("gfq", "fidelities >= omega", "fidelities > omega", "compare with >="),
        ("gfq", "omega * fidelities.mean()", "fidelities.quantile(omega * 1.5)", "omega times the mean"),
        ("sinkhorn", "log_G = ", WITHOUT_LOGS, "work with logarithms"),
        ("sinkhorn", "(-cost / epsilon).masked", "(cost / epsilon).masked", "sign of the cost"),
        ("soft_labels", "(1 - anchor_share) * u, anchor_share * u", SWAPPED_SHARES, "swapped the two shares"),
        ("soft_labels", "(1 - anchor_share) * u, anchor_share * u", "u / 2, u / 2", "ignore anchor_share"),
        ("soft_labels", "hard.roll(len(Z), dims=1)", "torch.zeros_like(hard)", "is forbidden"),
        ("btu_loss", ".sum() / len(Z)", ".mean()", 'reduction="mean"'),
        ("btu_loss", "(Y.xlogy(Y) - Y * ", "(-Y * ", "cross-entropy"),
        ("btu_loss", "Y = soft_labels(Z.detach(), clean)\n", "Y = soft_labels(Z, clean)\n", "flows through Y"),
        ("experiment", "differences.std()", "differences.std(correction=0)", "population's deviation"),
        ("experiment", "gap = differences", "gap = -differences", "wrong sign"),
    ],
    ids=lambda text: text.splitlines()[0][:24],
)
def test_a_slip_is_named_by_a_public_test_and_keeps_part_of_the_marks(question, right, wrong, hint, built, monkeypatch):
    monkeypatch.syspath_prepend(built / "student")
    assert SOURCE.count(right) == 1
    score, public_hints = marked(built, question, answers(SOURCE.replace(right, wrong)))
    assert 0.4 * POINTS[question] <= score < POINTS[question]
    assert hint in public_hints[0]


@pytest.mark.parametrize("question", POINTS)
def test_no_answer_earns_nothing(question, built, monkeypatch):
    monkeypatch.syspath_prepend(built / "student")
    blank = re.sub(r"(?s)# BEGIN SOLUTION\n    .*?# END SOLUTION", "...", SOURCE)
    assert marked(built, question, functions(blank) | dict.fromkeys(["recalls", "gap", "margin"], ...))[0] == 0


def test_a_borrowed_function_earns_nothing(built, monkeypatch):
    monkeypatch.syspath_prepend(built / "student")
    score, public_hints = marked(
        built, "gfq", functions(SOURCE) | {"fidelity": gfq.fidelity, "partition": gfq.partition}
    )
    assert score == 0 and "calls conesep_lib" in public_hints[0]


def test_the_students_copy_has_no_solution_and_no_hidden_test(built):
    assert sorted(path.name for path in (built / "student").glob("*.*")) == ["assignment.ipynb", "marking.py"]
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
