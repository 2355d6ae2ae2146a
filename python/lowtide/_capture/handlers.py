"""A call in which an op fails starts again in Python, where the model's own handlers see the error.

That reproduces them as long as the op does run, and nothing before it has had an effect.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from lowtide._capture.sources import frames_of, is_users, location_of
from lowtide._errors import CaptureError

HANDLED = "lowtide_handled"  # In a node's `meta`: the model may catch what its ops raise.


def is_under_handler(tx: Any) -> bool:
    """An error here would reach a `try` block or a context manager of the user's."""
    return any(
        is_users(frame) and (_is_in_try(frame) or _is_in_own_context(frame))
        for frame in frames_of(tx)
    )


def _is_in_own_context(frame: Any) -> bool:
    managers = (type(item.cm_obj) for item in frame.active_generic_context_managers)
    return any(not kind.__module__.startswith("torch.") for kind in managers)


def _is_in_try(frame: Any) -> bool:
    entry = frame.current_instruction.exn_tab_entry
    while entry is not None:
        place = frame.indexof[entry.target]
        start = [instruction.opname for instruction in frame.instructions[place : place + 2]]
        if start[0] == "PUSH_EXC_INFO" and start[1] != "WITH_EXCEPT_START":
            return True
        entry = entry.target.exn_tab_entry
    return any(block.inst.opname == "SETUP_FINALLY" for block in frame.block_stack)  # Python 3.10.


def check_handlers(graph: fx.Graph, always_run: set[fx.Node], has_effects: bool) -> None:
    """`always_run` are the nodes that the runtime keeps even if nothing reads their results."""
    live = set(always_run)
    for node in reversed(graph.nodes):
        is_handled = node.meta.get(HANDLED) and node.op.startswith("call")
        if is_handled and has_effects:
            raise CaptureError(f"it may catch an error after a side effect ({location_of(node)})")
        example = node.meta.get("example_value")
        computes = isinstance(example, tuple) or (
            torch.is_tensor(example) and example._base is None
        )
        if node.op == "output" or node in live:
            live.update(node.all_input_nodes)
        elif is_handled and computes:
            raise CaptureError(f"it may run an op only for its error ({location_of(node)})")
