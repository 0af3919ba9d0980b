"""Follows TensorRT's objects through a module's source, and checks each use against a description of the bindings.

Types come from the signatures that pybind11 writes into docstrings, so no list of names is kept by hand.
"""

import ast
import inspect
import re
from dataclasses import dataclass

_SIGNATURE = re.compile(r"^(?:\d+\. )?\w*\((.*)\) -> (.+)$", re.MULTILINE)
_PARAMETER = re.compile(r"(?:^|, )(\w+): (.*?)(?=, \w+: |$)")


@dataclass(frozen=True)
class Value:
    """A class of the bindings or an instance of one, or with `member` one of its functions."""

    owner: str
    is_class: bool = False
    member: str | None = None


class Usage:
    def __init__(self, source: str, api: dict) -> None:
        self.used: set[str] = set()
        self.faults: set[str] = set()
        self._api = api
        tree = ast.parse(source)
        self._globals = self._imports(tree)
        self._functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
        self._reached: set[str] = set()
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                self._subclass(node)
            elif not isinstance(node, ast.FunctionDef):
                self._follow(node, self._globals)
        for function in self._functions.values():
            if not _untyped(function):
                self._run(function, [], {})
        for name in {name for name, function in self._functions.items() if _untyped(function)} - self._reached:
            self.faults.add(f"cannot tell what {name} is given")

    def _imports(self, tree: ast.Module) -> dict:
        names = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                names |= {a.asname or a.name: Value("module") for a in node.names if a.name == "tensorrt_bindings"}
            elif isinstance(node, ast.ImportFrom) and node.module == "tensorrt_bindings":
                names |= {a.asname or a.name: self._member(Value("module"), a.name) for a in node.names}
        return names

    def _subclass(self, node: ast.ClassDef) -> None:
        base = self._follow(node.bases[0], self._globals) if node.bases else None
        self._globals[node.name] = base and Value(base.owner, True, "subclass")
        for method in (child for child in node.body if isinstance(child, ast.FunctionDef)):
            given = []
            if base and not method.name.startswith("_") and self._member(base, method.name):
                parameters, _ = self._signatures(base.owner, method.name)[0]
                if len(parameters) != len(method.args.args):
                    self.faults.add(f"{base.owner}.{method.name} is called with {', '.join(parameters)}")
                given = [None, *(self._instance(kind) for kind in list(parameters.values())[1:])]
            self._run(method, given, {})

    def _run(self, function: ast.FunctionDef, positional: list, named: dict) -> Value | None:
        self._reached.add(function.name)
        scope = self._globals | dict(zip((a.arg for a in function.args.args), positional, strict=False)) | named
        self.faults |= {f"cannot tell what {function.name} is given" for a in _untyped(function) if not scope.get(a)}
        for statement in function.body:
            self._follow(statement, scope)
        return scope.get("return")

    def _follow(self, node: ast.AST, scope: dict) -> Value | None:
        match node:
            case ast.Name(name):
                return scope.get(name)
            case ast.Attribute(value, name, context):
                owner = self._follow(value, scope)
                return owner and self._member(owner, name, writing=isinstance(context, ast.Store))
            case ast.Call():
                return self._call(node, scope)
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if value:
                scope[name] = self._follow(value, scope)
            case ast.Assign([ast.Attribute(ast.Name(name), "__class__")], value) if scope.get(name):
                scope[name] = self._downcast(scope[name], self._follow(value, scope))
            case ast.NamedExpr(ast.Name(name), value):
                scope[name] = self._follow(value, scope)
                return scope[name]
            case ast.Return(value) if value:
                scope["return"] = self._follow(value, scope)
            case _:
                for child in ast.iter_child_nodes(node):
                    self._follow(child, scope)
        return None

    def _downcast(self, instance: Value, derived: Value | None) -> Value | None:
        if derived and instance.owner not in self._api[derived.owner]["bases"]:
            self.faults.add(f"{derived.owner} is no {instance.owner}")
        return derived and Value(derived.owner)

    def _member(self, owner: Value, name: str, writing: bool = False) -> Value | None:
        member = self._api[owner.owner]["members"].get(name)
        self.used.add(f"{owner.owner}.{name}")
        if member is None or (writing and not member.get("writable")):
            self.faults.add(f"{owner.owner}.{name} {'is read-only' if member else 'does not exist'}")
            return None
        if "class" in member:
            return Value(name, is_class=True)
        if "doc" in member:
            return Value(owner.owner, owner.is_class, name)
        return self._instance(member.get("instance") or member["getter"].rpartition("->")[2])

    def _call(self, node: ast.Call, scope: dict) -> Value | None:
        callee = self._follow(node.func, scope)
        positional = [self._follow(argument, scope) for argument in node.args]
        named = {keyword.arg: self._follow(keyword.value, scope) for keyword in node.keywords}
        if isinstance(node.func, ast.Name) and node.func.id in self._functions:
            return self._run(self._functions[node.func.id], positional, named)
        if callee is None:
            return None
        if callee.member == "subclass":
            return Value(callee.owner)
        name = callee.member or "__init__"
        if callee.owner != "module" and not (callee.is_class and callee.member):
            positional.insert(0, Value(callee.owner))
        for parameters, result in self._signatures(callee.owner, name):
            if self._accepts(parameters, positional, named):
                return self._instance(result) if callee.member else Value(callee.owner)
        self.faults.add(f"{callee.owner}.{name} does not take the arguments on line {node.lineno}")
        return None

    def _signatures(self, owner: str, name: str) -> list[tuple[dict[str, str], str]]:
        doc = self._api[owner]["members"][name]["doc"]
        return [(dict(_PARAMETER.findall(parameters)), result) for parameters, result in _SIGNATURE.findall(doc)]

    def _accepts(self, parameters: dict[str, str], positional: list, named: dict) -> bool:
        empty, either = inspect.Parameter.empty, inspect.Parameter.POSITIONAL_OR_KEYWORD
        declared = [inspect.Parameter(n, either, default=None if " = " in k else empty) for n, k in parameters.items()]
        try:
            bound = inspect.Signature(declared).bind(*positional, **named)
        except TypeError:
            return False
        return all(self._fits(value, parameters[name]) for name, value in bound.arguments.items() if value)

    def _fits(self, value: Value, annotation: str) -> bool:
        wanted = self._instance(annotation)
        # A capsule is C++'s `void *`, which takes any object of the bindings.
        return wanted.owner in self._api[value.owner]["bases"] if wanted else "capsule" in annotation.lower()

    def _instance(self, annotation: str) -> Value | None:
        names = [name for name in re.findall(r"\w+", annotation.partition(" = ")[0]) if name in self._api]
        return Value(names[-1]) if names else None


def _untyped(function: ast.FunctionDef) -> list[str]:
    """The bindings ship no type hints, so the product calls their objects `Any`."""
    return [a.arg for a in function.args.args if a.annotation and ast.unparse(a.annotation) == "Any"]
