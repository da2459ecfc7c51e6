"""The lessons in a real JupyterLab."""

import os
import shutil

import pytest
from jupyterlab_page import CHROMIUM, command, open_notebook, restart_kernel, wait_for_kernel
from lesson_tools import ROOT
from playwright.sync_api import expect

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="no Chromium")]
expect.set_options(timeout=60_000)


@pytest.fixture
def lessons(tmp_path):
    """As under `make lab`."""
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    # An emptied copy of conesep_course would hide the installed one from the kernel.
    left_out = shutil.ignore_patterns("*.py", "conesep_course")
    return shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks", ignore=left_out)


def errors(page):
    return page.locator("[data-mime-type='application/vnd.jupyter.stderr']", has_text="Error").all_inner_texts()


def test_a_slider_redraws_its_figure_which_is_there_the_next_day_and_links_open(lessons, tmp_path):
    with open_notebook(lessons / "03_sinkhorn.ipynb", tmp_path) as page:
        command(page, "notebook:run-all-cells")
        cell = page.locator(".jp-CodeCell", has_text='"03_explore"')
        picture = cell.locator(".jp-OutputArea img")
        picture.scroll_into_view_if_needed()
        first = picture.get_attribute("src")
        cell.locator(".widget-slider", has_text="ε").locator(".noUi-base").click(position={"x": 3, "y": 1})
        expect(picture).not_to_have_attribute("src", first)
        expect(cell.locator(".live-only")).to_be_hidden()
        moved = picture.get_attribute("src")
        assert page.locator("mjx-container").count() > 20 and page.locator("mjx-merror").count() == 0
        assert errors(page) == []

        command(page, "docmanager:save")
        restart_kernel(page)
        page.reload()
        wait_for_kernel(page)
        expect(picture).to_have_attribute("src", moved)
        expect(picture).to_be_visible()
        page.wait_for_timeout(3000)  # the widget manager's time to give up
        assert "model not found" not in page.locator(".jp-Notebook").inner_text()
        expect(cell.get_by_text("Run this cell in JupyterLab")).to_be_visible()

        for link, tab in (("a[href*='04_train']", "04_train.ipynb"), ("a[href*='docs/glossary']", "glossary.md")):
            page.locator(".lm-TabBar-tab", has_text="03_sinkhorn").first.click()
            page.locator(".jp-Notebook:visible").locator(link).first.click()
            expect(page.locator(".lm-DockPanel-tabBar .lm-mod-current", has_text=tab)).to_be_visible()


def test_the_first_screen_of_the_main_job_shows_the_scores_and_what_they_mean(lessons, tmp_path):
    with open_notebook(lessons / "04_train.ipynb", tmp_path) as page:
        page.set_viewport_size({"width": 1280, "height": 720})
        for words in ("conesep scores", "infonce_early stops that training", "The score is the mean of"):
            expect(page.locator(".jp-OutputArea p", has_text=words)).to_be_in_viewport(ratio=1)
        expect(page.locator(".jp-OutputArea table", has_text="infonce_early")).to_be_in_viewport(ratio=1)
