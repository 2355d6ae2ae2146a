"""A stretch of eager ops, recorded by storage, that can be run again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from lowtide._capture.hooks import is_in_backward
from lowtide._capture.schemas import bind_arguments, written_tensors
from lowtide._errors import LowtideError
from lowtide._native import C
from lowtide._state import RandomState

_MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)
_ONCE = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def _refuse_change(name: str) -> NoReturn:
    advice = "Change it after backward, or change a clone."
    raise LowtideError(f"{_MODIFIED}: {name}, which recomputation reads. {advice}")


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    )


def _key(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


@dataclass(eq=False)
class _Source:
    """A storage that the block's ops made, or else one that is `held` for them."""

    nbytes: int
    held: torch.Tensor | None = None
    version: int = 0


class _View:
    def __init__(self, source: _Source, tensor: torch.Tensor) -> None:
        self.source = source
        self._dtype = tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._flags = tensor.is_conj(), tensor.is_neg()

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self._dtype, device=storage.device).set_(
            storage, *self._layout
        )
        tensor = tensor.conj() if self._flags[0] else tensor
        return tensor._neg_view() if self._flags[1] else tensor


@dataclass
class _Op:
    func: Any
    arguments: Any  # The args and kwargs, with a _View for each tensor.
    reads: list[_Source]
    writes: list[_Source]
    random: RandomState | None
    results: list[_Source | None] = field(default_factory=list)


class Saved:
    """What autograd holds in place of a saved tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor: torch.Tensor | None = tensor.detach()
        self.version = tensor._version
        self.block: Block | None = None
        self.view: _View | None = None

    def unpack(self) -> torch.Tensor:
        if self.block is not None:
            self.block.restore(self)
        assert self.tensor is not None
        if self.tensor._version != self.version:  # Autograd leaves this check to the hooks.
            raise LowtideError(f"{_MODIFIED}: a tensor of the sizes {list(self.tensor.shape)}")
        return self.tensor


class Block:
    def __init__(self) -> None:
        self._ops: list[_Op] = []
        self._sources: dict[StorageWeakRef, _Source] = {}
        self._saved: list[Saved] = []
        self._wanted: dict[_Source, int] = {}  # How many saved tensors still wait for each.
        self._rebuilt: dict[_Source, torch.UntypedStorage] | None = None
        self._checksums: C.Checksums | None = None
        self._names: Callable[[torch.Tensor], str] = repr
        self.saved_bytes = 0
        self.largest_bytes = 0

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        leaves = tree_leaves((args, kwargs))
        tensors = [item for item in leaves if isinstance(item, torch.Tensor)]
        plain = [tensor for tensor in tensors if _is_plain(tensor)]
        is_op = isinstance(func, torch._ops.OpOverload)
        written = written_tensors(func, bind_arguments(func, args, kwargs)) if is_op else []
        # Outside autograd, a kernel or NumPy may write to these tensors unseen.
        is_unseen = not torch.is_grad_enabled() or func is torch.ops.aten.detach.default
        repeatable = (
            is_op
            and not is_unseen
            and func.namespace == "aten"
            and len(plain) == len(tensors)
            and not (_ONCE.intersection(func.tags) or C.is_discrete_choice(str(func)))
            and not any(isinstance(item, torch.Generator) for item in leaves)
        )
        if repeatable and (func.is_view or torch.Tag.inplace_view in func.tags):
            return func(*args, **kwargs)
        op = self._note(func, args, kwargs, tensors, written) if repeatable else None
        for tensor in plain if is_unseen else ():
            self._release(tensor, only_made=True)
        for tensor in filter(_is_plain, written):
            self._release(tensor, only_made=False, keep_made=repeatable)
        result = func(*args, **kwargs)
        if op is not None:
            given = {_key(tensor) for tensor in tensors}
            op.results = [self._made(item, given) for item in tree_leaves(result)]
            self._ops.append(op)
        return result

    def add(self, saved: Saved) -> None:
        tensor = saved.tensor
        source = (
            self._sources.get(_key(tensor)) if tensor is not None and _is_plain(tensor) else None
        )
        if tensor is None or source is None or source.held is not None:
            return
        saved.view = _View(source, tensor)
        self._saved.append(saved)
        self.saved_bytes += source.nbytes * (source not in self._wanted)
        self.largest_bytes = max(self.largest_bytes, source.nbytes)
        self._wanted[source] = 0

    def close(self) -> int:
        """Forgets the ops that no saved tensor needs. Returns what dropping would free."""
        self._saved = [saved for saved in self._saved if self._is_intact(saved)]
        self._wanted = {}
        for saved in self._saved:
            assert saved.view is not None
            self._wanted[saved.view.source] = self._wanted.get(saved.view.source, 0) + 1
        needed, ops = set(self._wanted), []
        for op in reversed(self._ops):
            made = [s for s in (*op.results, *op.writes) if s is not None and s.held is None]
            if needed.intersection(made):
                needed.update(op.reads)
                ops.append(op)
        self._ops, self._sources = ops[::-1], {}
        return sum(source.nbytes for source in self._wanted)

    def signature(self) -> int:
        return hash(tuple(op.func for op in self._ops))

    def rebuilds_correctly(self) -> bool:
        """Runs the ops again while the saved tensors are still here to compare with."""
        for source, storage in self._replay():
            for saved in self._saved:
                if saved.view is not None and saved.view.source is source:
                    assert saved.tensor is not None
                    if not _agree(saved.view.on(storage), saved.tensor):
                        return False
        return True

    def drop(self, names: Callable[[torch.Tensor], str]) -> list[str]:
        """Frees the saved tensors. Returns the ops that will run again."""
        watched: list[torch.Tensor] = []
        self._names = names
        for source in self._held():
            assert source.held is not None
            is_weight = isinstance(source.held, torch.nn.Parameter)
            # Detached, since its history may lead back to this block.
            source.held = source.held.detach()
            if (
                not is_weight
                and 0 < source.nbytes <= C.SNAPSHOT_LIMIT
                and not source.held.requires_grad
            ):
                source.held = _copy_of_storage(source.held)
            elif not source.held.is_inference():
                watched.append(source.held)
            source.version = 0 if source.held.is_inference() else source.held._version
        self._checksums = C.Checksums(watched, lambda i: _refuse_change(names(watched[i])))
        for saved in self._saved:
            saved.tensor, saved.block = None, self
        self._saved = []
        return [str(op.func) for op in self._ops]

    def restore(self, saved: Saved) -> None:
        if self._rebuilt is None:
            for source in self._held():
                held = source.held
                if held is not None and not held.is_inference() and held._version != source.version:
                    _refuse_change(self._names(held))
            if self._checksums is not None:
                self._checksums.verify(not is_in_backward())
            self._rebuilt = dict(self._replay())
            self._ops, self._checksums = [], None
        assert saved.view is not None
        source = saved.view.source
        saved.tensor, saved.block = saved.view.on(self._rebuilt[source]), None
        saved.version = saved.tensor._version
        self._wanted[source] -= 1
        if not self._wanted[source]:
            del self._rebuilt[source]

    def _note(self, func: Any, args: Any, kwargs: Any, tensors: Any, written: Any) -> _Op:
        def source_of(tensor: torch.Tensor) -> _Source:
            key = _key(tensor)
            if key not in self._sources:
                self._sources[key] = _Source(tensor.untyped_storage().nbytes(), held=tensor)
            return self._sources[key]

        return _Op(
            func,
            tree_map_only(torch.Tensor, lambda t: _View(source_of(t), t), (args, kwargs)),
            [source_of(tensor) for tensor in tensors],
            [source_of(tensor) for tensor in written],
            RandomState() if torch.Tag.nondeterministic_seeded in func.tags else None,
        )

    def _made(self, result: Any, given: set[StorageWeakRef]) -> _Source | None:
        if not isinstance(result, torch.Tensor) or not _is_plain(result) or _key(result) in given:
            return None
        source = self._sources[_key(result)] = _Source(result.untyped_storage().nbytes())
        return source

    def _release(self, tensor: torch.Tensor, only_made: bool, keep_made: bool = False) -> None:
        """The storage may change in a way that is not repeated, so later ops must hold it anew."""
        key = _key(tensor)
        source = self._sources.get(key)
        if source is None or (keep_made if source.held is None else only_made):
            return
        if source.held is not None:  # The ops so far must still find what they read.
            source.held = _copy_of_storage(source.held)
        del self._sources[key]

    def _is_intact(self, saved: Saved) -> bool:
        assert saved.tensor is not None and saved.view is not None
        is_ours = self._sources.get(_key(saved.tensor)) is saved.view.source
        return is_ours and saved.tensor._version == saved.version

    def _held(self) -> set[_Source]:
        return {source for op in self._ops for source in op.reads if source.held is not None}

    def _replay(self) -> Iterator[tuple[_Source, torch.UntypedStorage]]:
        """Gives each storage that is saved, once no later op touches it."""
        last = {source: op for op in self._ops for source in (*op.reads, *op.results)}
        storages: dict[_Source, torch.UntypedStorage] = {}

        def tensor_for(view: _View) -> torch.Tensor:
            held = view.source.held
            if view.source not in storages and held is not None:
                return view.on(held.untyped_storage())
            return view.on(storages[view.source])

        for op in self._ops:
            with _as_eager_ran(op.random):
                for source in op.writes:
                    if source.held is not None:
                        storages[source] = _copy_of_storage(source.held).untyped_storage()
                args, kwargs = tree_map_only(_View, tensor_for, op.arguments)
                results = tree_leaves(op.func(*args, **kwargs))
            for made, result in zip(op.results, results, strict=True):
                if made is not None:
                    storages[made] = result.untyped_storage()
            del args, kwargs, results, result
            for done in [source for source in storages if last[source] is op]:
                if done in self._wanted:
                    yield done, storages[done]
                del storages[done]


@contextlib.contextmanager
def _as_eager_ran(random: RandomState | None) -> Iterator[None]:
    resume = RandomState() if random else None
    with (
        _disable_current_modes(),
        torch._C._DisableAutocast(),
        torch.enable_grad(),
        C.recomputing(),
    ):
        try:
            if random:
                random.restore()
            yield
        finally:
            if resume:
                resume.restore()


def _copy_of_storage(tensor: torch.Tensor) -> torch.Tensor:
    return _View(_Source(0), tensor).on(tensor.untyped_storage().clone())


def _agree(rebuilt: torch.Tensor, original: torch.Tensor) -> bool:
    if torch.equal(rebuilt, original):
        return True
    # Some GPU kernels add in no fixed order.
    inexact = original.is_floating_point() and not original.is_cpu
    tolerance = 64 * torch.finfo(original.dtype).eps if inexact else 0
    return torch.allclose(rebuilt, original, rtol=tolerance, atol=tolerance, equal_nan=True)
