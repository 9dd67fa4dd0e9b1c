import secrets
import signal

import pytest
import sheenfs
from lab import Cluster, need

# A shell starts a background job with SIGINT ignored, and Python then leaves it so.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("c"), "--mdts=2", "--ost-size=512M", "--no-mount") as cluster:
        yield cluster


@pytest.fixture(scope="session")
def mount(cluster):
    need("FUSE", cluster.can_mount())
    with cluster.mounted() as path:
        yield path


@pytest.fixture
def client(cluster):
    return sheenfs.connect(cluster.config)


@pytest.fixture
def top(client):
    """A new directory."""
    client.mkdir(path := f"/{secrets.token_hex(4)}")
    yield path
    sheenfs._client.remove_tree(client, path)
