import ast
import re
import runpy
from pathlib import Path

import pytest

import shardfit

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_references_are_current():
    for page, text in runpy.run_path(str(ROOT / "docs" / "generate_references.py"))["pages"]().items():
        assert page.read_text() == text, "Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    sections = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text())
    assert [each for each in sections if each[1] not in anchors(page.parent / (each[0] or page.name))] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in (ROOT / "docs").rglob("*.md") if f"({page.relative_to(ROOT)})" not in readme] == []


def test_make_bench_finds_its_sections():
    sections = re.search(r"^SECTIONS = (\{.*?\})", (ROOT / "benchmarks" / "bench.py").read_text(), re.S | re.M)[1]
    names = [name for names in ast.literal_eval(sections).values() for name in names]
    names.append("machine")
    marks = re.findall(r"<!-- (/?\w+) -->", (ROOT / "docs" / "benchmarks.md").read_text())
    assert sorted(marks) == sorted([*names, *(f"/{name}" for name in names)])


def test_the_public_names_exist_and_are_documented():
    page = (ROOT / "docs" / "reference" / "python.md").read_text()
    assert all(getattr(shardfit, name) for name in shardfit.__all__)
    assert [name for name in shardfit.__all__ if not re.search(rf"`{name}\b", page)] == []
