"""Runs commands in real processes, and injects faults at chosen moments.

Each is forked from this one, which has imported torch and loaded the kernels. It reads a list of
requests from each line of its input, runs them concurrently, and prints their results.

A moment is a training step, or a change to a file in the request's directory. They come in the same
order on any machine, however busy it is.
"""

import functools
import gc
import io
import json
import os
import resource
import signal
import sys
import time
from contextlib import redirect_stdout
from fnmatch import fnmatch
from pathlib import Path

from nlpexp.cli.main import main, run
from nlpexp.tasks.word_vectors import task
from nlpexp.training.metrics import MetricBuffer

TIMEOUT_SECONDS = 300
MOMENT = "moment: "
MAX_FILE_BYTES = 20  # so that a file is truncated and not just empty


def do_nothing():
    pass


def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))


def kill_in_next_write():
    signal.signal(signal.SIGXFSZ, kill)
    fill_disk()


def wait_for_other():
    os.mkfifo("waiting")  # which, unlike making a file, is no moment
    while not Path("released").exists():
        time.sleep(0.01)


def wait_until_other_waits():
    while not Path("waiting").exists():
        time.sleep(0.01)


def release_other():
    os.mkfifo("released")


def install_faults(faults):
    """`faults` names the function to call at a moment, which is a number or a pattern."""
    moments, root = [], os.getcwd() + os.sep

    def record_moment(moment):
        os.write(2, f"{MOMENT}{moment}\n".encode())
        moments.append(moment)
        for when in [w for w in faults if w == str(len(moments) - 1) or fnmatch(moment, w)]:
            globals()[faults.pop(when)]()

    def audit(event, arguments):
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            event = "write" if arguments[2] & os.O_WRONLY else "open"
        elif event not in ("os.mkdir", "os.rename", "os.chmod"):
            return
        if not isinstance(arguments[0], int):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if path.startswith(root):
                record_moment(f"{event.removeprefix('os.')} {path.removeprefix(root)}")

    add = MetricBuffer.add
    MetricBuffer.add = lambda *arguments: (record_moment("step"), add(*arguments))
    sys.addaudithook(audit)


def run_command(command, directory, faults, environment, output=None):
    signal.alarm(TIMEOUT_SECONDS)
    os.chdir(directory)
    for name, value in environment.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    globals()[faults.pop("start", "do_nothing")]()
    if output == "closed pipe":  # as after `| head -1`
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)
    elif output:
        os.dup2(os.open(output, os.O_WRONLY), 1)
    install_faults(faults)
    if output:  # through interpreter shutdown, which flushes once more
        sys.argv[1:] = command
        run()
    status = main(command)
    globals()[faults.pop("end", "do_nothing")]()
    sys.stdout.flush()
    os._exit(status)


def start_process(request):
    reader, writer = os.pipe()
    if not (process := os.fork()):
        os.dup2(writer, 1)
        os.dup2(writer, 2)
        run_command(**request)
    os.close(writer)
    return process, reader


def wait_for_result(process, reader):
    with open(reader, encoding="utf-8") as pipe:
        lines = pipe.readlines()
    return {
        "status": os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]),
        "output": "".join(line for line in lines if not line.startswith(MOMENT)),
        "moments": [line[len(MOMENT) : -1] for line in lines if line.startswith(MOMENT)],
    }


if __name__ == "__main__":
    sys.dont_write_bytecode = True  # on a full disk, Python would leave truncated .pyc files
    task.load_builtin_benchmarks = functools.cache(
        task.load_builtin_benchmarks
    )  # half the work of a tiny run
    with redirect_stdout(io.StringIO()):  # imports all that a forked command needs
        for index, settings in enumerate(json.loads(sys.argv[1])):
            assert main(["train", *settings, f"hydra.run.dir={index}"]) == 0
    gc.freeze()
    for line in sys.stdin:
        started = [start_process(request) for request in json.loads(line)]
        print(json.dumps([wait_for_result(*each) for each in started]), flush=True)
