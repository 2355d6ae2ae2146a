"""PyTorch's own sample inputs for its ops and modules, plain and wrapped with default settings.

Run all of them: python tests/python/torch_samples.py DEVICE
Run every Nth, and those that are named: python tests/python/torch_samples.py DEVICE N [NAME...]
"""

import collections
import copy
import faulthandler
import itertools
import logging
import sys
import warnings

import torch
from torch.nn.parameter import is_lazy
from torch.testing._internal import common_methods_invocations as op_samples
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from lowtide import ORTModule
from twins import Net, largest_finite

SAMPLES = 2  # Of each op or module: the first, and one further on.
NATIVE_SHARE = 0.97
_UNINITIALIZED = ("empty", "new_empty")


def entries(device):
    """By name: functions that give an entry's models, each with its arguments."""
    found = {}
    for op in op_samples.op_db:
        has_gradient = op.supports_autograd and torch.float32 in op.supported_backward_dtypes(
            device
        )
        if has_gradient and not op.name.startswith(_UNINITIALIZED):
            found[f"op {op.full_name}"] = lambda op=op: _op_models(op, device)
    for info in module_db:
        found[f"module {info.formatted_name}"] = lambda info=info: _module_models(info, device)
    return found


def _spread(samples):
    samples = list(itertools.islice(samples, 24))
    return samples[:: max(1, 2 * len(samples) // 3)][:SAMPLES]


def _between_other_ops(call, arguments, **members):
    """The call's operands are computed and its results are used, so that it can be recomputed."""
    leaves, layout = tree_flatten(arguments)
    places = [index for index, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
    constants = [None if index in places else leaf for index, leaf in enumerate(leaves)]

    def body(model, *tensors):
        given = list(constants)
        for place, tensor in zip(places, tensors, strict=True):
            given[place] = tensor * model.one if tensor.requires_grad else tensor
        args, kwargs = tree_unflatten(given, layout)
        results = [item for item in tree_leaves(call(model, args, kwargs)) if torch.is_tensor(item)]
        return [item * model.one if item.requires_grad else item for item in results]

    one = torch.nn.Parameter(torch.ones(()))
    return Net(body, one=one, **members), [leaves[place] for place in places]


def _op_models(op, device):
    function = op.get_op()
    for sample in _spread(op.sample_inputs(device, torch.float32, requires_grad=True)):
        arguments = (sample.input, *sample.args), sample.kwargs
        yield _between_other_ops(lambda _, args, kwargs: function(*args, **kwargs), arguments)


def _unseeded(function, *args, **kwargs):
    return function(*args, **kwargs)


# PyTorch's random entries seed the generator around the op, which no model does.
op_samples.wrapper_set_seed = _unseeded


def _module_models(info, device):
    samples = info.module_inputs_func(info, device, torch.float32, True, training=True)
    for sample in _spread(item for item in samples if item.forward_input is not None):
        made, given = sample.constructor_input, sample.forward_input
        inner = info.module_cls(*made.args, **made.kwargs)
        yield _between_other_ops(
            lambda model, args, kwargs: model.inner(*args, **kwargs),
            (given.args, given.kwargs),
            inner=inner,
        )


def _step(model, tensors):
    torch.manual_seed(0)
    model.zero_grad()
    inputs = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in tensors]
    outputs = model(*inputs)
    if differentiable := [output for output in outputs if output.requires_grad]:
        torch.autograd.backward(differentiable, [_pattern(output) for output in differentiable])
    gradients = [item.grad for item in (*inputs, *model.parameters())]
    # The copy to the host also brings up any error that a GPU's kernel has left.
    return outputs, gradients, [*model.buffers()], torch.rand(1, device=model.one.device).cpu()


def _pattern(output):
    if output.layout != torch.strided:
        return output.detach()
    steps = torch.arange(output.numel(), device=output.device).view(output.shape)
    return (steps % 7 - 2.5).to(output.dtype)


def check(models, device):
    """Raises if a wrapper differs. Gives its fallbacks, or None if eager ran no sample."""
    torch.manual_seed(0)
    fallbacks = None
    try:
        samples = list(models())
    except RuntimeError:  # They are made by ops that the simulated GPU lacks, such as cuSOLVER's.
        samples = []
    for (model, tensors), budget in zip(samples, itertools.cycle(["min", "auto"])):
        try:
            model.to(device)
            if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
                _step(model, tensors)  # Python runs the call that makes the weights.
            expected = _step(copy.deepcopy(model), tensors)
        except Exception:
            continue
        wrapper = ORTModule(model, memory_budget=budget)
        actual = _step(wrapper, tensors)
        for ours, eagers in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            _assert_close(ours, eagers)
        report = wrapper.memory_report()
        assert report.native_calls or report.fallbacks
        fallbacks = [*(fallbacks or ()), *report.fallbacks]
    return fallbacks


def _assert_close(ours, eagers):
    if eagers is None or not (eagers.is_floating_point() or eagers.is_complex()):
        return torch.testing.assert_close(ours, eagers)
    assert ours.requires_grad == eagers.requires_grad
    scale = largest_finite(eagers)
    share = 1e-4 if eagers.element_size() > 2 else 1e-2
    torch.testing.assert_close(ours, eagers, rtol=share, atol=share * (scale + 1), equal_nan=True)


def main(device, step="1", *names):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    logging.getLogger("lowtide").addHandler(logging.NullHandler())
    counts = collections.Counter()
    everything = entries(device)
    for name in (*names, *list(everything)[:: int(step)]):
        try:
            fallbacks = check(everything[name], device)
            outcome = "not run by eager" if fallbacks is None else "native"
            if fallbacks:
                outcome = "fell back"
                print(f"{name}: {fallbacks[-1][:250]}", flush=True)
        except Exception as error:
            outcome = "WRONG"
            print(f"{name}: WRONG: {error!r:.400}", flush=True)
        counts[name.split()[0], outcome] += 1
    for (kind, outcome), count in sorted(counts.items()):
        print(f"{kind}s: {count} {outcome}")
    totals = collections.Counter(outcome for _, outcome in counts.elements())
    share = totals["native"] / (totals.total() - totals["not run by eager"])
    print(f"{share:.1%} ran in the runtime")
    return int(totals["WRONG"] > 0 or (share < NATIVE_SHARE and step == "1"))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
