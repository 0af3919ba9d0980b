"""Apply `field_table.py` to a configuration: refuse it, strip it for an engine, or name what changes. Pure."""

import posixpath
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.model_repository.config.field_table import (
    FIELD_RULES,
    UNKNOWN_FIELD_RULES,
    FieldRule,
    FieldRules,
    Handling,
)
from enginefleet.engine.model_repository.config.pbtxt import Config, invalid
from enginefleet.engine.model_repository.report import Note
from enginefleet.engine.triton.config import CONFIG_FILE
from enginefleet.serving.command import REPOSITORY_DIRECTORY

_LEFT_OUT = (Handling.REWRITTEN, Handling.OPTION, Handling.DROPPED)
_LONGEST_PATH = 1024


@dataclass(frozen=True)
class StatedField:
    """A field or a map's entry that a configuration states."""

    path: str
    value: Any
    outcome: FieldRule
    remove: Callable[[], object]

    @property
    def name(self) -> str:
        """An accelerator's whole path would fill a line."""
        return self.path.removeprefix("optimization.execution_accelerators.")


def stated_fields(message: Any, *, for_engine: bool, prefix: str = "") -> Iterator[StatedField]:
    """Parents first. What lies inside a field that is named or refused as a whole is passed over."""

    def outcome_of(decision: FieldRules) -> FieldRule:
        return decision.engine if for_engine else decision.carried

    for field, value in message.ListFields():
        path = prefix + field.name
        outcome = outcome_of(FIELD_RULES.get(path, UNKNOWN_FIELD_RULES))
        yield StatedField(path, value, outcome, partial(message.ClearField, field.name))
        if outcome.fate not in (Handling.WORKS, Handling.REWRITTEN) or not field.message_type:
            continue
        if other_keys := FIELD_RULES.get(f"{path}[*]"):
            for key in sorted(value):
                own = outcome_of(FIELD_RULES.get(f"{path}[{key}]", other_keys))
                text = getattr(value[key], "string_value", value[key])
                yield StatedField(f"{path}[{key}]", text, own, partial(value.pop, key))
            continue
        is_map = field.message_type.GetOptions().map_entry
        for inner in value.values() if is_map else [value] if hasattr(value, "ListFields") else value:
            if hasattr(inner, "ListFields"):
                yield from stated_fields(inner, for_engine=for_engine, prefix=f"{path}.")


def check_servable(config: Config) -> None:
    for setting in stated_fields(config, for_engine=False):
        if setting.outcome.fate is Handling.REFUSED:
            raise invalid(f"{CONFIG_FILE} has {setting.name}, but {setting.outcome.why}")


def check_for_engine(config: Config) -> None:
    for setting in stated_fields(config, for_engine=True):
        if setting.outcome.fate is Handling.NEEDS_ONNX_RUNTIME:
            message = f"its {CONFIG_FILE} has {setting.name}, and {setting.outcome.why}"
            raise Failure(Reason.UNSUPPORTED_DATA_TYPE, message)


def strip_for_engine(config: Config) -> None:
    for setting in reversed([*stated_fields(config, for_engine=True)]):
        if setting.outcome.fate in _LEFT_OUT:
            setting.remove()


def field_notes(config: Config, files: Collection[str], *, for_engine: bool) -> Iterator[Note]:
    """`files` are those of the pod's repository."""
    for setting in stated_fields(config, for_engine=for_engine):
        if setting.outcome.fate in (Handling.DROPPED, Handling.NAMED):
            yield Note(setting.name, setting.outcome.why)
        elif setting.outcome.fate is Handling.PATH:
            for text in [setting.value] if isinstance(setting.value, str) else setting.value:
                if why := _why_not_found(text, files):
                    yield Note(setting.name, why)


def _why_not_found(text: str, files: Collection[str]) -> str | None:
    """None for what is no path, or one that the pod has."""
    if len(text) > _LONGEST_PATH or "://" in text or text.startswith("$$TRITON_MODEL_DIRECTORY") or "/" not in text:
        return None
    parts, firsts = posixpath.normpath(text).split("/"), {file.partition("/")[0] for file in files}
    tails = ("/".join(parts[start:]) for start, part in enumerate(parts) if part in firsts)
    own = next((tail for tail in tails if any(f"{file}/".startswith(f"{tail}/") for file in files)), None)
    if own and (text.startswith(("/", ".")) or "/" in own):
        there = f"{REPOSITORY_DIRECTORY}/{own}"
        return None if "/".join(parts) == there else f"in the pod, {text!r} is the relative path {there!r}: write that"
    if text.startswith(("/", "./", "../")):
        return f"{text!r} is not in the repository, so the pod has it only if the runtime's image does"
    return None
