"""A model's chat templates as Jinja text, by name: "default", and any "tool_use"."""

from pathlib import Path

import jinja2
import structlog
from transformers import TokenizersBackend
from transformers.utils.chat_template_utils import render_jinja_template

from octavo_common.errors import FatalError, first_line

log = structlog.get_logger()

_HELLO = [{"role": "user", "content": "Hello"}]


def from_option(tokenizer: TokenizersBackend, file: Path) -> dict[str, str]:
    """Reads `--chat-template`. Raises FatalError."""
    try:
        source = file.read_text(encoding="utf-8-sig")
        tokenizer.apply_chat_template(_HELLO, chat_template=source, tokenize=False)
    except Exception as error:  # a template is a program, and may raise anything
        raise FatalError(f"--chat-template {file}: {first_line(error)}") from error
    return {"default": source}


def of_model(tokenizer: TokenizersBackend) -> dict[str, str]:
    """The model's templates that parse. Without a default one, it can still complete prompts."""
    own = tokenizer.chat_template or {}
    sources = {}
    for name, source in (own if isinstance(own, dict) else {"default": own}).items():
        if fault := syntax_error(source):
            advice = "a chat template has a syntax error, and is not used: give --chat-template"
            log.warning(advice, template=name, reason=fault)
        else:
            sources[name] = source
    return sources if "default" in sources else {}


def syntax_error(source: str) -> str:
    """The template's syntax error, or "" if it has none."""
    try:
        render_jinja_template([_HELLO], chat_template=source)
    except jinja2.TemplateSyntaxError as error:
        return f"line {error.lineno}: {error.message}"
    except Exception:  # a template may refuse any chat
        pass
    return ""
