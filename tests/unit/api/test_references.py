"""The generated references of the API's fields and of the chart's values."""

import shutil

import pytest
import yaml

from e2e.cluster.shell import REPOSITORY
from enginefleet.api.generate.chart_values import chart_values
from enginefleet.api.generate.field_reference import field_reference
from enginefleet.api.generate.markdown import table_row

CHART = REPOSITORY / "charts/enginefleet"


@pytest.mark.parametrize(
    ("field", "shown"),
    [
        ("sha256", "string, 64 hexadecimal digits"),
        ("storageUri", "string, at most 4096 characters"),
        ("secretName", "string"),
        ("build.workspaceMiB", "integer, at least 1"),
        ("acceleratorSelector.minComputeCapability", "string, `MAJOR.MINOR`"),
        ("models", "map of objects, at most 16 entries"),
    ],
)
def test_a_field_shows_its_own_limit_and_no_default_bound(field, shown):
    assert f"| `{field}` | {shown} |" in field_reference()


def unlisted(values, path, page):
    """Yields each value that has no row with its default, either of its own or as part of a map's."""
    for name, value in values.items():
        row = next((line for line in page if line.startswith(f"| `{path}{name}` |")), "")
        default = row.split(" | ")[2].strip("`") if row else ""
        if isinstance(value, dict) and value and not default:
            yield from unlisted(value, f"{path}{name}.", page)
        elif yaml.safe_load(default) != value:
            yield f"{path}{name}"


def test_every_chart_value_is_listed_with_its_default():
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    assert list(unlisted(values, "", chart_values(CHART).splitlines())) == []


def test_a_chart_value_without_a_comment_is_refused_by_name(tmp_path):
    values = shutil.copytree(CHART, tmp_path / "chart") / "values.yaml"
    values.write_text(values.read_text().replace("\n  clusterDomain:", "\n\n  clusterDomain:"))
    with pytest.raises(ValueError, match=r"describe router\.clusterDomain once"):
        chart_values(values.parent)


def test_a_page_that_a_description_mentions_becomes_a_relative_link():
    assert table_row("See docs/llm.md, not `docs/a.md`.") == "| See [docs/llm.md](../llm.md), not `docs/a.md`. |"
