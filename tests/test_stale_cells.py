"""The "Out of date" notes appear when a value is out of date, and at no other time."""

import ipywidgets
import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

from conesep_lib.course import stale_cells


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs cells, and returns what the last one printed."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    for name in ("_parameters", "_constants", "_definitions", "_made", "_after_this_cell"):
        monkeypatch.setattr(stale_cells, name, type(getattr(stale_cells, name))())
    shell = InteractiveShell.instance()
    stale_cells.watch_cells(["sigma"])

    def cells(*sources):
        for source in sources:
            with capture_output() as captured:
                shell.run_cell(source, store_history=True).raise_error()
        return captured.stdout

    cells.names = shell.user_ns
    yield cells
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


def test_a_note_names_the_change_and_the_cells_until_they_are_run_again(run):
    note = run("A = 1", "b = A + 1", "c = [b]", "A = 2", "print(c)")
    assert note.startswith("Out of date: this cell uses c, made before you changed A.") and "[2], [3]." in note
    assert "down: [3]." in run("b = A + 1", "print(c)")
    assert run("c = [b]", "print(c)") == "[3]\n"


@pytest.mark.parametrize(
    ("cells", "source"),
    [
        (["sigma = 0.2", "config = dict(globals())", "sigma = 0.8", "len(config)"], "sigma"),
        (["def f(): return 1", "x = f()", "def f(): return 2", "x"], "f"),
        (["A = 1", "def f(): return A", "x = f()", "def g(): return x", "A = 2", "g()"], "A"),
    ],
)
def test_parameters_functions_and_what_functions_read_count(run, cells, source):
    assert f"you changed {source}." in run(*cells)


@pytest.mark.parametrize(
    "cells",
    [
        ["import math", "x = math.pi", "import math\ndef solution(): return 1", "x"],
        ["A = 1", "x = A + 1", "A = 1  # again", "x"],
        ["A = 1", "x = A + 1", "A = 2", "A = 1", "x"],
        ["A, B = 1, 2", "x = A + 1", "A, B = 1, 3", "x"],
        ["A = B = 1", "x = A + 1\ny = B + 1", "B = 2", "x"],
        ["A = 1", "def f(): return A", "A = 2", "f()"],
        ["def f(): return 1", "x = f()", "def f():\n    return 1  # the same", "x"],
        ["seen = []", "x = len(seen)", "seen.append(1)", "x"],
        ["A = 1", "x = A + 1", "A = 2", "x = A + 1\nx"],
    ],
)
def test_no_note_is_false(run, cells):
    assert "Out of date" not in run(*cells)


def test_a_slider_never_draws_a_mix_of_old_and_new_values(run):
    slider = run.names["slider"] = ipywidgets.IntSlider()
    draw = "def draw(at):\n    drawn.append((at, A, b))\n    return Figure()\nexplore(draw, 'mine', at=slider)"
    run("from matplotlib.figure import Figure\nfrom conesep_lib.course.plots.widgets import explore\ndrawn = []")
    run("A = 1", "b = A + 1", draw, "slider.value = 1")
    with capture_output() as captured:
        run("A = 5")
        slider.value = 2
    assert "you have changed A" in captured.outputs[0].data["text/plain"]
    run("b = A + 1", "A = 1", "slider.value = 3", "b = A + 1", "slider.value = 4")
    assert run.names["drawn"] == [(0, 1, 2), (1, 1, 2), (4, 1, 2)]
