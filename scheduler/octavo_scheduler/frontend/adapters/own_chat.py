"""The chat template and the end token that an adapter was trained with, if its folder has them."""

import sys
from pathlib import Path

from octavo_common.errors import FatalError
from octavo_scheduler.frontend.chat import sources
from octavo_scheduler.frontend.model_files import read_json
from octavo_scheduler.params import AdapterChat

FILES = ["tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
MAX_TEMPLATE_LENGTH = 256 << 10


def read(folder: Path) -> AdapterChat:
    """Reads the files of any version of `save_pretrained`. Raises FatalError."""
    config_file, *files = (folder / name for name in FILES)
    config = read_json(config_file) if config_file.exists() else {}
    try:
        own = config.get("chat_template") or []
        found = (
            {"default": own} if isinstance(own, str) else {t["name"]: t["template"] for t in own}
        )
        for name, file in zip(("default", "tool_use"), files, strict=True):
            if file.exists():
                found[name] = file.read_text(encoding="utf-8-sig")
        # Interned, so that a message which lists many adapters holds their common template once.
        templates = tuple((n, sys.intern(found[n])) for n in ("default", "tool_use") if n in found)
    except (KeyError, TypeError, UnicodeError) as error:
        raise FatalError(f"its chat template cannot be read: {error!r}") from error
    for _, source in templates:
        if len(source) > MAX_TEMPLATE_LENGTH:
            raise FatalError(f"its chat template has over {MAX_TEMPLATE_LENGTH} characters")
        if not source.strip():
            raise FatalError("its chat template is empty")
        if fault := sources.syntax_error(source):
            raise FatalError(f"its chat template has a syntax error: {fault}")
    end = config.get("eos_token")
    spelling = end.get("content") if isinstance(end, dict) else end
    return AdapterChat(templates if "default" in found else (), str(spelling or ""))
