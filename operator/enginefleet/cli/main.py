"""The `enginefleet` command."""

import click


@click.group()
@click.version_option(package_name="enginefleet")
def main() -> None:
    """Build TensorRT engines on each kind of GPU in a cluster, and serve them with Triton."""
