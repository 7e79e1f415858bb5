from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.support import oracle, puppet
from tests.support.checkpoints import EOS
from tests.support.servers import scheduler


@pytest.fixture(scope="session")
def scripted(chat_model):
    """A scheduler like `agent`'s. Within `says(text)`, its model answers one request so.

    That gives the text of the prompt, once the request has ended.
    """
    with scheduler(chat_model("qwen")) as server:

        @contextmanager
        def says(text, end=EOS):
            tokenizer = oracle.tokenizer(chat_model("qwen"))
            tokens = tokenizer.encode(text, add_special_tokens=False)
            with puppet.join(server) as worker, ThreadPoolExecutor(1) as pool:
                speaking = pool.submit(worker.say_after_prompt, [*tokens, end])
                yield SimpleNamespace(text=lambda: tokenizer.decode(speaking.result()))
                speaking.result()

        server.says = says
        yield server
