"""`python -m e2e.real_models [WORD...]` remakes the table in docs/real-models.md, or prints the rows that match."""

import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from e2e import builder_cli, images
from e2e.cluster.shell import REPOSITORY
from e2e.real_models.catalog import MODELS, RealModel
from enginefleet.api.build import EngineOptions
from enginefleet.diagnosis import Failure
from enginefleet.engine.accuracy import relative_error
from enginefleet.engine.cases import shapes_of
from enginefleet.engine.graph import check_model
from enginefleet.engine.prepare import prepare
from enginefleet.engine.profiles import fits
from enginefleet.engine.reference import Reference
from enginefleet.engine.task import MODEL_FILE
from tests.unit.engine.half import HalfPrecision

PAGE = REPOSITORY / "docs/real-models.md"
_COLUMNS = ("Model", "Kind", "From", "Derived profile", "Joined", "URI alone", "With FP16", "FP16's error")
_TABLE = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)


def row(model: RealModel, image: str, scratch: Path) -> str:
    path = model.file.path()

    def build(name: str, spec: dict | None) -> dict:
        answer = builder_cli.build(scratch / name, path, "--output=json", spec=spec, image=image).json
        for problem in answer["problems"]:
            print(f"{model.name}, {name}: {problem['reason']}: {problem['message']}", file=sys.stderr)
        return answer

    alone = build("alone", None)
    half = build("fp16", {"build": {"precision": "fp16"}}) if alone["valid"] else None
    profile, error = _in_fp16(model, path, scratch)
    joined = ("yes" if alone["dynamicBatching"] else "no") if alone["valid"] else ""
    return _line(model.name, model.kind, model.file, profile, joined, _verdict(alone), _verdict(half), error)


def _in_fp16(model: RealModel, path: Path, scratch: Path) -> tuple[str, str]:
    """The derived profile, and the largest relative error of an output on the real input."""
    try:
        decisions = prepare(path, EngineOptions(precision="fp16"), scratch)
    except Failure:
        return "", ""
    ranges = {}
    for name, shapes in decisions.profiles[0].items():
        axes = (str(low) if low == high else f"{low}-{high}" for low, high in zip(shapes.min, shapes.max, strict=True))
        ranges[name] = f"[{', '.join(axes)}]"
    profile = " ".join(dict.fromkeys(ranges.values()))
    if not model.real_input:
        return profile, ""
    inputs = dict(zip((tensor.name for tensor in check_model(path)), model.real_input(), strict=True))
    expected, actual = Reference(path).run(inputs), HalfPrecision(scratch / MODEL_FILE).infer(inputs)
    if any(actual[name].shape != expected[name].shape for name in expected):
        return profile, "another shape"
    error = np.max([relative_error(actual[name], expected[name]) for name in expected])
    is_taken = fits(shapes_of(inputs), decisions.profiles[0])
    return profile, f"{error:.2g}" + ("" if is_taken else ", on an input outside the profile")


def _verdict(answer: dict | None) -> str:
    return "" if answer is None else "serves" if answer["valid"] else f"`{answer['problems'][0]['reason']}`"


def _line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |\n"


def main(words: list[str]) -> None:
    image, table = images.builder_image(), _line(*_COLUMNS) + f"|{'---|' * len(_COLUMNS)}\n"
    for model in MODELS:
        if not words or any(word.lower() in model.name.lower() for word in words):
            with TemporaryDirectory() as scratch:
                table += (line := row(model, image, Path(scratch)))
            print(line, end="", flush=True)
    if not words:
        PAGE.write_text(_TABLE.sub(lambda _: table, PAGE.read_text()))


if __name__ == "__main__":
    main(sys.argv[1:])
