"""`enginefleet doctor`: checks whether a cluster can run enginefleet, before or after the install."""

import sys
from collections.abc import Sequence
from http import HTTPStatus

import click

from enginefleet.cli.cluster import cluster_options
from enginefleet.cli.doctor.checks import run_checks
from enginefleet.cli.doctor.finding import Finding, FindingLevel, counted
from enginefleet.cli.doctor.gather import gather
from enginefleet.cli.doctor.presets import fitting_preset
from enginefleet.cli.output import echo_json, output_option, wrapped
from enginefleet.kube.client import ApiError, Kube

_COLOURS = {
    FindingLevel.OK: "green",
    FindingLevel.NOTE: "cyan",
    FindingLevel.WARNING: "yellow",
    FindingLevel.FAILED: "red",
}
_LEVEL_WIDTH, _CHECK_WIDTH = 9, 15


@click.command()
@click.option(
    "--namespace",
    "-n",
    default="enginefleet",
    show_default=True,
    help="The namespace that the chart will be installed in. An installed chart is found wherever it is.",
)
@output_option
@cluster_options
def doctor(kube: Kube, namespace: str, as_json: bool) -> None:
    """Check whether a cluster can run enginefleet.

    Run it before or after the install. It exits 1 if a check fails.
    """
    try:
        cluster = gather(kube, namespace)
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        raise click.ClickException(
            f"doctor must read the whole cluster, so ask its administrator to run it. {error}\n"
            "With rights in one namespace, `enginefleet explain MODEL` says what keeps a model from serving."
        ) from error
    findings = run_checks(cluster)
    is_sound = all(finding.level != FindingLevel.FAILED for finding in findings)
    if as_json:
        preset = fitting_preset(cluster)
        facts = {
            "installed": bool(cluster.installation),
            "namespace": cluster.namespace,
            "preset": preset and preset.name,
        }
        echo_json({"sound": is_sound, **facts, "findings": [finding.to_json() for finding in findings]})
    else:
        state = "is installed in" if cluster.installation else "is not installed yet. Checking for"
        click.echo(f"enginefleet {state} namespace {cluster.namespace}.\n")
        _show(findings)
    sys.exit(0 if is_sound else 1)


def _show(findings: Sequence[Finding]) -> None:
    indent = _LEVEL_WIDTH + _CHECK_WIDTH
    for finding in findings:
        line = wrapped(f"{finding.level:{_LEVEL_WIDTH}}{finding.check:{_CHECK_WIDTH}}", finding.message, indent)
        click.echo(click.style(line[:_LEVEL_WIDTH], fg=_COLOURS[finding.level]) + line[_LEVEL_WIDTH:])
        for evidence in finding.evidence:
            if evidence not in finding.message:
                click.echo(f"{'':{indent}}| {evidence}")
        if finding.remedy:
            click.echo(wrapped(f"{'':{indent}}Remedy: ", finding.remedy, indent + 2))
    failed, warned = (
        sum(finding.level == level for finding in findings) for level in (FindingLevel.FAILED, FindingLevel.WARNING)
    )
    verdict = f"{counted(failed, 'check')} failed" if failed else "No check failed"
    click.echo(f"\n{verdict}{', with ' + counted(warned, 'warning') if warned else ''}.")
