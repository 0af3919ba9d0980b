from pathlib import Path

from enginefleet.agent.sandbox.runner import Sandbox
from enginefleet.engine.task import Task


def run_step(sandbox: Sandbox, module: str, task: Task, directory: Path) -> None:
    with sandbox.prepare(module, directory) as child:
        child.run(task)
