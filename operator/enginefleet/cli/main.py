"""The `enginefleet` command."""

import click

from enginefleet.cli.build import build
from enginefleet.cli.cleanup import cleanup
from enginefleet.cli.compare import compare
from enginefleet.cli.daemons import agent, operator
from enginefleet.cli.diagnose import diagnose
from enginefleet.cli.doctor import doctor
from enginefleet.cli.explain import explain
from enginefleet.cli.importing import import_
from enginefleet.cli.infer import infer
from enginefleet.cli.logs import logs
from enginefleet.cli.prepare import prepare
from enginefleet.cli.status import status
from enginefleet.cli.validate import validate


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
    infer,
    explain,
    logs,
    diagnose,
    cleanup,
    operator,
    agent,
):
    main.add_command(command)
