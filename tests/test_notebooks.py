"""What every lesson must keep to. nbval, in `make test`, runs them."""

import re
from itertools import product

import jupytext
import nbformat
import pytest
from lesson_tools import NOTEBOOKS, ROOT, names_of

from conesep_course import copy_notebooks

LESSONS = sorted({path.stem for path in NOTEBOOKS.glob("*.py")})


def cells(notebook):
    return [(cell.cell_type, cell.source, cell.metadata.get("tags", [])) for cell in notebook.cells]


def code_of(lesson):
    return [cell.source for cell in jupytext.read(NOTEBOOKS / f"{lesson}.py").cells if cell.cell_type == "code"]


def prose_of(lesson):
    sources = (cell.source for cell in jupytext.read(NOTEBOOKS / f"{lesson}.py").cells if cell.cell_type == "markdown")
    return " ".join(" ".join(sources).split())


@pytest.mark.parametrize("lesson", LESSONS)
def test_the_pair_is_in_step(lesson):
    assert cells(jupytext.read(NOTEBOOKS / f"{lesson}.py")) == cells(nbformat.read(NOTEBOOKS / f"{lesson}.ipynb", 4))


@pytest.mark.parametrize("lesson", LESSONS)
def test_the_saved_outputs_suit_a_reader_on_github(lesson):
    path = NOTEBOOKS / f"{lesson}.ipynb"
    notebook = nbformat.read(path, 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in code for output in cell.outputs]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert not [output for output in outputs if output.output_type == "error" or "Warning" in output.get("text", "")]
    assert "widgets" not in notebook.metadata and path.stat().st_size < 2_000_000
    words = " ".join(output.get("text", "") + output.get("data", {}).get("text/plain", "") for output in outputs)
    assert not re.search(r"(?<![\w.])/(home|Users|root|tmp|work)/", words)
    described = [each.metadata["image/png"]["alt"] for each in outputs if "image/png" in each.get("data", {})]
    assert min(len(words.split()) for words in described) >= 4, "each figure needs a title, for screen readers"
    figures = set(re.findall(r"<figure (\w+)>", words))
    saved = (ROOT / "figures").glob(f"{lesson.partition('_')[0]}_*.png")
    assert len(figures) >= 4 and figures == {png.stem for png in saved}


@pytest.mark.parametrize("lesson", LESSONS)
def test_no_name_means_two_things_and_none_is_used_before_its_cell(lesson):
    used, made = set(), set()
    for cell in code_of(lesson):
        reads, sets = names_of(cell)
        assert sets & (made | used) == set()
        used, made = used | reads, made | sets


@pytest.mark.parametrize("lesson", LESSONS)
def test_a_lesson_states_its_aims_and_imports_no_plumbing(lesson):
    assert "**You will be able to**" in prose_of(lesson)
    assert "_support" not in "\n".join(code_of(lesson))


def test_the_class_plan_gives_each_lesson_the_time_that_it_asks_for():
    plan = (ROOT / "docs" / "teaching.md").read_text(encoding="utf-8")
    planned = dict(re.findall(r"notebooks/(\w+)\.ipynb\) \((\d+) min\)", plan))
    assert planned == {lesson: re.search(r"takes\*\* about (\d+) minutes", prose_of(lesson))[1] for lesson in LESSONS}


def links_of(notebook):
    texts = [cell.source for cell in notebook.cells if cell.cell_type == "markdown"]
    texts += [o.get("data", {}).get("text/markdown", "") for cell in notebook.cells for o in cell.get("outputs", [])]
    return re.findall(r"\]\(<?(?!http)([^)>#]+)", "\n".join(texts))


@pytest.mark.parametrize("flags", [[], ["--no-solutions"]])
def test_links_lead_somewhere_in_the_checkout_and_in_a_copy(flags, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["conesep-notebooks", str(tmp_path), *flags])
    copy_notebooks.main()
    for folder, lesson in product((NOTEBOOKS, tmp_path), LESSONS):
        notebook = nbformat.read(folder / f"{lesson}.ipynb", 4)
        assert links_of(notebook) and [link for link in links_of(notebook) if not (folder / link).exists()] == []
        assert cells(notebook) == cells(jupytext.read(folder / f"{lesson}.py"))
        assert ("<summary>Solution" in str(notebook)) == (folder == NOTEBOOKS or not flags)
    for page in (tmp_path / "docs").glob("*.md"):
        assert all(
            (page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
        )


@pytest.mark.parametrize("lesson", ["04_train", "05_benchmark", "06_your_own_data"])
def test_a_lesson_for_papermill_has_no_link_that_depends_on_where_it_is_saved(lesson):
    assert links_of(jupytext.read(NOTEBOOKS / f"{lesson}.py")) == []
