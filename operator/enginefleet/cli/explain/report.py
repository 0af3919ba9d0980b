"""What `enginefleet explain` has found, and its text, which says each thing once."""

import re
from collections import defaultdict

import click

from enginefleet.api.problem import Problem
from enginefleet.api.schema import Schema
from enginefleet.cli.members import RepositoryModelRow
from enginefleet.cli.output import listed, wrapped

# Triton prints one error several times, behind different words.
_TRITON_WRAPPER = re.compile(r".*(?:Python stub[^:]*|Internal|Invalid argument|Not found|Unavailable|Unsupported): ")


class ReportEntry(Schema):
    """One GPU class or one node."""

    name: str
    summary: str
    problems: list[Problem]
    log_command: str | None


class ModelReport(Schema):
    namespace: str
    model: str
    state: str | None
    message: str
    warnings: list[str]
    notes: list[str]
    problems: list[Problem]
    """Those that no class or node below has."""
    rebuild_would_change: list[str]
    models: list[RepositoryModelRow]
    """Of a repository."""
    gpu_classes: list[ReportEntry]
    nodes: list[ReportEntry]
    all_nodes: bool
    """False where the reader may see only the nodes that have the model's pods."""


def print_report(account: ModelReport) -> None:
    subject, told = click.style(f"{account.namespace}/{account.model}", bold=True), _ProblemPrinter()
    click.echo(f"{subject} is {_headline(account)}")
    for problem in account.problems:
        told.show(problem)
    for warning in account.warnings:
        click.echo(f"{click.style('Warning', fg='yellow', bold=True)}: {warning}")
    for note in account.notes:
        click.echo(note)
    for change in account.rebuild_would_change:
        click.echo(change)
    for line in account.models:
        facts = "; ".join(
            filter(None, [line.backend, line.versions and f"version {line.versions}", line.tensors, line.note])
        )
        click.echo(wrapped(f"Model {click.style(line.name, bold=True)}: ", facts))
    for entry in account.gpu_classes:
        _show_entry(f"GPU class {click.style(entry.name, bold=True)} ", entry, told)
    alike = defaultdict(list)
    for entry in account.nodes:
        alike[entry.summary, *map(str, entry.problems)].append(entry)
    for entries in alike.values():
        names = click.style(listed([entry.name for entry in entries]), bold=True)
        _show_entry(f"Node{'s' * (len(entries) > 1)} {names}: ", entries[0], told)


def _headline(account: ModelReport) -> str:
    """A failure that is told below is only named here."""
    message, entries = account.message, (*account.gpu_classes, *account.nodes)
    problems = [*account.problems, *(problem for entry in entries for problem in entry.problems)]
    if below := [problem for problem in problems if problem.message and problem.message in message]:
        problem = max(below, key=lambda problem: len(problem.message))
        message = problem.reason.join(message.rsplit(problem.message, 1))
    return f"{account.state}: {message}" if account.state else message


class _ProblemPrinter:
    """Shows problems, less the messages, log lines and remedies that it has shown before."""

    def __init__(self) -> None:
        self._problems: set[str] = set()
        self._lines: list[str] = []
        self._remedies: set[str] = set()

    def print_report(self, problem: Problem) -> None:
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


def _show_entry(subject: str, entry: ReportEntry, told: _ProblemPrinter) -> None:
    summary = entry.summary
    for problem in entry.problems:  # an engine that waits because of a problem repeats its message
        summary = summary.replace(f" ({problem.message})", "")
    click.echo(f"\n{subject}{summary}")
    for problem in entry.problems:
        told.show(problem)
    if entry.log_command:
        click.echo(f"  Full log: {entry.log_command}")
