"""The fork server: loads the tokenizer once, and forks a process for each socket that it is sent.

A short grammar can take llguidance minutes or gigabytes, and a thread cannot be stopped. So each
grammar has a process of its own, which the system kills when it passes a limit.
"""

import gc
import os
import resource
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from llguidance import LLMatcher

from octavo_common import children
from octavo_common.pipes import Pipe
from octavo_common.processes import follow_parent
from octavo_scheduler.grammar import messages
from octavo_scheduler.grammar.choices import Choices
from octavo_scheduler.grammar.masks import MaskMaker

_PROMPT_SECONDS = 0.1  # of compiling, after which a compile runs only on an idle core
_TOKENS_FOR_LIMIT = 4096  # a run needs no masks, so it gets one mask's time for this many tokens
_STACK_BYTES = 96 << 20  # llguidance compiles a chain of rules by recursion


def main() -> None:
    follow_parent()
    pipe, (tokenizer,) = children.connect()
    requests = pipe.socket
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no zombies are left
    maker: MaskMaker | str
    try:
        maker = MaskMaker(tokenizer)
    except ValueError as error:
        maker = f"llguidance cannot use this model's tokenizer: {error}"
    del tokenizer
    gc.freeze()  # or a child's first collection would copy every page
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as end, suppress(OSError):
            if not (pid := os.fork()):
                requests.close()
                _run_child(Pipe(end), maker)
            end.sendall(messages.PID.pack(pid))


def _run_child(pipe: Pipe, maker: MaskMaker | str) -> NoReturn:
    """Serves one grammar, until the scheduler closes the pipe."""
    try:
        _enlarge_stacks()
        _limit_memory()
        text = pipe.receive()
        if isinstance(maker, str):
            pipe.send(maker)
        else:
            _serve(pipe, maker, text)
    finally:
        os._exit(0)


def _serve(pipe: Pipe, maker: MaskMaker, text: str) -> None:
    def compile_again() -> LLMatcher:
        _limit_time(
            2 * messages.MAX_COMPILE_SECONDS
        )  # the first compile met the limit, so allow for noise
        matcher = maker.compile(text)
        assert isinstance(matcher, LLMatcher)
        maker.continuation(matcher)
        _limit_time(messages.MAX_MASK_SECONDS)
        return matcher

    _limit_time(messages.MAX_COMPILE_SECONDS)
    if isinstance(start := _compile(maker, text), str):
        pipe.send(start)
        return
    pipe.send(maker.continuation(start))
    choices = Choices(maker, start, compile_again)
    del start  # so that a lexer that has failed is freed
    while True:
        advance: messages.Advance = pipe.receive()
        began = time.process_time()
        results = {}
        for key, runs in advance.tokens.items():
            for run in runs:
                _limit_time(messages.MAX_MASK_SECONDS * (1 + len(run) // _TOKENS_FOR_LIMIT))
                results[key] = choices.advance(key, list(run))
        pipe.send(messages.Advanced(results, time.process_time() - began))
        for key in advance.released:
            choices.release(key)


def _compile(maker: MaskMaker, text: str) -> LLMatcher | str:
    """Compiles in its own thread, because a thread cannot undo lowering its priority."""
    with ThreadPoolExecutor(1) as pool:
        thread_id = pool.submit(threading.get_native_id).result()
        compiling = pool.submit(maker.compile, text)
        while wait([compiling], _PROMPT_SECONDS / 4).not_done:
            if time.process_time() > _PROMPT_SECONDS:
                with suppress(OSError):
                    os.sched_setscheduler(thread_id, os.SCHED_IDLE, os.sched_param(0))
                break
        return compiling.result()


def _limit_time(seconds: float) -> None:
    """The default action of the timer's signal ends the process."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _enlarge_stacks() -> None:
    threading.stack_size(_STACK_BYTES)
    with suppress(ValueError):  # the hard limit is lower
        hard = resource.getrlimit(resource.RLIMIT_STACK)[1]
        resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, hard))


def _limit_memory() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = pages * resource.getpagesize() + messages.MAX_MEMORY_BYTES
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    with suppress(OSError):  # a host that runs out of memory should kill this process first
        Path("/proc/self/oom_score_adj").write_text("1000")


main()
