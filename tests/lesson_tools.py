"""Reading the lessons as tests need them."""

import ast
import re
import symtable
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import jupytext

ROOT = Path(__file__).parent.parent
NOTEBOOKS = ROOT / "notebooks"
FOLDED_CODE = re.compile(r"<details>.*?```python\n(.*?)```.*?</details>", re.DOTALL)


def solutions(lesson):
    """What the folded solutions of a lesson define, by name. Each block must import what it uses."""
    defined = {}
    for cell in jupytext.read(NOTEBOOKS / f"{lesson}.py").cells:
        for code in FOLDED_CODE.findall(cell.source) if cell.cell_type == "markdown" else []:
            namespace = {}
            exec(code, namespace)
            defined |= namespace
    return defined


def hint(check, attempt):
    """What a check prints for a wrong answer: one line, and no traceback."""
    with redirect_stdout(StringIO()) as printed:
        check(attempt)
    (line,) = printed.getvalue().splitlines()
    assert line.startswith("Not yet. ")
    return line


def names_of(source):
    """The global names that some code takes from elsewhere, in its functions too, and those that it sets."""
    top = symtable.symtable(source, "cell", "exec")
    nodes = list(ast.walk(ast.parse(source)))
    passing = {
        n.id for c in nodes if isinstance(c, ast.comprehension) for n in ast.walk(c.target) if isinstance(n, ast.Name)
    }
    made = {each.get_name() for each in top.get_symbols() if each.is_assigned() or each.is_imported()}

    def read(table):
        yield from (each.get_name() for each in table.get_symbols() if each.is_referenced() and each.is_global())
        for child in table.get_children():
            yield from read(child)

    return set(read(top)) - made - passing, made - passing
