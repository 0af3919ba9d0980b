"""The commands, for a tenant with only the `admin` role of a `restricted` namespace, and for the administrator."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager

import pytest
import yaml

from e2e.cluster import toolchain
from e2e.cluster.shell import CommandError, run
from e2e.harness.fleet import CLI, SYSTEM
from e2e.models import tiny
from e2e.simulation import gpus
from enginefleet.cli.commands.logs import RELAY
from enginefleet.kube import kinds
from enginefleet.kube.client import ApiError, Kube
from enginefleet.transfer.server import TOKEN_HEADER
from tests.onnx_models import parse

# One input of each kind that a request spells differently: plain, only in binary, and with an added axis.
AWKWARD = """g (float[n, 4] x, float16[n, 4] half, int32[n] mask) => (float[n, 4] y, float[n] kept) {
    wide = Cast<to = 1>(half)
    y = Add(x, wide)
    kept = Cast<to = 1>(mask)
}"""


def tenant_of(lab, directory):
    lab.kubectl("create", "serviceaccount", "tenant")
    lab.kubectl("create", "rolebinding", "tenant", "--clusterrole=admin", f"--serviceaccount={lab.namespace}:tenant")
    config = yaml.safe_load(lab.cluster.kubectl("config", "view", "--flatten", "--minify"))
    config["users"][0]["user"] = {"token": lab.kubectl("create", "token", "tenant").strip()}
    config["contexts"][0]["context"]["namespace"] = lab.namespace
    (path := directory / "kubeconfig").write_text(json.dumps(config))
    return path


@contextmanager
def port_forward(printed, kubeconfig):
    """The printed command, on whichever local port is free."""
    _, *arguments, port = shlex.split(printed)
    command = [toolchain.binary("kubectl"), f"--kubeconfig={kubeconfig}", *arguments, f":{port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"127\.0\.0\.1:\d+", process.stdout.readline())[0]
        finally:
            process.kill()


def test_a_tenants_first_day(lab, tmp_path):
    lab.hardware(one=[gpus.l4()], two=[gpus.l4()])
    lab.serve("awkward", parse(AWKWARD))
    lab.serve("broken", tiny.unknown_operator())
    kubeconfig = tenant_of(lab, tmp_path)

    def cli(*arguments):
        print(told := run(CLI, *arguments, f"--kubeconfig={kubeconfig}"))
        return told

    lab.wait_failure("broken", "UnsupportedOperator")
    told = cli("explain", "broken")
    assert "Remedy: This TensorRT cannot import" in told
    assert "enginefleet explain" not in told
    assert "Frobnicate" in cli(*shlex.split(re.search("Full log: enginefleet (.*)", told)[1]))
    # The token of one model opens no other, whoever's it is.
    with pytest.raises(ApiError, match="knows no such model"):
        Kube(kubeconfig=str(kubeconfig)).read(
            f"{kinds.SERVICE.path(SYSTEM, RELAY)}/proxy/log?namespace={lab.namespace}&model=broken",
            {TOKEN_HEADER: lab.model("awkward").status.log_token},
        )

    lab.wait_ready("awkward")
    assert "req/s" in cli("status")
    assert re.search(r"got +y +FP32 +\[1, 4\] +0 0 0 0", cli("infer", "awkward"))
    (tmp_path / "mine.json").write_text('{"x": [[1, 2, 3, 4]], "half": [[0.5, 0, 0, 0]], "mask": [7]}')
    report = json.loads(cli("infer", "awkward", f"--input={tmp_path / 'mine.json'}", "--output=json"))
    assert {output["name"]: output["data"] for output in report["outputs"]} == {"y": [1.5, 2, 3, 4], "kept": [7]}
    with port_forward(report["portForward"], kubeconfig) as address:
        curl, python = (report[call].replace("localhost:8000", address) for call in ("curl", "python"))
        answer = json.loads(run("sh", "-c", curl))
        assert {output["name"]: output["data"] for output in answer["outputs"]} == {"y": [1, 2, 3, 4], "kept": [7]}
        assert sorted(run(sys.executable, "-c", python).splitlines()) == ["(1, 1)", "(1, 4)"]

    with pytest.raises(CommandError, match="ask its administrator"):
        cli("doctor")
    print(checkup := lab.cli("doctor", "--output=json"))
    sound = {finding["check"] for finding in json.loads(checkup)["findings"] if finding["level"] == "ok"}
    assert sound >= {"versions", "device plugin", "runtime class", "operator", "agents", "driver", "GPU classes"}
