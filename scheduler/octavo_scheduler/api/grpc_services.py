"""The gRPC services: thin, since the validator and the engine do the work."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from octavo_common.protos import admin_pb2, admin_pb2_grpc, generation_pb2_grpc
from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.api.validator import Validator
from octavo_scheduler.engine import Engine
from octavo_scheduler.errors import Reason, RequestError

Context = grpc.aio.ServicerContext[Any, Any]

_CODES = {
    Reason.INVALID_FIELD: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.UNKNOWN_FIELD: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.CONTEXT_LENGTH_EXCEEDED: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.MODEL_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.QUEUE_FULL: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.NO_WORKERS: grpc.StatusCode.UNAVAILABLE,
    Reason.SHUTTING_DOWN: grpc.StatusCode.UNAVAILABLE,
    Reason.NON_FINITE_LOGITS: grpc.StatusCode.INTERNAL,
}
_MAX_ERROR_LENGTH = 500  # a status travels in headers, which clients cap at a few kilobytes


@asynccontextmanager
async def _errors_as_statuses(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        message = str(error).encode()[:_MAX_ERROR_LENGTH].decode(errors="ignore")
        rich = status_pb2.Status(code=_CODES[error.reason].value[0], message=message)
        metadata = {"field": error.field} if error.field else {}
        rich.details.add().Pack(
            error_details_pb2.ErrorInfo(
                reason=error.reason.name, domain="octavo", metadata=metadata
            )
        )
        if error.reason is Reason.QUEUE_FULL:
            rich.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": 1}))
        status = rpc_status.to_status(rich)
        await context.abort(status.code, status.details, status.trailing_metadata)


class GenerationService(generation_pb2_grpc.GenerationServiceServicer):
    def __init__(self, engine: Engine, validator: Validator) -> None:
        self._engine, self._validator = engine, validator

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        arrival = time.monotonic()
        async with (
            _errors_as_statuses(context),
            self._engine.submit(await self._validator.generate(request), arrival) as answer,
        ):
            return await answer.whole()

    async def StreamGenerate(  # type: ignore[override]
        self, request: pb.GenerateRequest, context: Context
    ) -> None:
        # Not a generator: gRPC leaves a cancelled one to the garbage collector, blocks and all.
        arrival = time.monotonic()
        async with (
            _errors_as_statuses(context),
            self._engine.submit(await self._validator.generate(request), arrival) as answer,
        ):
            async for message in answer.stream():
                await context.write(message)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with _errors_as_statuses(context):
            return pb.TokenizeResponse(token_ids=await self._validator.tokenize(request))

    async def GetModel(self, request: pb.GetModelRequest, context: Context) -> pb.GetModelResponse:
        model = self._engine.model
        return pb.GetModelResponse(
            model=model.name,
            revision=model.spec.revision,
            architecture=model.architecture,
            max_model_len=self._engine.max_model_len,
            vocab_size=model.spec.vocab_size,
            eos_token_ids=sorted(model.eos_token_ids),
            has_chat_template=model.tokenizer.has_chat_template,
            default_sampling=model.default_sampling,
        )


class AdminService(admin_pb2_grpc.AdminServiceServicer):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def GetStats(
        self, request: admin_pb2.GetStatsRequest, context: Context
    ) -> admin_pb2.GetStatsResponse:
        core = self._engine.core
        stats = admin_pb2.GetStatsResponse(
            num_waiting=len(core.queue),
            num_preemptions=core.counts["preemptions"],
            num_swaps=core.counts["swaps"],
            num_migrations=core.counts["migrations"],
        )
        for worker in self._engine.fleet.workers.values():
            row = stats.workers.add(
                id=worker.id,
                pid=worker.hello.pid,
                host=worker.hello.host,
                backend=worker.ready.backend,
                state=admin_pb2.WORKER_STATE_LOADING,
            )
            if planner := core.planners.get(worker.id):
                row.state, row.num_steps = admin_pb2.WORKER_STATE_READY, planner.num_steps
                pool, swap_pool = planner.memory.pool, planner.swap_space.pool
                row.num_blocks, row.num_used_blocks = pool.num_blocks, pool.num_used
                row.num_swap_blocks = swap_pool.num_blocks
                row.num_used_swap_blocks = swap_pool.num_used
                row.num_running = len(planner.running)
                stats.num_running += row.num_running
        return stats
