"""A whole agent on one GPU. Its probes' answers are given, and its subprocesses are shell scripts."""

import json
import threading
import time
from dataclasses import replace
from pathlib import Path

from enginefleet.agent.cache.runtime_cache import RuntimeCache
from enginefleet.agent.cache.tokens import AssignedTokens
from enginefleet.agent.jobs.engine_job import EngineJob
from enginefleet.agent.reconciler import Agent
from enginefleet.agent.settings import AgentSettings
from enginefleet.api.gpunode import GpuNodeSpec, Offer
from enginefleet.api.interface import Interface, Measurements
from enginefleet.engine.task import VerificationResult
from enginefleet.engine.triton.repository import Repository
from enginefleet.transfer.certificate import create_certificate
from enginefleet.transfer.server import TransferServer, base_url
from enginefleet.transfer.tree import tree_digest
from tests.unit.agent.builders import RUNTIME

_VERIFIED = VerificationResult(
    repository=Repository(engine_files={"m/1/model.plan": "model.plan"}),
    interface=Interface(inputs=[], outputs=[]),
    measurements=Measurements(),
)
_BUILD = """mkdir engine; echo plan >engine/model.plan; echo '{"buildSeconds": 1}' >engine/built.json"""
_VERIFY = f"echo '{_VERIFIED.model_dump_json()}' >verified.json"
_CARD = {"uuid": "GPU-a", "product": "NVIDIA L4", "sm": 89, "total_bytes": 20 << 30, "free_bytes": 20 << 30}


def until(condition):
    deadline = time.monotonic() + 15
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


class Node:
    def __init__(self, directory: Path) -> None:
        self.directory, self.python = directory, directory / "python"
        self.answers = {
            "runtime": {"tensorrt": RUNTIME.tensorrt_version, "tensorrt_llm": None, "cuda_major": 13},
            "nvml": {"driver": "580", "cuda": 13000, "gpus": [_CARD], "errors": []},
            "cuda": {"memory_pools": True},
        }
        self.requests: list[str] = []
        self.spec = GpuNodeSpec()
        self.subprocesses()
        self.settings = AgentSettings(
            "one", "default", RUNTIME, directory / "cache", 1 << 30, "127.0.0.1", 0, None, None, None, 0, 8 << 30
        )
        self.restart()
        self._certificate = create_certificate(directory / "identity.pem")
        self.server = TransferServer("127.0.0.1", 0, directory / "identity.pem", self._lookup)
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()

    def restart(self, earlier=None, **settings) -> None:
        self.settings = replace(self.settings, **settings)
        self.cache = RuntimeCache(
            self.settings.cache / "default", self.settings.cache_quota_bytes, AssignedTokens(lambda: self.spec)
        )
        self.agent = Agent(self.settings, self.cache, earlier, lambda: None)

    def subprocesses(self, build=_BUILD, verify=_VERIFY, store="", compare="", calibrate="", load="") -> None:
        cases = f"*build) read -r task; {build};; *verify) read -r task; {verify};; *store*) {store};;"
        cases += f" *comparison*) read -r task; {compare};;"
        cases += f" *calibrate) read -r task; {calibrate};; *load) read -r task; {load};;"
        self.python.write_text(f'#!/bin/sh\ncase "$*" in {cases} esac\n')
        self.python.chmod(0o755)

    def recording(self, name: str) -> str:
        """Returns a shell command that notes a step's GPU and task for `runs`."""
        (record := self.directory / f"{name}.runs").touch()
        record.chmod(0o666)
        return f"""printf '["%s", %s]\\n' "$CUDA_VISIBLE_DEVICES" "$task" >>{record}"""

    def runs(self, name: str) -> list:
        return [json.loads(line) for line in (self.directory / f"{name}.runs").read_text().split("\n")[:-1]]

    def offer(self, name: str, size: int = 10) -> Offer:
        (files := self.directory / "offered" / name).mkdir(parents=True)
        (files / "file").write_bytes(bytes(size))
        url = f"{base_url('127.0.0.1', self.server.server_port)}/{name}"
        return Offer(url=url, certificate=self._certificate, token="", digest=tree_digest(files))

    def assign(self, *assignments, retain=()) -> None:
        self.spec = GpuNodeSpec(revisions=list(assignments), retain=list(retain))

    def report(self):
        return self.agent.reconcile(self.spec)

    def until(self, state: str):
        """Returns the first engine's report, once it has this state."""
        deadline = time.monotonic() + 15
        while (engine := self.report().engines[0]).state != state:
            assert time.monotonic() < deadline, engine
            time.sleep(0.02)
        job = self.agent._job
        if state == "Ready" and type(job) is EngineJob and job.assigned.key == (engine.revision, engine.gpu_class):
            job.join(2)  # it publishes a moment before it ends
        return engine

    def _lookup(self, path: str, _: str) -> Path:
        self.requests.append(path)
        return self.directory / "offered" / path.lstrip("/")
