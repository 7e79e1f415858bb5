from functools import cache

import pytest

from tests.support.frontend import Frontend


@pytest.fixture(scope="session")
def frontend(chat_model):
    return cache(lambda family, **options: Frontend(chat_model(family), **options))
