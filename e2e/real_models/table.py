"""A table in the manual, which is rewritten one model at a time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from e2e.cluster.shell import locked

_MARKED = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)
# A model's rows: the first has its name, and the others have an empty first cell.
_ROWS = re.compile(r"^(\| ([^|]+?) \|.*\n(?:\|  \|.*\n)*)", re.MULTILINE)


@dataclass(frozen=True)
class Table:
    page: Path
    columns: Sequence[str]
    models: Sequence[str]

    def write(self, model: str, rows: str) -> None:
        """In place of the model's old rows. Several runs may write at once."""
        with locked("real-models-page"):
            page = self.page.read_text()
            known = {name: old for old, name in _ROWS.findall(_MARKED.findall(page)[0])} | {model: rows}
            table = line(*self.columns) + f"|{'---|' * len(self.columns)}\n"
            table += "".join(known.get(name, "") for name in self.models)
            self.page.write_text(_MARKED.sub(lambda _: table, page))


def line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |\n"
