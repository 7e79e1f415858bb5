"""The gRPC services: thin, since the validator and the engine do the work."""

import time

from octavo_common.protos import admin_pb2, admin_pb2_grpc, generation_pb2_grpc
from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.engine.engine import Engine
from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.frontend.grpc.interceptors import Context
from octavo_scheduler.frontend.validation.validator import Validator


class GenerationService(generation_pb2_grpc.GenerationServiceServicer):
    def __init__(self, engine: Engine, validator: Validator) -> None:
        self._engine, self._validator = engine, validator

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        arrival = time.monotonic()
        async with self._engine.submit(await self._validator.generate(request), arrival) as answer:
            return await answer.whole()

    async def StreamGenerate(  # type: ignore[override]
        self, request: pb.GenerateRequest, context: Context
    ) -> None:
        # Not a generator: gRPC leaves a cancelled one to the garbage collector, blocks and all.
        arrival = time.monotonic()
        async with self._engine.submit(await self._validator.generate(request), arrival) as answer:
            async for message in answer.stream():
                await context.write(message)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        return pb.TokenizeResponse(token_ids=await self._validator.tokenize(request))

    async def GetModel(self, request: pb.GetModelRequest, context: Context) -> pb.GetModelResponse:
        model = self._engine.model
        return pb.GetModelResponse(
            model=model.name,
            revision=model.spec.revision,
            architecture=model.architecture,
            max_model_len=self._engine.context_length.max_model_len,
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
                if planner.is_draining:
                    row.state = admin_pb2.WORKER_STATE_DRAINING
                pool, swap_pool = planner.block_manager.pool, planner.swap_space.pool
                row.num_blocks, row.num_used_blocks = pool.num_blocks, pool.num_used
                row.num_swap_blocks = swap_pool.num_blocks
                row.num_used_swap_blocks = swap_pool.num_used
                row.num_running = len(planner.running)
                stats.num_running += row.num_running
        return stats

    async def DrainWorker(
        self, request: admin_pb2.DrainWorkerRequest, context: Context
    ) -> admin_pb2.DrainWorkerResponse:
        if not (worker := self._engine.fleet.workers.get(request.id)):
            raise RequestError(Reason.WORKER_NOT_FOUND, f"there is no worker {request.id}", "id")
        self._engine.drain(worker)
        return admin_pb2.DrainWorkerResponse()
