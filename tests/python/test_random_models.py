import pytest

import random_models


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_random_models_match_eager(first, device):
    recomputed = [random_models.check(seed, device) for seed in range(first, first + 20)]
    assert sum(count > 0 for count in recomputed) > 5
