"""Resolves the patterns of `build.keepFp32` to nodes."""

import difflib
import re
from collections.abc import Sequence

import onnx

from enginefleet.diagnosis import FieldFailure, Reason
from enginefleet.engine.onnx.graph.nodes import in_execution_order, key_of, subgraphs


def kept_nodes(before_inlining: Sequence[onnx.NodeProto], model: onnx.ModelProto, patterns: Sequence[str]) -> set[str]:
    """Returns the keys of the nodes that the patterns match, by name or by operator type.

    A pattern that matches an If, a Loop or a function call also matches all nodes inside it. `before_inlining` has the
    nodes as they are in the file.
    """
    nodes = list(in_execution_order(model.graph))
    producers = {name: node for node in nodes for name in node.output}
    original = {name for node in before_inlining for name in node.output}
    pending: list[onnx.NodeProto] = []
    for index, pattern in enumerate(patterns):
        if not (named := [node for node in (*before_inlining, *nodes) if _matches(pattern, node)]):
            known = {word for node in nodes for word in (node.op_type, node.name or key_of(node))}
            guess = "".join(f" (did you mean {close!r}?)" for close in difflib.get_close_matches(pattern, known, 1))
            message = f"build.keepFp32 has {pattern!r}{guess}, which matches no node's name or operator type"
            raise FieldFailure(Reason.INVALID_SPEC, f"spec.build.keepFp32[{index}]", message)
        pending += [producers[name] for node in named for name in node.output if name and name in producers]
    kept: set[str] = set()
    while pending:
        if key_of(node := pending.pop()) not in kept:
            kept.add(key_of(node))
            pending += [inner for body in subgraphs(node) for inner in body.node]
            pending += [producers[name] for name in node.input if name in producers and name not in original]
    return kept


def _matches(pattern: str, node: onnx.NodeProto) -> bool:
    # Unlike in fnmatch, brackets are literal, since names often have them. Atomic groups prevent backtracking.
    first, *others = (re.escape(part).replace(r"\?", ".") for part in pattern.split("*"))
    expression = first + "".join(f"(?>.*?{part})" for part in others[:-1]) + "".join(f".*{p}" for p in others[-1:])
    return pattern == node.op_type or bool(re.fullmatch(expression, node.name or key_of(node)))
