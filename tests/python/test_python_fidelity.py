"""The model's Python has eager's results and side effects, captured or not."""

import pytest
import torch

import python_idioms
import random_programs
from random_programs import compare

STEPS = ["nothing", "nothing", "flag", "factor"]


@pytest.mark.parametrize("name", python_idioms.ANY)
def test_an_idiom_means_what_it_does_unwrapped(name):
    report = compare([[name], ["linear"]], STEPS, memory_budget="min")
    assert report.native_calls > 0
    # Older releases cannot trace a NameError.
    is_too_new = name == "look_for_what_is_added_later" and torch.__version__ < "2.16"
    assert is_too_new or not (name in python_idioms.CAPTURED and report.fallbacks), report.fallbacks
    for reason in report.fallbacks:
        assert ".py:" in reason and "\n" not in reason


@pytest.mark.parametrize(
    ("event", "name"),
    [
        ("environment", "read_the_environment"),
        ("context", "read_a_context_variable"),
        *((event, "look_for_what_is_added_later") for event in ("attribute", "key", "global")),
        ("attribute", "look_into_its_dictionary"),
        ("order", "follow_an_order"),
        ("log level", "log"),
        ("clear cache", "change_a_cached_table"),
        ("hook", "linear"),
        ("global hook", "linear"),
    ],
)
def test_a_change_between_steps_takes_effect(event, name):
    assert compare([[name], ["linear"]], ["nothing", event, "nothing"]).native_calls > 0


def test_a_cache_that_python_has_filled_needs_no_fallback_after_that():
    report = compare([["use_cached_noise"]], ["nothing"] * 3)
    assert report.native_calls == 2 and "yet to fill its cache" in report.fallbacks[0]


def test_random_programs_match_eager():
    assert [random_programs.check(seed) for seed in range(12)].count(["as one graph"]) > 2
