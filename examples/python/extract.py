"""Extracts a contact from each line of stdin, as JSON that always fits the schema."""

import os
import sys

import pydantic

import octavo


class Contact(pydantic.BaseModel):
    name: str
    age: int = pydantic.Field(ge=0, le=130)
    city: str


def extract(client: octavo.Client, text: str) -> Contact:
    prompt = f"{text}\nGive this person's name, age and city as JSON."
    reply = client.chat(prompt, json_schema=Contact, temperature=0, max_tokens=100)
    if reply.choices[0].finish_reason == "length":
        raise ValueError(f"the answer was cut off: {reply.text}")
    return Contact.model_validate_json(reply.text)


with octavo.Client(os.environ.get("OCTAVO_ADDRESS", "127.0.0.1:50051"), timeout=60) as client:
    for line in filter(str.strip, sys.stdin):
        print(extract(client, line.strip()).model_dump_json(), flush=True)
