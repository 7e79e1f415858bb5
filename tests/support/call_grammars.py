"""A request's grammar and its parser, in this process."""

import json
from functools import cache

from octavo_scheduler.frontend.calls.reader import Kind
from octavo_scheduler.frontend.output.text import ChoiceText, TextRules
from octavo_scheduler.grammar.masks import MaskMaker
from octavo_scheduler.outputs import FinishReason
from tests.support.chat_models import grpc_chat

REQUIRED = {"mode": "MODE_REQUIRED"}


@cache
def mask_maker(served):
    return MaskMaker(served.model.tokenizer_spec())


class Required:
    """A request that must call one tool."""

    def __init__(self, served, tool):
        self.served, self.name = served, tool["name"]
        self.request = served.validate(chat=grpc_chat(tools=[tool], tool_choice=REQUIRED))
        self.start = mask_maker(served).compile(self.request.core.params.grammar.text)

    def accepts(self, arguments, said=None):
        """Whether the model can write that call. If so, the parser must read the same arguments."""
        said = said or self.request.text.syntax.calls.write([(self.name, arguments)])
        tokens = self.served.model.tokenizer.encode(said, add_special_tokens=False)
        matcher = self.start.deep_copy()
        if matcher.try_consume_tokens(tokens) < len(tokens) or not matcher.is_accepting():
            return False
        assert self.parsed(tokens) == arguments
        return True

    def parsed(self, tokens):
        text = ChoiceText(TextRules(self.request.text, self.served.model.tokenizer.vocabulary))
        pieces = text.add([*tokens, 2], FinishReason.STOP, False)
        assert [kind for kind, _ in pieces] == [Kind.NAME, Kind.ARGUMENTS]
        return json.loads(pieces[1][1])
