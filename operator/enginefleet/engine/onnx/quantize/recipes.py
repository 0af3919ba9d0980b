"""Finds a model's recipes.

The calibrating rows give each layer's range, and choose the layers that stay in FP16. The held-out rows then judge the
very graph that TensorRT will get, with every FP16 result rounded as a GPU rounds it.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import onnxruntime

from enginefleet.api.calibration import Loss, Recipe
from enginefleet.api.problem import Problem, Stage
from enginefleet.api.spec.build import EngineOptions, Validation
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.arrays import Arrays, Infer
from enginefleet.engine.onnx.accuracy.error_origin import round_every_result
from enginefleet.engine.onnx.accuracy.loss import Losses, LossMeter, answer_of
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.fp16.casts import with_casts
from enginefleet.engine.onnx.graph.loading import read_graph, read_inlined
from enginefleet.engine.onnx.graph.nodes import describe_node, describe_nodes, key_of
from enginefleet.engine.onnx.graph.weights import save
from enginefleet.engine.onnx.inputs.inline_samples import check_samples
from enginefleet.engine.onnx.inputs.sample_files import read_sample_file
from enginefleet.engine.onnx.inputs.sample_rows import as_requests, distinct_rows, divide
from enginefleet.engine.onnx.inputs.sampler import Sampler
from enginefleet.engine.onnx.prepare import (
    GraphAnalysis,
    analyse,
    calibrated_precision,
    decide,
    for_pairs,
    may_be_quantized,
    measure,
)
from enginefleet.engine.onnx.qdq.layers import find_layers
from enginefleet.engine.onnx.qdq.pairs import PairWriter
from enginefleet.engine.onnx.qdq.support import check_quantizable
from enginefleet.engine.onnx.quantize.ranges import observe
from enginefleet.engine.onnx.quantize.sensitivity import (
    LEAST_SHARE,
    Ranges,
    ever_fewer_layers,
    first_passing,
    share_of,
)
from enginefleet.engine.task import BuildDecisions

Progress = Callable[[float, str], None]

# A recipe is chosen to use this share of the loss that is allowed, since other rows and a GPU will differ a little.
_MARGIN = 0.9
_FP8_HEADROOM = 2  # for inputs beyond the samples'; a floating-point format loses nothing by it
# In multiplications: one trial of a whole recipe, and the trials of all single layers together.
_WORK_OF_A_TRIAL, _WORK_OF_A_RANKING = 3e11, 1.5e12
_FEWEST_RANKING_RUNS, _MOST_RANKING_RUNS, _MOST_RANKING_REQUESTS = 8, 96, 2
_MOST_KEPT_BYTES = 256 << 20  # of the float model's answers
_LOG_ONLY_FATAL = 4


def find_recipes(
    source: Path,
    options: EngineOptions,
    validation: Validation,
    samples: Path | None,
    precisions: Sequence[str],
    scratch: Path,
    progress: Progress = lambda *_: None,
) -> dict[str, Recipe]:
    """Returns a recipe for each precision. A fault of the model or of its samples becomes each recipe's problem."""
    onnxruntime.set_default_logger_severity(_LOG_ONLY_FATAL)  # real errors are raised as exceptions anyway
    try:
        with analyse(source, options, scratch) as analysis, TemporaryDirectory(dir=scratch) as directory:
            progress(0, "Measuring the ranges of the layers' inputs")
            calibrator, recipes = _Calibrator(analysis, options, validation, samples, Path(directory)), {}
            for index, precision in enumerate(precisions):
                progress((index + 1) / (len(precisions) + 1), f"Choosing the layers for {precision.upper()}")
                try:
                    recipes[precision] = calibrator.recipe(precision)
                except Failure as failure:  # the other precision may still do
                    recipes[precision] = Recipe(problem=Problem.from_failure(failure, Stage.BUILD))
            return recipes
    except Failure as failure:
        return dict.fromkeys(precisions, Recipe(problem=Problem.from_failure(failure, Stage.BUILD)))


def measure_loss(
    source: Path, prepared: Path, validation: Validation, samples: Path | None, options: EngineOptions | None = None
) -> Loss | None:
    """Returns what a graph that `prepare` wrote loses on the held-out rows, or None if it gives NaN or Inf."""
    return held_out_losses(source, prepared, validation, samples, options or EngineOptions()).overall


def held_out_losses(
    source: Path, prepared: Path, validation: Validation, samples: Path | None, options: EngineOptions
) -> Losses:
    with analyse(source, options) as analysis:
        held_out = _requests(analysis, decide(analysis, options), validation, samples).held_out
    meter = LossMeter(read_inlined(source), validation, is_quantized=False)
    return meter.measure(held_out, OnnxRuntimeSession(source).run, _as_on_a_gpu(prepared, read_graph(prepared)))


@dataclass(frozen=True)
class _Requests:
    calibrating: list[Arrays]
    held_out: list[Arrays]
    held_out_rows: int


def _requests(
    analysis: GraphAnalysis, decisions: BuildDecisions, validation: Validation, samples: Path | None
) -> _Requests:
    check_samples(analysis.inputs, validation)
    from_file = read_sample_file(samples, analysis.inputs) if samples else []
    given = Sampler(analysis.model, analysis.inputs, validation.samples, from_file).samples
    rows_mix = bool(decisions.why_rows_mix)
    division = divide(distinct_rows(given, analysis.inputs, rows_mix=rows_mix))
    calibrating, held_out = (as_requests(rows, decisions.profiles, rows_mix=rows_mix) for rows in division)
    return _Requests(calibrating, held_out, len(division.held_out))


def _as_on_a_gpu(path: Path, model: onnx.ModelProto) -> Infer:
    """Runs a graph unoptimized, so that FP16 overflows and no pair is fused into a kernel that may saturate."""
    round_every_result(model)
    return OnnxRuntimeSession(path, model, optimize=False).run


class _Calibrator:
    """Holds what all precisions of one model share."""

    def __init__(
        self,
        analysis: GraphAnalysis,
        options: EngineOptions,
        validation: Validation,
        samples: Path | None,
        directory: Path,
    ) -> None:
        self._meter = LossMeter(read_inlined(analysis.source), validation, is_quantized=True)
        check_quantizable(analysis.model)
        decisions = decide(analysis, options)
        self._requests = _requests(analysis, decisions, validation, samples)
        analysis = for_pairs(analysis)
        self._layers = find_layers(analysis.model)
        self._writer, self._original = PairWriter(self._layers), OnnxRuntimeSession(analysis.source).run
        self._seen = observe(analysis.model, self._layers, self._requests.calibrating)
        self._trials = self._answered(self._requests.calibrating[: max(int(_WORK_OF_A_TRIAL / self._seen.work), 2)])
        self._meter.compare((inputs, answer, answer) for inputs, answer in self._trials).check_limits_apply()

        mixed = calibrated_precision(analysis, measure(analysis, decisions))
        self._allowed = [may_be_quantized(layer, analysis, mixed) for layer in self._layers]
        overflowing = self._seen.overflowing & mixed.half_inputs.keys()
        self._overflow = next((describe_node(n) for n in analysis.model.graph.node if key_of(n) in overflowing), None)
        self._in_fp32, self._in_fp16 = directory / "fp32.onnx", directory / "fp16.onnx"
        save(deepcopy(analysis.model), self._in_fp32)
        converted, halved = with_casts(analysis.model, analysis.axes.info, mixed)
        save(converted, self._in_fp16, halved)

    def recipe(self, precision: str) -> Recipe:
        choices = self._choices_of_ranges(precision)
        if share_of(choices[0], self._seen.shares) < LEAST_SHARE:
            return Recipe(problem=self._too_little(precision, choices[0]))
        trials = [(ranges, self._try(precision, ranges, self._trials)) for ranges in choices]
        whole, losses = min(trials, key=lambda trial: trial[1].squared_error)
        steps: list[Ranges] = []
        chosen = whole
        if losses.fault(_MARGIN):
            steps = self._steps(precision, whole)
            chosen = first_passing(steps, lambda ranges: not self._try(precision, ranges, self._trials).fault(_MARGIN))
        judged = self._judge(precision, chosen)
        # The held-out rows choose nothing. If they refuse the choice, only the most cautious recipe is left.
        if judged.fault() and (cautious := (steps or self._steps(precision, whole))[-1]) != chosen:
            chosen, judged = cautious, self._judge(precision, cautious)
        problem = self._refusal(precision, chosen, judged) if judged.fault() else None
        return Recipe(ranges=chosen, loss=judged.overall, problem=problem)

    def _choices_of_ranges(self, precision: str) -> list[Ranges]:
        """Returns the ranges to try. Clipping the largest values helps most models in INT8, and ruins some."""
        is_fp8, inputs = precision == "fp8", self._seen.inputs
        usable = [
            ok and (each.has_fp8_kernel or not is_fp8) for ok, each in zip(self._allowed, self._layers, strict=True)
        ]
        choices = [[seen.largest * (_FP8_HEADROOM if is_fp8 else 1) for seen in inputs]]
        choices += [] if is_fp8 else [[seen.best_for_int8 for seen in inputs]]
        return [[float(f"{extent * ok:.4g}") for extent, ok in zip(each, usable, strict=True)] for each in choices]

    def _steps(self, precision: str, whole: Ranges) -> list[Ranges]:
        affordable = int(_WORK_OF_A_RANKING / self._seen.work)
        runs = min(max(affordable, _FEWEST_RANKING_RUNS), _MOST_RANKING_RUNS, len(whole))
        few = self._trials[: min(max(affordable // runs, 1), _MOST_RANKING_REQUESTS)]
        return ever_fewer_layers(whole, self._seen.shares, lambda r: self._try(precision, r, few).squared_error, runs)

    def _answered(self, requests: Sequence[Arrays]) -> list[tuple[Arrays, Arrays]]:
        answered, size = [], 0
        for inputs in requests:
            answered.append((inputs, answer := answer_of(self._original, inputs)))
            if (size := size + sum(array.nbytes for array in answer.values())) > _MOST_KEPT_BYTES:
                break
        return answered

    def _try(self, precision: str, ranges: Ranges, answered: Sequence[tuple[Arrays, Arrays]]) -> Losses:
        """Measures the pairs alone, in FP32, which a CPU computes much faster."""
        self._writer.write(model := read_graph(self._in_fp32), precision, ranges, in_fp16=False)
        session = OnnxRuntimeSession(self._in_fp32, model, optimize=False)
        return self._meter.compare((inputs, answer, session.run(inputs)) for inputs, answer in answered)

    def _judge(self, precision: str, ranges: Ranges) -> Losses:
        self._writer.write(model := read_graph(self._in_fp16), precision, ranges, in_fp16=True)
        return self._meter.measure(self._requests.held_out, self._original, _as_on_a_gpu(self._in_fp16, model))

    def _extent(self, ranges: Ranges) -> str:
        count, share = sum(map(bool, ranges)), share_of(ranges, self._seen.shares)
        return f"{count} of {len(ranges)} layers ({share:.0%} of the work with weights)"

    def _too_little(self, precision: str, ranges: Ranges) -> Problem:
        left = describe_nodes(layer.node for layer, extent in zip(self._layers, ranges, strict=True) if not extent)
        causes = "build.keepFp32 names them, their values do not suit FP16"
        causes += (
            ", or TensorRT has no FP8 kernel for such convolutions" if precision == "fp8" else ", or they are idle"
        )
        message = f"only {self._extent(ranges)} can be in {precision.upper()}, and it takes {LEAST_SHARE:.0%} to gain."
        message += f" These cannot, since {causes}: {left}." * bool(left)
        message += " Nor can recurrent layers, transposed convolutions, or layers inside an If or a Loop"
        return Problem.of(Reason.UNSUPPORTED_QUANTIZATION, message, Stage.BUILD)

    def _refusal(self, precision: str, ranges: Ranges, judged: Losses) -> Problem:
        message = (
            f"{precision.upper()} loses too much, even in only {self._extent(ranges)}: on"
            f" {self._requests.held_out_rows} held-out rows, {judged.fault()}"
        )
        if loss := judged.overall:
            message += f". The limits in validation would have to allow {loss}"
        if self._overflow:
            message += f". On the samples, {self._overflow} exceeds the range of FP16: add it to build.keepFp32"
        return Problem.of(Reason.ACCURACY_LOSS, message, Stage.BUILD)
