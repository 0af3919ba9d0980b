"""Every command's flags have help, and are in the reference."""

import re

import click
import pytest

from e2e.cluster.shell import REPOSITORY
from enginefleet.cli.main import main


def options_of(name):
    return [parameter for parameter in main.commands[name].params if isinstance(parameter, click.Option)]


@pytest.mark.parametrize("name", main.commands)
def test_every_flag_has_help(name):
    assert [option.opts for option in options_of(name) if not option.help] == []


@pytest.mark.parametrize("name", sorted(main.commands.keys() - {"operator", "agent"}))
def test_the_reference_has_every_flag(name):
    shared, *sections = (REPOSITORY / "docs/reference/commands.md").read_text().split("\n## ")
    (section,) = (section for section in sections if name in re.findall(r"\w+", section.partition("\n")[0]))
    documented = set(re.findall(r"--[\w-]+", shared + section))
    assert [option.opts[0] for option in options_of(name) if option.opts[0] not in documented] == []
