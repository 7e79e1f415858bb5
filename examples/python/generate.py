"""Streams an answer, with nothing but the protos: pip install grpcio grpcio-tools."""

import os
import sys
from pathlib import Path

import grpc

sys.path.append(str(Path(__file__).resolve().parents[2] / "protos/octavo/v1"))
messages, services = grpc.protos_and_services("generation.proto")

request = messages.GenerateRequest(
    chat={"messages": [{"role": "user", "content": "Name three rivers."}]},
    sampling={"temperature": 0},
    stopping={"max_tokens": 40},
)
with grpc.insecure_channel(os.environ.get("OCTAVO_ADDRESS", "127.0.0.1:50051")) as channel:
    for reply in services.GenerationServiceStub(channel).StreamGenerate(request, timeout=60):
        print(reply.choices[0].text, end="", flush=True)
print()
