"""Run lessons from their .py files, save their outputs in the .ipynb files, and rewrite their figures here.

python figures/rebuild.py [tour 03 04 ...]
"""

import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import jupytext
import nbformat
from nbclient import NotebookClient

from conesep_course.plots.widgets import WIDGET_VIEW

FIGURES = Path(__file__).resolve().parent
NOTEBOOKS = FIGURES.parent / "notebooks"


def rebuild(source: Path) -> None:
    notebook = jupytext.read(source)
    for stale in FIGURES.glob(f"{source.stem.partition('_')[0]}_*.png"):
        stale.unlink()
    with TemporaryDirectory() as fresh:  # no earlier run is loaded, and no local path is printed
        for folder in (NOTEBOOKS, FIGURES.parent / "docs"):  # so that links lead where they do in the checkout
            shutil.copytree(folder, Path(fresh, folder.name))
        client = NotebookClient(notebook, record_timing=False, store_widget_state=False, coalesce_streams=True)
        environment = {name: value for name, value in os.environ.items() if name != "CONESEP_RUNS"}
        client.execute(
            cwd=f"{fresh}/notebooks", env=environment | {"CONESEP_FIGURES": str(FIGURES), "CONESEP_STRICT": "1"}
        )
    notebook.metadata.jupytext["formats"] = "ipynb,py:percent"
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
        for output in list(cell.get("outputs", [])):
            data = output.get("data", {})
            data.pop(WIDGET_VIEW, None)  # saved controls are dead; a line of text says so
            if ": 100%|" in data.get("text/plain", ""):  # a progress bar tells only of the machine that ran it
                cell.outputs.remove(output)
    nbformat.write(notebook, source.with_suffix(".ipynb"))
    source.touch()  # Jupytext refuses a pair whose .ipynb is the newer


if __name__ == "__main__":
    for source in sorted(NOTEBOOKS.glob("*.py")):
        if source.name.startswith(tuple(sys.argv[1:]) or ""):
            print(source.stem, flush=True)
            rebuild(source)
