"""The manual's links resolve, its manifests are valid, and the CRDs describe every field."""

import re
import tomllib

import pytest
import yaml
from click.testing import CliRunner

from e2e.cluster.shell import REPOSITORY
from e2e.harness import tutorial
from enginefleet.api.crd.definitions import openapi_schema
from enginefleet.api.gpunode import GpuNode
from enginefleet.api.model import InferenceModel
from enginefleet.cli.main import main

MANUAL = sorted((REPOSITORY / "docs").rglob("*.md"))
PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", REPOSITORY / "examples/README.md", *MANUAL]
MANIFESTS = [
    pytest.param(block, id=page.name)
    for page in PAGES
    for block in re.findall(r"^```yaml\n(apiVersion: enginefleet.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (target.exists() and anchor):
        return target.exists()
    headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = [link for link in re.findall(r"\]\(([^)\s]+)\)", page.read_text()) if "://" not in link]
    assert [link for link in links if not resolves(page, link)] == []


def test_the_readme_links_to_every_page():
    readme = (REPOSITORY / "README.md").read_text()
    assert [page.name for page in MANUAL if f"({page.relative_to(REPOSITORY)})" not in readme] == []


def test_pages_that_the_code_names_exist():
    files = [*(REPOSITORY / "operator").rglob("*.py"), *(REPOSITORY / "charts").rglob("*.yaml")]
    named = {page for file in files for page in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text())}
    assert named
    assert [page for page in named if not (REPOSITORY / page).is_file()] == []


@pytest.mark.parametrize("name", ["architecture.md", "project/development.md"])
def test_source_paths_in_the_contributors_pages_exist(name):
    text = (REPOSITORY / "docs" / name).read_text().partition("## Upstream sources")[0]
    paths = re.findall(r"`([\w/]+/(?:\w+\.py)?)`", text)
    roots = [REPOSITORY, REPOSITORY / "operator/enginefleet", REPOSITORY / "operator/enginefleet/controller/decide"]
    assert paths
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


@pytest.mark.parametrize("manifest", MANIFESTS)
def test_example_manifests_are_valid(manifest):
    result = CliRunner().invoke(main, ["validate", "-"], input=manifest)
    assert result.exit_code == 0, result.output


def test_the_tutorials_steps_are_all_found_and_other_output_is_noticed():
    text = (REPOSITORY / "docs/tutorial.md").read_text().partition("\n## 1. ")[2]
    steps = tutorial.steps()
    assert len(steps) == text.count("```sh")
    assert sum(bool(step.shown) for step in steps) == text.count("```text")
    step = tutorial.Step("", "NAME  STATE ...\nminilm  Ready\n")
    assert step.missing_from("NAME STATE AGE\nminilm     Ready 5s") == []
    assert step.missing_from("NAME STATE AGE\nminilm Failed 5s") == ["minilm Ready"]


def test_the_chart_the_images_and_the_changelog_have_the_packages_version():
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((REPOSITORY / "charts/enginefleet/Chart.yaml").read_text())
    text = "".join(file.read_text() for file in (REPOSITORY / "Dockerfile", *PAGES))
    tags = set(re.findall(r"enginefleet-(?:operator|builder):([\d.]+)", text))
    newest = re.search(r"^## (.+)", (REPOSITORY / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert tags == {chart["version"]} == {chart["appVersion"]} == {newest} == {version}
