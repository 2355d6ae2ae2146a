"""A stretch of eager ops, recorded as a graph from which the runtime rebuilds what they saved."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from lowtide._capture.joint import ir
from lowtide._capture.joint.symbols import Symbols
from lowtide._errors import CaptureError, LowtideError
from lowtide._native import C
from lowtide._segments.held import MODIFIED, HeldInput, Watch
from lowtide._state import RandomState, preserved_generators
from lowtide._torch.dispatch import OpOverload, disable_current_modes
from lowtide._torch.pytree import tree_leaves, tree_map_only
from lowtide._torch.schemas import bind_arguments, written_tensors

_VIEW = "aten.as_strided.default"
_ONCE = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and tensor.device.type in ("cpu", "cuda")
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def _key(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _value_like(tensor: torch.Tensor, **fields: Any) -> ir.Value:
    """It does not keep the tensor's memory alive."""
    example = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return ir.Value(example, device=tensor.device, **fields)


@dataclass(eq=False)
class _Made:
    """A storage that the stretch's ops have made."""

    current: ir.Value  # As it is after the latest write.


class Saved:
    """What autograd holds in place of a saved tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor: torch.Tensor | None = tensor.detach()
        self.version = tensor._version
        self.stretch: Stretch | None = None
        self.made: _Made | None = None
        self.layout: tuple[Any, ...] = ()

    def unpack(self) -> torch.Tensor:
        if self.stretch is not None:
            self.stretch.restore(self)
        assert self.tensor is not None
        if self.tensor._version != self.version:  # Autograd leaves this check to the hooks.
            raise LowtideError(f"{MODIFIED}: a tensor of the sizes {list(self.tensor.shape)}")
        return self.tensor


class Stretch:
    """An op that may not be repeated stays out of the graph, and its results become inputs."""

    def __init__(self) -> None:
        self._nodes: list[ir.Node] = []
        self._made: dict[StorageWeakRef, _Made] = {}
        self._inputs: dict[ir.Value, HeldInput] = {}
        self._read: dict[StorageWeakRef, dict[Any, ir.Value]] = {}  # The inputs, by their layout.
        # Before its first random op, and after its latest.
        self._random: tuple[RandomState, RandomState] | None = None
        self._saved: list[Saved] = []
        self._wanted: dict[_Made, int] = {}  # How many saved tensors still wait for each.
        self._program: C.Subprogram | None = None
        self._rebuilt: dict[_Made, torch.Tensor] | None = None
        self._watch: Watch | None = None
        self.on_first_use: Callable[[], None] | None = None  # In backward.
        self.saved_bytes = 0
        self.largest_bytes = 0

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        leaves = tree_leaves((args, kwargs))
        tensors = [item for item in leaves if isinstance(item, torch.Tensor)]
        plain = [tensor for tensor in tensors if _is_plain(tensor)]
        is_op = isinstance(func, OpOverload)
        # Outside autograd, a kernel or NumPy may write to these tensors unseen.
        is_unseen = not torch.is_grad_enabled() or func is torch.ops.aten.detach.default
        is_recordable = (
            is_op and not is_unseen and func.namespace == "aten" and len(plain) == len(tensors)
        )
        if is_recordable and (func.is_view or torch.Tag.inplace_view in func.tags):
            return func(*args, **kwargs)
        bound = bind_arguments(func, args, kwargs) if is_op else {}
        written = written_tensors(func, bound) if is_op else []
        is_random = is_op and torch.Tag.nondeterministic_seeded in func.tags
        before = RandomState() if is_random else None
        repeatable = (
            is_recordable
            and not (_ONCE.intersection(func.tags) or C.is_discrete_choice(str(func)))
            and not any(isinstance(item, torch.Generator) for item in leaves)
            and all(self._can_address(tensor) for tensor in tensors)
            and all(_key(tensor) in self._made for tensor in written)
            # One state replays them all, so no other op may have drawn in between.
            and (before is None or self._random is None or before == self._random[1])
        )
        if not repeatable:
            for tensor in plain if is_unseen else ():
                self._made.pop(_key(tensor), None)
            for tensor in filter(_is_plain, written):
                self._release(tensor)
            return func(*args, **kwargs)
        arguments = tree_map_only(torch.Tensor, self._value, list(bound.values()))
        targets = {self._made[_key(t)]: self._value_among(t, bound, arguments) for t in written}
        layouts = [_layout(tensor) for tensor in written]
        result = func(*args, **kwargs)
        results = tree_leaves(result) if func._schema.returns else []
        fresh = [r for r in results if r is not None and not any(r is t for t in written)]
        given = {_key(tensor) for tensor in tensors}
        if layouts != [_layout(tensor) for tensor in written] or not all(
            torch.is_tensor(r) and _is_plain(r) and _key(r) not in given and not r.storage_offset()
            for r in fresh
        ):  # It has resized an argument, or gives a view or a number.
            for tensor in written:
                self._release(tensor)
            return result
        node = ir.Node(str(func), arguments, random=is_random)
        node.results = [self._make(r) if any(r is f for f in fresh) else None for r in results]
        for made, target in targets.items():
            old = made.current
            made.current = ir.Value(old.example, nbytes=old.nbytes, device=old.device)
            node.writes.append((target, made.current))
        self._nodes.append(node)
        if before is not None:
            self._random = self._random[0] if self._random else before, RandomState()
        return result

    def add(self, saved: Saved) -> None:
        tensor = saved.tensor
        assert tensor is not None
        made = self._made.get(_key(tensor)) if _is_plain(tensor) else None
        if made is None or not self._can_address(tensor):
            return
        saved.made, saved.layout = made, _layout(tensor)
        self._saved.append(saved)
        self.saved_bytes += made.current.nbytes * (made not in self._wanted)
        self.largest_bytes = max(self.largest_bytes, made.current.nbytes)
        self._wanted[made] = 0

    def close(self) -> int:
        """Forgets the ops that no saved tensor needs. Returns what dropping would free."""
        self._saved = [saved for saved in self._saved if self._is_intact(saved)]
        self._wanted = {}
        for saved in self._saved:
            assert saved.made is not None
            self._wanted[saved.made] = self._wanted.get(saved.made, 0) + 1
            saved.stretch = self
        needed = {made.current for made in self._wanted}
        nodes: list[Any] = []
        for node in reversed(self._nodes):
            # A random op moves the generator on for the later ones.
            is_needed = node.random and any(later.random for later in nodes)
            if is_needed or needed.intersection([*node.results, *(new for _, new in node.writes)]):
                needed.update(v for v in tree_leaves(node.arguments) if isinstance(v, ir.Value))
                nodes.append(node)
        self._nodes, self._made, self._read = nodes[::-1], {}, {}
        self._inputs = {value: held for value, held in self._inputs.items() if value in needed}
        return sum(int(made.current.nbytes) for made in self._wanted)

    def ops(self) -> list[str]:
        return [node.op for node in self._nodes if node.op != _VIEW]

    def signature(self) -> int:
        return hash(tuple(self.ops()))

    def rebuilds_correctly(self) -> bool:
        """Runs the ops again while the saved tensors are still here to compare with."""
        try:
            self._compile()
        except CaptureError:  # The runtime has no such op, or no such argument.
            return False
        rebuilt = self._replay()
        return all(
            _agree(rebuilt[saved.made].as_strided(*saved.layout), saved.tensor)
            for saved in self._saved
            if saved.made is not None and saved.tensor is not None
        )

    def keep(self) -> None:
        """Lets go of all that only rebuilding needs."""
        self._nodes, self._inputs, self._saved, self._wanted = [], {}, [], {}

    def drop(self, names: Callable[[torch.Tensor], str]) -> None:
        """Frees the saved tensors."""
        self._compile()
        for held in self._inputs.values():
            held.settle()
        self._watch = Watch(list(self._inputs.values()), names)
        for saved in self._saved:
            saved.tensor = None
        self._saved, self._nodes = [], []

    def restore(self, saved: Saved) -> None:
        announce, self.on_first_use = self.on_first_use, None
        if announce is not None:
            announce()
        if saved.tensor is None and self._rebuilt is None:
            assert self._watch is not None
            self._watch.check()
            self._rebuilt = self._replay()
            self._inputs, self._watch = {}, None
        if saved.tensor is None:
            assert saved.made is not None and self._rebuilt is not None
            saved.tensor = self._rebuilt[saved.made].as_strided(*saved.layout)
            saved.version = saved.tensor._version
            self._wanted[saved.made] -= 1
            if not self._wanted[saved.made]:
                del self._rebuilt[saved.made]
        saved.stretch = None

    def _can_address(self, tensor: torch.Tensor) -> bool:
        made = self._made.get(_key(tensor))
        return made is None or made.current.example.dtype == tensor.dtype

    def _value(self, tensor: torch.Tensor) -> ir.Value:
        key, layout = _key(tensor), _layout(tensor)
        if (made := self._made.get(key)) is None:
            known = self._read.setdefault(key, {})
            if (tensor.dtype, layout) not in known:
                value = known[tensor.dtype, layout] = _value_like(tensor)
                self._inputs[value] = HeldInput(tensor)
            return known[tensor.dtype, layout]
        root = made.current
        if layout == (root.shape, root.strides, 0):
            return root
        view = _value_like(tensor, root=root)
        self._nodes.append(ir.Node(_VIEW, [root, *layout], [view]))
        return view

    @staticmethod
    def _value_among(tensor: torch.Tensor, bound: dict[str, Any], arguments: list[Any]) -> ir.Value:
        pairs = zip(tree_leaves(list(bound.values())), tree_leaves(arguments), strict=True)
        value: ir.Value = next(value for given, value in pairs if given is tensor)
        return value

    def _make(self, tensor: torch.Tensor) -> ir.Value:
        value = _value_like(tensor, nbytes=tensor.untyped_storage().nbytes())
        self._made[_key(tensor)] = _Made(value)
        return value

    def _release(self, tensor: torch.Tensor) -> None:
        """The storage is changed in a way that is not repeated, so later ops must hold it anew."""
        self._made.pop(_key(tensor), None)
        for value in self._read.pop(_key(tensor), {}).values():
            self._inputs[value].copy()  # The ops so far must still find what they read.

    def _is_intact(self, saved: Saved) -> bool:
        assert saved.tensor is not None
        is_ours = self._made.get(_key(saved.tensor)) is saved.made
        return is_ours and saved.tensor._version == saved.version

    def _compile(self) -> None:
        if self._program is None:
            inputs = [ir.Input(value) for value in self._inputs]
            graph = ir.Graph(Symbols(), inputs=inputs, forward=self._nodes)
            graph.outputs = [(made.current, None) for made in self._wanted]
            self._program = _program(ir.to_text(graph))

    def _replay(self) -> dict[_Made, torch.Tensor]:
        assert self._program is not None
        with (
            disable_current_modes(),
            C.recomputing(),
            preserved_generators(self._random[0] if self._random else None),
        ):
            results = self._program.run([held.tensor for held in self._inputs.values()])
        return dict(zip(self._wanted, results, strict=True))


@functools.lru_cache(maxsize=256)
def _program(text: str) -> C.Subprogram:
    return C.Subprogram(text)


def _agree(rebuilt: torch.Tensor, original: torch.Tensor) -> bool:
    if torch.equal(rebuilt, original):
        return True
    # Some GPU kernels add in no fixed order.
    inexact = original.is_floating_point() and not original.is_cpu
    tolerance = 64 * torch.finfo(original.dtype).eps if inexact else 0
    return torch.allclose(rebuilt, original, rtol=tolerance, atol=tolerance, equal_nan=True)
