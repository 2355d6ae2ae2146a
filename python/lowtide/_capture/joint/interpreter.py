"""Runs the nodes of Dynamo's graph on fake tensors, under a recorder."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import rebind_unbacked

from lowtide._capture.function_site import FunctionSite
from lowtide._capture.joint import ir
from lowtide._capture.joint.recorder import Recorder
from lowtide._capture.joint.resizing import interpolate
from lowtide._capture.joint.results import as_tensor
from lowtide._capture.markers import MOMENTUM, batch_norm, expect_branch
from lowtide._errors import CaptureError
from lowtide._python_ops.runtime import PythonOp
from lowtide._torch.autograd import next_sequence_number
from lowtide._torch.dispatch import HigherOrderOperator, enable_python_dispatcher

# Calls that give nothing and run no op: checks that guards make, and switches that are set back.
_HARMLESS = re.compile(
    r"autocast|grad_enabled|inference_mode|sdp|_check|_assert|_log_api_usage|setitem|_foreach"
    r"|saved_tensors_hooks|_dual_level|requires_grad_allowed|_layer_stack|lazy_load"
)


class Interpreter:
    def __init__(self, recorder: Recorder, python_ops: list[PythonOp], shape_env: Any) -> None:
        self._recorder, self._python_ops, self._shape_env = recorder, python_ops, shape_env
        self.with_effects: set[fx.Node] = set()
        self.has_made_symbols = False

    def run(self, node: fx.Node, site: ir.Site, args: Any, kwargs: Any) -> Any:
        self._recorder.site = site
        first = next_sequence_number()
        recorded = len(self._recorder.nodes)
        try:
            result = self._call(node, args, kwargs)
            self._note_effects(node, result, self._recorder.nodes[recorded:])
        except CaptureError as error:
            raise type(error)(f"{error} ({site.location})") from None
        for number in range(first, next_sequence_number()):
            self._recorder.backward_sites.setdefault(number, site)
        if self._shape_env.pending_fresh_unbacked_symbols:
            self.has_made_symbols = True
            rebind_unbacked(self._shape_env, node, result)
            self._shape_env.pending_fresh_unbacked_symbols.clear()
        return result

    def _note_effects(self, node: fx.Node, result: Any, recorded: list[ir.Node]) -> None:
        if result is None or any(op.effect or op.writes or op.random for op in recorded):
            self.with_effects.add(node)
        name = getattr(node.target, "__name__", str(node.target))
        if result is None and not recorded and not _HARMLESS.search(name):
            raise CaptureError(f"{name} has an effect that is not an op's")

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target = node.target
        if isinstance(target, FunctionSite):
            return target.trace(self._recorder, self._python_ops, args)
        if target is expect_branch:
            self._recorder.emit("lowtide.expect", [as_tensor(args[0]), args[1]])
            return None
        if isinstance(target, HigherOrderOperator) or node.op == "call_module":
            raise CaptureError(f"{getattr(target, '__name__', target)} is not supported")
        if node.op == "call_method":
            target, args = getattr(args[0], str(target)), args[1:]
        if target is torch.nn.functional.interpolate:
            target = interpolate
        assert callable(target)
        recorded = len(self._recorder.nodes)
        if target is batch_norm:
            result = batch_norm(*args)
            for done in self._recorder.nodes[recorded:]:
                done.arguments = [
                    args[6] if isinstance(a, float) and a == MOMENTUM else a for a in done.arguments
                ]
            return result
        self._recorder.may_fix_sizes = False
        try:
            return target(*args, **kwargs)
        except RuntimeError as error:
            # PyTorch's C++ composites give eager's exact ops, but some need concrete sizes.
            if not re.search("symbolic|SymInt|data-dependent", str(error)):
                raise
            if any(done.random or done.writes for done in self._recorder.nodes[recorded:]):
                raise
        finally:
            self._recorder.may_fix_sizes = True
        with enable_python_dispatcher():
            return target(*args, **kwargs)
