"""Would the tests notice wrong maths? Make one small change at a time, and expect a test to fail on each.

    python -m benchmarks.mutants [MODULE ...]      such as gfq, or audit.folds; all of them if none is named

The changes are mutmut's and those of mutants_by_hand.toml. `mutmut run` would pass over constants and decorated
functions, the Sinkhorn solver among them, so its operators are applied here. Pytest collects the tests once, and each
change is then made in the memory of a forked process: no file is ever changed. docs/contributing.md says more.
"""

import gc
import os
import signal
import sys
import tempfile
import time
import tomllib
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import libcst
import pytest
from _pytest.runner import runtestprotocol
from libcst.metadata import ByteSpanPositionProvider, MetadataWrapper
from mutmut.mutation.mutators import mutation_operators

ROOT = Path(__file__).parents[1]
BY_HAND, HARMLESS = (
    tomllib.loads((ROOT / "benchmarks" / f"mutants_{name}.toml").read_text("utf-8")) for name in ("by_hand", "harmless")
)
TESTS = {  # the modules that mutmut changes, and the files of tests/ that must notice
    "similarity": ["test_maths", "test_loss", "test_pair_maths"],
    "noise": ["test_noise"],
    "gfq": ["test_maths", "test_loss"],
    "nbl": ["test_maths", "test_loss"],
    "sinkhorn": ["test_sinkhorn", "test_maths"],
    "btu": ["test_maths", "test_sinkhorn", "test_loss"],
    "loss": ["test_loss", "test_pair_maths"],
    "training": ["test_training_loop"],
}
TESTS_BY_HAND = {"methods.conesep": ["test_loss"]}
TESTS_BY_HAND |= {name: ["test_audit_arithmetic"] for name in BY_HAND if name.startswith("audit.")}
ENDLESS = 20  # seconds of CPU, after which a mutant counts as caught


@dataclass(frozen=True)
class Mutant:
    code: CodeType
    line: str  # the first that differs; mutants_harmless.toml names a mutant by it
    by_hand: bool


def mutants_of(module: str, source: bytes) -> Iterator[Mutant]:
    def changed(start: int, length: int, new: str, by_hand: bool) -> Mutant:
        mutated = source[:start].decode() + new + source[start + length :].decode()
        lines = zip(source.decode().splitlines(), mutated.splitlines(), strict=False)
        line = next(now for was, now in lines if now != was).partition("  #")[0].strip()
        return Mutant(compile(mutated, module, "exec"), line, by_hand)  # so broken syntax never counts as caught

    for right, wrong in BY_HAND.get(module, []):
        if source.count(right.encode()) != 1:
            pytest.exit(f"mutants_by_hand.toml: {right!r} must stand exactly once in {module}.", returncode=1)
        yield changed(source.index(right.encode()), len(right.encode()), wrong, by_hand=True)
    if module in TESTS:
        tree = MetadataWrapper(libcst.parse_module(source))
        spans = tree.resolve(ByteSpanPositionProvider)
        for node, new in _mutations(tree.module):
            yield changed(spans[node].start, spans[node].length, tree.module.code_for_node(new), by_hand=False)


def _mutations(node: libcst.CSTNode, in_message: bool = False) -> Iterator[tuple[libcst.CSTNode, libcst.CSTNode]]:
    """Type annotations, `__all__` and the wording of errors are no part of a result, so they are left alone."""
    is_all = isinstance(node, libcst.Assign) and getattr(node.targets[0].target, "value", "") == "__all__"
    if is_all or isinstance(node, libcst.Annotation) or (in_message and isinstance(node, libcst.SimpleString)):
        return
    for kind, _, operator in mutation_operators:
        if isinstance(node, kind):
            yield from ((node, new) for new in operator(node))
    for child in node.children:
        yield from _mutations(child, in_message or isinstance(node, libcst.Raise))


@cache
def project_namespaces() -> list[dict[str, Any]]:
    """The globals of the library's and the tests' modules."""
    every = [getattr(module, "__dict__", {}) for module in sys.modules.copy().values()]
    folders = str(ROOT / "conesep_lib"), str(ROOT / "tests")
    return [names for names in every if str(names.get("__file__")).startswith(folders)]


def install(code: CodeType, module: ModuleType, importers: list[dict[str, Any]]) -> None:
    """Run `code` as the module, and give its new objects to the modules that imported the old ones."""
    old = dict(vars(module))
    exec(code, vars(module))
    for names in importers:
        names |= {name: vars(module)[name] for name in old.keys() & names.keys() if names[name] is old[name]}


def first_failure(tests: list[pytest.Item]) -> int | None:
    for at, (test, following) in enumerate(zip(tests, [*tests[1:], None], strict=True)):
        if any(report.failed for report in runtestprotocol(test, log=False, nextitem=following)):
            return at
    return None


def survives(code: CodeType, module: ModuleType, tests: list[pytest.Item]) -> bool:
    """The test that catches a mutant moves to the front of `tests`, since it will probably catch the next one too."""
    importers = project_namespaces()
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.setitimer(signal.ITIMER_PROF, ENDLESS)
            pytest.Function.repr_failure = lambda *_: ""  # type: ignore[method-assign]  # a traceback is slow to write
            install(code, module, importers)
            status = 0 if (failed := first_failure(tests)) is None else 1 + min(failed, 254)
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status > 0:
        tests.insert(0, tests.pop(status - 1))
    return status == 0


@dataclass
class Plugin:
    chosen: dict[str, list[str]]

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        # This first pass also makes torch import what it imports late, so that no forked process has to.
        if session.testsfailed or first_failure(session.items) is not None:
            pytest.exit("The tests fail on the code as it is. Run pytest to see why.", returncode=1)
        gc.freeze()
        warnings.simplefilter("ignore")  # mutants set off plenty
        print(f"\n{'module':16} mutmut's  harmless   by hand    missed")
        for name, files in self.chosen.items():
            tests = [test for file in files for test in session.items if test.path.stem == file]
            session.testsfailed += self.missed(name, tests)
        return True

    def missed(self, name: str, tests: list[pytest.Item]) -> int:
        module = import_module(f"conesep_lib.{name}")
        source = Path(str(module.__file__)).read_bytes()
        mutants = list(mutants_of(name, source))
        alive = Counter(mutant.line for mutant in mutants if survives(mutant.code, module, tests))
        if not survives(compile(source, name, "exec"), module, tests):
            pytest.exit(f"The tests fail once {name} is run again unchanged, so they would catch anything.", 1)
        harmless = Counter(line for lines in HARMLESS.get(name, {}).values() for line in lines)
        missed, by_hand = alive - harmless, sum(mutant.by_hand for mutant in mutants)
        counts = len(mutants) - by_hand, (alive & harmless).total(), by_hand, missed.total()
        print(f"{name:15}", *(f"{count:9}" for count in counts))
        print(*(f"    MISSED: {line}\n" for line in missed.elements()), sep="", end="")
        print(*(f"    listed as harmless, but did not survive: {line}\n" for line in harmless - alive), sep="", end="")
        return missed.total()


def main(names: list[str]) -> int:
    known = TESTS | TESTS_BY_HAND
    if unknown := [name for name in [*names, *BY_HAND] if name not in known]:
        sys.exit(f"There are no tests for {unknown[0]}. The modules are {', '.join(known)}.")
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}  # torch's threads would not survive a fork
    chosen = {name: known[name] for name in names or known}
    files = {str(ROOT / "tests" / f"{file}.py") for files in chosen.values() for file in files}
    with tempfile.TemporaryDirectory() as folder:
        options = ["-q", "-pno:cacheprovider", f"--basetemp={folder}", "-otmp_path_retention_policy=failed"]
        status = pytest.main([*options, *sorted(files)], plugins=[Plugin(chosen)])
    print(f"{time.process_time() + sum(os.times()[2:4]):.0f} s of CPU")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
