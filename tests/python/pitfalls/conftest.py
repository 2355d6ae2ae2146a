import pytest
from scenario import Scenario


@pytest.fixture(params=["auto", "80%", "min"])
def scenario(request, device):
    """Makes twins at one of three budgets, and afterwards checks how the runtime ran them."""
    made = Scenario(request.param, device)
    yield made
    made.check()
