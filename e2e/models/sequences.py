"""A repository that sums each sequence, and the ordinary ways in which clients send it a step."""

import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
import requests
from tritonclient import grpc, http
from tritonclient.utils import InferenceServerException

_PORTS = """
input { name: "x" data_type: TYPE_INT32 dims: [-1] }
output { name: "sum" data_type: TYPE_INT32 dims: [1] }
output { name: "pod" data_type: TYPE_INT32 dims: [1] }
"""
_SUM = """
import random

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        self.sums, self.pod = {}, random.randrange(1 << 31)

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        key, is_start = request.correlation_id(), request.flags() & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
        x = triton.get_input_tensor_by_name(request, "x").as_numpy()
        self.sums[key] = x.sum() + (0 if is_start else self.sums[key])
        values = {"sum": self.sums[key], "pod": self.pod}
        return triton.InferenceResponse([triton.Tensor(n, np.array([v], np.int32)) for n, v in values.items()])
"""
_CALLER = """
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        sequence = {"correlation_id": request.correlation_id(), "flags": request.flags()}
        reply = triton.InferenceRequest(
            model_name="sum", requested_output_names=["sum", "pod"], inputs=request.inputs(), **sequence
        ).exec()
        return triton.InferenceResponse(reply.output_tensors(), reply.error() if reply.has_error() else None)
"""
_STEP = """step { model_name: "sum" model_version: -1 input_map { key: "x" value: "x" }
  output_map { key: "sum" value: "sum" } output_map { key: "pod" value: "pod" } }"""
MODELS = ("sum", "pipeline", "caller")


def repository(idle_seconds: int) -> dict[str, bytes | str]:
    """`pipeline` is an ensemble, and `caller` uses BLS."""
    batcher = f"max_sequence_idle_microseconds: {idle_seconds}000000 oldest {{ max_candidate_sequences: 1000 }}"
    on_cpu = 'backend: "python" instance_group { kind: KIND_CPU }'
    return {
        "sum/config.pbtxt": f"{on_cpu} {_PORTS} sequence_batching {{ {batcher} }}",
        "sum/1/model.py": _SUM,
        "caller/config.pbtxt": f"{on_cpu} {_PORTS}",
        "caller/1/model.py": _CALLER,
        "pipeline/config.pbtxt": f'platform: "ensemble" {_PORTS} ensemble_scheduling {{ {_STEP} }}',
        "pipeline/1/.keep": "",
    }


class Answer(NamedTuple):
    sum: int
    pod: int


Step = Callable[..., Answer | None]
"""Takes a host, a model, a sequence's ID, a number to add, and `start`. None stands for an error."""
_SECONDS = 30


def _input(protocol, value: int, size: int = 1, **options):
    tensor = protocol.InferInput("x", [size], "INT32")
    return [tensor.set_data_from_numpy(np.array([value] + [0] * (size - 1), np.int32), **options)]


def _answer(result) -> Answer:
    return Answer(*(int(result.as_numpy(name)[0]) for name in Answer._fields))


def _plain(host, model, sequence, value, start=False):
    """The ID comes last, after more JSON than a proxy buffers."""
    tensor = {"name": "x", "datatype": "INT32", "shape": [20_000], "data": [value] + [0] * 19_999}
    body = {"inputs": [tensor], "parameters": {"sequence_id": sequence, "sequence_start": start}}
    reply = requests.post(f"http://{host}:8000/v2/models/{model}/infer", json=body, timeout=_SECONDS)
    return Answer(**{out["name"]: out["data"][0] for out in reply.json()["outputs"]}) if reply.ok else None


def _http(host, model, sequence, value, start=False, *, binary=True, **options):
    with http.InferenceServerClient(f"{host}:8000") as client:
        inputs = _input(http, value, binary_data=binary)
        try:
            return _answer(client.infer(model, inputs, sequence_id=sequence, sequence_start=start, **options))
        except InferenceServerException:
            return None


def _own_channel(host):
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    return grpc.InferenceServerClient(f"{host}:8001", channel_args=options)


def _unary(host, model, sequence, value, start=False, **options):
    with _own_channel(host) as client:
        options |= {"sequence_id": sequence, "sequence_start": start, "client_timeout": _SECONDS}
        try:
            return _answer(client.infer(model, _input(grpc, value), **options))
        except InferenceServerException:
            return None


@contextmanager
def stream(host: str, size: int = 1, **options) -> Iterator[Step]:
    """Its steps take no host."""
    replies = SimpleQueue()

    def step(model, sequence, value, start=False):
        client.async_stream_infer(model, _input(grpc, value, size), sequence_id=sequence, sequence_start=start)
        result = replies.get(timeout=_SECONDS)
        return result and _answer(result)

    with _own_channel(host) as client:
        client.start_stream(lambda result, error: replies.put(result), **options)
        yield step


def _new_stream(host, model, sequence, value, start=False, **options):
    with stream(host, **options) as step:
        return step(model, sequence, value, start)


# Each makes a new connection for every step.
SINGLE_REQUESTS: dict[str, Step] = {
    "plain": _plain,
    "json": partial(_http, binary=False),
    "binary": _http,
    "gzip": partial(_http, request_compression_algorithm="gzip"),
    "unary": _unary,
    "unary gzip": partial(_unary, compression_algorithm="gzip"),
}
STREAMS: dict[str, Step] = {
    "stream": _new_stream,
    "large stream": partial(_new_stream, size=100_000),
    "stream gzip": partial(_new_stream, size=1000, compression_algorithm="gzip"),
}
CLIENTS = SINGLE_REQUESTS | STREAMS
IDS = itertools.count(1)


def check_every_client(hosts: list[str]) -> None:
    """Each step goes to the next of the hosts."""
    for (name, send), model in itertools.product(CLIENTS.items(), MODELS):
        for sequence in (next(IDS), f"call é {next(IDS)}"):
            answers = [send(hosts[at % len(hosts)], model, sequence, 1, start=not at) for at in range(4)]
            assert [answer and answer.sum for answer in answers] == [1, 2, 3, 4], (name, model)


def pods_reached(send: Step, host: str) -> int:
    return len({send(host, "sum", next(IDS), 1, start=True).pod for _ in range(30)})


@contextmanager
def never_a_wrong_sum(hosts: list[str], streams: int, pause: float) -> Iterator[None]:
    """The clients go on after an error, and half of them start their IDs anew without having ended them."""
    is_over = threading.Event()

    def client(send: Step, length: int) -> list[tuple[int, Answer]]:
        sequence, answers = next(IDS), []
        for at in itertools.takewhile(lambda _: not is_over.wait(pause), itertools.count()):
            if answer := send(hosts[at % len(hosts)], "sum", sequence, 1, start=at % length == 0):
                answers.append((at % length + 1, answer))
        return answers

    kinds = [_plain, SINGLE_REQUESTS["gzip"], _unary, *[_new_stream] * streams]
    with ThreadPoolExecutor(2 * len(kinds)) as pool:
        clients = [pool.submit(client, send, length) for send in kinds for length in (7, 1_000_000)]
        try:
            yield
        finally:
            is_over.set()
    for answers in (found.result() for found in clients):
        assert answers
        assert [(expected, answer) for expected, answer in answers if answer.sum != expected] == []
