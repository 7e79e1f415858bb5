import pytest

from tests.support import puppet
from tests.support.servers import scheduler


@pytest.fixture(scope="session")
def bare(tiny_llama):
    """A scheduler whose workers the test supplies."""
    with scheduler(tiny_llama, max_num_seqs=8) as server:
        yield server


@pytest.fixture
def worker(bare):
    with puppet.join(bare) as joined:
        yield joined
