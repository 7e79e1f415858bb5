"""Streams one answer to the terminal."""

import sys

import grpc

from octavo.launcher import open_channel
from octavo_common.errors import FatalError
from octavo_common.protos import generation_pb2 as pb
from octavo_common.protos.generation_pb2_grpc import GenerationServiceStub


def print_answer(address: str, prompt: str, request: pb.GenerateRequest, *, raw: bool) -> None:
    """Sends `prompt` as a user's message, or as it is if `raw` or there is no chat template."""
    with open_channel(address) as channel:
        service = GenerationServiceStub(channel)
        printed = False
        try:
            if raw or not service.GetModel(pb.GetModelRequest()).has_chat_template:
                request.prompt = prompt
            else:
                request.chat.messages.add(role="user", content=prompt)
            for message in service.StreamGenerate(request):
                print(message.choices[0].text, end="", flush=True)
                printed = True
        except grpc.RpcError as error:
            raise FatalError(f"{address}: {error.code().name}: {error.details()}") from error
        finally:
            if printed:
                print()
        if message.choices[0].finish_reason == pb.FINISH_REASON_LENGTH:
            print(f"(cut off at {message.usage.completion_tokens} tokens)", file=sys.stderr)
