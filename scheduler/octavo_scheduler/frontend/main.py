"""A front end's process: loads the tokenizer, serves both ports, and stops with the scheduler."""

import asyncio
import os
import pickle
import socket
from typing import NoReturn

import structlog

from octavo_common import logs
from octavo_common.errors import FatalError
from octavo_scheduler import messages
from octavo_scheduler.access import certificate
from octavo_scheduler.channel import Channel
from octavo_scheduler.frontend import draft_model, garbage_collection, model
from octavo_scheduler.frontend.adapters import loading
from octavo_scheduler.frontend.engine_client import EngineChannel, EngineClient
from octavo_scheduler.frontend.pacer import Pacer

log = structlog.get_logger()


async def run(end: socket.socket, setup: messages.Setup) -> NoReturn:
    """Serves, and then ends the process."""
    try:
        await _serve_until_closed(end, setup)
    except Exception:
        _crash()
    _exit(0)


def _exit(status: int) -> NoReturn:
    """Ends the process without returning to the event loop, or waiting for a tokenizing thread.

    asyncio would cancel any open calls, and gRPC would end them as CANCELLED, which few clients
    retry. A closed connection ends them as UNAVAILABLE.
    """
    logs.drain()
    os._exit(status)


def _crash() -> NoReturn:
    log.exception("internal error")
    _exit(1)


async def _serve_until_closed(end: socket.socket, setup: messages.Setup) -> None:
    """Serves until the scheduler says to stop, or its end of the channel closes."""
    first_messages: asyncio.Queue[messages.ToFrontend] = asyncio.Queue()
    channel: EngineChannel = Channel(first_messages.put_nowait)
    await channel.open(end)
    serving = asyncio.create_task(_serve(setup, channel, first_messages))
    closed = asyncio.create_task(channel.closed.wait())
    await asyncio.wait([serving, closed], return_when=asyncio.FIRST_COMPLETED)
    if serving.done():
        try:
            serving.result()
        except FatalError as error:
            channel.send(messages.StartFailed(str(error)))
        logs.drain()  # the scheduler may kill this process once the channel has closed
        channel.close()
        await closed


async def _serve(
    setup: messages.Setup,
    channel: EngineChannel,
    first_messages: asyncio.Queue[messages.ToFrontend],
) -> None:
    config = setup.config
    logs.configure("frontend", setup.log_level)
    if setup.snapshot:
        served: model.ServedModel = pickle.loads(setup.snapshot)
    else:
        served = model.load(config)
        loaded = messages.ModelLoaded(
            spec=served.spec,
            draft_spec=draft_model.load(config, served),
            weights=served.weights,
            tokenizer=served.tokenizer_spec(),
            snapshot=pickle.dumps(served),
            adapters=loading.at_start(setup, served.spec),
            quantization=served.spec.quantization or served.quantized_as,
        )
        channel.send(loaded)
        del loaded  # frees the adapters' weights
        if template := served.chat_templates.own:
            dialect = template.dialect
            log.info(
                "chat template read",
                tool_calls=dialect.calls.name,
                tools_written_by="the template" if dialect.knows_tools else "Octavo",
                reasoning=dialect.reasoning.start if dialect.reasoning else "none",
                adaptations=sorted(each.__name__ for each in template.fitter.needed),
            )
    pacer = Pacer()
    tracer = None
    if config.otlp_traces_endpoint:
        from octavo_scheduler.frontend.tracing import Tracer

        tracer = Tracer(config.otlp_traces_endpoint)
    engine = EngineClient(config, served, channel.send, pacer, tracer.record if tracer else None)

    def receive(message: messages.ToFrontend) -> None:
        try:
            engine.receive(message)
        except Exception:  # the event loop would only log it
            _crash()

    channel.receive = receive
    while not first_messages.empty():
        engine.receive(first_messages.get_nowait())
    await engine.has_status.wait()

    # Imported only now, so that the workers load their weights meanwhile.
    from octavo_scheduler.frontend.grpc.server import GrpcServer
    from octavo_scheduler.frontend.http.server import HttpServer
    from octavo_scheduler.frontend.validation.validator import Validator

    certificate.check(config)
    validator = Validator(served, config, pacer, engine.adapters)
    loader = loading.Loader(engine, setup.incoming)
    grpc_server = GrpcServer(config, setup.grpc_port, engine, validator, loader)
    http_server = HttpServer(config, socket.socket(fileno=setup.http_fd), engine, validator)
    await grpc_server.start()
    http_server.start()
    garbage_collection.start()
    channel.send(messages.Listening())

    await engine.run()
    await asyncio.gather(grpc_server.stop(), http_server.stop())
    if tracer:
        tracer.flush()
