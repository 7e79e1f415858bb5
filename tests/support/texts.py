"""Texts on which tokenizers' splitting rules differ."""

import inspect
import random
import textwrap

_PARTS = [
    *("The", " the", "THE", "'The'", "I'LL", "it's", "don't", "camelCase", "HTTPServer", "a_b"),
    *("0", "42", "1234567", "3.14", "٣٤", "½", " ", "  ", "\t", "\n", "\n\n", "\r\n", "\u00a0"),
    *(":", "...", "/", "://", "(", "}", "<", "|>", '"', "\\", "----", "aaaa"),
    *("caf\u00e9", "cafe\u0301", "Привет", "你好", "こんにちは", "नमस्ते", "🙂", "👩\u200d🔬", "ǅ"),
]


def varied(count=300):
    """A few known hard cases, and then seeded mixtures of words, digits, marks and spaces."""
    generator = random.Random(0)
    return [
        "",
        "Total:\n\n42",
        "Rows:\n\n\n1  2   3\t\t4",
        " Leading, trailing \n\n\tand I'LL say it's 1234567.89 ",
        inspect.getsource(textwrap)[:4000],
        *("".join(generator.choices(_PARTS, k=generator.randint(1, 12))) for _ in range(count)),
    ]
