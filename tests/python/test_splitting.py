"""A function that is split around some of its lines still does what it did."""

import importlib.util
import random

import pytest

from lowtide._segments import source, splitting

NAMES = "abcd"


def load(folder, text):
    path = folder / f"m{abs(hash(text))}.py"
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def split_again_and_again(function, found, draw, depth=3):
    """As the router does, where each part may be refused in turn."""
    lines = draw.sample(found.lines, draw.randint(0, min(2, len(found.lines))))
    made = splitting.split(found, lines)
    parts = [
        split_again_and_again(function, part, draw, depth - 1)
        if depth and draw.random() < 0.5
        else splitting.bound(part.code, function)
        for part in made.parts
    ]
    helpers = {
        splitting.ROUTE: lambda callee: callee,
        splitting.RUN_PART: lambda index, /, **variables: parts[index](**variables),
    }
    return splitting.bound(made.driver, function, **helpers)


def split_randomly(function, draw):
    code = function.__code__
    return split_again_and_again(function, splitting.Source(source.definition(code), code), draw)


def random_block(draw, depth, in_loop):
    def value():
        x, y = draw.choice(NAMES), draw.choice(NAMES)
        return draw.choice(
            [f"({x} + {y}) % 97", f"note({x})", f"sum([{x} * k for k in (1, 2)]) % 89", x, "free"]
        )

    def inner(loops=in_loop):
        return ["    " + line for line in random_block(draw, depth - 1, loops)]

    lines = []
    for _ in range(draw.randint(1, 4)):
        x, y, test = draw.choice(NAMES), draw.choice(NAMES), f"({value()}) % 3"
        match draw.randrange(12 if depth else 5):
            case 0 | 1:
                lines += [f"{x} = {value()}"]
            case 2:
                lines += [f"{x} += {value()}"]
            case 3:
                lines += [f"{x}, {y} = {value()}, {value()}"]
            case 4:
                lines += [f"t = note({x})", f"{y} = t + 1", "del t"]
            case 5:
                lines += [f"if {test}:", *inner(), "else:", *inner()]
            case 6:
                lines += [f"for {x} in range({test}):", *inner(True), "else:", *inner()]
            case 7:
                leave = draw.choice(["break", "continue"]) if in_loop else f"return {value()}"
                lines += [f"if {test} == 0:", f"    {leave}"]
            case 8:
                lines += [f"with context({x}) as {y}:", *inner()]
            case 9:
                risky = f"    {x} = 7 // ({test})"
                lines += ["try:", risky, *inner(), "except ZeroDivisionError:", *inner()]
            case 10:
                lines += [f"n{depth} = 2", f"while (n{depth} := n{depth} - 1) >= 0:", *inner(True)]
            case 11:  # A variable that only one branch binds.
                lines += [
                    f"f = {test}",
                    "if f:",
                    f"    u = {value()}",
                    "note(0)",
                    "if f:",
                    f"    {x} = u",
                ]
    return lines


PROGRAM = """
from contextlib import nullcontext as context
notes = []
def note(value):
    notes.append(value)
    return value + 1
def make(free):
    def function(a, b, c, d):
{}
        return a, {}
    return function
function = make(5)
"""


def test_random_functions_give_the_same_results_and_side_effects(tmp_path):
    for seed in range(300):
        draw = random.Random(seed)
        body = "\n".join(" " * 8 + line for line in random_block(draw, 2, False))
        module = load(tmp_path, PROGRAM.format(body, draw.choice(NAMES)))
        rewritten = split_randomly(module.function, draw)
        for _ in range(3):
            arguments = [draw.randrange(10) for _ in NAMES]
            outcomes = []
            for function in (module.function, rewritten):
                module.notes.clear()
                outcomes.append((function(*arguments), list(module.notes)))
            assert outcomes[1] == outcomes[0], f"seed {seed}:\n{body}"


def test_methods_keep_super_and_errors_their_lines(tmp_path):
    text = """
class Base:
    def run(self, x):
        return 2 * x
class Derived(Base):
    def run(self, x):
        y = super().run(x) + 1
        z = super().run(y)
        return z // x
"""
    module = load(tmp_path, text)
    for seed in range(10):
        run = split_randomly(module.Derived.run, random.Random(seed))
        assert run(self=module.Derived(), x=3) == 4
        with pytest.raises(ZeroDivisionError) as raised:
            run(self=module.Derived(), x=0)
        assert (raised.traceback[-1].name, raised.traceback[-1].lineno + 1) == ("run", 9)


@pytest.mark.parametrize(
    "body",
    [
        "yield x",
        "return locals()",
        "global y; y = x",
        "return x.__private",
        "g = lambda: x; x += 1; return g()",
        "g = (x for _ in range(2)); x += 1; return list(g)",
    ],
)
def test_a_function_that_splitting_could_change_is_left_whole(tmp_path, body):
    module = load(tmp_path, f"def function(x):\n    {body}\n")
    assert source.definition(module.function.__code__) is None


def test_a_file_that_has_changed_since_its_import_is_not_trusted(tmp_path):
    module = load(tmp_path, "def function(x):\n    return x + 1\n")
    (path,) = tmp_path.glob("*.py")
    path.write_text("def function(x):\n    return x + 2\n")
    assert source.definition(module.function.__code__) is None
