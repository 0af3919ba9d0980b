"""Computes with symbolic sizes, such as `batch * (height // 32)`.

A formula is a polynomial in canonical form, so equal sizes compare equal however the graph computed them. Any
expression that is not a sum or a product is an atom of it. A formula without atoms becomes a plain number.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

Size = Any  # a number or a Formula; after `substitute`, also an array of numbers
_MAX_DEPTH, _MAX_TERMS = 64, 64
_serial = itertools.count()


@dataclass(frozen=True, order=True)
class Atom:
    """A variable of a polynomial: a symbol, or a NumPy function applied to other sizes."""

    key: str
    least: float = field(default=-math.inf, compare=False)
    function: Callable[..., Any] | None = field(default=None, compare=False)
    arguments: tuple[Size, ...] = field(default=(), compare=False)
    symbols: frozenset[str] = field(default=frozenset(), compare=False)
    is_whole: bool = field(default=True, compare=False)
    depth: int = field(default=0, compare=False)


Term = tuple[Atom, ...]
UNKNOWN = "?"  # the symbol of any size that depends on tensor values, or on an operator without a rule


@dataclass(frozen=True)
class Formula:
    """A polynomial over atoms, with integer coefficients."""

    terms: tuple[tuple[Term, int], ...]

    @cached_property
    def atoms(self) -> list[Atom]:
        return [atom for term, _ in self.terms for atom in term]

    def __add__(self, other: Size) -> Size:
        return _sum([*self.terms, *terms_of(other)]) if _is_polynomial(other) else apply(np.add, self, other)

    def __mul__(self, other: Size) -> Size:
        if not _is_polynomial(other):
            return apply(np.multiply, self, other)
        return _sum((tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in terms_of(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __repr__(self) -> str:
        return " + ".join("*".join([str(factor), *(atom.key for atom in term)]) for term, factor in self.terms)


def symbol(name: str, least: int = 1) -> Formula:
    return _as_formula(Atom(name, least, symbols=frozenset([name])))


def unknown() -> Formula:
    """Returns a new size about which nothing is known."""
    return _as_formula(Atom(f"{UNKNOWN}{next(_serial)}", 0, symbols=frozenset([UNKNOWN])))


def symbols_of(*sizes: Size) -> frozenset[str]:
    return frozenset().union(*(atom.symbols for size in sizes if isinstance(size, Formula) for atom in size.atoms))


def atom_of(size: Size) -> Atom | None:
    """Returns the atom that the size consists of, or None if it is anything but a single atom."""
    return size.atoms[0] if isinstance(size, Formula) and size.terms == (((size.atoms[0],), 1),) else None


def name_of(size: Size) -> str | None:
    """Returns the name of the symbol that the size consists of, or None if it is anything but a single symbol."""
    return atom.key if (atom := atom_of(size)) and atom.key in atom.symbols else None


def terms_of(size: Size) -> tuple[tuple[Term, int], ...]:
    return size.terms if isinstance(size, Formula) else (((), int(size)),)


def sides_of(difference: Size) -> tuple[Size, Size]:
    """Splits a difference into its positive and its negative terms, so that it is the first minus the second."""
    added = _sum((term, factor) for term, factor in terms_of(difference) if factor > 0)
    return added, added - difference


def least(size: Size) -> float:
    """Returns a lower bound of the size."""
    if not isinstance(size, Formula):
        return float(size)
    if any(term and factor < 0 for term, factor in size.terms) or any(atom.least < 0 for atom in size.atoms):
        return -math.inf
    return sum(factor * math.prod(atom.least for atom in term) for term, factor in size.terms)


def apply(function: Callable[..., Any], *arguments: Size, at_least: float = -math.inf, is_whole: bool = False) -> Size:
    """Applies a NumPy function to sizes. The result is a new atom if any of them is symbolic."""
    formulas = [argument for argument in arguments if isinstance(argument, Formula)]
    if not formulas:
        with np.errstate(all="ignore"):
            result = function(*arguments)
        return result if np.ndim(result) else result.item()
    depth = 1 + max(atom.depth for formula in formulas for atom in formula.atoms)
    if depth > _MAX_DEPTH:
        return unknown()
    key = hashlib.sha256(repr((function.__name__, arguments)).encode()).hexdigest()[:16]
    return _as_formula(Atom(key, at_least, function, arguments, symbols_of(*formulas), is_whole, depth))


def is_whole(size: Size) -> bool:
    return all(atom.is_whole for atom in size.atoms) if isinstance(size, Formula) else float(size).is_integer()


def smaller(a: Size, b: Size) -> Size:
    if least(b - a) >= 0 or least(a - b) >= 0:
        return a if least(b - a) >= 0 else b
    return apply(np.minimum, a, b, at_least=min(least(a), least(b)), is_whole=is_whole(a) and is_whole(b))


def larger(a: Size, b: Size) -> Size:
    if least(b - a) >= 0 or least(a - b) >= 0:
        return b if least(b - a) >= 0 else a
    return apply(np.maximum, a, b, at_least=max(least(a), least(b)), is_whole=is_whole(a) and is_whole(b))


def floor(size: Size) -> Size:
    if not isinstance(size, Formula):
        return math.floor(size)
    return size if is_whole(size) else apply(np.floor, size, is_whole=True)


def divide(size: Size, by: Size) -> Size:
    """Divides two sizes, rounding down."""
    if (quotient := divide_exactly(size, by)) is not None:
        return quotient
    if isinstance(by, Formula) or by < 1:
        return apply(np.floor_divide, size, by, is_whole=True)
    whole = _sum((term, factor // by) for term, factor in terms_of(size) if not term or factor % by == 0)
    rest = size - whole * by
    return whole + apply(np.floor_divide, rest, by, at_least=0 if least(rest) >= 0 else -math.inf, is_whole=True)


def divide_up(size: Size, by: Size) -> Size:
    return divide(size + by - 1, by)


def divide_exactly(size: Size, by: Size) -> Size | None:
    """Returns the quotient of a polynomial division, or None if it leaves a remainder."""
    quotient, (divisor, divisor_factor) = 0, terms_of(by)[-1]
    while size != 0:
        term, factor = terms_of(size)[-1]
        if not divisor_factor or factor % divisor_factor or any(term.count(a) < divisor.count(a) for a in divisor):
            return None
        left = list(term)
        for atom in divisor:
            left.remove(atom)
        part = _sum([(tuple(left), factor // divisor_factor)])
        quotient, size = quotient + part, size - part * by
    return quotient


def substitute(size: Size, values: Mapping[str, Size], known: dict[Atom, Size] | None = None) -> Size:
    """Replaces symbols by `values`. `known` is a cache, which calls with the same values may share."""
    if not isinstance(size, Formula):
        return size
    known = {} if known is None else known
    for atom in size.atoms:
        if atom in known:
            continue
        if atom.symbols.isdisjoint(values):
            known[atom] = _as_formula(atom)
        elif atom.function:
            arguments = [substitute(argument, values, known) for argument in atom.arguments]
            known[atom] = apply(atom.function, *arguments, at_least=atom.least, is_whole=atom.is_whole)
        else:
            known[atom] = values[atom.key]
    return sum(math.prod((known[atom] for atom in term), start=factor) for term, factor in size.terms)


def _as_formula(atom: Atom) -> Formula:
    return Formula((((atom,), 1),))


def _is_polynomial(size: Size) -> bool:
    return isinstance(size, Formula) or is_whole(size)


def _sum(terms: Iterable[tuple[Term, int]]) -> Size:
    factors: dict[Term, int] = {}
    for term, factor in terms:
        factors[term] = factors.get(term, 0) + factor
    kept = sorted(((term, factor) for term, factor in factors.items() if factor), key=lambda t: (len(t[0]), t[0]))
    if not kept or not kept[-1][0]:
        return factors.get((), 0)
    return Formula(tuple(kept)) if max(len(kept), len(kept[-1][0])) <= _MAX_TERMS else unknown()
