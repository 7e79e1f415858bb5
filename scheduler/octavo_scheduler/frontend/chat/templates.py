"""The model's chat template, and those of its adapters."""

from collections.abc import Mapping

from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import invalid
from octavo_scheduler.frontend.chat.template import ChatTemplate
from octavo_scheduler.frontend.text.tokenizer import Tokenizer
from octavo_scheduler.params import AdapterChat

_MOST_OF_ADAPTERS = 64


class ChatTemplates:
    """An adapter's template is probed at its first chat. `--chat-template` replaces them all."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        sources: Mapping[str, str],
        config: SchedulerConfig,
        never_spelled: set[str],
    ) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self._never_spelled = never_spelled
        self.own = ChatTemplate(tokenizer, sources, config, never_spelled) if sources else None
        self._of_adapters: dict[AdapterChat, ChatTemplate] = {}

    def of(self, adapter: AdapterChat) -> ChatTemplate:
        """Raises if there is no template. This may be slow: keep it off the event loop."""
        if self._config.chat_template or not adapter.templates:
            if not self.own:
                reason = "this model has no chat template: send a prompt, or set --chat-template"
                raise invalid("chat", reason)
            return self.own
        if not (template := self._of_adapters.get(adapter)):
            if len(self._of_adapters) >= _MOST_OF_ADAPTERS:
                self._of_adapters.clear()
            template = self._of_adapters[adapter] = ChatTemplate(
                self._tokenizer,
                dict(adapter.templates),
                self._config,
                self._never_spelled,
                {"eos_token": adapter.end} if adapter.end else None,
            )
        return template
