"""Translates the settings of ONNX Runtime's TensorRT accelerator into the options of `spec.models`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from enginefleet.api.spec.build import EngineOptions
from enginefleet.api.spec.repository import ModelOptions
from enginefleet.engine.model_repository.config.field_table import Handling
from enginefleet.engine.model_repository.config.fields import stated_fields
from enginefleet.engine.model_repository.config.pbtxt import Config
from enginefleet.engine.model_repository.report import Note
from enginefleet.engine.profiles.from_spec import CORNERS


def _precision(mode: str) -> str | None:
    """Returns no precision for FP32, since the accelerator's FP32 allows TF32, as an engine without one does."""
    return {"FP16": "fp16", "FP32": None}[mode]


def _profiles(*corners: str) -> list[dict[str, dict[str, list[int]]]]:
    """Parses shapes such as `a:1x3,b:1`. A name that is repeated begins the next profile."""
    profiles: list[dict[str, dict[str, list[int]]]] = []
    for corner, text in zip(CORNERS, corners, strict=True):
        seen: list[str] = []
        for name, _, shape in (entry.strip().rpartition(":") for entry in text.split(",")):
            if (index := seen.count(name)) == len(profiles):
                profiles.append({})
            profiles[index].setdefault(name, {})[corner] = [int(size) for size in shape.split("x")]
            seen.append(name)
    return profiles


_OPTIONS: dict[str, tuple[tuple[str, ...], Callable[..., Any]]] = {
    "precision": (("precision_mode",), _precision),
    "workspace_mib": (("max_workspace_size_bytes",), lambda size: -(-int(size) >> 20) or None),
    "optimization_level": (("trt_builder_optimization_level",), int),
    "profiles": (tuple(f"trt_profile_{corner}_shapes" for corner in CORNERS), _profiles),
}


def _stated(config: Config) -> dict[str, Any]:
    found = (setting for setting in stated_fields(config, for_engine=True) if setting.rule.handling is Handling.OPTION)
    return {setting.path.partition("[")[2].removesuffix("]"): setting for setting in found}


def _translated(stated: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options, without those whose values a spec cannot express."""
    options = {}
    for option, (keys, translate) in _OPTIONS.items():
        with suppress(KeyError, ValueError):  # pydantic's errors among them
            own = ModelOptions.model_validate({option: translate(*(stated[key].value for key in keys))})
            options[option] = getattr(own, option)
    return options


def accelerator_options(config: Config) -> ModelOptions:
    return ModelOptions(**_translated(_stated(config)))


def accelerator_notes(config: Config, built: EngineOptions) -> Iterator[Note]:
    """Yields a warning for each accelerator setting that the engine's options do not follow."""
    stated = _stated(config)
    translated = _translated(stated)
    for option, (keys, _) in _OPTIONS.items():
        field, wanted, used = ModelOptions.model_fields[option].alias, translated.get(option), getattr(built, option)
        for setting in (stated[key] for key in keys if key in stated):
            if option not in translated:
                yield Note(setting.name, f"{setting.value!r} is not a valid value for `{field}` in spec.models")
            elif option == "profiles" and wanted != used:
                yield Note(setting.name, "the engine has other profiles, which `profiles` in spec.models can set")
            elif wanted not in (None, used):
                yield Note(setting.name, f"the engine follows this only with `{field}: {wanted}` in spec.models")
