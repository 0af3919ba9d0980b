"""Runs in a builder image: builds and verifies /job/task.json as the agent would, then asks for text over HTTP."""

import json
import os
import socket
import subprocess
import tempfile
import threading
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from enginefleet.agent.gpus.probe import probe_runtime
from enginefleet.agent.sandbox.runner import Sandbox
from enginefleet.diagnosis import Failure
from enginefleet.engine.task import ENGINE_DIRECTORY, VERIFIED_FILE, Task, VerificationResult
from enginefleet.serving.command import triton_command

JOB = Path("/job")


def deliver(task: Task, work: Path) -> dict:
    gpus = [gpu["uuid"] for gpu in json.loads((JOB / "gpus.json").read_text())["gpus"]]
    sandbox = Sandbox(gpus, 540, None, JOB / "log", threading.Event(), lambda *_: None)
    for name in ("build", "verify"):
        (work / name).mkdir()
        with sandbox.prepare(f"enginefleet.engine.llm.{name}", work / name) as child:
            child.run(task.replace(engine=work / "build" / ENGINE_DIRECTORY))
        for config in (work / name).glob(f"{ENGINE_DIRECTORY}/language/config.json"):
            built = json.loads(config.read_text())
            built["pretrained_config"] |= json.loads((JOB / "misread.json").read_text())
            config.write_text(json.dumps(built))
    verified = VerificationResult.model_validate_json((work / "verify" / VERIFIED_FILE).read_bytes())
    takes_images = bool(verified.interface.accepted_shapes)
    return {"verified": verified.to_json(), "answer": None if takes_images else ask(task, verified, work / "verify")}


def ask(task: Task, verified: VerificationResult, directory: Path) -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = ["--allow-grpc=false", "--allow-metrics=false", "--http-address=127.0.0.1", f"--http-port={port}"]
    launch = verified.repository.launch
    command = triton_command(launch.to_json(), [], flags)
    with subprocess.Popen(command, cwd=directory, env=os.environ | launch.environment) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            body = json.dumps({"text_input": "a, a.", "max_tokens": 5, "temperature": 0.5, "top_k": 3}).encode()
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://127.0.0.1:{port}/v2/models/{task.model}/generate", body) as reply:
                return json.load(reply)["text_output"]
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o755)
        try:
            outcome = deliver(Task.model_validate_json((JOB / "task.json").read_bytes()), Path(scratch))
        except Failure as failure:
            outcome = {"reason": failure.reason, "message": failure.message}
    (JOB / "outcome.json").write_text(json.dumps(outcome | {"runtime": probe_runtime()}))
