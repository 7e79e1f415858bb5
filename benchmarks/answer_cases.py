"""The extractions and tool calls of `benchmarks.answers`, with their right answers.

The cases are model-labelled. They were written before any was run, and are not to be tuned to.
"""

import json
from typing import NamedTuple


class Extraction(NamedTuple):
    """A text, the schema to read it into, and the right value."""

    text: str
    schema: dict
    instruction: str  # explains each field, as the schema's descriptions do
    right: dict


class Call(NamedTuple):
    """A request that one of `TOOLS` serves, and the right call."""

    text: str
    right: dict


def _field(kind: str, description: str, **more: object) -> dict:
    return {"type": kind, "description": description, **more}


def _record(optional: tuple[str, ...] = (), **fields: dict) -> dict:
    required = [name for name in fields if name not in optional]
    return {"type": "object", "properties": fields, "required": required}


def _extractions(instruction: str, schema: dict, rows: list[tuple]) -> list[Extraction]:
    return [
        Extraction(text, schema, instruction, dict(zip(schema["properties"], values, strict=True)))
        for text, *values in rows
    ]


_PEOPLE = _extractions(
    'Give a JSON object with the keys "name" (the full name), "age" (a number) and "city".',
    _record(
        name=_field("string", "The full name"),
        age=_field("integer", "The age in years", minimum=0, maximum=130),
        city=_field("string", "The city where the person lives"),
    ),
    [
        ("Maria Lopez is 34 and lives in Madrid.", "Maria Lopez", 34, "Madrid"),
        ("At 71, Henry Ward still cycles round his home town, Leeds.", "Henry Ward", 71, "Leeds"),
        ("Our intern, Priya Nair (22), has just moved to Pune.", "Priya Nair", 22, "Pune"),
        ("Toronto resident Sam Clarke turned 45 last week.", "Sam Clarke", 45, "Toronto"),
        ("I'm Yuki Sato, I'm 29, and I live in Osaka.", "Yuki Sato", 29, "Osaka"),
        ("Lena Fischer, aged 8, goes to school in Bonn.", "Lena Fischer", 8, "Bonn"),
        ("The winner is 53-year-old Omar Haddad of Cairo.", "Omar Haddad", 53, "Cairo"),
        ("Zoë Müller, 40, has a flat in Zürich.", "Zoë Müller", 40, "Zürich"),
        (
            "Grace Okafor left Abuja, and now lives in Lagos. She is 61.",
            "Grace Okafor",
            61,
            "Lagos",
        ),
        ("Name: Tom Baker. Home: Denver. Age: 19.", "Tom Baker", 19, "Denver"),
    ],
)
_EVENTS = _extractions(
    'Give a JSON object with the keys "event" (one word), "day" and "people" (a list of names).',
    _record(
        event=_field("string", "The kind of event, in one word"),
        day=_field("string", "The day of the week"),
        people=_field("array", "The names of those who go", items={"type": "string"}),
    ),
    [
        ("Mia and Leo are going to a wedding on Saturday.", "wedding", "Saturday", ["Mia", "Leo"]),
        ("On Tuesday, Raj attends a lecture.", "lecture", "Tuesday", ["Raj"]),
        ("Eva, Max and Kim have a meeting on Friday.", "meeting", "Friday", ["Eva", "Max", "Kim"]),
        ("Sunday's picnic is for Ben and Amy.", "picnic", "Sunday", ["Ben", "Amy"]),
        ("Noah takes Ella to a party on Thursday.", "party", "Thursday", ["Noah", "Ella"]),
        ("There is a rehearsal on Monday for Ivy and Joe.", "rehearsal", "Monday", ["Ivy", "Joe"]),
        ("Sara runs a marathon on Sunday.", "marathon", "Sunday", ["Sara"]),
        ("Dan and Lucy will be at the festival on Friday.", "festival", "Friday", ["Dan", "Lucy"]),
        ("Wednesday: a workshop, with Ali and Rosa.", "workshop", "Wednesday", ["Ali", "Rosa"]),
        ("Paul, Nina and Ed go to a dinner on Monday.", "dinner", "Monday", ["Paul", "Nina", "Ed"]),
    ],
)
_PRODUCTS = _extractions(
    'Give a JSON object with the keys "product" (one word), "price" (a number) and "in_stock" '
    "(true or false).",
    _record(
        product=_field("string", "The product, in one word"),
        price=_field("number", "The price in dollars", minimum=0),
        in_stock=_field("boolean", "Whether it can be bought now"),
    ),
    [
        ("The kettle costs $24.99 and is in stock.", "kettle", 24.99, True),
        ("Sorry, the $310 monitor is sold out.", "monitor", 310, False),
        ("Available now: a backpack for $45.50.", "backpack", 45.5, True),
        ("The lamp ($18) is out of stock.", "lamp", 18, False),
        ("We have the pencil in stock, at just $0.75.", "pencil", 0.75, True),
        ("This sofa is priced at $1299, and is ready to ship.", "sofa", 1299, True),
        ("The blender, at $59.95, is currently unavailable.", "blender", 59.95, False),
        ("In stock: umbrella, $12.", "umbrella", 12, True),
        ("The guitar sells for $420, but none are left.", "guitar", 420, False),
        ("The helmet was $80, and is now $64.25. It is in stock.", "helmet", 64.25, True),
    ],
)
_REVIEWS = _extractions(
    'Give a JSON object with the keys "sentiment" ("positive" or "negative") and "stars" '
    "(a number).",
    _record(
        sentiment=_field("string", "How the writer feels", enum=["positive", "negative"]),
        stars=_field("integer", "The stars that the writer gives", minimum=1, maximum=5),
    ),
    [
        ("Wonderful hotel, lovely staff. 5 stars.", "positive", 5),
        ("It broke on the first day. 1 star.", "negative", 1),
        ("4 stars: a very good read.", "positive", 4),
        ("Cold food and rude waiters, so 2 stars.", "negative", 2),
        ("I love these shoes! Five stars.", "positive", 5),
        ("One star. A waste of money.", "negative", 1),
        ("Fast delivery and it works well. I give it 4 stars.", "positive", 4),
        ("A dull film, far too long. 2 out of 5.", "negative", 2),
        ("The best coffee in town, 5/5.", "positive", 5),
        ("Terrible support, never again. 1/5.", "negative", 1),
    ],
)
_BOOKINGS = _extractions(
    'Give a JSON object with the keys "guest" (the name), "date" (as YYYY-MM-DD) and "email" '
    "(null if there is none).",
    _record(
        guest=_field("string", "The guest's name"),
        date=_field("string", "The day of arrival, as YYYY-MM-DD", format="date"),
        email={"type": ["string", "null"], "description": "The email address, or null"},
    ),
    [
        (
            "Ana Ruiz (ana@example.com) arrives 2025-03-14.",
            "Ana Ruiz",
            "2025-03-14",
            "ana@example.com",
        ),
        ("Book a room for Ian Cole on 2024-11-02.", "Ian Cole", "2024-11-02", None),
        ("Li Wei, li@example.org, comes on May 9, 2025.", "Li Wei", "2025-05-09", "li@example.org"),
        ("Tara Singh checks in on 1 July 2026. No email.", "Tara Singh", "2026-07-01", None),
        ("2024-02-29: Bo Lind, bo@example.net.", "Bo Lind", "2024-02-29", "bo@example.net"),
        ("Expect Carl Moss on December 24, 2025.", "Carl Moss", "2025-12-24", None),
        (
            "Mail jo@example.com: Jo Park is due 2025-08-30.",
            "Jo Park",
            "2025-08-30",
            "jo@example.com",
        ),
        ("Eli Roth phoned to book for 2026-01-15.", "Eli Roth", "2026-01-15", None),
        ("Uma Das <uma@example.org>, 3 April 2025.", "Uma Das", "2025-04-03", "uma@example.org"),
        ("Guest: Kai Berg. Arrival: 2025-10-10. Email: none.", "Kai Berg", "2025-10-10", None),
    ],
)


def _items(**quantities: int) -> list[dict]:
    return [{"name": name, "quantity": count} for name, count in quantities.items()]


_ORDERS = _extractions(
    'Give a JSON object with the keys "customer" and "items", which is a list of objects with the '
    'keys "name" and "quantity".',
    _record(
        customer=_field("string", "Who orders"),
        items=_field(
            "array",
            "What is ordered",
            items=_record(
                name=_field("string", "The item"), quantity=_field("integer", "How many")
            ),
        ),
    ),
    [
        ("Alice orders 3 apples and 2 pears.", "Alice", _items(apples=3, pears=2)),
        ("Bob wants 12 eggs.", "Bob", _items(eggs=12)),
        ("Send Carla 4 chairs and 2 tables.", "Carla", _items(chairs=4, tables=2)),
        ("Dev bought 5 pens, 6 pencils and 2 rulers.", "Dev", _items(pens=5, pencils=6, rulers=2)),
        ("An order from Erin: 20 bricks.", "Erin", _items(bricks=20)),
        ("Finn needs two tyres and four bolts.", "Finn", _items(tyres=2, bolts=4)),
        ("7 roses and 9 tulips for Gina, please.", "Gina", _items(roses=7, tulips=9)),
        ("Hugo asked for 100 stamps and 50 envelopes.", "Hugo", _items(stamps=100, envelopes=50)),
        ("Iris would like 3 coffees.", "Iris", _items(coffees=3)),
        ("Jack: 8 plates, 8 forks.", "Jack", _items(plates=8, forks=8)),
    ],
)
_FLIGHTS = _extractions(
    'Give a JSON object with the keys "code" (the flight number), "src" (the city that it leaves) '
    'and "dst" (the city that it flies to).',
    _record(
        code=_field("string", "The flight number", pattern="^[A-Z]{2}[0-9]{2,4}$"),
        src=_field("string", "The city that the flight leaves"),
        dst=_field("string", "The city that it flies to"),
    ),
    [
        ("Flight BA117 goes from London to Boston.", "BA117", "London", "Boston"),
        ("LH400 lands in Chicago, having left Munich at noon.", "LH400", "Munich", "Chicago"),
        ("From Paris, take AF276 to Tokyo.", "AF276", "Paris", "Tokyo"),
        ("Sydney to Perth: QF575.", "QF575", "Sydney", "Perth"),
        ("I fly to Rome from Dublin on EI402.", "EI402", "Dublin", "Rome"),
        ("KL1613 leaves Amsterdam for Istanbul.", "KL1613", "Amsterdam", "Istanbul"),
        ("The Oslo to Bergen flight, SK263, is late.", "SK263", "Oslo", "Bergen"),
        ("Now boarding in Dubai: EK73 to Nairobi.", "EK73", "Dubai", "Nairobi"),
        ("Arriving in Lima from Miami is AA917.", "AA917", "Miami", "Lima"),
        ("TP1024 links Lisbon with Madrid.", "TP1024", "Lisbon", "Madrid"),
    ],
)
# Records as other programs write them: Python escapes all but ASCII, and PHP also escapes "/".
_COPIES = _extractions(
    'Give a JSON object with the keys "user" and "page", copied exactly from the record.',
    _record(user=_field("string", "The record's user"), page=_field("string", "The record's page")),
    [
        (json.dumps({"id": 7, "user": user, "page": page}).replace("/", slash), user, page)
        for user, page, slash in [
            ("Renée Dubois", "home", "/"),
            ("Björn Åberg", "settings", "/"),
            ("Inês Simões", "docs/start", "/"),
            ("Mark Hill", "shop/cart", "\\/"),
            ("Ruth Adams", "https://example.com/a", "\\/"),
            ('Ted "Red" Fox', "help", "/"),
            ("Núria Peña", "news/today", "\\/"),
            ("Will Stone", "C:\\temp", "/"),
            ("François Noël", "about", "/"),
            ("Jane Reed", "blog/2024/may", "/"),
        ]
    ],
)
EXTRACTIONS = _PEOPLE + _EVENTS + _PRODUCTS + _REVIEWS + _BOOKINGS + _ORDERS + _FLIGHTS + _COPIES

_TOOLS = {
    "get_weather": (
        "Get the weather in a city",
        _record(
            ("unit",),
            city=_field("string", "The city"),
            unit=_field("string", "Only if asked for", enum=["celsius", "fahrenheit"]),
        ),
    ),
    "convert_money": (
        "Convert an amount between currencies",
        _record(
            amount=_field("number", "The amount", exclusiveMinimum=0),
            source=_field("string", "The code of its currency", pattern="^[A-Z]{3}$"),
            target=_field("string", "The code of the currency wanted", pattern="^[A-Z]{3}$"),
        ),
    ),
    "set_timer": ("Start a timer", _record(minutes=_field("integer", "Its length", minimum=1))),
    "invite": (
        "Invite people to a room",
        _record(
            names=_field("array", "Their names", items={"type": "string"}),
            room=_field("integer", "The room's number"),
        ),
    ),
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": schema}}
    for name, (text, schema) in _TOOLS.items()
]


def _calls(name: str, rows: list[tuple]) -> list[Call]:
    keys = _TOOLS[name][1]["properties"]
    return [
        Call(text, {"name": name, "arguments": dict(zip(keys, values, strict=False))})
        for text, *values in rows
    ]


CALLS = [
    *_calls(
        "get_weather",
        [
            ("What is the weather in Vienna, in celsius?", "Vienna", "celsius"),
            ("Give me the temperature in Dallas in fahrenheit.", "Dallas", "fahrenheit"),
            ("Is it raining in Seoul?", "Seoul"),
            ("Weather for São Paulo, celsius please.", "São Paulo", "celsius"),
            ("How hot is it in New York? Use fahrenheit.", "New York", "fahrenheit"),
            ("Check the weather in Accra.", "Accra"),
            ("In celsius, how cold is Helsinki?", "Helsinki", "celsius"),
            ("I need the Kraków weather in celsius.", "Kraków", "celsius"),
            ("Fahrenheit forecast for Phoenix.", "Phoenix", "fahrenheit"),
            ("What's it like outside in Cape Town?", "Cape Town"),
        ],
    ),
    *_calls(
        "convert_money",
        [
            ("Convert 100 USD to EUR.", 100, "USD", "EUR"),
            ("How much is 25.5 GBP in JPY?", 25.5, "GBP", "JPY"),
            ("Change 3000 INR into USD.", 3000, "INR", "USD"),
            ("What are 0.5 CHF worth in SEK?", 0.5, "CHF", "SEK"),
            ("I have 80 CAD and want AUD.", 80, "CAD", "AUD"),
            ("12.75 EUR to NOK, please.", 12.75, "EUR", "NOK"),
            ("Turn 999 MXN into BRL.", 999, "MXN", "BRL"),
            ("How many PLN do I get for 40 EUR?", 40, "EUR", "PLN"),
            ("Exchange 1500 JPY for KRW.", 1500, "JPY", "KRW"),
            ("Convert 7 euros to US dollars.", 7, "EUR", "USD"),
        ],
    ),
    *_calls(
        "set_timer",
        [
            ("Set a timer for 10 minutes.", 10),
            ("Start a 45 minute timer.", 45),
            ("Timer: 3 minutes.", 3),
            ("Wake me in 20 minutes.", 20),
            ("Count down five minutes.", 5),
            ("The pasta needs 12 minutes. Time it.", 12),
            ("Set a timer for one hour.", 60),
            ("Give me a timer of 90 minutes.", 90),
            ("Remind me when 25 minutes are up.", 25),
            ("A one minute timer, please.", 1),
        ],
    ),
    *_calls(
        "invite",
        [
            ("Invite Ada and Bill to room 4.", ["Ada", "Bill"], 4),
            ("Ask Chen to come to room 210.", ["Chen"], 210),
            ("Invite Dora, Emil and Fay to room 12.", ["Dora", "Emil", "Fay"], 12),
            ("Room 7: invite Gus.", ["Gus"], 7),
            ("Please invite Hana and Igor. We are in room 33.", ["Hana", "Igor"], 33),
            ("Send José an invitation to room 5.", ["José"], 5),
            ("Get Kate and Luis into room 101.", ["Kate", "Luis"], 101),
            ("Invite Mo to room 9.", ["Mo"], 9),
            ("To room 18, invite Nora, Otto and Pia.", ["Nora", "Otto", "Pia"], 18),
            ("Invite Quinn and Rita to room 2.", ["Quinn", "Rita"], 2),
        ],
    ),
]
