"""The limits and encodings of a manifest, in every command that reads one."""

import resource
import subprocess
import sys

import pytest
from click.testing import CliRunner

from enginefleet.cli import manifests
from enginefleet.cli.main import main
from enginefleet.cli.manifests import UnreadableManifestError, read_objects

TOO_MANY = "keys and values at most"


def refusal(content):
    with pytest.raises(UnreadableManifestError) as raised:
        read_objects(content.encode() if isinstance(content, str) else content)
    return str(raised.value)


def test_a_flat_list_of_15_megabytes_is_refused_in_little_memory_and_time(tmp_path):
    def confine():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    (path := tmp_path / "flat.yaml").write_text(f"spec: [{'0,' * 7_500_000}]")
    command = [sys.executable, "-c", "from enginefleet.cli.main import main; main()", "validate", path]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=confine, check=False)
    assert result.returncode == 1
    assert result.stderr == ""
    assert f"500,000 {TOO_MANY}" in result.stdout


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("- 1\n" * 2000, TOO_MANY),
        ("---\n" * 2000, TOO_MANY),
        ("---\na: [1, 2, 3]\n" * 200, TOO_MANY),
        ("{}" * 2000, TOO_MANY),
        ('{} {"a": [' + "1," * 2000 + "1]}", TOO_MANY),
        ("a: &a [1, 2, 3, 4, 5, 6]\nb: &b [*a, *a, *a, *a, *a, *a]\nc: [" + "*b, " * 30 + "]", TOO_MANY),
        ("a: &a {x: 1, z: 2}\nb: [" + "{<<: *a}, " * 200 + "]", TOO_MANY),
        ("a: &a " + "x" * 100_000 + "\nb: [" + "*a, " * 200 + "]", "16 MiB at most, with its aliases written out"),
        ("a: &a [*a]", "the alias *a on line 1 is inside its own anchor"),
        ("a: " + "[" * 500_000, " nest"),  # some builds of libyaml refuse this themselves
        ("- " * 500_000, "100 levels deep at most"),
    ],
    ids=lambda value: value[:24],
)
def test_each_way_to_be_large_meets_a_limit(monkeypatch, content, words):
    monkeypatch.setattr(manifests, "MOST_VALUES", 1000)
    assert words in refusal(content)


def test_aliases_within_the_limits_are_written_out():
    assert read_objects(b"a: &a {b: 1}\nc: {<<: *a, d: *a}") == [{"a": {"b": 1}, "c": {"b": 1, "d": {"b": 1}}}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_fault_has_its_line_in_any_encoding(encoding):
    assert refusal("# größe\r\nspec:\r\n\treplicas: 1\r\n".encode(encoding)).endswith("on line 3: '\\treplicas: 1'")
    assert refusal("# größe\nspec:\n  a: \x1b[0m\n".encode(encoding)).endswith("on line 3: '  a: \\x1b[0m'")
    assert read_objects('{"a": "é"}\n{"b": 2}\n'.encode(encoding)) == [{"a": "é"}, {"b": 2}]


def test_bytes_that_are_no_text_have_their_line():
    assert refusal("a: 1\n# größe\n".encode("cp1252")) == "not YAML or JSON: line 2 is not UTF-8 text"


@pytest.mark.parametrize("command", ["validate -", "import -", f"prepare {__file__} --out unused -f -"])
def test_every_command_reads_by_these_rules(command):
    result = CliRunner().invoke(main, command.split(), input="- " * 200, catch_exceptions=False)
    assert result.exit_code == 1
    assert "100 levels deep at most" in result.output


@pytest.mark.parametrize("fields", ["{spec: {KEYS}}", "{metadata: {KEYS}}", "{KEYS}"])
def test_only_the_first_of_very_many_faults_are_described(fields):
    content = fields.replace("KEYS", ", ".join(f"key{n}: 1" for n in range(1000)))
    lines = CliRunner().invoke(main, ["validate", "-"], input=content, catch_exceptions=False).stdout.splitlines()
    assert len(lines) == 102
    assert "only the first 100 are listed" in lines[-1]
