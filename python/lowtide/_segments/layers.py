"""The layers of a model, and the modules at whose calls a graph has to end."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_WIDENING = 2


def is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def largest_gathering(root: nn.Module) -> int:
    """The bytes of the weights that FSDP gathers together."""

    def own_bytes(module: nn.Module) -> int:
        parts = sum(own_bytes(child) for child in module.children() if not is_sharded(child))
        return parts + sum(w.numel() * w.itemsize for w in module.parameters(recurse=False))

    return max(map(own_bytes, (root, *filter(is_sharded, root.modules()))))


def is_head(module: nn.Module) -> bool:
    sizes = getattr(module, "in_features", None), getattr(module, "out_features", None)
    return type(sizes[0]) is int and type(sizes[1]) is int and sizes[1] > _WIDENING * sizes[0]


def find_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost members of containers that have parts, and every sharded module.

    A module with no parts, such as one Linear, would have to keep its input in any case.
    """
    for name, child in module.named_children():
        path = prefix + name
        parts = [part for part in child.modules() if part is not child]
        is_member = isinstance(module, CONTAINERS) and not isinstance(child, CONTAINERS[:2])
        has_weights = next(child.parameters(), None) is not None
        has_own_code = not type(child).__module__.startswith("torch.nn.")
        is_layer = is_sharded(child) or (is_member and has_weights and bool(parts or has_own_code))
        if is_layer and not any(map(is_sharded, parts)):
            yield path, child
        else:
            yield from find_layers(child, path + ".")


class ModuleTree:
    """The model's modules, as one call finds them."""

    def __init__(
        self, root: nn.Module, path: str, splits_at_layers: bool, is_root_sharded: bool
    ) -> None:
        """If FSDP was given the wrapper, the model's own class does not show it."""
        self.root = root
        modules = dict(root.named_modules(prefix=path))
        self._paths: dict[int, str] = {id(module): name for name, module in modules.items()}
        self._layers = dict(find_layers(root, path and path + "."))
        self._heads = tuple(f"{name}." for name, layer in self._layers.items() if is_head(layer))
        self.is_sharded = is_root_sharded or any(map(is_sharded, modules.values()))
        edges = [
            *filter(is_sharded, modules.values()),
            *(self._layers.values() if splits_at_layers else ()),
        ]
        self._edges = set(map(id, edges))
        self._structures: dict[int, tuple[Any, ...]] = {}

    @property
    def layer_count(self) -> int:
        return len(self._layers)

    def path(self, module: nn.Module) -> str:
        return self._paths[id(module)]

    def is_edge(self, module: nn.Module) -> bool:
        """No graph may hold a call of it, as FSDP must get its turn before and after."""
        return id(module) in self._edges

    def is_layer(self, path: str) -> bool:
        return path in self._layers

    def is_in_layer(self, path: str) -> bool:
        while path and path not in self._layers:
            path = path.rpartition(".")[0]
        return bool(path)

    def is_in_block(self, path: str) -> bool:
        """In a layer, and not in a head that is one only because FSDP shards it on its own."""
        return self.is_in_layer(path) and not f"{path}.".startswith(self._heads)

    def is_container(self, module: nn.Module) -> bool:
        return isinstance(module, CONTAINERS)

    def is_worth_a_graph(self, module: nn.Module) -> bool:
        """One of PyTorch's single ops is so only in a layer, whose group can then rebuild it."""
        if (path := self._paths.get(id(module))) is None:
            return False
        home = getattr(type(module).forward, "__module__", None) or ""
        return self.is_in_layer(path) or not home.startswith("torch.nn.") or bool(module._modules)

    def layers_in(self, module: nn.Module) -> list[nn.Module]:
        return [layer for _, layer in find_layers(module) if id(layer) in self._paths]

    def structure(self, module: nn.Module) -> tuple[Any, ...]:
        """Equal for modules that are built alike. Their classes may differ, as under FSDP."""
        if id(module) not in self._structures:
            self._structures[id(module)] = tuple(type(part).forward for part in module.modules())
        return self._structures[id(module)]


@contextlib.contextmanager
def forward_replaced(module: nn.Module, forward: Any) -> Iterator[None]:
    """Sets the `forward` in the module's own dictionary, or with None removes it, for a while."""

    def put(value: Any) -> None:
        vars(module).pop("forward", None)
        vars(module).update({} if value is None else {"forward": value})

    before = vars(module).get("forward")
    put(forward)
    try:
        yield
    finally:
        put(before)
