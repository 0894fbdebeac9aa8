"""A fork server that has already imported torch and other slow libraries, which saves seconds for each subprocess.

The server double-forks while the client is a child subreaper, so Linux reparents the new process to the client.
`subprocess.Popen` then handles its pipes, signals and exit status as for any child. winsum is never preloaded.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import inspect
import os
import pickle
import runpy
import socket
import subprocess
import sys
import tempfile
import threading
import types
from typing import NamedTuple

# Excludes wandb: importing it creates a temporary media directory, which the first forked process deletes at exit.
_PRELOADED_MODULES = (
    "torch",
    "torch._dynamo",  # imported by the first optimizer
    "torch.distributed.run",
    "accelerate",
    "accelerate.commands.launch",
    "jinja2",
    "nltk",
    "pyarrow.csv",
    "pyarrow.parquet",
    "rouge_score.rouge_scorer",
    "sacrebleu",
    "safetensors.torch",
    "sentencepiece",
)
# Prefixes of the environment variables that the interpreter or a preloaded module reads only at start-up.
_STARTUP_VARIABLE_PREFIXES = ("HF_", "HOME", "LANG", "LC_", "LD_", "MKL_", "OMP_", "PYTHON", "TORCH_CPP", "XDG_")
_LAUNCHER_ARGUMENTS = ["-m", "accelerate.commands.launch"]
_MAX_REQUEST_BYTES = 1 << 20
_PR_SET_CHILD_SUBREAPER = 36
_EXECUTE_CHILD_SIGNATURE = inspect.signature(subprocess.Popen._execute_child)


class _Request(NamedTuple):
    """Sent as a plain tuple, with the file descriptors of stdin, stdout and stderr."""

    arguments: list[str]  # the script, `-m module` or `-c code`, then its arguments
    environment: dict[str, str]
    working_directory: str
    start_new_session: bool
    process_group: int  # as in os.setpgid


class _Client:
    """Starts the server at the first request, unless `connection` is already set."""

    def __init__(self, environment, connection=None):
        self._environment = environment
        self._connection = connection
        self._lock = threading.Lock()

    def supports_environment(self, environment):
        return _select_startup_variables(environment) == _select_startup_variables(self._environment)

    def fork_process(self, request, descriptors):
        """Returns the pid of a new child of this process."""
        with self._lock:
            if self._connection is None:
                self._start_server()
            with _become_subreaper():
                socket.send_fds(self._connection, [pickle.dumps(tuple(request))], descriptors)
                return int(self._connection.recv(32))

    def _start_server(self):
        self._connection, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with server_socket:
            server = subprocess.Popen(
                [sys.executable, "-P", __file__, str(server_socket.fileno())],
                env=self._environment | {"PYTHONPATH": ""},
                stdin=subprocess.DEVNULL,
                pass_fds=[server_socket.fileno()],
            )
        atexit.register(server.wait)
        atexit.register(self._connection.close)  # runs first; the server exits at end of file
        assert self._connection.recv(32) == b"ready", f"the fork server exited with status {server.wait()}"


_client = None


def enable_fork_server():
    """Enables preloading for commands whose start-up variables match the current environment."""
    global _client
    if sys.platform == "linux" and os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # CUDA is not fork-safe
        _client = _Client(dict(os.environ))


class PreloadedPopen(subprocess.Popen):
    """Falls back to a normal start for any command or option that the fork server cannot reproduce."""

    def _execute_child(self, *arguments):
        options = _EXECUTE_CHILD_SIGNATURE.bind(self, *arguments).arguments
        request = _build_request(options)
        if request is None:
            return super()._execute_child(*arguments)
        pipe_ends = [options[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")]
        redirections = [options[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        descriptors = [inherited if target == -1 else target for inherited, target in enumerate(redirections)]
        self.pid = _client.fork_process(request, descriptors)
        self._child_created = True
        self._close_pipe_fds(*pipe_ends)


def _build_request(options):
    """Returns None unless the server supports these parameters of `Popen._execute_child`."""
    if _client is None or any(options[name] for name in ("shell", "executable", "preexec_fn", "pass_fds")):
        return None
    if not isinstance(options["args"], list | tuple):
        return None
    executable, *arguments = map(os.fsdecode, options["args"])
    source_environment = os.environ if options["env"] is None else options["env"]
    environment = {name: os.fsdecode(value) for name, value in source_environment.items()}
    if executable != sys.executable or not arguments or not _client.supports_environment(environment):
        return None
    if arguments[0] == "-u":  # torchrun passes it to each rank
        arguments = arguments[1:]
        environment["PYTHONUNBUFFERED"] = "1"
    if arguments[0].startswith("-") and arguments[0] not in ("-c", "-m"):
        return None
    process_group = os.getpgrp() if options["process_group"] == -1 else options["process_group"]
    working_directory = os.path.abspath(options["cwd"] or os.getcwd())
    return _Request(arguments, environment, working_directory, options["start_new_session"], process_group)


def _select_startup_variables(environment):
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(_STARTUP_VARIABLE_PREFIXES) and name not in ("PYTHONPATH", "PYTHONUNBUFFERED")
    }


@contextlib.contextmanager
def _become_subreaper():
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_CHILD_SUBREAPER) failed")
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _serve_requests(connection):
    """Returns a request in each forked process. The server itself exits when the client disconnects."""
    while True:
        try:
            message, descriptors, _, _ = socket.recv_fds(connection, _MAX_REQUEST_BYTES, 3)
        except KeyboardInterrupt:  # SIGINT for the client's process group
            continue
        if not message:
            os._exit(0)
        request = _Request(*pickle.loads(message))
        pid_reader, pid_writer = os.pipe()
        if (intermediate_pid := os.fork()) == 0:
            if os.fork():
                os._exit(0)
            connection.close()
            os.close(pid_reader)
            if request.start_new_session:
                os.setsid()
            else:
                os.setpgid(0, request.process_group)
            for target, descriptor in enumerate(descriptors):
                os.dup2(descriptor, target)
                os.close(descriptor)
            os.write(pid_writer, str(os.getpid()).encode())
            os.close(pid_writer)
            return request
        for descriptor in (pid_writer, *descriptors):
            os.close(descriptor)
        os.waitpid(intermediate_pid, 0)  # reparenting is complete once the intermediate process has exited
        connection.send(os.read(pid_reader, 32))
        os.close(pid_reader)


def _preload_ranks(request):
    """Forks a nested server for the ranks of `accelerate launch`, because a subreaper adopts only its descendants.

    Returns `request` in the launcher, and a rank's request in each rank.
    """
    global _client
    from torch.distributed.elastic.multiprocessing.subprocess_handler import subprocess_handler

    client_socket, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork() == 0:
        client_socket.close()
        return _serve_requests(server_socket)
    server_socket.close()
    _client = _Client(request.environment, client_socket)
    subprocess.Popen = subprocess_handler.Popen = PreloadedPopen
    return request


def _reset_interpreter_state(request):
    """Applies what a new interpreter would derive from its environment and standard streams."""
    os.chdir(request.working_directory)
    os.environ.clear()
    os.environ.update(request.environment)
    tempfile.tempdir = None
    python_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = dict.fromkeys([*map(os.path.abspath, python_path), *sys.path])
    importlib.invalidate_caches()
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    is_unbuffered = bool(os.environ.get("PYTHONUNBUFFERED"))
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        inherited = getattr(sys, f"__{name}__")
        stream = open(  # noqa: SIM115
            descriptor,
            "r" if name == "stdin" else "w",
            buffering=1 if name == "stderr" else -1,
            encoding=inherited.encoding,
            errors=inherited.errors,
            newline="\n",
            closefd=False,
        )
        if is_unbuffered and name == "stdout":
            stream.reconfigure(line_buffering=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _run_program(arguments):
    """Runs `python *arguments` in this interpreter, which then exits normally."""
    sys.orig_argv = [sys.executable, *arguments]
    main_module = sys.modules["__main__"] = types.ModuleType("__main__")
    match arguments:
        case ["-c", source, *program_arguments]:
            sys.argv = ["-c", *program_arguments]
            sys.path.insert(0, "")
            exec(compile(source, "<string>", "exec"), vars(main_module))
        case ["-m", module_name, *program_arguments]:
            sys.argv = ["-m", *program_arguments]
            sys.path.insert(0, os.getcwd())
            sys.modules.pop(module_name, None)  # runpy warns about a module that is already imported
            runpy._run_module_as_main(module_name)
        case [script, *_]:
            sys.argv = list(arguments)
            sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
            main_module.__file__ = os.path.abspath(script)
            with open(script, "rb") as file:
                program = compile(file.read(), main_module.__file__, "exec")
            exec(program, vars(main_module))


def main():
    connection = socket.socket(fileno=int(sys.argv[1]))
    for module_name in _PRELOADED_MODULES:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(module_name)
    gc.freeze()  # otherwise each forked process copies the preloaded heap during garbage collection
    atexit.register(gc.unfreeze)  # nanobind reports uncollected objects on stderr at exit
    connection.send(b"ready")
    request = _serve_requests(connection)
    if request.arguments[:2] == _LAUNCHER_ARGUMENTS:
        request = _preload_ranks(request)
    _reset_interpreter_state(request)
    _run_program(request.arguments)


if __name__ == "__main__":
    main()
