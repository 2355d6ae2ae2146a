import pytest

import random_models


@pytest.mark.parametrize("first", range(0, 40, 20))
def test_random_models_have_eagers_bits_if_exact(first, device):
    recomputed = [random_models.check_bits(seed, device) for seed in range(first, first + 20)]
    assert sum(count > 0 for count in recomputed) > 5


def test_random_models_keep_the_error_bound_by_default(device):
    remarks = [random_models.check_bound(seed, device) for seed in range(40, 60)]
    assert sum("with a fused kernel" in remark for remark in remarks) > 5
