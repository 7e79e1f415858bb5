"""Joins the pure core to the front ends, the workers and the clock."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import assert_never

from octavo_common.protos.worker_pb2 import StepResult
from octavo_scheduler import messages
from octavo_scheduler.access.keys import Keys
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.core.scheduler import Scheduler
from octavo_scheduler.engine.adapters import Adapters
from octavo_scheduler.engine.admin import Admin
from octavo_scheduler.engine.context_length import ContextLength
from octavo_scheduler.engine.fleet import handshake
from octavo_scheduler.engine.fleet.fleet import Departure, Fleet, Worker
from octavo_scheduler.engine.fleet.router import Router
from octavo_scheduler.engine.fleet.weights import ExpectedWeights
from octavo_scheduler.engine.frontends.process import Frontend
from octavo_scheduler.engine.metrics import Metrics
from octavo_scheduler.engine.open_requests import OpenRequests
from octavo_scheduler.engine.stats import Stats
from octavo_scheduler.engine.tasks import spawn
from octavo_scheduler.engine.timers import Timers
from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.state.base import State
from octavo_scheduler.teams import ANYONE

_HEARTBEAT_SECONDS = 0.5
_SHUTTING_DOWN = RequestError(Reason.SHUTTING_DOWN, "the server is shutting down")
_NO_WORKERS = RequestError(Reason.NO_WORKERS, "no worker is ready")
_FRONTEND_BEHIND = RequestError(
    Reason.SLOW_READER, "the server's front end fell too far behind (--max-unread-output)"
)


class Engine:
    """The scheduler's event loop. It sees only token ids, and never waits for anyone.

    Messages from front ends and workers update the core as they arrive. Once none is
    waiting, one tick plans and sends the next steps, and sends each front end its outputs.
    """

    def __init__(
        self, config: SchedulerConfig, model: messages.ModelLoaded, router: Router, state: State
    ) -> None:
        self._config = config
        self._loop = asyncio.get_running_loop()
        self._core = Scheduler(config.max_queue, config.priority_aging)
        self._context_length = ContextLength(model.spec.max_len)
        self._adapters = Adapters(config.max_lora_memory)
        self._keys = Keys()
        self._metrics = Metrics(config, self._core)
        no_worker_timers = Timers(config.worker_wait, self._give_up_waiting)
        self._requests = OpenRequests(
            config,
            self._core,
            self._context_length,
            self._adapters,
            self._metrics,
            no_worker_timers,
            model.tokenizer,
            self._tick_soon,
        )
        self._drain_timers = Timers(config.shutdown_timeout, self._retire)
        self._frontends: list[Frontend] = []
        self._assignment = handshake.assignment(config, model.spec, model.draft_spec)
        weights = ExpectedWeights(model.weights)
        self.fleet = Fleet(router, self._assignment, weights, state.drained_workers, self)
        self.admin = Admin(state, self._adapters, self.fleet)
        self.admin.load_at_start(model.adapters)
        self._stats = Stats(config, model.quantization, state.path, self._core, self._metrics)
        self.watchers: list[Callable[[], None]] = []  # called when the fleet changes
        self._next_tick: asyncio.Handle | None = None
        self._is_stopping = False
        self._refuses_requests = False  # set --shutdown-delay after `_is_stopping`
        self._nothing_to_finish = asyncio.Event()
        self._heartbeat()

    async def finish(self) -> None:
        """Reports not ready, then refuses new requests, and lets open ones finish."""
        self._is_stopping = True
        self._fleet_changed()
        try:
            if self._config.shutdown_delay:
                await asyncio.sleep(self._config.shutdown_delay)
            self._refuses_requests = True
            self._tick_soon()
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    self._nothing_to_finish.wait(), self._config.shutdown_timeout
                )
        finally:
            self._refuses_requests = True
            self._requests.end_all(self._requests.ids(), _SHUTTING_DOWN)
            self._tick_soon()

    def close(self) -> None:
        """Stops all further work, before the sockets are closed."""
        self.fleet.close()
        self._requests.grammars.close()
        self._next_heartbeat.cancel()
        self._tick_soon()
        assert self._next_tick
        self._next_tick.cancel()  # the handle stays set, so no other tick is scheduled

    def set_keys(self, keys: Keys) -> None:
        """Open requests go on, even if their key is gone."""
        self._keys = keys
        self._metrics.keys_file_refused.set(bool(keys.file_error))
        for team in {ANYONE} if keys.teams is None else set(keys.teams.values()):
            self._core.queue.follow(team)
            self._requests.allowance(team.name).follow(team)
            self._metrics.teams.add(team.name)
        for frontend in self._frontends:
            frontend.channel.send(keys)

    # From front ends.

    def frontend_joined(self, frontend: Frontend) -> None:
        frontend.receive = partial(self._receive, frontend)
        self._frontends.append(frontend)
        self._requests.streams.set_frontends(self._frontends)
        frontend.channel.send(self._keys)
        frontend.channel.send(self._status())

    def frontend_left(self, frontend: Frontend) -> int:
        """Returns how many requests were lost with the front end."""
        self._frontends.remove(frontend)
        num_requests = self._requests.abandon(frontend)
        self._requests.streams.set_frontends(self._frontends)
        self._metrics.count_frontend_exit()
        self._tick_soon()
        return num_requests

    def _receive(self, frontend: Frontend, message: messages.ToEngine) -> None:
        match message:
            case messages.Submit(requests):
                self._requests.submit(frontend, requests, self._refusal())
            case messages.StopChoice(request_id, choice):
                self._requests.stop_choice(request_id, choice)
            case messages.Cancel(request_id):
                self._requests.end(request_id)
            case messages.Closed():
                self._requests.close(message)
            case messages.ErrorSent(reason):
                self._metrics.count_error_reply(reason)
            case messages.LogLinesDropped(count):
                self._metrics.count_dropped_log_lines(count)
            case messages.Alive():
                return
            case messages.Ask(number, query):
                spawn(self._answer(frontend, number, query))
            case _:
                assert_never(message)
        self._tick_soon()

    async def _answer(self, frontend: Frontend, number: int, query: messages.Query) -> None:
        value: object = None
        self._requests.streams.count()
        match query:
            case messages.GetStats():
                value = stats = self._stats.report(
                    self.fleet.workers.values(), self._adapters.infos
                )
                stats.keys_file_error = self._keys.file_error
            case messages.GetMetrics():
                value = self._metrics.render()
            case messages.StagePiece(index, data):
                frontend.staged_pieces[index:] = [data]
            case _:
                if isinstance(query, messages.LoadAdapter):
                    query.adapter = replace(query.adapter, pieces=tuple(frontend.staged_pieces))
                    frontend.staged_pieces.clear()
                value = await self.admin.carry_out(query)
                self._send_status()  # first, so that the caller's next request sees the change
        frontend.channel.send(messages.Reply(number, value))

    def _refusal(self) -> RequestError | None:
        """The error for a new request, if new requests are being refused."""
        if self._refuses_requests:
            return _SHUTTING_DOWN
        if self._config.refuse_without_workers and not self._context_length.has_workers:
            return _NO_WORKERS
        return None

    # From workers.

    def worker_joined(self, worker: Worker) -> None:
        limits = handshake.limits(self._config, self._assignment, worker.ready)
        self._core.add_worker(worker.id, limits, worker.hello.process_id)
        self._fleet_changed()

    def worker_left(self, worker: Worker, departure: Departure) -> None:
        self._drain_timers.discard(worker.id)
        self._core.remove_worker(
            worker.id,
            crashed=departure is not Departure.RETIRED,
            process_id=worker.hello.process_id if departure is Departure.DISCONNECTED else "",
        )
        self._fleet_changed()

    def worker_stalled(self, worker: Worker) -> None:
        self._core.note_stall(worker.id)
        self._tick_soon()

    def worker_draining(self, worker: Worker) -> None:
        """Lets the worker run its requests until other workers can take them."""
        self._core.drain_worker(worker.id)
        self._drain_timers.add(worker.id)
        self._fleet_changed()

    def step_finished(self, worker: Worker, result: StepResult) -> None:
        self._core.apply(worker.id, result)
        self._tick_soon()

    # The tick.

    def _tick_soon(self) -> None:
        """Schedules a tick, for when the messages that are waiting now have all been handled."""
        if not self._next_tick:
            self._next_tick = self._loop.call_soon(self._tick)

    def _tick(self) -> None:
        self._next_tick = None
        for worker_id in self._core.drained():
            self._retire(worker_id)
        self._send_late_masks()
        for worker_id, step in self._core.plan():
            self.fleet.send_step(self.fleet.workers[worker_id], step)
        self._send_late_masks()  # planning may have preempted a sequence that has a late sample
        self._requests.deliver()
        self._requests.grammars.flush()
        for frontend in self._frontends:
            is_behind = frontend.channel.num_unsent_bytes > self._config.max_unread_in_frontend
            if is_behind and frontend.outbox:
                self._requests.end_all(self._requests.ids(frontend), _FRONTEND_BEHIND)
                self._tick_soon()  # their blocks may let others start
            frontend.flush()
        if self._refuses_requests and not (self._requests and self._core.workers):
            self._nothing_to_finish.set()

    def _send_late_masks(self) -> None:
        for worker_id, masks in self._core.late_masks():
            self.fleet.send_masks(self.fleet.workers[worker_id], masks)

    def _heartbeat(self) -> None:
        self._requests.streams.count()
        self._stats.sample()
        for frontend in self._frontends:
            if not frontend.channel.num_unsent_bytes:
                frontend.channel.send(self._status())
        self._next_heartbeat = self._loop.call_later(_HEARTBEAT_SECONDS, self._heartbeat)

    def _status(self) -> messages.EngineStatus:
        is_ready = self._context_length.has_workers and not self._is_stopping
        max_model_len = self._context_length.max_model_len
        return messages.EngineStatus(
            is_ready, max_model_len, self._adapters.infos, self._requests.weights_id
        )

    def _send_status(self) -> None:
        for frontend in self._frontends:
            frontend.channel.send(self._status())

    def _fleet_changed(self) -> None:
        workers = self._core.workers.values()
        self._context_length.update(each.limits for each in workers if not each.is_draining)
        self._requests.fleet_changed(self.fleet.weights_id)
        self._send_status()
        for watcher in self.watchers:
            watcher()
        self._tick_soon()

    def _give_up_waiting(self, request_id: str) -> None:
        message = f"no worker came for the request in {self._config.worker_wait:g} s"
        self._requests.end(request_id, RequestError(Reason.NO_WORKERS, message))
        self._tick_soon()

    def _retire(self, worker_id: str) -> None:
        self.fleet.retire(self.fleet.workers[worker_id])
