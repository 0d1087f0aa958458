"""`mxfour serve` as a process of its own, on a port of loopback that the system picks."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families


class Server:
    def __init__(self, model, *flags, key=None):
        self.model, self.key = str(model), key
        self._words = [sys.executable, "-m", "mxfour", "serve", self.model, "--port", "0"]
        self._words += ["--cache-tokens", "4096", *map(str, flags)]

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("w") as log:
            keys = {"MXFOUR_API_KEY": self.key} if self.key else {}
            self.process = subprocess.Popen(self._words, stderr=log, env=os.environ | keys)
        try:
            wait_until(lambda: "Serving" in self.log or self.process.poll() is not None, 300)
            found = re.search(r"at (http://127\.0\.0\.1:(\d+))/v1\n", self.log)
            assert found, self.log
        except BaseException:
            self.process.kill()
            raise
        self.url, self.port = found[1], int(found[2])
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0, timeout=300
        )
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.terminate()
        try:
            status = self.process.wait(60)
        finally:
            self.process.kill()
        log = self.log
        self._folder.cleanup()
        assert status == 0, log
        assert "Traceback" not in log

    @property
    def log(self):
        return self._log.read_text()

    def send(self, path, body=None, headers=()):
        """Returns the connection, on which the response has yet to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        own = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, own | dict(headers))
        return connection

    def ask(self, path, body=None, headers=()):
        connection = self.send(path, body, headers)
        try:
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        is_json = response.getheader("content-type") == "application/json"
        return response.status, json.loads(text) if is_json else text

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return {" ".join([each.name, *each.labels.values()]): each.value for each in samples}

    def is_idle(self):
        found = self.metrics()
        return not any(found[f"mxfour_{name}"] for name in ("running", "waiting", "held_pages"))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
