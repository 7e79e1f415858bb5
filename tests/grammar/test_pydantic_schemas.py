"""What Pydantic emits: its own values can be written, and it reads every answer."""

import datetime as dt
import enum
import ipaddress
import json
import pathlib
import random
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import pytest
from pydantic import BaseModel, Discriminator, Field, Tag, TypeAdapter

from tests.support.matchers import Constraint


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "grün"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    name: str = ""


class Dog(BaseModel):
    name: str = ""
    kind: Literal["dog", "pup"] = "dog"


class Square(BaseModel):
    side: int


class Circle(BaseModel):
    radius: int


class Point(NamedTuple):
    x: int
    y: float


class Tree(BaseModel):
    children: list["Tree"] = []
    pet: Annotated[Cat | Dog, Field(discriminator="kind")] | None = None


def figure_of(value):
    return "square" if "side" in dict(value) else "circle"


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Figure = Annotated[
    Annotated[Square, Tag("square")] | Annotated[Circle, Tag("circle")], Discriminator(figure_of)
]
TYPES = [
    (str, ["José García", 'a/b "c"\n🙂']),
    (bytes, [b"abc"]),
    (pathlib.Path, [pathlib.Path("/tmp/é")]),
    (Any, [{"é": [None]}]),
    (bool | None, [True, None]),
    (pydantic.PositiveFloat, [1e-9, 2.0, 1e20]),
    (Annotated[int, Field(ge=-(2**63), lt=2**63)], [2**63 - 1, -(2**63)]),
    (Annotated[float, Field(ge=0, le=1)], [0.0, 0.25, 1.0]),
    (Annotated[int, Field(multiple_of=7, gt=0, le=70)], [7, 70]),
    (Annotated[str, Field(pattern=r"^\p{Ogham}+$", max_length=8)], ["ᚁᚂᚃ"]),
    (dt.date, [dt.date.min, dt.date(2024, 2, 29)]),
    (dt.datetime, [dt.datetime(2025, 1, 2, 3, 4, 5, 678, dt.UTC)]),
    (dt.time, [dt.time(23, 59, tzinfo=dt.timezone(dt.timedelta(hours=-5)))]),
    (dt.timedelta, [dt.timedelta(days=400, seconds=1.5), dt.timedelta(hours=2, seconds=3)]),
    (uuid.UUID, [uuid.UUID(int=5)]),
    (pydantic.UUID4, [uuid.UUID(int=5, version=4)]),
    (ipaddress.IPv4Address, [ipaddress.IPv4Address("10.0.0.1")]),
    (ipaddress.IPv6Address, [ipaddress.IPv6Address("2001:db8::1")]),
    (Colour, list(Colour)),
    (Literal[1, "one", None], [1, None]),
    (set[Colour], [{Colour.GREEN}, set()]),
    (tuple[int, str], [(1, "a")]),
    (Point, [Point(1, 2.5)]),
    (dict[str, int], [{"é": 1, "": 2}]),
    (dict[Colour, int], [{Colour.GREEN: 1, Colour.RED: 2}]),
    (dict[Literal["a", "b"], str], [{"b": ""}]),
    (dict[uuid.UUID, bool], [{uuid.UUID(int=1): True}]),
    (dict[Annotated[str, Field(min_length=2)], int], [{"ab": 1}]),
    (Pet, [Cat(), Dog(kind="pup")]),
    (Figure, [Square(side=1), Circle(radius=2)]),
    (Tree, [Tree(children=[Tree(pet=Dog())])]),
]


def check(kind, values, num_answers):
    adapter = TypeAdapter(kind)
    constraint = Constraint(adapter.json_schema())
    for value in values:
        assert constraint.accepts(adapter.dump_json(value).decode())
        assert constraint.allows(json.loads(adapter.dump_json(value)))
    answers = constraint.answers(num_answers, max_bytes=600)
    for answer in answers:
        adapter.validate_json(answer)
    return len(answers)


@pytest.mark.parametrize(("kind", "values"), TYPES)
def test_each_type(kind, values):
    assert check(kind, values, 20)


def test_generated_models():
    rng, num_answers = random.Random(0), 0
    for _ in range(25):
        fields, value = {}, {}
        for name, (kind, values) in zip("abc", rng.sample(TYPES, 3), strict=True):
            one = rng.choice(values)
            kind, value[name] = rng.choice([(kind, one), (list[kind], values), (kind | None, None)])
            fields[name] = kind, rng.choice([..., value[name]])
        model = pydantic.create_model("Model", **fields)
        num_answers += check(model, [model(**value)], 3)
    assert num_answers > 50


def test_a_tag_with_a_default_is_always_written():
    constraint = Constraint(TypeAdapter(Pet).json_schema())
    assert not constraint.allows({}) and not constraint.allows({"name": "Rex"})
    assert Constraint(Cat.model_json_schema()).allows({})
