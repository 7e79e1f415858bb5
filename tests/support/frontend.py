import asyncio
from array import array

from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.frontend import model
from octavo_scheduler.frontend.output.answer import Answer
from octavo_scheduler.frontend.output.streams import StreamTable
from octavo_scheduler.frontend.pacer import Pacer
from octavo_scheduler.frontend.request import CallInfo
from octavo_scheduler.frontend.validation.validator import Validator
from octavo_scheduler.messages import Tokens
from octavo_scheduler.outputs import TokenDetails
from tests.support.servers import request


class FedAnswer(Answer):
    """An answer whose tokens come from the test. `sent` has its messages to the scheduler."""

    def __init__(self, request, served):
        self.sent = []
        super().__init__(request, CallInfo(), served, Pacer(), self.sent.append)
        self._table = StreamTable()
        self._table.add(self.id, self.streams)

    def feed(self, tokens, finish=None):
        """Delivers the first choice's next tokens in one message."""
        details = {len(tokens) - 1: TokenDetails(finish=finish)} if finish else {}
        self._table.deliver(Tokens(bytes(4 * len(tokens)), array("i", tokens).tobytes(), details))


class Frontend:
    """A front end's model and validator, with no server."""

    def __init__(self, folder, **options):
        self.folder = folder
        self.config = SchedulerConfig(model=str(folder), **options)
        self.model = model.load(self.config)

    def validate(self, prompt=None, **settings):
        message = request(prompt, **{"ignore_eos": False, "max_tokens": None} | settings)
        validator = Validator(self.model, self.config, Pacer(), {})
        return asyncio.run(validator.generate(message, 0, self.model.spec.max_len))

    def prompt_ids(self, prompt=None, **settings):
        return list(self.validate(prompt, **settings).core.prompt)
