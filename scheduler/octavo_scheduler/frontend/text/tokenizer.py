"""Turns a prompt or a chat into token ids. These calls are slow: keep them off the event loop."""

import inspect
from typing import Any

from transformers import TokenizersBackend

from octavo_common.errors import first_line
from octavo_scheduler.errors import invalid
from octavo_scheduler.frontend.text.vocabulary import Vocabulary

_PIECE_LENGTH = 1 << 16


class Tokenizer:
    """The model's tokenizer and chat template."""

    def __init__(self, tokenizer: TokenizersBackend) -> None:
        self._templates = tokenizer
        self._encoder = tokenizer.backend_tokenizer
        # A tokenizer.json may set truncation or padding, left over from training.
        self._encoder.no_truncation()
        self._encoder.no_padding()
        self.vocabulary = Vocabulary(self._encoder)
        self.size: int = max(self._encoder.get_vocab().values()) + 1
        self.has_chat_template = tokenizer.chat_template is not None
        # Names that transformers would take as its own arguments, and not pass to the template.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self._templates,)  # the vocabulary's cache cannot be pickled

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call lets go of the GIL.
        (encoding,) = self._encoder.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def far_exceeds(self, text: str, num_tokens: int) -> bool:
        """Whether the text has well over `num_tokens`.

        It counts piece by piece, since encoding a long text whole takes 400 bytes a token.
        """
        count = 0
        for end in range(_PIECE_LENGTH, len(text), _PIECE_LENGTH):
            count += len(self.encode(text[end - _PIECE_LENGTH : end], add_special_tokens=False))
            if count > 1.1 * num_tokens:  # a cut may add a token or two
                return True
        return False

    def render(self, messages: list[dict[str, str]], variables: dict[str, Any]) -> str:
        """The chat as text, special tokens included, up to where the assistant speaks."""
        if not self.has_chat_template:
            raise invalid(
                "chat", "this model has no chat template: send a prompt, or set --chat-template"
            )
        if reserved := sorted(self._reserved & variables.keys()):
            raise invalid("chat.template_kwargs", f"the name {reserved[0]} is reserved")
        try:
            text = self._templates.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **variables
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise invalid("chat", f"the chat template refused it: {first_line(error)}") from error
        return str(text)
