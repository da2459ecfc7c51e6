"""The website's own steps. `make site` fails on any warning, which checks its links."""

import runpy
from types import SimpleNamespace

from docutils import nodes
from lesson_tools import ROOT

SETTINGS = runpy.run_path(str(ROOT / "docs" / "site" / "conf.py"))


def test_a_saved_widget_leaves_no_empty_box():
    page = nodes.container("", nodes.literal_block(text=""), nodes.literal_block(text="a result"))
    SETTINGS["drop_empty_boxes"](None, page, "lesson")
    assert [box.astext() for box in page.children] == ["a result"]


def test_the_menu_has_every_page_and_the_manual_opens_with_the_choice_of_method():
    source = [(ROOT / "README.md").read_text(encoding="utf-8")]
    SETTINGS["add_contents"](SimpleNamespace(srcdir=ROOT), "README", source)
    pages = source[0].partition(":caption: Docs")[2].strip("`\n").split()
    assert pages[0] == "docs/method" and sorted(pages) == sorted(f"docs/{p.stem}" for p in ROOT.glob("docs/*.md"))
