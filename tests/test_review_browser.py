"""Lesson 06's review in a real JupyterLab, where a click can arrive long after it was made."""

import os
from pathlib import Path

import nbformat
import pytest
from colour_table import chain, prepared  # noqa: F401
from jupyterlab_page import CHROMIUM, command, open_notebook
from playwright.sync_api import expect
from review_desk import Desk, decided

from conesep_lib.audit import Review, prepare_table

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="no Chromium")]
expect.set_options(timeout=60_000)

REVIEW = f"""
import sys, time
from pathlib import Path
sys.path.append({str(Path(__file__).parent)!r})
from colour_table import ColourEncoder
from review_desk import Desk
from conesep_course.plots.review_widgets import ReviewWidget
from conesep_lib.audit import prepare_table
from conesep_lib.backbones.base import Backbone

Backbone.load = lambda self, device: ColourEncoder(device)
desk = Desk(prepare_table(data_root="table.csv", backbone="small", device="cpu", epochs=1, run_dir="run"))
ReviewWidget(desk.result, desk.review).show()
"""
BUSY = """
print("busy", flush=True)
while not Path("ann.csv").exists():
    time.sleep(0.1)
desk.review.read_typed("ann.csv")
"""
LABELS = """
pairs = Desk(prepare_table(data_root="labels.csv", backbone="small", device="cpu", epochs=1, run_dir="labels"))
ReviewWidget(pairs.result, pairs.review).show()
"""
SECOND_SHEET = 'desk.review.read_typed("bob.csv")'


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def test_no_click_is_lost_or_put_on_another_row(prepared, tmp_path):
    desk = Desk(prepared([(first, f"是 $5 or $9 <b>{text}", last) for first, text, last in chain(12)]))
    ann, bob, own = (desk.open_new_audit() for _ in range(3))
    rows = [f"{number}.png,{['cat', 'dog', 'truck'][number % 3]}" for number in range(18)]
    (tmp_path / "labels.csv").write_text("\n".join(["image,label", *rows]))
    cells = [nbformat.v4.new_code_cell(source) for source in (REVIEW, BUSY, LABELS, SECOND_SHEET)]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "review.ipynb")

    with open_notebook(tmp_path / "review.ipynb", tmp_path, height=2200) as page:
        cards = page.locator(".review-row")
        command(page, "notebook:run-cell-and-select-next")
        expect(cards.first).to_contain_text("是 $5 or $9 <b>text 0")
        cards.nth(0).get_by_label("new text").fill("is red, target: a younger buyer")
        button(cards.nth(0), "Keep").click()
        button(cards.nth(1), "Exchange").click()
        cards.nth(1).get_by_label("new text").fill("أحمر")
        cards.nth(1).get_by_label("new text").press("Enter")
        expect(cards.nth(1)).to_contain_text("This replaced “exchange”")
        button(cards.nth(2), "Drop").dblclick()
        expect(cards.nth(2)).to_contain_text("decided: drop")
        button(page, "Undo").click()
        expect(cards.nth(2)).to_contain_text("undecided")

        # These clicks wait for the kernel, which first reads a colleague's decision on one of their rows.
        page.locator(".jp-InputPrompt").nth(1).click()
        page.evaluate("void window.jupyterapp.commands.execute('notebook:run-cell')")
        expect(page.locator(".jp-OutputArea").nth(1)).to_contain_text("busy")
        button(page, "Next").click()
        button(cards.nth(3), "Drop").click()
        button(cards.nth(4), "Drop").click()
        ann.save(tmp_path / "saving.csv", {6: "exchange"}).rename(tmp_path / "ann.csv")
        expect(page.get_by_role("alert").filter(has_text="Conflicts: line 6")).to_be_visible()
        assert desk.review.conflicts == {6: ["exchange", "drop"]}

        button(page, "Show conflicts").click()
        expect(button(page, "Use “exchange”")).to_be_visible()
        button(page, "Use “drop”").click()
        expect(cards.first).to_contain_text("decided: drop")

        # Drawing a list of labels decides nothing, and choosing from it does.
        page.locator(".jp-InputPrompt").nth(2).click()
        command(page, "notebook:run-cell")
        pairs = page.locator(".jp-OutputArea").nth(2).locator(".review-row")
        pairs.nth(1).get_by_label("new label").select_option("truck")
        expect(pairs.nth(1)).to_contain_text("decided: text: truck")
        pairs.nth(2).get_by_label("new label").select_option("cat")
        expect(pairs.nth(2)).to_contain_text("decided: text: cat")

        # Undo takes back a sheet that has just been read, and none of the clicks before it.
        clicked = {2: "text: is red, target: a younger buyer", 3: "text: أحمر", 5: "drop", 6: "drop"}
        bob.save(tmp_path / "bob.csv", {8: "keep"})
        page.locator(".jp-InputPrompt").nth(3).click()
        command(page, "notebook:run-cell")
        assert desk.decided() == clicked | {8: "keep"}
        button(page, "Undo").first.click()
        expect(page.locator(".jp-OutputArea").first).to_contain_text("undone, on line 8.")
        assert desk.decided() == clicked

        # A second Run All keeps every click, finds what was typed into audit.csv, and asks for both sheets again.
        own.save(desk.sheet, {4: "exchange"})
        command(page, "notebook:run-all-cells")
        expect(cards.nth(2)).to_contain_text("decided: exchange")
        button(cards.nth(0), "Drop").click()
        expect(cards.nth(0)).to_contain_text("decided: drop")

    assert desk.decided() == clicked | {2: "drop", 4: "exchange", 8: "keep"}
    assert not desk.review.conflicts
    labelled = Review(prepare_table(data_root=tmp_path / "labels.csv", backbone="small"))
    assert decided(labelled) == {3: "text: truck", 4: "text: cat"}
