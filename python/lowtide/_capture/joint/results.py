"""Maps the results of Dynamo's graph to the runtime's outputs, and back after each call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowtide._capture.joint.recorder import Recorder
from lowtide._errors import CaptureError, UnsupportedDataError
from lowtide._native import C
from lowtide._subclasses import is_wrapper
from lowtide._torch.dispatch import is_alias_of


@dataclass(frozen=True)
class Result:
    """Where one result of Dynamo's graph is found among the inputs and the runtime's outputs."""

    index: int
    is_number: bool = False
    # For a view of an input or of another result: what it must be a view of, for autograd too.
    base: int | None = None
    is_deferred: bool = False  # The output has only its sizes, and a replay gives its values.


def place_results(
    recorder: Recorder, returned: Sequence[Any], inputs: list[Any], outputs: list[torch.Tensor]
) -> list[Result]:
    places = {id(item): index for index, item in enumerate(inputs)}

    def place(tensor: torch.Tensor) -> int:
        if is_wrapper(tensor):
            raise UnsupportedDataError(f"it returns a {type(tensor).__name__}, a tensor subclass")
        if id(tensor) not in places:
            places[id(tensor)] = len(inputs) + len(outputs)
            outputs.append(tensor)
        return places[id(tensor)]

    def base_of(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor._base is None else tensor._base

    tensors = {id(item): item for item in [*inputs, *returned] if torch.is_tensor(item)}
    sharing = Counter(id(base_of(tensor)) for tensor in tensors.values())
    updated = {
        item.untyped_storage()._cdata: item
        for item in inputs
        if torch.is_tensor(item) and recorder.was_written(item)
    }
    results = []
    for item in returned:
        if not isinstance(item, torch.Tensor):
            results.append(Result(place(as_tensor(item)), is_number=True))
        elif item._base is not None and item.requires_grad and sharing[id(item._base)] > 1:
            if item.dtype != item._base.dtype:
                raise CaptureError("an output is a view of another one with another dtype")
            results.append(Result(place(item), base=place(item._base)))
        elif (base := updated.get(item.untyped_storage()._cdata, item)) is not item:
            if item.dtype != base.dtype:
                raise CaptureError("an output is a view of an input with another dtype")
            results.append(Result(place(item), base=place(base)))
        else:
            results.append(Result(place(item)))
    return results


def read_result(result: Result, values: list[Any]) -> Any:
    value = values[result.index]
    if result.is_number:
        return value.item()
    if result.base is None:
        return value
    base = values[result.base]
    if is_alias_of(value, base):
        return C.as_view_of(value, base)
    # A view of an input that the model has changed lies on the runtime's copy of that input.
    offset = base.storage_offset() + value.storage_offset()
    base = base if value.requires_grad else base.detach()
    return base.as_strided(value.shape, value.stride(), offset)


def as_tensor(number: Any) -> torch.Tensor:
    if isinstance(number, torch.Tensor):
        return number
    if isinstance(number, (bool, torch.SymBool)):
        return torch.scalar_tensor(number, dtype=torch.bool, device="cpu")
    if isinstance(number, (int, torch.SymInt)):
        return torch.scalar_tensor(number, dtype=torch.int64, device="cpu")
    if isinstance(number, (float, torch.SymFloat)):
        return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")
    raise CaptureError(f"the model returns a {type(number).__name__} from inside its graph")
