"""Records the ATen ops that run on fake tensors, as a functional graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from lowtide._capture.joint.corrections import fake_result
from lowtide._capture.joint.ir import Graph, Input, Node, Site, Value
from lowtide._capture.joint.symbols import SYMBOLIC, Symbols
from lowtide._errors import CaptureError, UnsupportedDataError, UnsupportedDeviceError
from lowtide._native import C
from lowtide._torch.autograd import running_node
from lowtide._torch.dispatch import OpOverload, TorchDispatchMode
from lowtide._torch.fake import FakeTensor
from lowtide._torch.pytree import tree_leaves, tree_map_only
from lowtide._torch.schemas import bind_arguments, written_tensors

aten = torch.ops.aten

# In older releases a C++ composite that asks for a symbolic size gets its value, and no error.
_FIXES_SIZES_SILENTLY = torch.__version__ < "2.16"
_IDENTITIES = {aten.detach.default, aten.alias.default, aten.detach_.default}
# A data-dependent size of these ops is at most the number of elements of an argument.
_SELECTIONS = {"nonzero", "masked_select", "index", "_unique2", "unique_dim", "unique_consecutive"}


class Unstampable(Exception):
    """A stamp would not give what the layer's own ops give, so the graph is recorded without."""


@dataclass(eq=False)
class _Storage:
    first: Value
    current: Value  # The root as it is after the latest write.
    is_sealed: bool = False


@dataclass(eq=False)
class _Alias:
    """A way to see a storage: whole, or through a view that is made again after each write."""

    storage: _Storage
    value: Value | None = None  # None for the whole.
    parent: _Alias | None = None
    node: Node | None = None
    siblings: list[_Alias] = field(default_factory=list)  # All the results of `node`.


def _storage_key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _check_supported(tensor: torch.Tensor) -> None:
    if tensor.device.type not in ("cpu", "cuda"):
        raise UnsupportedDeviceError(f"the runtime has no {tensor.device.type} device")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise UnsupportedDataError("sparse, nested and quantized tensors are not supported")
    if not isinstance(tensor, FakeTensor):
        raise UnsupportedDataError(f"the tensor subclass {type(tensor).__name__} is not supported")


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = Graph(Symbols())
        self.nodes = self.graph.forward
        self.site = Site()
        self.backward_sites: dict[int, Site] = {}  # By an autograd node's sequence number.
        self.constants: list[torch.Tensor] = []  # The inputs that follow the caller's.
        # By id: gradients of outputs, which autograd will add up. Adding to one calls its entry.
        self.placeholders: dict[int, Callable[[torch.Tensor], None]] = {}
        self.helpers: list[object] = []  # Which must live until backward has been recorded.
        self._aliases: dict[int, tuple[torch.Tensor, _Alias]] = {}  # Holding a tensor pins its id.
        self._storages: dict[int, _Storage] = {}
        self._paused = False
        self.may_fix_sizes = True

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def add_input(self, example: Any, kind: str = "", label: str = "") -> None:
        is_tensor = isinstance(example, torch.Tensor)
        value = self.new_root(example) if is_tensor else Value(example)
        value.nbytes = None
        self.graph.inputs.append(Input(value, kind, label))
        if not is_tensor:
            self.graph.symbols.from_input(example, label)
            return
        for dimension, size in enumerate(example.shape):
            self.graph.symbols.from_input(size, f"{label}_dim{dimension}")

    def new_root(self, tensor: torch.Tensor) -> Value:
        _check_supported(tensor)
        value = Value(tensor)
        nbytes = tensor.untyped_storage().nbytes()
        if all(isinstance(size, int) for size in (nbytes, *tensor.shape)):
            value.nbytes = nbytes
        storage = self._storages[_storage_key(tensor)] = _Storage(value, value)
        self._aliases[id(tensor)] = tensor, _Alias(storage)
        return value

    def value(self, tensor: torch.Tensor) -> Value:
        """The value that a tensor holds now."""
        return self._current(self._alias(tensor))

    def seal(self, tensor: torch.Tensor) -> None:
        """A stamp reads it. Its views and saved tensors are not here to follow a write."""
        self._alias(tensor).storage.is_sealed = True

    def adopt_sealed(self, tensor: torch.Tensor, value: Value) -> None:
        """A stamp makes it."""
        root = value.root or value
        storage = self._storages[_storage_key(tensor)] = _Storage(root, root, is_sealed=True)
        self._aliases[id(tensor)] = tensor, _Alias(storage, value)

    def was_written(self, tensor: torch.Tensor) -> bool:
        storage = self._alias(tensor).storage
        return storage.current is not storage.first

    def emit(
        self,
        op: str,
        arguments: Sequence[Any],
        results: Sequence[Value | None] = (),
        written: Sequence[torch.Tensor] = (),
    ) -> Node:
        arguments = tree_map_only(torch.Tensor, self.value, list(arguments))
        node = Node(op, arguments, list(results), site=self._current_site())
        targets = {self._alias(tensor).storage: self.value(tensor) for tensor in written}
        for storage, target in targets.items():
            if storage.is_sealed:
                raise Unstampable
            before = storage.current
            storage.current = Value(before.example, nbytes=before.nbytes)
            storage.current.shape, storage.current.strides = before.shape, before.strides
            node.writes.append((target, storage.current))
        self.nodes.append(node)
        return node

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # The subclass's turn, whose ops on plain tensors come back here.
        fixes_sizes = _FIXES_SIZES_SILENTLY and func is aten.size.default and not self.may_fix_sizes
        if fixes_sizes and any(isinstance(size, torch.SymInt) for size in args[0].shape):
            raise RuntimeError("the op needs concrete values for symbolic sizes")
        if self._paused or func.namespace == "prim":
            return func(*args, **kwargs)
        if not isinstance(func, OpOverload):
            raise CaptureError(f"{func} is not supported")
        if func is aten.add.Tensor and id(args[0]) in self.placeholders:
            self.placeholders[id(args[0])](args[1])
            return args[0]
        if func in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            return self._lift(args[0], func(*args))
        result = fake_result(func, args, kwargs)
        if func in _IDENTITIES:
            if id(args[0]) not in self.placeholders:
                self._aliases[id(result)] = result, self._alias(args[0])
        elif torch.Tag.inplace_view in func.tags:
            self._change_layout(func, args, kwargs)
        else:
            self._record(func, bind_arguments(func, args, kwargs), result)
        return result

    def _record(self, func: OpOverload, bound: dict[str, Any], result: Any) -> None:
        arguments = list(bound.values())
        written = written_tensors(func, bound)
        results = tree_leaves(result) if func._schema.returns else []
        tensors = [item for item in results if isinstance(item, torch.Tensor)]
        if results and not tensors and func is not aten._local_scalar_dense.default:
            return  # A question about sizes or strides, which the guards answer.
        for tensor in tensors:
            _check_supported(tensor)
        if tensors and not written and self._is_view(arguments[0] if arguments else None, tensors):
            self._record_view(func, arguments, results)
            return
        if func is aten.empty_like.default and self.nodes is self.graph.forward:
            # The argument gives only a layout, so recomputation must not need it.
            func = aten.empty_strided.default
            arguments = [result.shape, result.stride(), result.dtype, None, result.device, None]

        if func._opname.startswith("_scaled_dot_product_"):
            # CUDA's kernels also return two lengths, which are sizes of their arguments. As results
            # they would seem to depend on data, and such a node is never recomputed.
            results = [item if isinstance(item, torch.Tensor) else None for item in results]
        node = self.emit(str(func), arguments, written=written)
        node.results = [self._result(item, written) for item in results]
        node.random = torch.Tag.nondeterministic_seeded in func.tags
        node.effect = not (results or written) or C.is_collective(node.op)
        if func._opname in _SELECTIONS:
            self._bound_sizes(func, arguments, tensors)

    def _result(self, item: Any, written: list[torch.Tensor]) -> Value | None:
        if isinstance(item, torch.Tensor):
            return None if any(item is tensor for tensor in written) else self.new_root(item)
        return Value(item) if isinstance(item, SYMBOLIC) else None

    def _is_view(self, first: Any, tensors: list[torch.Tensor]) -> bool:
        if not isinstance(first, FakeTensor):
            return False
        return all(_storage_key(tensor) == _storage_key(first) for tensor in tensors)

    def _record_view(self, func: OpOverload, arguments: list[Any], results: list[Any]) -> None:
        parent = self._alias(arguments[0])
        node = self.emit(str(func), arguments)
        siblings: list[_Alias] = []
        for tensor in results:
            value = Value(tensor, root=parent.storage.current)
            node.results.append(value)
            siblings.append(_Alias(parent.storage, value, parent, node, siblings))
            self._aliases[id(tensor)] = tensor, siblings[-1]

    def _change_layout(self, func: OpOverload, args: Sequence[Any], kwargs: Any) -> None:
        """squeeze_, transpose_ and their kind: the tensor becomes a view of what it was."""
        name = func._opname.removesuffix("_")
        if name not in ("squeeze", "unsqueeze", "transpose", "t", "as_strided"):
            raise CaptureError(f"{func} changes a tensor's storage, which is not supported")
        # transpose_'s only overload has no name, and transpose's is "int".
        view = getattr(getattr(aten, name), "int" if name == "transpose" else func._overloadname)
        self._record_view(view, list(bind_arguments(view, args, kwargs).values()), [args[0]])

    def _bound_sizes(self, func: OpOverload, arguments: list[Any], results: list[Any]) -> None:
        sources = tree_leaves(arguments[1]) if func._opname == "index" else arguments[:1]
        masks = [item for item in sources if item is not None]
        if func._opname == "index":
            masks = [item for item in masks if item.dtype in (torch.bool, torch.uint8)]
        for size in (size for tensor in results for size in tensor.shape):
            if masks and free_unbacked_symbols(size):
                self.graph.symbols.limit(size, masks[0].numel())

    def _lift(self, constant: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
        """torch.tensor(...) in the model: each call gets a copy of its own."""
        self.emit("aten.clone.default", [constant, None]).results = [self.new_root(fake)]
        return fake

    def _alias(self, tensor: torch.Tensor) -> _Alias:
        if id(tensor) not in self._aliases:
            self._adopt(tensor)
        return self._aliases[id(tensor)][1]

    def _adopt(self, tensor: torch.Tensor) -> None:
        """A tensor that no recorded op made: a constant, or a twin such as `.data` gives."""
        if isinstance(tensor, FakeTensor) and _storage_key(tensor) in self._storages:
            for known, alias in list(self._aliases.values()):
                if _storage_key(known) == _storage_key(tensor) and _layout(known) == _layout(
                    tensor
                ):
                    self._aliases[id(tensor)] = tensor, alias
                    return
        constant = tensor.constant if isinstance(tensor, FakeTensor) else tensor
        if constant is None:
            raise CaptureError("the model uses a tensor that capture did not see being made")
        with self.paused():
            fake = torch.empty_strided(
                constant.shape, constant.stride(), dtype=constant.dtype, device=constant.device
            )
        self.constants.append(constant)
        self.add_input(fake, "buffer", f"constant{len(self.constants)}")
        self._aliases[id(tensor)] = tensor, self._alias(fake)

    def _current(self, alias: _Alias) -> Value:
        root = alias.storage.current
        if alias.value is None or alias.parent is None or alias.node is None:
            return alias.value or root
        if alias.value.root is not root:
            arguments = [self._current(alias.parent), *alias.node.arguments[1:]]
            node = Node(alias.node.op, arguments, site=alias.node.site)
            for sibling, before in zip(alias.siblings, alias.node.results, strict=True):
                assert before is not None
                sibling.value = Value(before.example, root=root)
                sibling.value.shape, sibling.value.strides = before.shape, before.strides
                node.results.append(sibling.value)
            self.nodes.append(node)
        return alias.value

    def _current_site(self) -> Site:
        if self.nodes is self.graph.forward:
            return self.site
        running = running_node()
        return self.backward_sites.get(running._sequence_nr(), Site()) if running else Site()


def _layout(tensor: torch.Tensor) -> str:
    return str((tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()))
