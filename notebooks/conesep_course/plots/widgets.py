"""A figure that redraws as its controls move."""

from collections.abc import Callable

import ipywidgets
from IPython.display import DisplayHandle, display
from matplotlib.figure import Figure

from conesep_course.plots.style import outputs, show

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
LIVE_ONLY = "Run this cell in JupyterLab to get its controls."
# Controls live only as long as their kernel. Afterwards that line shows, in place of JupyterLab's error.
ONCE_DEAD = f"""<style>
.jp-OutputArea-output.jupyter-widgets:not(:has(*)), .jp-OutputArea:has(.jupyter-widgets *) .live-only {{display: none}}
</style><i class="live-only">{LIVE_ONLY}</i>"""


def show_controls(controls: ipywidgets.Widget) -> None:
    view = {"version_major": 2, "version_minor": 0, "model_id": controls.model_id}  # the same in ipywidgets 7 and 8
    display({WIDGET_VIEW: view, "text/plain": ""}, raw=True)
    display({"text/html": ONCE_DEAD, "text/plain": LIVE_ONLY}, raw=True)


def explore(draw: Callable[..., Figure], name: str, **controls: ipywidgets.ValueWidget) -> None:
    """Show `draw(**values)` under its controls, as an ordinary output, which a saved notebook keeps.

    The first drawing happens outside any callback, so that an error in it fails the notebook.
    """

    def current() -> Figure:
        return draw(**{argument: control.value for argument, control in controls.items()})

    def redraw(_change: object) -> None:
        image.update(outputs(current(), name), raw=True)

    first = current()
    image = DisplayHandle()
    for control in controls.values():
        control.style.description_width = "initial"
        if control.has_trait("continuous_update"):
            control.continuous_update = False
        control.observe(redraw, "value")
    show_controls(ipywidgets.HBox(list(controls.values()), layout={"flex_flow": "row wrap"}))
    show(first, name, handle=image)
