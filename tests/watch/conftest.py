import pytest

from tests.watch.fleets import Watched


@pytest.fixture
def fleet(tmp_path):
    made = Watched(tmp_path)
    assert made.round() == []
    return made
