"""The graph while it is being recorded, and its text as docs/graph-format.md defines it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from lowtide._capture.symbols import Symbols
from lowtide._errors import CaptureError


@dataclass(eq=False)
class Value:
    """A tensor if `example` is one, a scalar if it is a symbolic number, and else a context."""

    example: Any = None
    root: Value | None = None
    nbytes: Any = None  # Of a context, or of a storage that is larger than its elements.
    device: torch.device | None = None  # Of a context, or of a tensor whose example is elsewhere.
    name: str = ""
    shape: tuple[Any, ...] = ()
    strides: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.example, torch.Tensor):  # Ops such as squeeze_ change these later.
            self.shape, self.strides = tuple(self.example.shape), self.example.stride()


@dataclass(frozen=True)
class Site:
    """The call in the user's code that a node belongs to."""

    scope: int | None = None
    origin: str = ""
    call: int | None = None
    location: str = ""


@dataclass(eq=False)
class Node:
    op: str
    arguments: list[Any]
    results: list[Value | None] = field(default_factory=list)
    writes: list[tuple[Value, Value]] = field(default_factory=list)
    site: Site = Site()
    scratch: Any = 0
    random: bool = False
    effect: bool = False


@dataclass
class Input:
    value: Value
    kind: str = ""  # "parameter", "buffer", or empty for an argument.
    label: str = ""


@dataclass
class Graph:
    symbols: Symbols
    scopes: list[tuple[str, str, int | None]] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)
    forward: list[Node] = field(default_factory=list)
    backward: list[Node] = field(default_factory=list)
    outputs: list[tuple[Value, int | None]] = field(default_factory=list)


def to_text(graph: Graph) -> str:
    return _Printer(graph).text()


def _quoted(text: str) -> str:
    text = text.encode(errors="replace").decode()
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


class _Printer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._symbols = graph.symbols
        self._count = 0

    def text(self) -> str:
        graph = self._graph
        lines = [
            f"scope {index} {_quoted(path)} {_quoted(kind)}"
            + ("" if parent is None else f" in {parent}")
            for index, (path, kind, parent) in enumerate(graph.scopes)
        ]
        for item in graph.inputs:
            lines.append(f"input {self._define(item.value)} {item.kind} {_quoted(item.label)}")
        lines += ["forward", *map(self._node, graph.forward)]
        lines += ["backward", *map(self._node, graph.backward)]
        for value, updates in graph.outputs:
            lines.append(
                f"output %{value.name}" + ("" if updates is None else f" updates {updates}")
            )
        symbols = [f"symbol {line} label {_quoted(label)}" for line, label in self._symbols.lines()]
        return "\n".join(["lowtide 1", *symbols, *lines, ""])

    def _define(self, value: Value) -> str:
        example = value.example
        if example is not None and not isinstance(example, torch.Tensor):
            value.name = self._symbols.bind(example)
            return f"%{value.name}: scalar"
        self._count += 1
        value.name = f"v{self._count}"
        if example is None:
            size = self._symbols.text(value.nbytes)
            return f'%{value.name}: context on "{value.device}" bytes {size}'
        dtype = str(example.dtype).removeprefix("torch.")
        layout = f"{self._list(value.shape)} strides{self._list(value.strides)}"
        text = f'%{value.name}: {dtype}{layout} on "{value.device or example.device}"'
        if value.root is not None:
            return f"{text} view %{value.root.name}"
        return text if value.nbytes is None else f"{text} bytes {value.nbytes}"

    def _list(self, items: Iterable[Any]) -> str:
        return "[" + ", ".join(map(self._argument, items)) + "]"

    def _argument(self, argument: Any) -> str:
        match argument:
            case None:
                return "None"
            case Value():
                return f"%{argument.name}"
            case bool():
                return "true" if argument else "false"
            case int() | float() | torch.SymInt() | torch.SymFloat() | torch.SymBool():
                return self._symbols.text(argument)
            case complex():
                return self._list([argument.real, argument.imag])
            case list() | tuple():
                return self._list(argument)
            case str():
                return _quoted(argument)
            case torch.dtype() | torch.device() | torch.layout() | torch.memory_format():
                return _quoted(str(argument).removeprefix("torch."))
        raise CaptureError(f"an op takes a {type(argument).__name__}, which a graph cannot hold")

    def _node(self, node: Node) -> str:
        arguments = ", ".join(map(self._argument, node.arguments))
        results = ["_" if value is None else self._define(value) for value in node.results]
        results += [f"%{target.name} => {self._define(result)}" for target, result in node.writes]
        site = node.site
        attributes = [f"origin={_quoted(site.origin)}", f"at={_quoted(site.location)}"]
        attributes += [f"scope={site.scope}"] if site.scope is not None else []
        attributes += [f"call={site.call}"] if site.call is not None else []
        attributes.append(f"scratch={self._symbols.text(node.scratch)}")
        attributes += ["random"] * node.random + ["effect"] * node.effect
        assigned = f"{', '.join(results)} = " if results else ""
        return f"  {assigned}{node.op}({arguments}) {{{', '.join(attributes)}}}"
