"""The report of `enginefleet explain`, and its text form, which prints each message only once."""

import re
from collections import defaultdict

import click

from enginefleet.api.problem import Problem
from enginefleet.api.schema import Schema
from enginefleet.cli.model_summary import RepositoryModelRow
from enginefleet.cli.output import listed, wrapped

# Triton prints one error several times, with different prefixes.
_TRITON_WRAPPER = re.compile(r".*(?:Python stub[^:]*|Internal|Invalid argument|Not found|Unavailable|Unsupported): ")


class ReportEntry(Schema):
    """The state of one GPU class or one node."""

    name: str
    summary: str
    problems: list[Problem]
    log_command: str | None


class ModelReport(Schema):
    """All that `explain` has found. Its fields are the command's JSON output."""

    namespace: str
    model: str
    state: str | None
    message: str
    warnings: list[str]
    notes: list[str]
    problems: list[Problem]
    """The problems that no entry of `gpu_classes` or `nodes` has."""
    rebuild_would_change: list[str]
    models: list[RepositoryModelRow]
    """The models of a Triton repository."""
    gpu_classes: list[ReportEntry]
    nodes: list[ReportEntry]
    all_nodes: bool
    """Whether all GPU nodes are listed. A tenant sees only those that run the model's pods."""


def print_report(report: ModelReport) -> None:
    subject, printer = click.style(f"{report.namespace}/{report.model}", bold=True), _ProblemPrinter()
    click.echo(f"{subject} is {_headline(report)}")
    for problem in report.problems:
        printer.show(problem)
    for warning in report.warnings:
        click.echo(f"{click.style('Warning', fg='yellow', bold=True)}: {warning}")
    for note in report.notes:
        click.echo(note)
    for change in report.rebuild_would_change:
        click.echo(change)
    for line in report.models:
        facts = "; ".join(
            filter(None, [line.backend, line.versions and f"version {line.versions}", line.tensors, line.note])
        )
        click.echo(wrapped(f"Model {click.style(line.name, bold=True)}: ", facts))
    for entry in report.gpu_classes:
        _show_entry(f"GPU class {click.style(entry.name, bold=True)} ", entry, printer)
    alike = defaultdict(list)
    for entry in report.nodes:
        alike[entry.summary, *map(str, entry.problems)].append(entry)
    for entries in alike.values():
        names = click.style(listed([entry.name for entry in entries]), bold=True)
        _show_entry(f"Node{'s' * (len(entries) > 1)} {names}: ", entries[0], printer)


def _headline(report: ModelReport) -> str:
    """Returns the model's state and message. A problem that is printed further down is cut to its reason."""
    message, entries = report.message, (*report.gpu_classes, *report.nodes)
    problems = [*report.problems, *(problem for entry in entries for problem in entry.problems)]
    if below := [problem for problem in problems if problem.message and problem.message in message]:
        problem = max(below, key=lambda problem: len(problem.message))
        message = problem.reason.join(message.rsplit(problem.message, 1))
    return f"{report.state}: {message}" if report.state else message


class _ProblemPrinter:
    """Prints problems, and leaves out the messages, log lines and remedies that it has already printed."""

    def __init__(self) -> None:
        self._problems: set[str] = set()
        self._lines: list[str] = []
        self._remedies: set[str] = set()

    def show(self, problem: Problem) -> None:
        reason = click.style(problem.reason, fg="red", bold=True)
        is_repeat = str(problem) in self._problems
        click.echo(f"  {reason}, as above" if is_repeat else f"  {reason}: {problem.message}")
        self._problems.add(str(problem))
        self._lines.append(problem.message)
        for line in problem.evidence:
            if problem.message not in line and self._is_new(line):
                self._lines.append(line)
                click.echo(f"    | {line}")
        if problem.remedy and not is_repeat:
            click.echo(wrapped("  Remedy: ", "as above" if problem.remedy in self._remedies else problem.remedy))
            self._remedies.add(problem.remedy)

    def _is_new(self, line: str) -> bool:
        wrapper = _TRITON_WRAPPER.match(line)
        error = line[wrapper.end() :].rstrip(' |";') if wrapper else line
        return not any(error in earlier for earlier in self._lines)


def _show_entry(subject: str, entry: ReportEntry, printer: _ProblemPrinter) -> None:
    summary = entry.summary
    for problem in entry.problems:  # an engine that waits because of a problem repeats its message
        summary = summary.replace(f" ({problem.message})", "")
    click.echo(f"\n{subject}{summary}")
    for problem in entry.problems:
        printer.show(problem)
    if entry.log_command:
        click.echo(f"  Full log: {entry.log_command}")
