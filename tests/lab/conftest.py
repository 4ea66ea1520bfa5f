import pytest

from tests.lab.fleet import LabFleet
from tests.lab.hosts import lab


@pytest.fixture(scope="session")
def bundle(request):
    """Kept between runs: it is 4 GB of downloads."""
    return request.config.cache.mkdir("bundle")


@pytest.fixture(scope="session")
def fleet(tmp_path_factory, bundle):
    with lab(3) as hosts:
        deployed = LabFleet(hosts, tmp_path_factory.mktemp("workspace"), bundle)
        deployed.install()
        yield deployed


@pytest.fixture(scope="module")
def pair():
    """Two bare hosts of a module's own."""
    with lab(2) as hosts:
        yield hosts
