"""Finds and parses a model server's arguments in a container's command, args or shell script."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from enginefleet.cli.kserve.section import Section

_LAUNCHER = re.compile(r"\b(tritonserver|vllm serve|vllm\.entrypoints[\w.]*|huggingfaceserver)(?=\s|$)")
_PLAIN_START = re.compile(rf"(.*/)?(python[\d.]*|-[mu]|vllm|serve|{_LAUNCHER.pattern})")
_FLAG = re.compile(r"(--?[A-Za-z][\w.-]*)(?:[=\s]\s*(.*))?", re.DOTALL)
_VARIABLE = re.compile(r"\$[({]?(\w+)[)}]?|\{\{\s*([.\w]+)\s*\}\}")
MORE_ARGUMENTS = "VLLM_ADDITIONAL_ARGS"


@dataclass
class Flag:
    spelling: str
    values: list[str] = field(default_factory=list)

    @property
    def key(self) -> str:
        """The flag's name with underscores, since the servers accept dashes and underscores alike."""
        return self.spelling.lstrip("-").replace("-", "_")


class Arguments:
    """A server's arguments. They are removed as they are imported, so that the rest can be reported."""

    def __init__(self, words: Sequence[str]) -> None:
        self.flags: list[Flag] = []
        self.positional: list[str] = []
        for word in words:
            if found := _FLAG.fullmatch(word):
                self.flags.append(Flag(found[1], [] if found[2] is None else [found[2]]))
            elif word not in ("", "--", "$@"):
                (self.flags[-1].values if self.flags else self.positional).append(word)

    def find(self, *keys: str) -> list[Flag]:
        return [flag for flag in self.flags if flag.key in keys]

    def last(self, *keys: str) -> str:
        """Returns a flag's value. If the flag is repeated, the last one counts."""
        return " ".join(found[-1].values) if (found := self.find(*keys)) else ""

    def drop(self, *keys: str) -> None:
        self.flags = [flag for flag in self.flags if flag.key not in keys]

    def take(self, *keys: str) -> str:
        value = self.last(*keys)
        self.drop(*keys)
        return value


def read_arguments(
    container: Section, variables: Mapping[str, str], notes: list[str], *, through_shell: bool
) -> Arguments:
    """Removes the container's command and args, and returns the server's arguments among them.

    `through_shell` is for an LLMInferenceService, whose default command has a shell split the arguments and the
    variable MORE_ARGUMENTS.
    """
    command, arguments = (
        [_expanded(str(word), variables) for word in container.take(key, list) or []] for key in ("command", "args")
    )
    if through_shell and not command:
        more = _expanded(variables.get(MORE_ARGUMENTS, ""), variables)
        return Arguments([word for text in (more, *arguments) for word in _split(text)])
    words = command + arguments
    if len(words) > 2 and words[0].endswith("sh") and re.fullmatch("-[a-z]*c", words[1]):
        notes.append(f"{container.path}.command: the script is not run. Only the server's own arguments were read")
        return Arguments([*_of_script(words[2]), *words[3:]])
    start = _after_launcher(words) or min(len(command), 1)
    if any(not _PLAIN_START.fullmatch(word) for word in words[:start]):
        notes.append(f"{container.path}.command: it is not run, since the operator starts the server itself")
    return Arguments(words[start:])


def _after_launcher(words: Sequence[str]) -> int:
    """Returns the index after the server's name, or 0 if there is none, as when the image's entry point starts it."""
    for index, word in enumerate(words):
        name = word.rpartition("/")[2]
        if re.match("--(served.)?model", word):  # whose value may be any name
            break
        if _LAUNCHER.fullmatch(name) or (word == "serve" and index and words[index - 1].endswith("vllm")):
            return index + 1
    return 0


def _of_script(script: str) -> Iterator[str]:
    lines = [line for line in script.replace("\\\n", " ").splitlines() if not line.lstrip().startswith(("#", "echo "))]
    for found in [found for line in lines for found in _LAUNCHER.finditer(line)][-1:]:
        yield from _split(found.string[found.end() :])


def _expanded(word: str, variables: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda found: variables.get(found[1] or found[2], found[0]), word)


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text, comments=True)
    except ValueError:  # a quote that opened before the server's name
        return text.replace('"', "").split()
