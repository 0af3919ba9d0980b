"""docs/tutorial.md, command by command: the first step as the administrator, the rest as a namespace's admin."""

import os
import time

import pytest
import yaml

from e2e.cluster import toolchain
from e2e.cluster.shell import REPOSITORY, run
from e2e.harness import tutorial
from e2e.harness.fleet import CLI, SYSTEM
from e2e.simulation import gpus

_ADMINISTRATORS_STEPS = 2


def kubeconfig_of_a_tenant(lab, path):
    lab.kubectl("create", "serviceaccount", "reader")
    lab.kubectl("create", "rolebinding", "reader", "--clusterrole=admin", f"--serviceaccount={lab.namespace}:reader")
    config = yaml.safe_load(lab.cluster.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": lab.kubectl("create", "token", "reader").strip()}
    config["contexts"][0]["context"]["namespace"] = lab.namespace
    path.write_text(yaml.safe_dump(config))
    return path


@pytest.mark.long
def test_the_tutorials_commands_print_what_it_shows(lab, tmp_path):
    lab.hardware(one=[gpus.a100()], two=[gpus.l4()])
    (tmp_path / "charts").symlink_to(REPOSITORY / "charts")
    (tmp_path / "my-values.yaml").write_text(lab.cluster.helm("get", "values", "enginefleet", "-n", SYSTEM, "-o=yaml"))
    tools = [CLI.parent, toolchain.binary("kubectl").parent, toolchain.binary("helm").parent, os.environ["PATH"]]
    environment = os.environ | {"PATH": ":".join(map(str, tools)), "KUBECACHEDIR": str(tmp_path / "cache")}
    tenant = kubeconfig_of_a_tenant(lab, tmp_path / "kubeconfig")

    steps, missing = tutorial.steps(), []
    for index, step in enumerate(steps):
        kubeconfig = lab.cluster.kubeconfig if index < _ADMINISTRATORS_STEPS else tenant
        started = time.monotonic()
        shell = ("timeout", "180", "env", f"--chdir={tmp_path}", f"KUBECONFIG={kubeconfig}", "bash", "-e", "-c")
        printed = run(*shell, step.commands, env=environment).replace(lab.namespace, "default")
        print(f"{step.commands}\n{printed}({time.monotonic() - started:.0f} s)\n")
        missing += step.missing_from(printed)

    assert len(steps) > _ADMINISTRATORS_STEPS
    assert missing == []
    assert not lab.kubectl("get", "imodel", "-o=name")
