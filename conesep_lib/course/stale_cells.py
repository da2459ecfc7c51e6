"""Tell a reader which cells to run again, when a value in use was made before a constant or a function was changed.

A **source** is what a reader edits: a parameter, a constant, a function or a class. Every other variable remembers
the state of the sources that its statement used, so a note appears only if one of those now differs.
"""

import ast
import symtable
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from IPython import get_ipython

States = set[tuple[str, str]]  # of sources, each with its name


class Made(NamedTuple):
    cell: int  # as in In [cell]
    reads: set[str]
    sources: States


_parameters: set[str] = set()  # a statement that calls globals() reads them all
_constants: set[str] = set()
_definitions: dict[str, tuple[str, set[str]]] = {}  # the code of each, and the names that it reads when it is called
_made: dict[str, Made] = {}
_after_this_cell: list[Callable[[set[str]], None]] = []


def names_of(source: str) -> tuple[set[str], set[str]]:
    """The global names that some code takes from elsewhere, in its functions too, and those that it sets."""
    top = symtable.symtable(source, "cell", "exec")
    nodes = list(ast.walk(ast.parse(source)))
    passing = {
        n.id for c in nodes if isinstance(c, ast.comprehension) for n in ast.walk(c.target) if isinstance(n, ast.Name)
    }
    made = {each.get_name() for each in top.get_symbols() if each.is_assigned() or each.is_imported()}

    def read(table: symtable.SymbolTable) -> Iterator[str]:
        yield from (each.get_name() for each in table.get_symbols() if each.is_referenced() and each.is_global())
        for child in table.get_children():
            yield from read(child)

    return set(read(top)) - made - passing, made - passing


def watch_cells(parameters: Iterable[str] = ()) -> None:
    _parameters.update(parameters)
    if shell := get_ipython():
        for event, callback in (("pre_run_cell", _warn), ("post_run_cell", _record)):
            shell.events.register(event, callback)  # once only, however often this is called


def changes_since_this_cell() -> Callable[[], list[str]]:
    """For a widget: a function that names the changed sources, among those that the running cell uses."""
    then, used = States(), set[str]()

    def remember(reads: set[str]) -> None:
        used.update(reads)
        then.update(_sources(reads))

    _after_this_cell.append(remember)
    return lambda: _changed(then | _sources(used))


def _state(source: str) -> str:
    return _definitions[source][0] if source in _definitions else repr(get_ipython().user_ns.get(source))


def _changed(sources: States) -> list[str]:
    return sorted({source for source, state in sources if state != _state(source)})


def _reached(names: set[str], through_variables: bool = False) -> set[str]:
    """These names, and all that the functions among them read."""
    names, waiting = set(), set(names) | (_parameters if "globals" in names else set())
    while waiting:
        names.add(name := waiting.pop())
        further = _made[name].reads if through_variables and name in _made else _definitions.get(name, ("", set()))[1]
        waiting |= further - names
    return names


def _sources(reads: set[str]) -> States:
    names = _reached(reads)
    own = {(name, _state(name)) for name in names & (_parameters | _constants | _definitions.keys())}
    return own.union(*(_made[name].sources for name in names & _made.keys()))


def _statements(cell: str) -> list[tuple[ast.stmt, set[str], set[str]]]:
    """Each with the names that it reads and sets. An import changes no value, and so is left out."""
    try:
        body = ast.parse(get_ipython().transform_cell(cell)).body
        return [(s, *names_of(ast.unparse(s))) for s in body if not isinstance(s, ast.Import | ast.ImportFrom)]
    except SyntaxError:  # the cell itself will say so
        return []


def _record(result: Any) -> None:
    statements = _statements(result.info.raw_cell) if result.success and result.execution_count else []
    for statement, reads, names in statements:
        made = Made(result.execution_count, reads, _sources(reads))
        for name in names - _parameters:
            _constants.discard(name)
            _definitions.pop(name, None)
            _made.pop(name, None)
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                _definitions[name] = ast.dump(statement), reads
            elif isinstance(statement, ast.Assign) and not reads and _cannot_grow(get_ipython().user_ns.get(name)):
                _constants.add(name)
            else:
                _made[name] = made
    while _after_this_cell:
        _after_this_cell.pop()(set().union(*(reads for _, reads, _ in statements)))


def _cannot_grow(value: object) -> bool:
    return all(map(_cannot_grow, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)


def _warn(info: Any) -> None:
    used, own = set[str](), set[str]()
    for _, reads, names in _statements(info.raw_cell):
        used, own = used | _reached(reads - own), own | names
    stale = {name for name, made in _made.items() if _changed(made.sources)} - own
    if outdated := used & stale:
        cells = sorted({_made[name].cell for name in _reached(outdated, through_variables=True) & stale})
        print(
            f"Out of date: this cell uses {', '.join(sorted(outdated))}, made before you changed "
            f"{', '.join(_changed(_sources(outdated)))}. First run again, from the top down: "
            f"{', '.join(f'[{cell}]' for cell in cells)}."
        )
