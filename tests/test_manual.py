"""The manual's links lead somewhere, and its examples of params.yaml hold only real settings."""

import re
from pathlib import Path

import jsonschema
import pytest
from helpers import REPOSITORY
from ruamel.yaml import YAML

from lehr.commands.settings_reference import json_schema

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def prose(page: Path) -> str:
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page: Path) -> set[str]:
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link: str, page: Path) -> bool:
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    links = re.findall(r"\]\((?!https://)(.*?)\)", prose(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (REPOSITORY / "README.md").read_text()))
    assert linked == {page.name for page in (REPOSITORY / "docs").glob("*.md")}


def test_the_pages_that_the_source_names_exist():
    files = [*REPOSITORY.glob("src/**/*.py"), *REPOSITORY.glob("workflow/presets/*.yaml")]
    named = {link for file in files for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text())}
    assert [link for link in named if not resolves(link, REPOSITORY / "README.md")] == []


def test_the_yaml_examples_fit_the_schema():
    validator = jsonschema.Draft202012Validator(json_schema())
    problems = [
        f"{page.name}: {error.json_path}: {error.message}"
        for page in PAGES
        for example in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
        for error in validator.iter_errors(YAML(typ="safe").load(example))
    ]
    assert problems == []
