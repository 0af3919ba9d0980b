"""`make demo` and `make demo-down`."""

import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations

from rich.console import Console
from rich.live import Live
from rich.table import Table

from e2e.cluster.base import Cluster, NodeSpec
from e2e.cluster.provider import get_cluster
from e2e.cluster.requirements import NoProviderError
from e2e.cluster.shell import REPOSITORY, in_parallel
from e2e.harness.fleet import CLI, Fleet, is_ready
from e2e.models import minilm
from e2e.simulation import gpus
from e2e.supplies import plain_images
from enginefleet.cli.commands.status import render

console = Console(highlight=False, width=None if sys.stdout.isatty() else 120)
_PATIENCE_SECONDS = 600


def nodes() -> list[NodeSpec]:
    return [
        NodeSpec("a100", [gpus.a100()]),
        NodeSpec("l4", [gpus.l4()]),
        NodeSpec("mixed", [gpus.rtx_3090(), gpus.rtx_4090()]),
    ]


@contextmanager
def step(title: str) -> Iterator[None]:
    console.print(f"[bold]==> {title}")
    started = time.monotonic()
    yield
    console.print(f"[dim]    {time.monotonic() - started:.0f} s")


def up(cluster: Cluster) -> None:
    with step("Getting Kubernetes and the model, and building the images (a few minutes the first time)"):
        built, _ = in_parallel(lambda: plain_images(cluster), minilm.files)
    with step("Starting three nodes with simulated GPUs"):
        cluster.start(nodes(), built.all)
        minilm.start_hub(cluster)
    with cluster.network():
        fleet = Fleet(cluster, built)
        with step("helm install enginefleet charts/enginefleet"):
            fleet.install()
        with step("kubectl apply -f examples/minilm-tuned.yaml"):
            fleet.kubectl("apply", "--filename", minilm.MANIFEST)
            _show_progress(fleet)
        console.print("", _engine_table(fleet), "", _similarity_table(fleet))
    _show_next_steps(cluster)


def _show_progress(fleet: Fleet) -> None:
    deadline, last = time.monotonic() + _PATIENCE_SECONDS, None
    with Live(console=console, auto_refresh=False) as live:
        while True:
            model = fleet.model("minilm")
            live.update(render([model]), refresh=console.is_terminal)
            line = "  ".join([str(model.status.state), *(f"{c.name}: {c.state}" for c in model.status.gpu_classes)])
            if not console.is_terminal and model.status.state and line != last:
                console.print(f"    {(last := line)}", soft_wrap=True)
            if is_ready(model.status):
                break
            if model.status.condition("Stalled") or time.monotonic() > deadline:
                sys.exit(f"The model did not become ready.\n{fleet.cli('explain', 'minilm')}")
            time.sleep(0.5)
    if not console.is_terminal:
        console.print()


def _engine_table(fleet: Fleet) -> Table:
    table = Table("NODE", "GPU", "SM", "ENGINE", "POD", box=None, pad_edge=False)
    rows = []
    for pod in fleet.pods("minilm"):
        node, gpu_class = pod["spec"]["nodeName"], fleet.gpu_class_of(pod)
        gpu = next(gpu for gpu in fleet.agent(node).gpus if gpu.gpu_class == gpu_class)
        rows.append((node, gpu.product, str(gpu.sm), f"engines/{gpu_class}", pod["metadata"]["name"]))
    for row in sorted(rows):
        table.add_row(*row)
    return table


def _similarity_table(fleet: Fleet) -> Table:
    inputs = minilm.encode(minilm.SENTENCES)
    vectors = minilm.embed(fleet.infer("minilm", inputs, "last_hidden_state"), inputs["attention_mask"])
    table = Table("SIMILARITY", "SENTENCES, EMBEDDED THROUGH THE SERVICE", "", box=None, pad_edge=False)
    for (first, a), (second, b) in combinations(zip(minilm.SENTENCES, vectors, strict=True), 2):
        table.add_row(f"{a @ b:.3f}", first, second)
    return table


def _show_next_steps(cluster: Cluster) -> None:
    script = cluster.directory / "enginefleet"
    command = shlex.join([*cluster.prefix, "env", f"KUBECONFIG={cluster.kubeconfig}", str(CLI)])
    script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    script.chmod(0o755)
    directory = cluster.directory.relative_to(REPOSITORY)
    console.print(
        "\nNVIDIA's compiler built real plans, but the GPUs are simulated: a CPU computed these answers."
        "\nThe cluster is still up:\n"
        f"\n  {directory}/kubectl get imodel,gpunodes,pods"
        f"\n  {directory}/enginefleet status minilm"
        "\n  make demo-down",
        soft_wrap=True,
    )


if __name__ == "__main__":
    try:
        demo = get_cluster("demo")
    except NoProviderError as error:
        sys.exit(f"The demo cannot start: {error}")
    if sys.argv[1:] == ["down"]:
        demo.stop()
        console.print("The demo cluster is gone. Downloads stay cached in build/, which you may delete.")
    else:
        up(demo)
