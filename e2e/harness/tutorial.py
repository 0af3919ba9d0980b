"""The steps of docs/tutorial.md, and whether what they print is what the page shows."""

import re
from dataclasses import dataclass

from e2e.cluster.shell import REPOSITORY


@dataclass(frozen=True)
class Step:
    commands: str
    shown: str

    def missing_from(self, printed: str) -> list[str]:
        """The parts between each `...` and the next line must come in this order, with any spacing."""
        rest, missing = " ".join(printed.split()), []
        for part in filter(None, (" ".join(part.split()) for part in re.split(r"\.\.\.|\n", self.shown))):
            _, found, after = rest.partition(part)
            rest, missing = (after, missing) if found else (rest, [*missing, part])
        return missing


def steps() -> list[Step]:
    _, _, text = (REPOSITORY / "docs/tutorial.md").read_text().partition("\n## 1. ")
    blocks = re.findall(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", text, re.MULTILINE | re.DOTALL)
    return [Step(commands, shown) for commands, shown in blocks]
