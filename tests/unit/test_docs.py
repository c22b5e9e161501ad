"""The manual's links lead somewhere, and the messages that it quotes are the product's."""

import ast
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    titles = [found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def relative_links(page):
    parts = [part for token in tokens(page) for part in token.children or ()]
    targets = [part.attrs.get("href") or part.attrs["src"] for part in parts if part.type in ("link_open", "image")]
    return [target for target in targets if "://" not in target]


def source_strings():
    """Every string but docstrings, with `{}` for each value in an f-string."""
    for file in [*(CHECKOUT / "backend").rglob("*.py"), *(CHECKOUT / "webui").rglob("*.py")]:
        nodes = list(ast.walk(ast.parse(file.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                yield node.value


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in relative_links(page) if not resolves(link)] == []


def test_the_readme_links_to_every_page():
    linked = {CHECKOUT / link.partition("#")[0] for link in relative_links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page not in linked] == []


def test_each_message_in_the_troubleshooting_page_is_in_the_source():
    page = (CHECKOUT / "docs/troubleshooting.md").read_text()
    quoted = re.findall(r"^\| `(.+?)` \|", page[page.index("\n## ") :], re.MULTILINE)
    source = "\n".join(source_strings())
    assert quoted
    assert [each for each in quoted if not re.search(".*".join(map(re.escape, each.split(" … "))), source)] == []
