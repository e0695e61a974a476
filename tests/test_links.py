"""Every relative link in the README and the docs leads to a file, and to a heading if it names one."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def targets(page):
    spans = (span for token in parse(page) for span in token.children or ())
    return [urlsplit(target) for span in spans if (target := span.attrs.get("href") or span.attrs.get("src"))]


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    tokens = parse(page)
    titles = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    def resolves(target):
        file = page.parent / unquote(target.path or page.name)
        return file.exists() and (not target.fragment or target.fragment in anchors(file))

    return [target.geturl() for target in targets(page) if not target.scheme and not resolves(target)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert not broken_links(page)


def test_the_readme_links_to_every_page():
    assert not set(PAGES[1:]) - {ROOT / target.path for target in targets(ROOT / "README.md")}


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# `A.b(c)`, d\n\n[1](#abc-d) [2](page.md#e) ![3](gone.svg) `[4](code)`\n\n```\n# e\n```\n")
    assert broken_links(page) == ["page.md#e", "gone.svg"]
