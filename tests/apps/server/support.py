"""Starts a server in this process. Only files that have found the `serve` extra may import this one."""

import threading
import time
from contextlib import contextmanager

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from lockstep import Engine, SamplingParams
from lockstep.apps.server import Settings, bind, create_server, url_of
from tests.apps.commands import QUICK


class Served:
    """A real server on loopback, with clients for it."""

    def __init__(self, engine, server, listener, api_key):
        self.engine, self.server, self.address = engine, server, listener.getsockname()
        self.url = f"{url_of(listener)}/v1"
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        plain = {"trust_env": False, "verify": False, "timeout": 60}
        self.http = httpx.Client(base_url=url_of(listener), headers=headers, **plain)
        self.client = openai.OpenAI(
            base_url=self.url,
            api_key=api_key or "none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(**plain),
        )

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(sample.value for sample in samples if (sample.name, sample.labels) == (f"lockstep_{name}", labels))

    def wait_for(self, name, value, **labels):
        deadline = time.monotonic() + 30
        while (seen := self.metric(name, **labels)) != value:
            assert time.monotonic() < deadline, f"{name} stays at {seen}"
            time.sleep(0.01)

    @contextmanager
    def paused(self):
        """Holds the engine's thread inside a callback, so that whatever is asked meanwhile has to wait."""
        reached, resume = threading.Event(), threading.Event()

        def hold(input_ids, scores):
            reached.set()
            resume.wait(60)
            return scores

        with self.engine.stream([1], SamplingParams(max_tokens=1, logits_processors=[hold])):
            assert reached.wait(60)
            try:
                yield
            finally:
                resume.set()


@contextmanager
def serve(folder, max_batch=4, load=QUICK, **settings):
    with Engine.load(folder, max_batch=max_batch, **load) as engine, bind(port=0) as listener:
        server = create_server(engine, Settings(served_model_name="org/tiny", **settings))
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],))
        served = Served(engine, server, listener, settings.get("api_key"))
        thread.start()
        try:
            with served.http, served.client:
                yield served
        finally:
            server.should_exit = True
            thread.join()
