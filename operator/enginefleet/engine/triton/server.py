"""Runs Triton or `trtllm-serve` on loopback with a candidate repository, started as a pod would start it."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from tritonclient import grpc
from tritonclient.utils import InferenceServerException

from enginefleet.api.interface import Interface
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.arrays import Arrays
from enginefleet.engine.task import Task
from enginefleet.engine.triton.load import Start
from enginefleet.engine.triton.repository import Launch, Repository
from enginefleet.engine.triton.timing import ComputeStats
from enginefleet.serving.command import REPOSITORY_DIRECTORY, openai_command, server_program, triton_command

_PYTHON_REGIONS = "/dev/shm/triton_python_backend_shm_region"


class TritonError(Exception):
    """The server refused the model or a request. The cause is in its log."""


class ServedModel:
    """A gRPC client for one model on the local Triton."""

    def __init__(self, client: grpc.InferenceServerClient, name: str, interface: Interface) -> None:
        self._client, self._name, self._interface = client, name, interface

    def infer(self, inputs: Arrays) -> Arrays:
        """Sends one request. The arrays have the graph's shapes, even where Triton needs `[batch, 1]`."""
        batched, response, answer = self._interface.max_batch_size > 0, self.sender(inputs)(), {}
        for tensor in self._interface.outputs:
            array = response.as_numpy(tensor.name)
            array = array.astype(np.float32) if tensor.datatype == "BF16" else array  # NumPy has no BF16
            answer[tensor.name] = array.reshape(-1) if batched and len(tensor.shape) == 1 else array
        return answer

    def sender(self, inputs: Arrays) -> Callable[[], grpc.InferResult]:
        """Returns a function that sends these inputs. It converts no array, and so adds little to a timing."""
        request = self._encoded(inputs)

        def send() -> grpc.InferResult:
            try:
                return self._client.infer(self._name, request)
            except InferenceServerException as error:
                raise TritonError(f"Triton refused a request: {error}") from error

        return send

    def starter(self, inputs: Arrays) -> Start:
        """Returns a function that sends these inputs, and does not wait for the answer."""
        request = self._encoded(inputs)

        def start(done: Callable[[Exception | None], None]) -> None:
            def answered(result: grpc.InferResult | None, error: InferenceServerException | None) -> None:
                done(error and TritonError(f"Triton refused a request: {error}"))

            self._client.async_infer(self._name, request, answered)

        return start

    def compute_stats(self) -> ComputeStats:
        (counted,) = self._client.get_inference_statistics(self._name).model_stats
        batches = counted.batch_stats
        nanoseconds = sum(b.compute_input.ns + b.compute_infer.ns + b.compute_output.ns for b in batches)
        executions, answered = sum(batch.compute_infer.count for batch in batches), counted.inference_stats.success
        return ComputeStats(executions, nanoseconds / 1e9, answered.count, answered.ns / 1e9)

    def _encoded(self, inputs: Arrays) -> list[grpc.InferInput]:
        request = []
        for tensor in self._interface.inputs:
            array = inputs[tensor.name]
            array = array[:, np.newaxis] if self._interface.max_batch_size and array.ndim == 1 else array
            request.append(grpc.InferInput(tensor.name, list(array.shape), tensor.datatype))
            request[-1].set_data_from_numpy(array)
        return request


@contextmanager
def serve(
    repository: Repository, task: Task, directory: Path, *, copy_source: bool = False
) -> Iterator[grpc.InferenceServerClient]:
    """Starts Triton, and yields a gRPC client for it.

    `copy_source` copies the source's files in place of linking them, since Triton refuses a label file that resolves
    outside its model's directory.
    """
    _write(repository, task, directory, repository.source_files if copy_source else ())
    port, plugins = _free_port(), [plugin.path for plugin in task.revision.runtime.plugins]
    flags = ["--allow-http=false", "--allow-metrics=false", "--grpc-address=127.0.0.1", f"--grpc-port={port}"]
    command = triton_command(repository.launch.to_json(), plugins, [*flags, *["--log-verbose=1"] * task.verbose])
    with (
        _running("Triton", command, repository.launch, directory, port),
        grpc.InferenceServerClient(f"127.0.0.1:{port}") as client,
    ):
        yield client


@contextmanager
def serve_openai(repository: Repository, task: Task, directory: Path) -> Iterator[int]:
    """Starts `trtllm-serve`, and yields its port."""
    _write(repository, task, directory, ())
    port = _free_port()
    flags = [f"--port={port}", *["--log_level=verbose"] * task.verbose]
    command = openai_command(repository.launch.to_json(), "127.0.0.1", flags)
    with _running("trtllm-serve", command, repository.launch, directory, port):
        yield port


def _write(repository: Repository, task: Task, directory: Path, copied: Iterable[str]) -> None:
    assert task.engine is not None
    root = directory / REPOSITORY_DIRECTORY
    copies = {root / name for name in copied}

    def place(target: Path, original: Path) -> None:
        if target in copies:
            shutil.copyfile(original, target)
        else:
            target.symlink_to(original)

    repository.write(root, task.engine, task.source, place)


@contextmanager
def _running(name: str, command: list[str], launch: Launch, directory: Path, port: int) -> Iterator[None]:
    """Starts the server, waits until it listens, and kills it afterwards."""
    for program in (server_program(launch.to_json()), command[0]):
        if not shutil.which(program):
            raise Failure(Reason.RUNTIME_BROKEN, f"the builder image has no {program} on its PATH")
    with subprocess.Popen(command, cwd=directory, env=os.environ | launch.environment) as server:
        try:
            _wait_for_port(server, port, name)
            yield
        finally:
            _kill(server.pid)  # an orderly exit takes seconds


def _kill(pid: int) -> None:
    """Kills the server with its MPI ranks and Python models, and removes the shared memory that the latter leave."""
    try:
        server = psutil.Process(pid)
        processes = [server, *server.children(recursive=True)]
    except psutil.NoSuchProcess:
        return
    regions: set[str] = set()
    for process in processes:
        with suppress(psutil.Error):
            regions |= {region.path for region in process.memory_maps() if region.path.startswith(_PYTHON_REGIONS)}
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    for region in regions:
        Path(region).unlink(missing_ok=True)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
        return port


def _wait_for_port(server: subprocess.Popen[bytes], port: int, name: str) -> None:
    """Waits until the server listens, which it does once the model has loaded. The agent's timeout ends a hang."""
    while server.poll() is None:
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    raise TritonError(f"{name} exited with status {server.returncode} while loading the model")
