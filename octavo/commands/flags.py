"""Turns the fields of a config dataclass into flags, so that commands can share them."""

import dataclasses
import functools
import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, get_origin

import typer

from octavo_common.errors import FatalError, OptionError
from octavo_common.options import environment_name, one_of


def expand_configs(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps `command` so that typer sees a flag for each field of its dataclass parameters.

    The wrapper builds the dataclasses from the parsed flags, and passes them to `command`.
    """
    configs: dict[str, Any] = {}
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            configs[name] = parameter.annotation
            parameters += [_flag(field) for field in dataclasses.fields(parameter.annotation)]
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def call(**values: Any) -> None:
        for name, value in values.items():
            if _is_nan(value):
                raise FatalError(f"--{name.replace('_', '-')} is not a number")
        for name, config in configs.items():
            values[name] = config(
                **{f.name: values.pop(f.name) for f in dataclasses.fields(config)}
            )
        command(**values)

    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


def check(configs: Iterable[Any], environment: Mapping[str, str]) -> None:
    """Builds the dataclasses from `environment` as a command would, only to raise any error."""
    for config in configs:

        def takes(options: config) -> None: ...  # type: ignore[valid-type]

        app = typer.Typer(add_completion=False)
        app.command()(expand_configs(takes))
        command = typer.main.get_command(app)
        context = typer.Context(command)
        values = {}
        for flag in command.params:
            if text := environment.get(environment_name(name := str(flag.name))):
                try:
                    values[name] = flag.process_value(context, [text] if flag.multiple else text)
                except typer.BadParameter as error:
                    raise OptionError(name, error.message) from None
                if _is_nan(values[name]):
                    raise OptionError(name, "it is not a number")
        config(**values)


def _is_nan(value: object) -> bool:
    """NaN passes typer's range checks."""
    return isinstance(value, float) and math.isnan(value)


def _flag(field: dataclasses.Field[Any]) -> inspect.Parameter:
    """Returns the typer parameter for one config field."""
    settings = {"envvar": environment_name(field.name), **field.metadata}
    settings.pop("secret", None)
    if get_origin(field.type) is Literal:  # typer's own message would misspell the values
        settings = one_of(field.type) | settings
    if parser := settings.get("parser"):
        settings["parser"] = functools.partial(_parse, parser)
    if settings.pop("one_per_line", False):
        settings["callback"] = _split_into_lines(settings["envvar"])
    if settings.pop("positional", False):
        info = typer.Argument(**settings)
    else:
        aliases = settings.pop("aliases", ())
        names = [f"--{field.name.replace('_', '-')}", *aliases] if aliases else []
        info = typer.Option(*names, **settings)
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=field.default,
        annotation=Annotated[field.type, info],
    )


def _parse(parser: Callable[[Any], object], text: object) -> object:
    try:
        return parser(text)
    except ValueError as error:  # typer would reword it
        raise typer.BadParameter(str(error)) from None


def _split_into_lines(name: str) -> Callable[[list[str] | None], list[str] | None]:
    """typer splits a repeatable option's variable at spaces. This callback keeps lines whole."""

    def rejoin(values: list[str] | None) -> list[str] | None:
        whole = os.environ.get(name, "")
        return whole.splitlines() if values and values == whole.split() else values

    return rejoin
