"""Checks a local copy of a model, and a spec against it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name

import click

from enginefleet.api.model import ModelSpec
from enginefleet.api.spec.llm import Checkpoint
from enginefleet.cli.validation.pins import check_digest, model_digest
from enginefleet.cli.validation.problem import ManifestProblem, problem_of
from enginefleet.diagnosis import Failure
from enginefleet.engine.llm.planning.summary import summarize
from enginefleet.engine.model_repository.report import RepositoryReport
from enginefleet.formats import FORMATS

ONNX_RUNTIME_MISSING = 'ONNX Runtime is not installed. In a clone of enginefleet, run: pip install ".[builder]"'


@dataclass(frozen=True)
class ValidationResult:
    """The problems of one manifest, and what was learned of its model."""

    problems: list[ManifestProblem]
    repository: RepositoryReport = field(default_factory=RepositoryReport)
    digest: str | None = None
    checkpoint: Checkpoint | None = None
    summary: Sequence[str] = ()
    """Lines that describe the checkpoint."""


def check_pinned_model(spec: ModelSpec | None, path: Path) -> ValidationResult:
    """Runs `check_model`, and then checks the spec's checksums, if the copy is whole."""
    result = check_model(spec, path)
    if not spec or result.problems or not (digest := model_digest(spec, path)):
        return result
    try:
        check_digest(spec, digest)
    except Failure as failure:
        result = replace(result, problems=[problem_of(failure)])
    return replace(result, digest=digest)


def check_model(spec: ModelSpec | None, path: Path) -> ValidationResult:
    """Checks the model at `path`. Without a spec, the format is guessed and only the files are checked."""
    repository = RepositoryReport()
    guesses = (candidate for candidate in FORMATS.values() if candidate.looks_like_own(path))
    model_format = FORMATS[spec.model_format.name] if spec else next(guesses)
    try:
        description = model_format.describe_local(path, spec.sha256 if spec else None)
        if spec:
            model_format.check_spec(spec, description)
            for outcome in (
                outcome for check in model_format.local_checks for outcome in resolve_name(check)(spec, path)
            ):
                if isinstance(outcome, RepositoryReport):
                    repository = outcome
                else:
                    click.echo(f"{outcome}: {ONNX_RUNTIME_MISSING}", err=True)
    except Failure as failure:
        return ValidationResult([problem_of(failure)])
    if spec and (checkpoint := description.checkpoint):
        return ValidationResult([], checkpoint=checkpoint, summary=summarize(checkpoint, spec.build.llm))
    return ValidationResult([], repository)
