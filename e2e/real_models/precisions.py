"""`python -m e2e.real_models.precisions [WORD...]` remakes the table in docs/precision.md, or the rows that match."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from e2e.cluster.shell import REPOSITORY
from e2e.harness import builder_cli
from e2e.images import product
from e2e.models import minilm
from e2e.real_models import samples
from e2e.real_models.catalog import MAGIKA
from e2e.real_models.files import Exported, InHub, InWheel
from e2e.real_models.table import Table, line
from e2e.simulation import gpus, host, plan
from enginefleet.api.calibration import Loss, Recipe
from enginefleet.api.spec.build import QUANTIZED, EngineOptions, Validation
from enginefleet.engine.onnx.prepare import prepare
from enginefleet.engine.onnx.quantize.recipes import find_recipes, measure_loss
from enginefleet.engine.task import DECISIONS_FILE, MODEL_FILE, PLAN_FILE

# One limit for each kind of model. They were chosen before any figure was known: do not fit them to the results.
_EMBEDDINGS, _CLASSES = {"minCosine": 0.99}, {"minTopClassAgreement": 0.95}
_SAMPLES = {"samplesUri": "hf://a/b/samples.npz"}  # a local file takes its place
_TEXT = {"profiles": [{"*": {"min": [1, 1], "opt": [8, samples.TOKENS], "max": [8, samples.TOKENS]}}]}


@dataclass(frozen=True)
class Case:
    name: str
    file: Exported | InHub | InWheel
    samples: Callable[[], dict[str, np.ndarray]]
    limit: dict[str, float]
    build: dict = field(default_factory=dict)


CASES = [
    Case("all-MiniLM-L6-v2", InHub(minilm.REPO, "onnx/model.onnx"), samples.news, _EMBEDDINGS, _TEXT),
    Case(
        "DistilBERT SST-2",
        Exported("distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
        samples.reviews,
        _CLASSES,
        _TEXT,
    ),
    Case("Magika", MAGIKA, samples.files, _CLASSES),
    Case("ResNet-18", Exported("microsoft/resnet-18"), samples.photographs, _CLASSES),
    Case("ResNet-50", Exported("microsoft/resnet-50"), samples.photographs, _CLASSES),
]
_COLUMNS = (
    *("Model", "Precision", "Layers in FP16", "Relative error", "Cosine", "Same top class"),
    *("`auto`, by default", "`auto`, with the limit", "SM 80", "SM 89", "Serves"),
)
_TABLE = Table(REPOSITORY / "docs/precision.md", _COLUMNS, [case.name for case in CASES])


class Run:
    """One model with its samples, in a scratch directory."""

    def __init__(self, case: Case, scratch: Path) -> None:
        self._case, self._scratch, self._source = case, scratch, case.file.path()
        self._options, self._limit = (
            EngineOptions.model_validate(case.build),
            Validation.model_validate(_SAMPLES | case.limit),
        )
        self._samples = scratch / "samples.npz"
        np.savez(self._samples, **case.samples())

    def rows(self) -> Iterator[str]:
        prepared = self._prepared("fp16")
        loss = measure_loss(self._source, prepared / MODEL_FILE, self._limit, self._samples, self._options)
        # A limit adds to the ordinary check of an FP16 engine, so one that serves with it serves without it.
        serves = self.serves("fp16", self._case.limit)
        verdicts = map(_yes, (serves or self.serves("fp16", {}), serves))
        yield line(self._case.name, "FP16", "all", *self._figures(loss), *verdicts, *_compiles(prepared), _yes(serves))
        by_default, with_limit = self._recipes(Validation.model_validate(_SAMPLES)), self._recipes(self._limit)
        for precision in QUANTIZED:
            yield line("", precision.upper(), *self._cells(precision, by_default[precision], with_limit[precision]))

    def serves(self, precision: str, limit: dict[str, float]) -> bool:
        """Whether `enginefleet build` writes an engine of this precision for an L4."""
        (job := self._scratch / "-".join(["build", precision, *limit])).mkdir()
        (job / "samples.npz").hardlink_to(self._samples)
        spec = {
            "build": self._case.build | {"precision": precision},
            "validation": _SAMPLES | limit,
        }
        done = builder_cli.build(job, self._source, "--output=json", "--samples=/job/samples.npz", spec=spec)
        for problem in done.json["problems"]:
            self._note(precision, f"build: {problem['reason']}: {problem['message']}")
        return done.json["valid"] and plan.read(next(done.out.rglob(PLAN_FILE))).header.precision == precision

    def _cells(self, precision: str, by_default: Recipe, with_limit: Recipe) -> list[str]:
        default = "no" if by_default.problem else f"yes, {_in_fp16(by_default)} in FP16"
        verdicts = (default, _yes(not with_limit.problem))
        if not with_limit.ranges:
            return ["", "", "", "", *verdicts, "", "", ""]
        compiles = _compiles(self._prepared(precision, with_limit.replace(problem=None)))
        serves = (
            _yes(self.serves(precision, self._case.limit)) if precision == "int8" and not with_limit.problem else ""
        )
        return [_in_fp16(with_limit), *self._figures(with_limit.loss), *verdicts, *compiles, serves]

    def _recipes(self, validation: Validation) -> dict[str, Recipe]:
        recipes = find_recipes(self._source, self._options, validation, self._samples, QUANTIZED, self._scratch)
        for precision, recipe in recipes.items():
            if recipe.problem:
                self._note(precision, recipe.problem.message)
        return recipes

    def _prepared(self, precision: str, recipe: Recipe | None = None) -> Path:
        (directory := self._scratch / precision).mkdir()
        decisions = prepare(self._source, self._options.replace(precision=precision), directory, recipe=recipe)
        (directory / DECISIONS_FILE).write_text(decisions.model_dump_json(by_alias=True))
        return directory

    def _figures(self, loss: Loss | None) -> tuple[str, str, str]:
        if loss is None:
            return "NaN or Inf", "", ""
        if self._limit.min_cosine:
            return f"{loss.relative_error:.2g}", f"{loss.cosine:.5f}", ""
        return f"{loss.relative_error:.2g}", "", f"{loss.top_class_agreement:.1%}"

    def _note(self, precision: str, message: str) -> None:
        print(f"{self._case.name}, {precision}: {message}", file=sys.stderr, flush=True)


def _compiles(prepared: Path) -> Iterator[str]:
    """Whether TensorRT-RTX builds the graph for SM 80, and for SM 89."""
    for card in (gpus.a100(), gpus.l4()):
        command = (sys.executable, "-m", "e2e.real_models.compiler", prepared)
        environment = os.environ | host.environment(prepared, gpus.Fixture((card,)))
        done = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)
        errors = [text for text in done.stdout.splitlines() if text.startswith("[TRT] [E]")]
        assert errors or not done.returncode, done.stderr  # a fault of this script is no verdict of the compiler
        sys.stderr.writelines(f"SM {card.sm}: {error}\n" for error in errors)
        yield "no" if done.returncode else "builds"


def _in_fp16(recipe: Recipe) -> str:
    return f"{recipe.ranges.count(0)} of {len(recipe.ranges)}"


def _yes(holds: bool) -> str:
    return "yes" if holds else "no"


def main(words: list[str]) -> None:
    product.builder_image()
    for case in CASES:
        if not words or any(word.lower() in case.name.lower() for word in words):
            with TemporaryDirectory() as scratch:
                _TABLE.write(case.name, rows := "".join(Run(case, Path(scratch)).rows()))
            print(rows, end="", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
