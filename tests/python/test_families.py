"""A slice of `make families`."""

import pytest

pytest.importorskip("diffusers")
import families

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name",
    [
        "causal/gptj",
        "causal/qwen3_moe",
        "seq2seq/bart",
        "vision-language/llava",
        "diffusion/FluxTransformer2DModel",
    ],
)
def test_it_trains_as_in_eager_in_half_the_memory(name):
    outcome = families.try_family(name)
    assert outcome.verdict == "small", outcome
