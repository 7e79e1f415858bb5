"""Why a schema is refused."""


class SchemaError(ValueError):
    """A schema that is not valid, or cannot be enforced. The message is for the caller."""


def unenforceable(keyword: str, reason: str = "") -> SchemaError:
    return SchemaError(f"the keyword {keyword} cannot be enforced {reason}".rstrip())
