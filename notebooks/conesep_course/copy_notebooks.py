"""The command `conesep-notebooks DIR`."""

import argparse
import re
from pathlib import Path

import jupytext
import nbformat

from conesep_lib._support.storage import shipped

SOLUTION = re.compile(r"<details><summary>Solution.*?</details>\s*", re.DOTALL)


def lesson_files(lesson: Path, solutions: bool) -> dict[str, str]:
    """Both files of a pair, with links to the docs that are copied beside them."""
    notebook = nbformat.read(lesson, 4)
    for cell in notebook.cells:
        if cell.cell_type == "markdown" and not solutions:
            cell.source = SOLUTION.sub("", cell.source)
    notebook.cells = [cell for cell in notebook.cells if cell.source]
    pair = {lesson.name: nbformat.writes(notebook), f"{lesson.stem}.py": jupytext.writes(notebook, "py:percent")}
    return {name: re.sub(r"(\]\(<?)\.\./docs/", r"\1docs/", text) for name, text in pair.items()}


def page_text(page: Path) -> str:
    """A link to a file that is not copied becomes plain words."""
    text = re.sub(r"!?\[([^\]]*)\]\(\.\./(?!notebooks/)[^)]*\)", r"\1", page.read_text(encoding="utf-8"))
    return text.replace("](../notebooks/", "](../")


def main() -> None:
    parser = argparse.ArgumentParser(prog="conesep-notebooks", description="Copy the course and its docs into DIR.")
    parser.add_argument("folder", type=Path, metavar="DIR", help="made if need be; no file in it is overwritten")
    parser.add_argument("--no-solutions", action="store_true", help="leave out the exercises' solutions")
    arguments = parser.parse_args()
    folder = arguments.folder

    texts = {f"docs/{page.name}": page_text(page) for page in shipped("docs").glob("*.md")}
    texts |= {f"docs/examples/{file.name}": file.read_text("utf-8") for file in shipped("docs").glob("examples/*.py")}
    notebooks = shipped("notebooks")
    for lesson in [notebooks / "tour.ipynb", *notebooks.glob("[0-9][0-9]_*.ipynb")]:
        texts |= lesson_files(lesson, not arguments.no_solutions)
    files = {folder / name: text.encode() for name, text in texts.items()}
    try:
        if edited := sorted(p.name for p, content in files.items() if p.exists() and p.read_bytes() != content):
            parser.error(f"{folder} already holds a different {', '.join(edited)}. Choose another DIR.")
        (folder / "docs" / "examples").mkdir(parents=True, exist_ok=True)
        for path, content in sorted(files.items()):  # Jupytext wants each .py no older than its .ipynb
            path.write_bytes(content)
    except OSError as error:
        parser.error(f"could not write to {folder}: {error}")
    print(f"Copied the notebooks. Start with the tour: jupyter lab {folder / 'tour.ipynb'}")
    print(f"Or train a model: papermill {folder / '04_train.ipynb'} out.ipynb -p sigma 0.8")
