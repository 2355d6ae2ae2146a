import pytest
from scenario import Scenario


@pytest.fixture(params=["auto", "min", "exact 80%", "exact min"])
def scenario(request, device):
    """Makes twins with default or exact settings, and then checks how the runtime ran them."""
    made = Scenario(request.param.split()[-1], request.param.startswith("exact"), device)
    yield made
    made.check()
