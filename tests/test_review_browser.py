"""Lesson 06 in a real JupyterLab."""

import os

import jupytext
import pandas as pd
import pytest
from jupyterlab_page import CHROMIUM, command, open_notebook, restart_kernel, run_cell
from lesson_tools import NOTEBOOKS
from PIL import Image
from playwright.sync_api import expect
from tiny_models import write_tiny_hf_clip

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="no Chromium")]
expect.set_options(timeout=60_000)


def errors(page):
    return page.locator("[data-mime-type='application/vnd.jupyter.stderr']", has_text="Error").all_inner_texts()


def test_the_whole_job_on_a_table_audit_review_restart_export_compare(tmp_path, monkeypatch):
    monkeypatch.setenv("CONESEP_CACHE", str(tmp_path / "cache"))
    for number in range(41):
        Image.new("RGB", (40, 30), (6 * number, 90, 250 - 6 * number)).save(tmp_path / f"{number}.png")
    rows = [(f"{number}.png", f"是红色的 $5 or $9 <b>{number}", f"{number + 1}.png", "ann") for number in range(40)]
    pd.DataFrame(rows, columns=["reference", "text", "target", "author"]).to_excel(tmp_path / "mine.xlsx", index=False)
    before = (tmp_path / "mine.xlsx").read_bytes()
    (tmp_path / "notebooks").mkdir()
    lesson = tmp_path / "notebooks" / "06_your_own_data.ipynb"
    notebook = jupytext.read(NOTEBOOKS / "06_your_own_data.py")
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    backbone = write_tiny_hf_clip(tmp_path / "clip")
    parameters.source += (
        f"\ndata_root, run_dir, backbone = '../mine.xlsx', '../run', {backbone!r}\nepochs = folds = seeds = 2"
    )
    jupytext.write(notebook, lesson)

    with open_notebook(lesson, tmp_path) as page:
        cards, outputs = page.locator(".review-row"), page.locator(".jp-OutputArea")

        def button(within, name):
            return within.get_by_role("button", name=name, exact=True)

        def enter(card, box, words):
            cards.nth(card).get_by_label(box).fill(words)
            cards.nth(card).get_by_label(box).press("Enter")

        command(page, "notebook:run-all-cells")
        assert errors(page) == [] and outputs.filter(has_text=f"data_root is {tmp_path}").count() == 1
        assert page.locator("mjx-merror").count() == 0
        expect(outputs.filter(has_text="Nothing is decided yet")).to_have_count(1)
        search = page.locator(".jp-CodeCell", has_text="search_box(index")
        search.get_by_label("text").fill("is blue 🙂")
        button(search, "Search").click()
        expect(search.locator(".search-results")).to_contain_text("is blue 🙂")
        expect(search.locator(".search-results img")).to_have_count(6)
        search.get_by_label("reference").fill("")
        page.wait_for_timeout(500)
        button(search, "Search").click()
        expect(search.locator(".search-results")).to_contain_text("Give a reference")

        expect(cards.first).to_contain_text("是红色的 $5 or $9 <b>")
        button(cards.nth(0), "Drop").click()
        button(cards.nth(1), "Exchange").click()
        expect(cards.nth(1)).to_contain_text("decided: exchange")
        enter(2, "new text", "أحمر")
        expect(cards.nth(2)).to_contain_text("decided: text: أحمر")
        enter(2, "new target", "nowhere.png")
        expect(cards.nth(2).get_by_role("alert")).to_contain_text("nowhere.png does not exist")
        enter(2, "new target", "0.png")
        expect(cards.nth(2)).to_contain_text("decided: text: أحمر; target: 0.png")
        button(cards.nth(3), "Drop").dblclick()
        expect(cards.nth(3)).to_contain_text("decided: drop")
        button(page, "Undo").click()
        expect(cards.nth(3)).not_to_contain_text("decided")
        cards.nth(3).get_by_label("new text").fill("no Enter")
        button(page, "Next").click()
        expect(outputs.filter(has_text="Rows 6 to 10 of 40. Decided and saved: 4")).to_have_count(1)

        restart_kernel(page)
        command(page, "notebook:run-all-cells")
        expect(cards.nth(3)).to_contain_text("decided: text: no Enter")
        button(cards.nth(4), "Drop").click()
        expect(cards.nth(4)).to_contain_text("decided: drop")
        run_cell(page, "comparison = compare")
        expect(outputs.filter(has_text="Wrote 38 rows")).to_contain_text("untrained")
        assert errors(page) == []

    cleaned = pd.read_csv(tmp_path / "run" / "cleaned.csv")
    assert list(cleaned) == ["reference", "text", "target", "author"]
    assert cleaned["target"][cleaned["text"] == "أحمر"].tolist() == ["../0.png"]
    assert all((tmp_path / "run" / path).is_file() for path in cleaned["target"])
    assert (tmp_path / "mine.xlsx").read_bytes() == before
