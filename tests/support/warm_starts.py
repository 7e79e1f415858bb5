"""Starts Octavo's processes by forking a template process that has imported their libraries.

A cold server spends most of its start importing torch, transformers and the like. After `install`,
`Popen` forks the template for `python -m` with one of `_MODULES`. The fork is still a child of the
caller, with its own arguments, environment, files and signals. The fork imports Octavo's own
modules afresh, so no two processes share any of Octavo's state.

Such a command still starts cold if it has a `preexec_fn`, or changes a variable that the template
has already read. `COLD` is such a change, for the tests of a start itself.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib
import inspect
import io
import os
import pickle
import resource
import runpy
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

COLD = {"COLD_START": "1"}

_MODULES = ("octavo", "octavo_scheduler.frontend", "tests.support.emulation")
_READ_EARLY = ("COLD_START", "HOME", "LD_", "OMP_", "PYTHON", "XDG_CACHE_HOME")
_LIBRARIES = """
    aiohttp fastapi gguf grpc.aio grpc_health.v1.health grpc_reflection.v1alpha.reflection
    grpc_status.rpc_status huggingface_hub.hf_api jinja2 llguidance prometheus_client psutil
    referencing rich.live rich.table safetensors structlog tqdm.auto typer uvicorn yaml zmq.asyncio
    zmq.auth transformers.convert_slow_tokenizer transformers.models.auto.tokenization_auto
"""
_LIMITS = (resource.RLIMIT_AS, resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE)
_SIGNALS = range(1, 32)
_PR_SET_CHILD_SUBREAPER = 36


@dataclass
class _Start:
    """A command, and all that its process would inherit through `exec`."""

    command: list[str]
    environment: dict[str, str]
    folder: str
    descriptors: list[int]  # the numbers that the files sent with this get in the process
    limits: dict[int, tuple[int, int]]
    ignored_signals: list[int]
    new_session: bool
    process_group: int  # -1 to stay in the caller's


class _Template:
    """The caller's end of the link to a template process, which must be the caller's descendant."""

    def __init__(self, link, environment):
        self._link, self._lock = link, threading.Lock()
        self._early_variables = _early_variables(environment)

    def suits(self, environment):
        return _early_variables(environment) == self._early_variables

    def fork(self, start, files):
        """Returns the process id. The template orphans the process, and the caller adopts it."""
        with self._lock, _adopting_orphans():
            socket.send_fds(self._link, [pickle.dumps(start)], files)
            return int(self._link.recv(32))


def install():
    """Starts a template, and has this process's `Popen` use it."""
    ours, theirs = _link()
    with theirs:
        # The spaces make room for the command line of each fork.
        command = [sys.executable, "-P", __file__, str(theirs.fileno()), " " * 1024]
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()], **quiet)
    atexit.register(lambda: (process.kill(), process.wait()))
    _patch_popen(_Template(ours, os.environ))


def is_template(process):
    """Whether a psutil process is a template. Each warm launcher and scheduler has one."""
    return __file__ in process.cmdline()


def _link():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def _early_variables(environment, prefixes=_READ_EARLY):
    names = {name for name in environment if name.startswith(prefixes)} - {"PYTHONPATH"}
    return {name: environment[name] for name in names}


def _module_of(command):
    """The module, if the command is `python -m` with at most `-P` between."""
    match command:
        case [sys.executable, "-m", module, *_] | [sys.executable, "-P", "-m", module, *_]:
            return module


@contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0)


def _patch_popen(template):
    start_cold = inspect.unwrap(subprocess.Popen._execute_child)

    def execute(popen, *arguments):
        given = inspect.signature(start_cold).bind(popen, *arguments).arguments
        environment = dict(os.environ if given["env"] is None else given["env"])
        is_ours = _module_of(given["args"]) in _MODULES
        if not is_ours or given["preexec_fn"] or not template.suits(environment):
            return start_cold(popen, *arguments)
        streams = enumerate(given[name] for name in ("p2cread", "c2pwrite", "errwrite"))
        files = {number: number if file == -1 else file for number, file in streams}
        files |= {number: number for number in given["pass_fds"]}
        start = _Start(
            command=[os.fspath(word) for word in given["args"]],
            environment=environment,
            folder=os.fspath(given["cwd"] or Path.cwd()),
            descriptors=list(files),
            limits={kind: resource.getrlimit(kind) for kind in _LIMITS},
            ignored_signals=[n for n in _SIGNALS if signal.getsignal(n) == signal.SIG_IGN],
            new_session=given["start_new_session"],
            process_group=given["process_group"],
        )
        popen.pid, popen._child_created = template.fork(vars(start), list(files.values())), True
        pipes = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
        popen._close_pipe_fds(*(given[name] for name in pipes))
        return None

    execute.__wrapped__ = start_cold
    subprocess.Popen._execute_child = execute


# The rest runs in a template and its forks.


def _import_libraries():
    gc.disable()
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    sys.modules["torch"] = None  # transformers must not find torch, as in a front end
    for name in _LIBRARIES.split():
        importlib.import_module(name)
    del sys.modules["torch"]
    importlib.import_module("torch")
    gc.freeze()  # or a fork's collections would copy every page
    gc.enable()


def _fork_on_request(link):
    """Returns only in each fork, once the caller has adopted it. Exits when the caller does."""
    while True:
        message = None
        with suppress(ConnectionResetError):  # the caller ended in the middle of a start
            message, files, *_ = socket.recv_fds(link, 1 << 20, 16)
        if not message:
            os._exit(0)
        if not (go_between := os.fork()):
            go_between = os.getpid()
            if os.fork():
                os._exit(0)
            while os.getppid() == go_between:
                os.sched_yield()
            return _Start(**pickle.loads(message)), files
        os.waitpid(go_between, 0)
        for file in files:
            os.close(file)


def _become_a_command(link):
    """Returns only in each fork. A command that may start others first forks its own template."""
    while True:
        start, files = _fork_on_request(link)
        if start.new_session:
            os.setsid()
        elif start.process_group != -1:
            os.setpgid(0, start.process_group)
        if _module_of(start.command) != "octavo" or "worker" in start.command:
            break
        ours, theirs = _link()
        if os.fork():
            theirs.close()
            ours = socket.socket(fileno=_move_clear_of(start.descriptors, ours.detach()))
            _patch_popen(_Template(ours, start.environment))
            break
        for file in (*files, link.detach(), ours.detach()):
            os.close(file)
        link = theirs
    _set_command_line(start.command)
    with link, suppress(ConnectionError):
        link.send(b"%d" % os.getpid())
    _take_files(start.descriptors, files)
    _inherit(start)
    return start.command


def _move_clear_of(numbers, file):
    moved = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, max(numbers) + 1)
    os.close(file)
    return moved


def _set_command_line(command):
    """Overwrites the memory from which `ps` and psutil read it."""
    begin, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    line = b"\0".join(map(os.fsencode, command))[: end - begin - 1]
    ctypes.memmove(begin, line.ljust(end - begin, b"\0"), end - begin)


def _take_files(numbers, files):
    for number, file in zip(numbers, [_move_clear_of(numbers, f) for f in files], strict=True):
        os.dup2(file, number)
        os.close(file)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, name)  # it remembers whether the template's file was a terminal
        unbuffered = number > 0 and old.write_through
        file = io.FileIO(number, old.mode, closefd=False)
        if not unbuffered:
            file = (io.BufferedWriter if number else io.BufferedReader)(file)
        by_line = not unbuffered and (name == "stderr" or file.isatty())
        new = io.TextIOWrapper(file, old.encoding, old.errors, "\n", by_line, unbuffered)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def _inherit(start):
    if _early_variables(start.environment, "HF_") != _early_variables(os.environ, "HF_"):
        for name in list(sys.modules):  # these two read the hub's address and cache on import
            if name.partition(".")[0] in ("huggingface_hub", "transformers"):
                del sys.modules[name]
    os.environ.clear()
    os.environ.update(start.environment)
    tempfile.tempdir = None
    os.chdir(start.folder)
    for kind, limit in start.limits.items():
        resource.setrlimit(kind, limit)
    for number in set(_SIGNALS) - {signal.SIGKILL, signal.SIGSTOP}:
        default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        signal.signal(number, signal.SIG_IGN if number in start.ignored_signals else default)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _run(command):
    """Does as `python -m` does, but spares the half second of freeing the libraries at the end."""
    module, *sys.argv[1:] = command[command.index("-m") + 1 :]
    if paths := os.environ.get("PYTHONPATH"):  # as for a test's patches, in a sitecustomize.py
        sys.path[:0] = paths.split(os.pathsep)
        sys.modules.pop("sitecustomize", None)
        site.execsitecustomize()
    if "-P" not in command[:2]:
        sys.path.insert(0, str(Path.cwd()))
    status = 0
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as end:
        status = end.code or 0
    except BaseException as error:
        traceback.print_exc()
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    if not isinstance(status, int):
        print(status, file=sys.stderr)
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            status = 120
    os._exit(status)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # it shares its caller's process group
    _import_libraries()
    _run(_become_a_command(socket.socket(fileno=int(sys.argv[1]))))
