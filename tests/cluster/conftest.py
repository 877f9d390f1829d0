"""Each pytest worker has its own clusters, since tests count the jobs in the queue and take whole nodes."""

from contextlib import closing

import pytest

from tests.cluster.rig import SharedCluster


@pytest.fixture(scope="session")
def shared_cluster():
    with closing(SharedCluster("dbd")) as shared:
        yield shared


@pytest.fixture(scope="session")
def shared_cluster_without_accounting():
    with closing(SharedCluster("none")) as shared:
        yield shared


@pytest.fixture
def cluster(shared_cluster):
    with shared_cluster.borrowed() as cluster:
        yield cluster


@pytest.fixture
def cluster_without_accounting(shared_cluster_without_accounting):
    with shared_cluster_without_accounting.borrowed() as cluster:
        yield cluster
