import pytest

from tests.fakes import FakeFleet, three_hosts


@pytest.fixture
def fake():
    return FakeFleet(three_hosts())
