import re
import runpy
from pathlib import Path

import pytest

import shardfit

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_references_are_current():
    for page, text in runpy.run_path(str(ROOT / "docs" / "generate_references.py"))["pages"]().items():
        assert page.read_text() == text, "Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    sections = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text())
    assert [each for each in sections if each[1] not in anchors(page.parent / (each[0] or page.name))] == []


def test_the_public_names_exist_and_are_documented():
    page = (ROOT / "docs" / "python.md").read_text()
    assert all(getattr(shardfit, name) for name in shardfit.__all__)
    assert [name for name in shardfit.__all__ if not re.search(rf"`{name}\b", page)] == []


def test_each_guarantee_names_tests_that_exist():
    page = (ROOT / "docs" / "guarantees.md").read_text()
    cited = re.findall(r"`(\w+)`: (`\w+`(?:, `\w+`)*)", page)
    wanted = [(file, f"def test_{name.strip('`')}") for file, names in cited for name in names.split(", ")]
    assert len(wanted) > 25
    assert [
        each for each in wanted if each[1] not in next((ROOT / "tests").rglob(f"test_{each[0]}.py")).read_text()
    ] == []
