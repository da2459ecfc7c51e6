"""The docs against the project that they describe."""

import re

import pytest
import torch
from lesson_tools import ROOT
from PIL import Image

from benchmarks import publish
from conesep_lib import Config

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text(name):
    return (ROOT / name).read_text(encoding="utf-8")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", text(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_every_parameter_and_method_is_described():
    assert [name for name in Config.model_fields if f"`{name}`" not in text("docs/parameters.md")] == []
    assert [name for name in publish.study_plots.METHODS if f"`{name}`" not in text("docs/method.md")] == []


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_measured(page):
    assert publish.BLOCK.search(text(page)) and publish.refreshed(page) == text(page), "run: make results"


def test_the_readmes_figure_draws_what_was_measured():
    assert "figures/headline.png" in text("README.md")
    with Image.open(publish.FIGURE) as picture:
        assert picture.info["Description"] == publish.headline()[1], "run: make results"


def test_a_changed_score_shows_in_both(monkeypatch):
    main, numbers = publish.published("main", None), publish.headline()[1]
    main.loc[main.query("label == 'conesep' and sigma == 0.8 and backbone == 'siglip'").index[0], "score"] += 1
    monkeypatch.setattr(
        publish,
        "published",
        lambda study, backbone=None, read=publish.published: main if study == "main" else read(study, None),
    )
    assert publish.refreshed(ROOT / "README.md") != text("README.md") and publish.headline()[1] != numbers


def test_the_loss_in_the_readme_trains_a_model():
    example, names = re.search(r"## In your own loop.*?```python\n(.*?)```", text("README.md"), re.DOTALL)[1], {}
    torch.manual_seed(0)
    exec(example, names)
    found = torch.cosine_similarity(names["query"][:, None], names["target"], dim=2).argmax(1)
    assert len(example.splitlines()) < 16 and (found == torch.arange(len(found))).float().mean() > 0.8
