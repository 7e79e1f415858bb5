"""Turns a prompt or a chat into token ids. These calls are slow: keep them off the event loop."""

import inspect
from bisect import bisect_left
from itertools import accumulate
from typing import Any

from transformers import TokenizersBackend

from octavo_common.errors import first_line
from octavo_scheduler.errors import invalid
from octavo_scheduler.frontend.text import escaping
from octavo_scheduler.frontend.text.vocabulary import Vocabulary

_PIECE_LENGTH = 1 << 16


class Tokenizer:
    """The model's tokenizer and chat template. Its input must have passed through an `Escaper`."""

    def __init__(self, tokenizer: TokenizersBackend) -> None:
        self._templates = tokenizer
        self._encoder = tokenizer.backend_tokenizer
        # A tokenizer.json may set truncation or padding, left over from training.
        self._encoder.no_truncation()
        self._encoder.no_padding()
        escaping.remove_breaks_in(self._encoder)
        self.vocabulary = Vocabulary(self._encoder)
        self.size: int = max(self._encoder.get_vocab().values()) + 1
        # Names that transformers would take as its own arguments, and not pass to the template.
        self.reserved_variables = {
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            "messages",
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self._templates,)  # the vocabulary's cache cannot be pickled

    def to_json(self) -> str:
        return str(self._encoder.to_str())

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call lets go of the GIL.
        (encoding,) = self._encoder.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def offsets(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Where each token starts in the text without its breaks. An added BOS has no width."""
        (encoding,) = self._encoder.encode_batch([text], add_special_tokens=add_special_tokens)
        width = len(escaping.BREAK)
        pieces = text.split(escaping.BREAK)[:-1]
        break_ends = list(accumulate(len(piece) + width for piece in pieces))
        starts = []
        position = 0
        for start, end in encoding.offsets:
            start = min(start, position) if end else position  # its leading space may be trimmed
            starts.append(start - width * bisect_left(break_ends, start + 1))
            position = max(position, end)
        return starts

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

    def render(self, template: str, messages: list[dict[str, Any]], /, **arguments: Any) -> str:
        """The chat as text, special tokens included. `arguments` are `apply_chat_template`'s."""
        try:
            apply = self._templates.apply_chat_template
            return str(apply(messages, chat_template=template, tokenize=False, **arguments))
        except Exception as error:  # a template is a program, and may raise anything
            reason = first_line(error).replace(escaping.BREAK, "")
            raise invalid("chat", f"the chat template refused it: {reason}") from error
