import pytest

from tests.support import containers


@pytest.fixture(scope="session")
def base_image():
    if not containers.succeeds("docker", "info"):
        pytest.skip("no Docker engine answers `docker info`")
    return containers.base_image()


@pytest.fixture(scope="session")
def images(base_image):
    """Both images' names, once compose has built them."""
    containers.Stack(BASE_IMAGE=base_image).build()
    return {service: f"octavo-{service}:test" for service in ("scheduler", "worker")}
