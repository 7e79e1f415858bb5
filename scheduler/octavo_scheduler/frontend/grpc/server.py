"""The gRPC server: its port, its options, health and reflection."""

import asyncio

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from octavo_common.errors import FatalError
from octavo_common.protos import admin_pb2_grpc, generation_pb2_grpc
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.engine.engine import Engine
from octavo_scheduler.frontend.auth import Keys
from octavo_scheduler.frontend.grpc.interceptors import ADMIN, GENERATION, AuthInterceptor
from octavo_scheduler.frontend.grpc.services import AdminService, GenerationService
from octavo_scheduler.frontend.validation.checks import MAX_MESSAGE_BYTES
from octavo_scheduler.frontend.validation.validator import Validator

_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server would silently share the port
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    # A unary call can be silent for minutes, and by default a client that pings is cut off.
    "grpc.http2.max_ping_strikes": 0,
    "grpc.keepalive_permit_without_calls": 1,
    # Finds a client that vanished without closing its connection.
    "grpc.keepalive_time_ms": 60_000,
    # gRPC would cancel a burst's calls past 1,000 or 30 s; the queue sheds them by priority.
    "grpc.server_max_unrequested_time_in_server": 1 << 20,
    "grpc.server.max_pending_requests": 1 << 20,
    "grpc.server.max_pending_requests_hard_limit": 1 << 20,
}


class GrpcServer:
    def __init__(self, config: SchedulerConfig, keys: Keys) -> None:
        """Takes the port at once, so that a clash shows before anything slow has started."""
        self._server = grpc.aio.server(
            options=list(_OPTIONS.items()), interceptors=[AuthInterceptor(keys)]
        )
        self._health = health.aio.HealthServicer()
        self._health_updates: set[asyncio.Task[None]] = set()
        address = config.address(config.grpc_port)
        try:
            if config.ssl_keyfile and config.ssl_certfile:
                pair = config.ssl_keyfile.read_bytes(), config.ssl_certfile.read_bytes()
                port = self._server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError as error:
            raise FatalError(
                f"cannot listen on {address} (--host, --grpc-port): is another server there?"
            ) from error
        self.address = config.address(port)

    async def start(self, engine: Engine, validator: Validator) -> None:
        generation = GenerationService(engine, validator)
        generation_pb2_grpc.add_GenerationServiceServicer_to_server(generation, self._server)
        admin_pb2_grpc.add_AdminServiceServicer_to_server(AdminService(engine), self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        services = [GENERATION, ADMIN, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self._server)
        await self._health.set(ADMIN, health_pb2.HealthCheckResponse.SERVING)
        await self._set_health(serving=False)
        engine.watchers.append(lambda: self._report_health(engine.is_ready))
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(grace=1)

    def _report_health(self, serving: bool) -> None:
        update = asyncio.create_task(self._set_health(serving))
        self._health_updates.add(update)  # the loop holds tasks only weakly
        update.add_done_callback(self._health_updates.discard)

    async def _set_health(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in (health.OVERALL_HEALTH, GENERATION):
            await self._health.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)
