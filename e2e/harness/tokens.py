"""A model's tokens as an administrator finds and rotates them."""

import secrets
import ssl

import urllib3

from e2e.cluster.shell import wait_until
from e2e.harness.lab import Lab
from enginefleet.api.gpunode import GpuNode
from enginefleet.api.names import ROTATE_ANNOTATION
from enginefleet.kube import kinds
from enginefleet.transfer.server import TOKEN_HEADER


def transfer_token(lab: Lab, node: str, name: str) -> str:
    spec = GpuNode.model_validate(lab.kube.get(kinds.GPU_NODE, "", node)).spec
    (token,) = {job.token for job in spec.revisions if (job.namespace, job.model) == (lab.namespace, name)}
    return token


def rotate(lab: Lab, name: str) -> None:
    old = lab.model(name).status.log_token
    lab.kubectl("annotate", "imodel", name, f"{ROTATE_ANNOTATION}={secrets.token_hex(4)}", "--overwrite")
    wait_until("a new log token", lambda: lab.model(name).status.log_token != old)


def opened_by(lab: Lab, node: str, paths: dict[str, str], token: str) -> list[str]:
    """The names of those paths that the node's agent serves for this token."""
    agent = lab.agent(node)
    with urllib3.PoolManager(cert_reqs=ssl.CERT_NONE, assert_fingerprint=agent.certificate) as peer:
        answers = {
            name: peer.request("GET", f"{agent.url}/{path}", headers={TOKEN_HEADER: token}).status
            for name, path in paths.items()
        }
    assert set(answers.values()) <= {200, 404}
    return [name for name, status in answers.items() if status == 200]


def paths_of(lab: Lab, name: str, gpu_class: str = "l4-sm89") -> dict[str, str]:
    revision = lab.model(name).status.history.deployed.revision
    return {
        "source": f"sources/{revision.source_key(lab.namespace)}",
        "engine": f"engines/{revision.engine_key(lab.namespace, gpu_class)}",
        "log": f"logs/{revision.name}/{gpu_class}",
    }
