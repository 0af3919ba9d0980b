"""The entry point of the `enginefleet` command."""

import click

from enginefleet.cli.commands.build import build
from enginefleet.cli.commands.cleanup import cleanup
from enginefleet.cli.commands.compare import compare
from enginefleet.cli.commands.daemons import agent, operator
from enginefleet.cli.commands.diagnose import diagnose
from enginefleet.cli.commands.doctor import doctor
from enginefleet.cli.commands.explain import explain
from enginefleet.cli.commands.history import history
from enginefleet.cli.commands.importing import import_
from enginefleet.cli.commands.infer import infer
from enginefleet.cli.commands.logs import logs
from enginefleet.cli.commands.plan import plan
from enginefleet.cli.commands.prepare import prepare
from enginefleet.cli.commands.promote import promote
from enginefleet.cli.commands.rollback import rollback
from enginefleet.cli.commands.status import status
from enginefleet.cli.commands.validate import validate


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="enginefleet")
def main() -> None:
    """Build TensorRT engines on each kind of GPU in a cluster, and serve them with Triton."""


for command in (
    doctor,
    import_,
    validate,
    prepare,
    compare,
    build,
    status,
    plan,
    infer,
    explain,
    logs,
    history,
    promote,
    rollback,
    diagnose,
    cleanup,
    operator,
    agent,
):
    main.add_command(command)
