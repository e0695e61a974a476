"""Finds the pinned releases, and reaches the program only in the ways that its users do."""

import http.client
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import lockstep

FIXTURES = Path(__file__).parents[1] / "fixtures" / "released"
RELEASES = sorted(folder for folder in FIXTURES.iterdir() if folder.is_dir())

QUICK = {"device": "cpu", "compile": "eager", "threads": 1}
API_KEY = "released"


def label(path):
    """Return a fixture's name in a test id, such as `0.1.0/models/llama-int8`."""
    return path.relative_to(FIXTURES).as_posix()


def any_model(release):
    """Return a folder of this release for the tests that need a model but do not mind which."""
    return release / "models" / "llama-int8"


def load_flags(model):
    return ["--model", str(model), *(f"--{name}={value}" for name, value in QUICK.items())]


def read_lines(path):
    return path.read_text(encoding="utf-8").splitlines()


def read_json(path):
    return json.loads(path.read_bytes())


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def key_paths(value, prefix=""):
    """Return the path of every key in a JSON value: `{"a": [{"b": 1}]}` gives `a` and `a.b`."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    if isinstance(value, dict):
        return {path for key, item in value.items() for path in (prefix + key, *key_paths(item, f"{prefix}{key}."))}
    return set()


def run_module():
    runpy.run_module("lockstep", run_name="__main__")


def run(*arguments, program=run_module):
    """Run `python -m lockstep` in this process, and return its exit status and all that it printed."""
    printed = StringIO()
    with patch("sys.argv", ["lockstep", *map(str, arguments)]), redirect_stdout(printed), redirect_stderr(printed):
        try:
            status = program()
        except SystemExit as ended:
            status = ended.code
    return status or 0, printed.getvalue()


def spawn(*arguments, variables, **options):
    """Start `python -m lockstep` as a child, on the copy of the package that this process has imported."""
    path = os.pathsep.join(filter(None, [str(Path(lockstep.__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-P", "-m", "lockstep", *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path} | variables, **options)


@contextmanager
def serving(model):
    """Start `lockstep serve` on loopback, with its key in `LOCKSTEP_API_KEY`, and yield its port."""
    arguments = "serve", *load_flags(model), "--port=0", "--served-model-name=org/tiny"
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        server = spawn(*arguments, variables={"LOCKSTEP_API_KEY": API_KEY}, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 600  # The first start on a machine builds the kernels.
            while not (url := re.search(rb"http://127\.0\.0\.1:(\d+)\D", printed := Path(log.name).read_bytes())):
                assert server.poll() is None and time.monotonic() < deadline, printed.decode()
                time.sleep(0.02)
            yield int(url[1])
        finally:
            server.kill()
            server.wait()


def request(port, route, body=None, key=API_KEY):
    """Send a request to a route such as `GET /health`, and return the status and the text of the reply."""
    method, path = route.split()
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, None if body is None else json.dumps(body), headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def reply_keys(text):
    """Return the key paths of a JSON reply, or those of all the events of a streamed one."""
    events = re.findall(r"^data: (\{.*)$", text, re.MULTILINE) or [text]
    paths = key_paths([json.loads(event) for event in events])
    # The keys under this one are tokens, which depend on what was sampled.
    return {path for path in paths if not path.startswith("choices.logprobs.top_logprobs.")}


def metrics(port):
    """Return a line for the type of each of Lockstep's metrics, and one for each of its labels."""
    status, text = request(port, "GET /metrics")
    assert status == 200, text
    types = re.findall(r"^# TYPE (lockstep_\w+) (\w+)$", text, re.MULTILINE)
    labelled = re.findall(r"^(lockstep_\w+)\{(.*)\}", text, re.MULTILINE)
    lines = {f"{name} is a {kind}" for name, kind in types}
    lines |= {f"{name} has the label {key}" for name, pairs in labelled for key in re.findall(r'(\w+)="', pairs)}
    return {line for line in lines if "_created " not in line}  # The client library adds these series by itself.
