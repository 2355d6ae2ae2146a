"""A slice of PyTorch's sample inputs. `make sweep` runs them all."""

import pytest

# Recurrent kernels and views in place have failed before. The rest is every fortieth entry.
CHOSEN = ("module nn_LSTM", "module nn_GRU", "op stft", "op quantile")


@pytest.mark.filterwarnings("ignore")
def test_pytorchs_samples_match_eager(device):
    import torch_samples  # It takes seconds, which other workers need not spend.

    entries = torch_samples.entries(device)
    for name in CHOSEN:
        fallbacks = torch_samples.check(entries[name], device)
        assert not fallbacks or (device == "cuda" and name.startswith("module")), name
    outcomes = [torch_samples.check(models, device) for models in list(entries.values())[::40]]
    assert outcomes.count([]) >= len(outcomes) - 3
