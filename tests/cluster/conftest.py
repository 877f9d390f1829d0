import pytest

from tests.cluster.rig import started


@pytest.fixture
def cluster():
    with started("dbd") as cluster:
        yield cluster


@pytest.fixture
def cluster_without_accounting():
    with started("none") as cluster:
        yield cluster
