"""Seeded random Python in a model's forward, run plain and wrapped with default settings.

Run it for many: python tests/python/random_programs.py FIRST_SEED COUNT
"""

import contextlib
import io
import logging
import os
import random
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn.modules import module as modules

import python_idioms as idioms
from lowtide import ORTModule
from sweeps import sweep_seeds
from twins import assert_same


def halve_linear(module, _, output):
    idioms.SHARED.total += isinstance(module, nn.Linear)
    return output / 2 if isinstance(module, nn.Linear) else None


def shift_input(_, inputs):
    return inputs[0] + 0.25


# What may happen between two steps. A hook that one of these returns lasts for the rest of the run.
EVENTS = {
    "nothing": lambda layer: None,
    "flag": lambda layer: setattr(layer, "flag", not layer.flag),
    "factor": lambda layer: setattr(idioms.SHARED, "factor", 0.5),
    "environment": lambda layer: os.environ.update(IDIOM_FACTOR="0.5"),
    "context": lambda layer: idioms.SCALE.set(0.5) and None,
    "attribute": lambda layer: setattr(layer, "late", 0.5),
    "key": lambda layer: layer.table.update(late=0.5),
    "global": lambda layer: setattr(idioms, "late", 0.5),
    "order": lambda layer: layer.ordered.move_to_end("first"),
    "log level": lambda layer: idioms.LOG.setLevel(logging.DEBUG),
    "clear cache": lambda layer: idioms.ramp.cache_clear(),
    "hook": lambda layer: layer.b.register_forward_pre_hook(shift_input),
    "global hook": lambda layer: modules.register_module_forward_hook(halve_linear),
}


@contextlib.contextmanager
def messages():
    """A list that gets all that is logged, warned of and printed, with where it came from."""
    said, printed = [], io.StringIO()

    def note(record):
        said.append((record.getMessage(), record.levelname, record.funcName, record.lineno))

    idioms.LOG.addFilter(note)
    try:
        with warnings.catch_warnings(record=True) as warned, contextlib.redirect_stdout(printed):
            warnings.simplefilter("always")
            yield said
    finally:
        idioms.LOG.removeFilter(note)
    said += [(str(w.message), w.filename, w.lineno) for w in warned if w.category is RuntimeWarning]
    said.append(printed.getvalue())


def transcript(layers, events, wrap, seed=0):
    """Trains a model of those idioms for one step after each event. Gives all that can be seen."""
    idioms.reset()
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)
    plain = nn.Sequential(*(idioms.Layer([idioms.ANY[n] for n in names]) for names in layers))
    model, steps = wrap(plain), []
    with contextlib.ExitStack() as hooks:
        for event in events:
            hooks.enter_context(EVENTS[event](plain[0]) or contextlib.nullcontext())
            model.zero_grad()
            with messages() as said:
                try:
                    result = model(torch.randn(6, idioms.WIDTH))
                    result.square().sum().backward()
                except (AssertionError, IndexError) as error:
                    result = repr(error)
            steps.append({
                "result": result,
                "messages": said,
                "gradients": [weight.grad for weight in model.parameters()],
                "state": [layer.state() for layer in plain],
                "shared state": repr(idioms.shared_state()),
                "next draws": (random.random(), np.random.rand(), torch.rand(1)),
            })  # fmt: skip
    idioms.reset()
    return steps, model


def compare(layers, events, seed=0, **options):
    """Returns the wrapper's report."""
    expected, _ = transcript(layers, events, lambda model: model, seed)
    actual, wrapper = transcript(layers, events, lambda model: ORTModule(model, **options), seed)
    for number, (ours, eagers) in enumerate(zip(actual, expected, strict=True)):
        for name, value in eagers.items():
            assert_same(ours[name], value, f"{layers}, {events[: number + 1]}: {name}", exact=False)
    return wrapper.memory_report()


def check(seed):
    """Returns a remark on how it ran."""
    draw = random.Random(seed)
    names = sorted(idioms.CAPTURED if draw.random() < 0.4 else idioms.ANY)
    layers = [draw.choices(names, k=draw.randint(1, 3)) for _ in range(draw.randint(1, 2))]
    events = ["nothing", *draw.choices([*EVENTS, "nothing", "nothing"], k=2)]
    budget = draw.choice(["auto", "min"])
    report = compare(layers, events, seed, memory_budget=budget)
    if not report.native_calls:
        return ["in Python alone"]
    return ["partly in the runtime" if report.fallbacks else "as one graph"]


if __name__ == "__main__":
    sweep_seeds(check, "programs match eager")
