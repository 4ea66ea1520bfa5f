import pytest

from tests.paper import PaperFleet, three_hosts


@pytest.fixture
def paper():
    return PaperFleet(three_hosts())
