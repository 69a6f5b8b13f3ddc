"""A real server on a free port of this machine, in a thread or a process."""

import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from lit_dlm.serving.app import create_app
from tests.tiny import ROOT

QUESTION = [{"role": "user", "content": "Ann has 3 pens"}]


class Server:
    def __init__(self, model, engine, port, api_key):
        self.model, self.engine, self.port, self.url = model, engine, port, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key or "-", max_retries=0, timeout=120)
        self.http = openai.DefaultHttpxClient(base_url=self.url)

    def chat(self, messages=QUESTION, **settings):
        return self.client.chat.completions.create(model="m", messages=messages, **{"max_tokens": 8, **settings})

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {" ".join([one.name.removeprefix("lit_dlm_"), *one.labels.values()]): one.value for one in samples}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(model, batch_size=16, cache_tokens=None, **options):
    engine = model.engine(batch_size=batch_size, cache_tokens=cache_tokens)
    server = uvicorn.Server(uvicorn.Config(create_app(model, engine, "m", **options), log_config=None, ws="none"))
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        try:
            yield Server(model, engine, listener.getsockname()[1], options.get("api_key"))
        finally:
            server.should_exit = True
            thread.join(60)


@contextmanager
def serve_command(*arguments, env=None):
    """`python main.py serve`: its address, once it listens, and its process."""
    command = [sys.executable, ROOT / "main.py", "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as job:
        try:
            url = next(found[0] for line in job.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+/v1", line)))
            yield url, job
        finally:
            job.kill()
