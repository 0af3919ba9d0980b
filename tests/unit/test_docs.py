"""The manual cites tests that exist, its links lead somewhere, and no field is left undescribed."""

import re
from pathlib import Path

import pytest

from e2e.harness import tutorial
from enginefleet.api.crd.definitions import openapi_schema
from enginefleet.api.gpunode import GpuNode
from enginefleet.api.model import InferenceModel

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def is_defined(path, name):
    return (ROOT / path).is_file() and f"def {name}(" in (ROOT / path).read_text()


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (target.exists() and anchor):
        return target.exists()
    headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_cited_test_exists():
    citation_form = re.compile(r"([\w./-]*)::(?:\w+::)?(test_\w+)")
    cited = {found for page in PAGES for found in citation_form.findall(page.read_text())}
    assert cited
    assert sorted(citation for citation in cited if not is_defined(*citation)) == []


def undescribed(node, path):
    for name, child in node.get("properties", {}).items():
        yield from [] if child.get("description") else [f"{path}.{name}"]
        yield from undescribed(child, f"{path}.{name}")
    if inner := node.get("items") or node.get("additionalProperties"):
        yield from undescribed(inner, path)


@pytest.mark.parametrize("kind", [InferenceModel, GpuNode])
def test_kubectl_explain_describes_every_field(kind):
    # The API server describes the first three itself.
    assert list(undescribed(openapi_schema(kind), "")) == [".apiVersion", ".kind", ".metadata"]


@pytest.mark.parametrize("name", ["failure-modes.md", "security.md"])
def test_claims_cite_their_tests_in_footnotes(name):
    claims, tests = (ROOT / "docs" / name).read_text().split("\n## Tests\n")
    defined = re.findall(r"^\[\^(\d+)\]: `[\w./]+::[\w:]+`$", tests, re.MULTILINE)
    assert sorted(set(re.findall(r"\[\^(\d+)\]", claims))) == sorted(defined) != []
    assert "::test_" not in claims


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = [link for link in re.findall(r"\]\(([^)\s]+)\)", page.read_text()) if "://" not in link]
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_tutorials_steps_are_all_found_and_other_output_is_noticed():
    text = (ROOT / "docs/tutorial.md").read_text().partition("\n## 1. ")[2]
    steps = tutorial.steps()
    assert len(steps) == text.count("```sh")
    assert sum(bool(step.shown) for step in steps) == text.count("```text")
    step = tutorial.Step("", "NAME  STATE ...\nminilm  Ready\n")
    assert step.missing_from("NAME STATE AGE\nminilm     Ready 5s") == []
    assert step.missing_from("NAME STATE AGE\nminilm Failed 5s") == ["minilm Ready"]
