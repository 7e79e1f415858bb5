"""Streams one answer to the terminal."""

import sys

import grpc

from octavo.connection import bearer
from octavo_common.protos import generation_pb2 as pb
from octavo_common.protos.generation_pb2_grpc import GenerationServiceStub


def print_answer(
    channel: grpc.Channel, key: str | None, prompt: str, request: pb.GenerateRequest, *, raw: bool
) -> None:
    """Sends `prompt` as a user's message, or as it is if `raw` or there is no chat template."""
    service, metadata = GenerationServiceStub(channel), bearer(key)
    if raw or not service.GetModel(pb.GetModelRequest(), metadata=metadata).has_chat_template:
        request.prompt = prompt
    else:
        request.chat.messages.add(role="user", content=prompt)
    printed = False
    try:
        for message in service.StreamGenerate(request, metadata=metadata):
            print(message.choices[0].text, end="", flush=True)
            printed = True
    finally:
        if printed:
            print()
    if message.choices[0].finish_reason == pb.FINISH_REASON_LENGTH:
        print(f"(cut off at {message.usage.completion_tokens} tokens)", file=sys.stderr)
