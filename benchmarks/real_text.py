"""Chat requests in real text, for what random token ids would flatter or hide."""

import inspect
import json
import string
import textwrap
from pydoc_data.topics import topics

# Written by a language model, to cover the usual kinds of request.
OPEN_CHAT = [
    "Why is the sky blue, and why are sunsets red?",
    "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "What should I think about before I adopt a dog?",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Explain the causes of the French Revolution.",
    "Draft an email that asks my landlord to repair the heating.",
    "How does a vaccine teach the immune system?",
    "Plan a three-day trip to Rome for someone who likes food and history.",
    "What is the difference between a process and a thread?",
    "Give me a recipe for a vegetarian dinner that takes half an hour.",
    "A train covers 180 km in two and a half hours. How do I find its speed?",
    "Write a poem about the first snow of winter.",
    "How do central banks use interest rates against inflation?",
    "I get nervous when I speak in public. What can I do?",
    "Compare electric cars with petrol cars.",
    "What are black holes, and how do they form?",
    "Summarise the plot of Romeo and Juliet.",
    "How do I start running if I have never exercised?",
    "Explain how a hash table works to a beginner.",
    "Why did the Roman Empire fall?",
    "Suggest a name and a slogan for a bakery, and say why they would work.",
    "How do plants turn sunlight into food?",
    "What makes a good job interview?",
    "Write an SQL query for the five customers who spent most, and explain it.",
    "Is it better to rent or to buy a home?",
    "Describe the water cycle for a ten-year-old.",
    "How can a small shop attract more customers?",
    "What is the best way to learn a second language?",
    "Write a dialogue between a doctor and a patient with a cough.",
    "What are the arguments for and against nuclear power?",
    "How does the internet get a page to my browser?",
    "Tell me about the life and work of Marie Curie.",
]


def _prose(topic: str) -> str:
    """The first long paragraph of a part of Python's language reference."""
    paragraphs = (" ".join(each.split()) for each in topics[topic].split("\n\n"))
    return next(each for each in paragraphs if len(each) > 550)


def _code(function: object) -> str:
    return f"```python\n{inspect.getsource(function)}```"


_PLANETS = [("Mercury", 4879, 0), ("Venus", 12104, 0), ("Earth", 12756, 1), ("Mars", 6792, 2)]
_RECORDS = [dict(zip(("name", "diameter_km", "moons"), each, strict=True)) for each in _PLANETS]

# The prose and the code come with Python.
COPY_OR_EDIT = [
    f"Repeat this text word for word.\n\n{_prose('execmodel')}",
    f"Correct the spelling in this text.\n\n{_prose('objects').replace('the ', 'teh ', 4)}",
    f"{_code(textwrap.indent)}\n\nRewrite this code with `text` renamed to `source`.",
    f"Add type hints to this function, and keep its docstring.\n\n{_code(string.capwords)}",
    f'Rewrite this JSON with the key "moons" renamed to "satellites".\n\n'
    f"{json.dumps(_RECORDS, indent=2)}",
]
