import asyncio

from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.frontend import model
from octavo_scheduler.frontend.pacer import Pacer
from octavo_scheduler.frontend.validation.validator import Validator
from tests.support.servers import request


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
