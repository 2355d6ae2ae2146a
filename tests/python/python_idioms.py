"""Ordinary Python that a model's forward may hold. Each idiom takes a layer and a tensor."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import io
import itertools
import logging
import math
import os
import random
import sys
import warnings

import numpy as np
import torch
from torch import nn

WIDTH = 8
LOG = logging.getLogger("idioms")
SCALE = contextvars.ContextVar("scale", default=1.0)
calls = 0

CAPTURED, ANY = {}, {}  # By name: those that must leave the model one graph, and all.


class Shared:
    """State outside the model."""


SHARED = Shared()


def idiom(function):
    ANY[function.__name__] = function
    return function


def captured(function):
    CAPTURED[function.__name__] = function
    return idiom(function)


def reset():
    global calls
    calls = Counting.calls = 0
    vars(SHARED).update(total=0, seen=[], factor=1.0)
    for function in (ramp, features, noted, first_factor):
        function.cache_clear()
    globals().pop("late", None)
    os.environ.pop("IDIOM_FACTOR", None)
    LOG.setLevel(logging.INFO)
    SCALE.set(1.0)


def shared_state():
    return calls, Counting.calls, dict(vars(SHARED)), SCALE.get()


class Cursor:
    def __init__(self):
        self.place = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.place += 1
        return self.place


class Layer(nn.Module):
    """Runs its idioms in turn, and has the state that they use."""

    def __init__(self, idioms):
        super().__init__()
        self.idioms = idioms
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.steps, self.flag, self.last = 0, True, None
        self.history, self.table = [], {}
        self.ordered = collections.OrderedDict(first=1.0, second=0.5)
        self.recent = collections.deque(maxlen=2)
        self.python_random, self.numpy_random = random.Random(1), np.random.default_rng(1)
        self.torch_random = torch.Generator().manual_seed(1)
        self.generator = (1 + n / 8 for n in itertools.count())
        self.counter, self.cycle = itertools.count(1), itertools.cycle([0.5, 2.0, 1.5])
        self.numbers, self.entries = iter(range(1, 999)), iter(tuple(range(1, 999)))
        self.cursor, self.pending = Cursor(), None

    def state(self):
        iterators = self.generator, self.counter, self.cycle, self.numbers, self.entries
        return [
            (self.steps, self.last, list(self.history), dict(self.table), list(self.recent)),
            (self.python_random.random(), self.numpy_random.random(), self.cursor.place),
            (torch.rand(1, generator=self.torch_random), self.mean.clone(), *map(next, iterators)),
        ]

    def forward(self, h):
        for function in self.idioms:
            h = function(self, h)
        return self.b(h).tanh()


# Ops and state.
@captured
def linear(m, h):
    return m.a(h).sin()


@captured
def dropout(m, h):
    return nn.functional.dropout(h, 0.25)


@captured
def count_steps(m, h):
    m.steps += 1
    return h + m.steps / 16


@captured
def count_globally(m, h):
    global calls
    calls += 1
    SHARED.total += 2
    return h * SHARED.factor


@captured
def keep_a_tensor(m, h):
    m.last = h.detach().mean()
    m.mean.lerp_(h.detach().mean(0), 0.5)
    return h - m.mean.clone()


@captured
def follow_a_flag(m, h):
    return h.cos() if m.flag else h * 2


@captured
def branch_on_values(m, h):
    return h + 1 if h[0, 0] > 0 else h - 1


@idiom
def grow_containers(m, h):
    m.history.append(len(m.history))
    m.table[len(m.table) % 2] = h.shape[0]
    m.recent.append(len(m.history))
    return h + sum(m.recent) / 16


@idiom
def read_the_environment(m, h):
    return h * float(os.environ.get("IDIOM_FACTOR", "1"))


@captured
def look_for_what_is_added_later(m, h):
    for find in (lambda: m.late, lambda: m.table["late"], lambda: late):  # noqa: F821
        try:
            h = h * find()
        except (AttributeError, KeyError, NameError):
            h = h + 0.25
    return h


@idiom
def look_into_its_dictionary(m, h):
    return h * vars(m).get("late", 1)


@captured
def follow_an_order(m, h):
    return h * next(iter(m.ordered.values()))


@captured
def keep_a_view_of_a_buffer(m, h):
    m.last = m.mean.add_(0.125)[:2]
    return h


@idiom
def read_a_context_variable(m, h):
    return h * SCALE.get()


@idiom
def read_a_value(m, h):
    m.last = round(h.detach().sum().item(), 2)
    return h


@captured
def ask_if_compiling(m, h):
    return h * (3 if torch.compiler.is_compiling() else 0.5)


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    right: float = 0.5


@captured
def use_local_objects(m, h):
    pair, parts = Pair(h), {"sum": h}
    for index, part in enumerate(piece * 2 for piece in h.chunk(2, 1)):
        parts["sum"] = parts["sum"] + part.sum() * index / 64
    return pair.left * pair.right + parts.pop("sum") / math.sqrt(h.shape[1])


@idiom
def go_through_a_set(m, h):
    order = set()
    for column in (7, 5, 3, 1, 6, 4, 2, 0):
        order.add(column)
    return h[:, list(order)] * order.pop() / 4 + h


@idiom
def compute_with_numpy(m, h):
    weights = np.cumsum(np.linspace(0, 1, WIDTH, dtype=np.float32)) + np.arange(WIDTH)
    return h * torch.from_numpy(weights / weights.sum()).float()


@captured
def scale_by_a_numpy_scalar(m, h):
    return h / np.sqrt(4)


def make_inputs_require_grads(m):
    m.steps += 2


@captured
def call_a_namesake(m, h):
    make_inputs_require_grads(m)
    return h


@torch.compiler.allow_in_graph
def unread(h):
    SHARED.total += 1
    return h * SHARED.factor


@torch.compiler.assume_constant_result
def assumed():
    return SHARED.factor


@idiom
def call_marked_functions(m, h):
    return unread(h) if m.flag else h * assumed()


# Random draws.
@idiom
def draw_numbers(m, h):
    m.last = random.random()
    return h * random.uniform(0.5, 1) + random.randint(0, 2)


@idiom
def sample(m, h):
    return h[:, random.sample(range(WIDTH), WIDTH)]


@idiom
def shuffle(m, h):
    order = list(range(WIDTH))
    m.python_random.shuffle(order)
    return h[:, order]


@idiom
def draw_from_a_new_generator(m, h):
    return h * random.Random(m.steps).random() + random.choice([0, 1])


@idiom
def draw_from_numpy(m, h):
    return h * float(np.random.rand()) + float(m.numpy_random.random())


@captured
def draw_from_its_own_generator(m, h):
    return h + torch.rand(WIDTH, generator=m.torch_random)


@idiom
def seed_again(m, h):
    with torch.random.fork_rng([]):
        torch.manual_seed(3)
        return h + torch.rand_like(h)


# Iterators.
@idiom
def advance_a_generator(m, h):
    return h * next(m.generator)


@idiom
def advance_itertools(m, h):
    return h * next(m.cycle) if m.flag else h + next(m.counter) / 8


@idiom
def advance_builtin_iterators(m, h):
    return h + (next(m.numbers) if m.flag else next(m.entries)) / 8


@idiom
def take_from_a_generator(m, h):
    for _, factor in zip(range(2), m.generator, strict=False):
        h = h / factor
    return h


@captured
def advance_its_own_iterator(m, h):
    return h + next(m.cursor) / 8


def noting(m):
    for step in range(99):
        m.steps += 1
        yield step


@idiom
def leave_a_generator(m, h):
    m.pending = m.pending or noting(m)
    return h + next(m.pending) / 8


# Caches.
@functools.lru_cache
def ramp(size):
    return torch.arange(size) / size


@functools.cache
def features(size):
    return torch.randn(size, size) / size


@functools.lru_cache(maxsize=1)
def noted(size):
    SHARED.seen.append(size)
    return size


@functools.cache
def first_factor():
    return SHARED.factor


@captured
def use_a_cached_table(m, h):
    return h + ramp(WIDTH) * first_factor()


@captured
def change_a_cached_table(m, h):
    return h + ramp(WIDTH).add_(0.125)


@idiom
def use_cached_noise(m, h):
    return h @ features(WIDTH)


@idiom
def use_a_cache_with_effects(m, h):
    return h * (1 + 1 / noted(h.shape[0]))


# Messages.
@captured
def log(m, h):
    LOG.info("%s rows, mean %.2f", h.shape[0], h.detach().mean())
    LOG.debug("flag %s", m.flag)
    if LOG.isEnabledFor(logging.DEBUG):
        LOG.warning(f"the width is {h.shape[1]}", stacklevel=2)
    return h


@captured
def print_and_warn(m, h):
    print("flag", m.flag, sep=": ", end=";", file=sys.stdout)
    warnings.warn("a caution", RuntimeWarning, stacklevel=1)
    return h


@idiom
def print_what_changes(m, h):
    total, sizes = torch.zeros(()), [1]
    print(total if m.flag else sizes)
    total += 1
    sizes.append(2)
    return h + total


@idiom
def print_elsewhere(m, h):
    with contextlib.redirect_stdout(io.StringIO() if m.flag else sys.stderr):
        print(end="" if not m.flag else "unseen")
    return h


# Exceptions.
@captured
def catch_a_key_error(m, h):
    try:
        return h * m.table["absent"]
    except KeyError:
        return h / 2
    finally:
        m.steps += 1


@idiom
def catch_a_failed_factorization(m, h):
    try:
        return h * torch.linalg.cholesky(h[:1, :1].sign() * 4)
    except torch.linalg.LinAlgError:
        m.steps += 1
        return -h


@idiom
def probe_with_an_op(m, h):
    try:
        h.index_select(1, (h[0, :1] > 0).long() * WIDTH)
    except (IndexError, RuntimeError):
        return h / 2
    return h


@idiom
def suppress_an_error(m, h):
    with contextlib.suppress(IndexError, RuntimeError):
        h = h + h.gather(1, (h[:, :1].sum(0, keepdim=True) > 0).long() * WIDTH)
    return h


@idiom
def assert_on_values(m, h):
    m.steps += 1
    assert h[0, 1] < 0.7, "too large"
    return h


@idiom
def fail_in_an_op(m, h):
    m.steps += 1
    return h + m.mean.index_select(0, (h[0, :1] > 0.7).long() * WIDTH)


# Functions and hooks.
class Counting(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, h):
        Counting.calls += 1
        return h * (1 + Counting.calls / 16)

    @staticmethod
    def backward(ctx, gradient):
        SHARED.total += 1
        return gradient


class Reporting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        SHARED.seen.append(len(h))
        print("reported")
        return h * SHARED.factor

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


@captured
def apply_a_counting_function(m, h):
    return Counting.apply(h)


@idiom
def read_what_a_function_counts(m, h):
    return Counting.apply(h) + Counting.calls / 8


@idiom
def apply_a_reporting_function(m, h):
    return Reporting.apply(h)


@idiom
def set_what_a_function_reads(m, h):
    SHARED.factor = 1.25 if SHARED.factor < 1.25 else 0.75
    return Reporting.apply(h)


@idiom
def hook_a_gradient(m, h):
    h = m.a(h)
    h.register_hook(lambda gradient: (m.history.append("backward"), gradient * 2)[1])
    return h


@idiom
def hook_a_module_for_one_call(m, h):
    handle = m.a.register_forward_hook(lambda _, __, output: output / 2)
    try:
        return m.a(h)
    finally:
        handle.remove()


@idiom
def differentiate_inside(m, h):
    return h + torch.vmap(torch.func.grad(lambda row: m.a(row).tanh().sum()))(h)


reset()
