"""Calls a language model over Triton's gRPC protocol, to generate text and to count a prompt's tokens."""

import queue
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tritonclient import grpc
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from enginefleet.api.interface import Interface
from enginefleet.engine.llm.repository import engine_steps, ensemble
from enginefleet.engine.triton.server import TritonError


class TritonGenerator:
    def __init__(self, client: grpc.InferenceServerClient, name: str, interface: Interface) -> None:
        self._client, self._name, self._interface = client, name, interface

    def generate(self, prompt: str, tokens: int, copies: int = 1) -> list[str]:
        """Sends all the copies before it waits for any, so that they run as one batch."""
        return self._ask(prompt, tokens, copies, {ensemble.MIN_TOKENS: [tokens]})

    def complete(self, prompt: str, tokens: int) -> str:
        return self._ask(prompt, tokens, 1, {"top_k": [1]})[0]

    def _ask(self, prompt: str, tokens: int, copies: int, settings: dict[str, Any]) -> list[str]:
        values = {ensemble.PROMPT: [prompt], ensemble.MAX_TOKENS: [tokens], ensemble.ANSWER_ONLY: [True]}
        request = self._request(values | settings | self._images())
        replies: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()
        for _ in range(copies):
            self._client.async_infer(self._name, request, lambda result, error: replies.put((result, error)))
        results, errors = zip(*(replies.get() for _ in range(copies)), strict=True)
        if error := next(filter(None, errors), None):
            raise TritonError(error.message())
        return [result.as_numpy(ensemble.ANSWER).item().decode(errors="replace") for result in results]

    def _images(self) -> dict[str, Any]:
        """Returns as many images as a request may have, filled with noise at the scale of normalized pixels."""
        ranges = [item for accepted in self._interface.accepted_shapes for item in accepted.items()]
        return {name: np.random.default_rng(0).standard_normal(shapes.max) for name, shapes in ranges}

    def _request(self, values: Mapping[str, Any]) -> list[grpc.InferInput]:
        return [_input(t.name, t.datatype, values[t.name]) for t in self._interface.inputs if t.name in values]


def count_by_preprocessor(client: grpc.InferenceServerClient, prompts: Sequence[str]) -> list[int]:
    """Returns each prompt's length, including the visual tokens and the template that the preprocessor adds."""
    counts = []
    for prompt in prompts:
        request = [_input(engine_steps.QUERY, "BYTES", [[prompt]]), _input(engine_steps.OUTPUT_LENGTH, "INT32", [[1]])]
        wanted = [grpc.InferRequestedOutput(engine_steps.INPUT_LENGTH)]
        try:
            response = client.infer(engine_steps.PREPROCESSING, request, outputs=wanted)
        except InferenceServerException as error:
            raise TritonError(f"the preprocessor refused a prompt: {error.message()}") from error
        counts.append(response.as_numpy(engine_steps.INPUT_LENGTH).item())
    return counts


def _input(name: str, datatype: str, values: object) -> grpc.InferInput:
    array = np.asarray(values, triton_to_np_dtype(datatype))
    return grpc.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array)
