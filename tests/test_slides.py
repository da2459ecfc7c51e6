"""The slides, as a projector of 1280 × 720 shows them."""

import os
import re
import runpy

import pytest
import torch
from jupyterlab_page import CHROMIUM, QUIET
from lesson_tools import NOTEBOOKS
from matplotlib.text import Text
from playwright.sync_api import expect, sync_playwright

from conesep_course.plots import overview, pictures, style, tour_plots
from conesep_lib.datasets import wardrobe
from conesep_lib.datasets.settings import DataSettings

SOURCE = (NOTEBOOKS / "slides" / "tour.md").read_text(encoding="utf-8")
FIGURE_PIXELS = 1260  # the width of a figure on a slide
MEASURE = """slide => [...slide.querySelectorAll('*')].map(part => ({
    ...part.getBoundingClientRect().toJSON(),
    size: parseFloat(getComputedStyle(part).fontSize),
    is_figure: part.matches('[src^="data:image/png"]'),
}))"""


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="no Chromium")
def test_the_right_arrow_shows_every_slide_whole_and_in_large_type(tmp_path):
    path = tmp_path / "slides.html"
    path.write_text(runpy.run_path(str(NOTEBOOKS / "slides" / "build.py"))["page"](), encoding="utf-8")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 720}, offline=True)
        page.goto(path.as_uri())
        slide = page.locator("section:visible")
        for title in re.findall(r"^# (.*)", SOURCE, re.MULTILINE):
            expect(slide.locator("h1")).to_have_text(title)
            heading, *parts = slide.evaluate(MEASURE)
            assert heading["right"] < 1230, f"{title} runs into the slide's number"
            assert parts and len(slide.inner_text().split()) <= 70 and "$" not in slide.inner_text(), title
            for part in parts:
                assert heading["bottom"] <= part["top"] and part["bottom"] <= 720, title
                assert part["left"] >= 0 and part["right"] <= 1280 and part["size"] >= 24, title
                assert not part["is_figure"] or part["width"] == FIGURE_PIXELS, title
            page.keyboard.press("ArrowRight")
        expect(slide.locator("h1")).to_have_text(title)  # the last slide stays


def test_every_label_of_a_figure_is_16_pixels_high_on_its_slide():
    dataset, matrix, flags = wardrobe.read(DataSettings()), torch.zeros(2, 4), torch.tensor([True, False])
    figures = {
        "cone": tour_plots.cone_figure(),
        "noise": tour_plots.noise_figure(dataset, dataset.train),
        "labels": tour_plots.labels_figure(matrix, matrix > 0, matrix, flags),
        "method": overview.method_figure(),
        "recall": tour_plots.recall_figure({"run": [1.0, 2.0]}, 0.5),
        "similarity": tour_plots.similarity_figure({"run": torch.zeros(2)}, flags),
        "retrieval": pictures.retrieval_figure(dataset, {"run": torch.arange(5)[None]}, [0], "title"),
    }
    assert set(re.findall(r"figures/(\w+)\.png", SOURCE)) == {f"tour_{name}" for name in figures}
    for name, figure in figures.items():
        points = min(text.get_fontsize() for text in figure.findobj(Text) if text.get_text())
        assert points / 72 * FIGURE_PIXELS / style.WIDTH >= 16, name
