"""`enginefleet diagnose`: finds the root cause in a log, without a cluster."""

import json
import shutil
import textwrap
import zlib
from typing import IO

import click

from enginefleet.cli.output import output_option
from enginefleet.diagnosis import Diagnosis, diagnose_stream
from enginefleet.diagnosis.logs import EmptyLogError

_MAX_WIDTH = 100
_NO_REASON: dict[str, object] = {"reason": None, "evidence": [], "remedy": None}
_EMPTY = "Nothing to diagnose: the log is empty. If the container has restarted, use `kubectl logs --previous`."


@click.command()
@click.argument("log", metavar="[FILE|-]", type=click.File("rb"), default="-")
@output_option
def diagnose(log: IO[bytes], as_json: bool) -> None:
    """Find the root cause in a TensorRT, Triton or Kubernetes log.

    Reads FILE or standard input, plain or gzipped, and exits 0 if the log could be read, whatever it shows.

    \b
      enginefleet diagnose build.log
      kubectl logs POD --previous | enginefleet diagnose
      kubectl describe pod POD | enginefleet diagnose -o json
    """
    if log.isatty():
        click.echo("Paste the log, then press Ctrl-D.", err=True)
    try:
        diagnosis = diagnose_stream(log)
    except EmptyLogError:
        click.echo(json.dumps(_NO_REASON | {"empty": True}, indent=2) if as_json else _EMPTY)
        return
    except (OSError, EOFError, zlib.error) as error:
        raise click.ClickException(f"Cannot read the log: {error}") from error
    click.echo(_as_json(diagnosis) if as_json else _as_text(diagnosis))


def _as_json(diagnosis: Diagnosis | None) -> str:
    if diagnosis is None:
        return json.dumps(_NO_REASON, indent=2)
    result = {"reason": diagnosis.reason, "evidence": diagnosis.evidence, "remedy": diagnosis.remedy}
    return json.dumps(result, indent=2)


def _as_text(diagnosis: Diagnosis | None) -> str:
    if diagnosis is None:
        return "No failure found in this log."
    width = min(shutil.get_terminal_size().columns, _MAX_WIDTH)
    return "\n".join(
        [
            f"{click.style('Reason:', bold=True)} {click.style(diagnosis.reason, fg='red', bold=True)}",
            "",
            click.style("Evidence:", bold=True),
            *(f"  {line}" for line in diagnosis.evidence),
            "",
            click.style("Remedy:", bold=True),
            textwrap.fill(diagnosis.remedy, width, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False),
        ]
    )
