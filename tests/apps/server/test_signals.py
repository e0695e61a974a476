"""The real command ends cleanly on a signal, whatever its clients are doing."""

import json
import re
import signal
import socket
import subprocess

from tests.apps.commands import on, spawn
from tests.extras import needs


def post(port, body, length):
    client = socket.create_connection(("127.0.0.1", port), timeout=60)
    client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n%s" % (length, body))
    with client:
        return client.makefile("rb")


@needs("serve")
def test_sigterm_with_a_half_sent_body_and_an_open_stream(tiny):
    _, folder, *flags = on(tiny().folder)
    # The samples run one after another, so they last far longer than the test.
    flags += "--port", 0, "--drain-seconds", 0, "--served-model-name", "tiny", "--max-batch", 1
    request = {"model": "tiny", "prompt": [1], "max_tokens": 60, "ignore_eos": True, "n": 128, "stream": True}
    with spawn("serve", folder, *flags, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(next(filter(None, (re.search(r":(\d+)/v1", line) for line in server.stderr)))[1])
            body = json.dumps(request).encode()
            with post(port, body[:9], len(body)) as half, post(port, body, len(body)) as stream:
                assert b"200" in stream.readline()
                server.send_signal(signal.SIGTERM)
                assert b"shutting down" in stream.read()
                assert half.read().startswith(b"HTTP/1.1 503")
            assert "Traceback" not in server.stderr.read() and server.wait() == 0
        finally:
            server.kill()
