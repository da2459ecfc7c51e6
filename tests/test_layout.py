"""The library's shape: what stands at the top, and which way imports run."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

from lesson_tools import ROOT

PACKAGE = ROOT / "conesep_lib"
PAPER = ["similarity", "noise", "gfq", "nbl", "sinkhorn", "btu", "loss"]
STEPS = [*PAPER, "errors", "_support", "datasets", "backbones", "composers", "config", "methods", "training"]
STEPS += ["evaluation", "experiment", "runs", "distributed", "comparing", "audit", "studies"]
FILES = {
    ".".join(f.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): f for f in PACKAGE.rglob("*.py")
}
del FILES["__init__"]


def imports(module):
    """Those inside functions too."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("conesep_lib"):
            for name in node.names:
                path = f"{node.module}.{name.name}".removeprefix("conesep_lib.")
                found.add(path if path in FILES else path.rpartition(".")[0])
    found.discard("")  # the package itself, for its version
    assert found <= FILES.keys(), module
    return found


def test_the_top_level_is_the_paper_and_a_few_more():
    assert len(list(PACKAGE.glob("*.py"))) <= 15
    assert {module.partition(".")[0] for module in FILES} == set(STEPS)


def test_nothing_imports_from_a_later_step_and_there_is_no_cycle():
    graph = {module: imports(module) for module in FILES}
    step = {module: STEPS.index(module.partition(".")[0]) for module in FILES}
    assert [(module, other) for module in graph for other in graph[module] if step[other] > step[module]] == []
    TopologicalSorter(graph).prepare()  # raises at a cycle


def test_the_map_in_the_docs_names_every_step():
    page = (ROOT / "docs" / "contributing.md").read_text(encoding="utf-8").split("\n## ")[1]
    assert [step for step in STEPS if f"`{step}.py`" not in page and f"`{step}/`" not in page] == []


def test_the_paper_needs_torch_alone():
    program = (
        f"import sys, torch; before = set(sys.modules); from conesep_lib import ConeSepLoss, {', '.join(PAPER)};"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "conesep_lib\n"
