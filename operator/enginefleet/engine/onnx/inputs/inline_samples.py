"""Checks the samples that a manifest lists against the model's inputs. It needs neither NumPy nor ONNX."""

from collections.abc import Mapping, Sequence

from enginefleet.api.interface import Tensor
from enginefleet.api.spec.build import SampleTensor, Validation
from enginefleet.diagnosis import FieldFailure, Reason

_INTEGER_RANGES = {
    "BOOL": (0, 1),
    "UINT8": (0, 255),
    "INT8": (-128, 127),
    "INT32": (-(2**31), 2**31 - 1),
    "INT64": (-(2**63), 2**63 - 1),
}


def check_samples(inputs: Sequence[Tensor], validation: Validation) -> None:
    for index, sample in enumerate(validation.samples):
        if message := _sample_error(inputs, sample):
            field = f"spec.validation.samples[{index}]"
            raise FieldFailure(Reason.INVALID_SAMPLES, field, f"sample {index} {message}")


def _sample_error(inputs: Sequence[Tensor], sample: Mapping[str, SampleTensor]) -> str | None:
    names = [tensor.name for tensor in inputs]
    if sample.keys() != set(names):
        return f"gives {', '.join(sample) or 'nothing'}, but the model's inputs are {', '.join(names)}"
    for tensor in inputs:
        given = sample[tensor.name]
        if len(given.shape) != len(tensor.shape):
            return f"gives {tensor.name!r} the shape {given.shape}, but the model has {tensor.shape}"
        if not given.is_whole:
            return f"gives {tensor.name!r} {len(given.data)} values for the shape {given.shape}"
        if limits := _INTEGER_RANGES.get(tensor.datatype):
            for value in given.data:
                if not (value.is_integer() and limits[0] <= value <= limits[1]):
                    return f"gives {tensor.name!r} the value {value:g}, which its type {tensor.datatype} cannot hold"
    return None
