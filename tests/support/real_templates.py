"""The published chat templates that the trl package has, on a tiny model's tokenizer."""

from copy import copy
from dataclasses import replace
from importlib.metadata import distribution

from octavo_scheduler.frontend.chat.templates import ChatTemplates

FOLDER = distribution("trl").locate_file("trl/chat_templates")
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if "_training" not in file.stem)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


def serving(frontend, template):
    """A copy of the front end with that template's source, and room for its long prompts."""
    served, model = copy(frontend), frontend.model
    templates = ChatTemplates(model.tokenizer, {"default": template}, frontend.config, set())
    served.model = replace(model, chat_templates=templates, spec=copy(model.spec))
    served.model.spec.max_len = 1 << 16
    return served
