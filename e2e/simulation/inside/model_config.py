"""Holds a Triton configuration and its requests against a plan, as the real TensorRT backend does."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..plan import Header, Tensor

Config = Mapping[str, Any]
Profile = Mapping[str, list[list[int]]]


class MismatchError(Exception):
    pass


def loaded_profiles(config: Config, header: Header) -> list[Profile]:
    """The profiles that the configuration loads, after checking all of it."""
    profiles = [_profile(config, header, name) for name in config["instance_group"][0].get("profile") or ["0"]]
    for side, tensors in (("input", header.inputs), ("output", header.outputs)):
        for entry in config[side]:
            _check_tensor(config, side, entry, tensors)
    if unconfigured := sorted(set(header.inputs) - {entry["name"] for entry in config["input"]}):
        raise MismatchError(f"expected configuration for input '{unconfigured[0]}' for {config['name']}")
    if wanted := config["max_batch_size"]:
        supported = max(min(largest[0] for _, _, largest in profile.values()) for profile in profiles)
        if wanted > supported:
            raise MismatchError(
                f"model '{config['name']}': configuration specified max-batch {wanted} "
                f"but TensorRT engine only supports max-batch {supported}"
            )
    for entry in config["input"]:
        for profile in profiles:
            if problem := _outside(profile[entry["name"]], _full_shape(config, entry)):
                raise MismatchError(
                    f"model configuration specified invalid shape for input '{entry['name']}' "
                    f"for {config['name']}. Error details: {problem}"
                )
    return profiles


def check_request(instance: str, profiles: Sequence[Profile], shapes: Mapping[str, Sequence[int]]) -> None:
    """One profile must hold the shapes of all inputs."""
    for profile in profiles:
        problems = [(name, text) for name, shape in shapes.items() if (text := _outside(profile[name], shape))]
        if not problems:
            return
    name, text = problems[0]
    raise MismatchError(f"request specifies invalid shape for input '{name}' for {instance}. Error details: {text}")


def _profile(config: Config, header: Header, name: str) -> Profile:
    if not name.isdigit():
        raise MismatchError(f"unable to parse '{name}' as the index of an optimization profile")
    if int(name) >= len(header.profiles):
        raise MismatchError(
            f"Can not set the specified optimization profile {name}[{name}] for {config['name']}. "
            f"Expected optimization profile index range 0-{len(header.profiles) - 1}"
        )
    return header.profiles[int(name)]


def _check_tensor(config: Config, side: str, entry: Config, tensors: Mapping[str, Tensor]) -> None:
    name = entry["name"]
    if name not in tensors:
        raise MismatchError(f"unexpected inference {side} '{name}', allowed {side}s are: {', '.join(tensors)}")
    tensor, shape = tensors[name], _full_shape(config, entry)
    if entry["data_type"] != tensor.datatype:
        raise MismatchError(
            f"unexpected datatype {tensor.datatype} for inference {side} '{name}', "
            f"expecting {entry['data_type']} for {config['name']}"
        )
    subject = f"model '{config['name']}', tensor '{name}'"
    if config["max_batch_size"] and tensor.shape[:1] != [-1]:
        raise MismatchError(
            f"{subject}: for the model to support batching the shape should have at least 1 dimension "
            f"and the first dimension must be -1; but shape expected by the model is {_text(tensor.shape)}"
        )
    if len(shape) != len(tensor.shape) or any(a not in (-1, b) for a, b in zip(tensor.shape, shape, strict=True)):
        raise MismatchError(
            f"{subject}: the model expects {len(tensor.shape)} dimensions (shape {_text(tensor.shape)}) "
            f"but the model configuration specifies {len(shape)} dimensions (shape {_text(shape)})"
        )


def _full_shape(config: Config, entry: Config) -> list[int]:
    dims = entry["reshape"].get("shape", []) if "reshape" in entry else entry["dims"]
    return [-1] * bool(config["max_batch_size"]) + [int(size) for size in dims]


def _outside(limits: list[list[int]], shape: Sequence[int]) -> str | None:
    smallest, _, largest = limits
    for axis, (low, size, high) in enumerate(zip(smallest, shape, largest, strict=True)):
        if size != -1 and not low <= size <= high:
            limit = f"between {low} and {high}"
            return f"model expected the shape of dimension {axis} to be {limit} but received {size}"
    return None


def _text(shape: Sequence[int]) -> str:
    return f"[{','.join(map(str, shape))}]"
