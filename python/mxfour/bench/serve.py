"""The server beside its own engine, and vLLM with and without the plug-in."""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from threading import Thread
from typing import Any

import torch
from transformers import AutoTokenizer, GptOssConfig

import mxfour
from mxfour.bench.engine import Cases, Figures, Row
from mxfour.bench.setup import set_up
from mxfour.bench.shapes import MODELS, SERVE_CASES
from mxfour.models._gpt_oss import QUANTIZATION_CONFIG
from mxfour.models.generated import write_gpt_oss_weights

PROMPT, REPLY = 512, 256
CACHE_TOKENS = 2**18

_NEEDS = {"http": "llama_benchy", "vllm": "vllm"}
_NAME, _RUNS = "generated", 3


def bench(arguments: Namespace) -> None:
    cases, batches = arguments.cases or SERVE_CASES, arguments.batches or [1, 256]
    for case in cases:
        if not find_spec(_NEEDS[case]):
            raise ValueError(f"the case {case} needs the package {_NEEDS[case]}")
    with set_up(arguments) as (device, _, results):
        for name in arguments.shapes or ["gpt-oss-20b"]:
            with tempfile.TemporaryDirectory(prefix="mxfour-") as scratch:
                folder = Path(scratch)
                write_model(folder, MODELS[name], arguments.tokenizer or f"openai/{name}", device)
                for case in cases:
                    for figure in (over_http if case == "http" else in_vllm)(folder, batches):
                        results.add(row := Row(name, *figure))
                        print(f"{name}, {row.case}: {row.value:,.2f} {row.unit}", flush=True)


def write_model(folder: Path, sizes: dict[str, Any], tokenizer: str, device: torch.device) -> None:
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    GptOssConfig(
        **sizes, architectures=["GptOssForCausalLM"], quantization_config=QUANTIZATION_CONFIG
    ).save_pretrained(folder)
    write_gpt_oss_weights(folder, torch.Generator(device).manual_seed(0))


def over_http(folder: Path, batches: list[int]) -> Figures:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    start = time.perf_counter()
    with _server(folder) as address:
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        headers = {"Content-Type": "application/json"}
        first = urllib.request.Request(
            f"{address}/chat/completions", json.dumps(body).encode(), headers
        )
        urllib.request.urlopen(first).close()
        yield "from the command to the first reply", time.perf_counter() - start, "s"
        served = _load(address, folder, tokenizer, batches)

    model = mxfour.load(folder)
    opening = tokenizer.apply_chat_template(body["messages"])["input_ids"]
    alone = Cases(model, engine=mxfour.Engine(model, CACHE_TOKENS), opening=opening)
    for count in batches:
        rate = alone.rate([(PROMPT, REPLY)] * count)
        yield f"{count} x ({PROMPT} + {REPLY}), the engine alone", rate, "tokens/s"
        yield f"{count} x ({PROMPT} + {REPLY}) over HTTP", served[count], "tokens/s"


@contextmanager
def _server(folder: Path) -> Iterator[str]:
    words = [sys.executable, "-m", "mxfour", "serve", str(folder), "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            for line in server.stderr:
                if line.startswith("Serving "):
                    break
                print(line, end="", file=sys.stderr)
            else:
                raise RuntimeError("the server did not start")
            Thread(target=shutil.copyfileobj, args=(server.stderr, sys.stderr)).start()
            yield line.split()[-1]
        finally:
            server.terminate()
            server.wait()


def _load(address: str, folder: Path, tokenizer: Any, batches: list[int]) -> dict[int, float]:
    """New tokens a second, from a run's first request to the end of its last reply.

    llama-benchy downloads the text of its prompts, so that is served on loopback.
    """
    words = [word[1:] for word in tokenizer.get_vocab() if word[0] == "Ġ" and word[1:].isascii()]
    (folder / "text").write_text(" ".join(random.choices(words, k=200_000)))
    events = folder / "events.jsonl"
    handler = partial(SimpleHTTPRequestHandler, directory=str(folder))
    with HTTPServer(("127.0.0.1", 0), handler) as texts:
        Thread(target=texts.serve_forever, daemon=True).start()
        settings: dict[str, list[Any]] = {
            "base-url": [address],
            "book-url": [f"http://127.0.0.1:{texts.server_port}/text"],
            "model": [f"mxfour/{_NAME}"],
            "served-model-name": [folder],
            "tokenizer": [folder],
            "pp": [PROMPT],
            "tg": [REPLY],
            "concurrency": batches,
            "runs": [_RUNS],
            "latency-mode": ["none"],
            "emit-progress": [events],
            "exact-tg": [],
            "skip-coherence": [],
            "exit-on-first-fail": [],
        }
        flags = [str(word) for name, own in settings.items() for word in (f"--{name}", *own)]
        subprocess.run(
            [sys.executable, "-m", "llama_benchy", *flags], check=True, stdout=sys.stderr
        )
        texts.shutdown()

    runs: dict[tuple[int, int], list[dict[str, Any]]] = {}
    for event in map(json.loads, events.read_text().splitlines()):
        if event["type"] == "request_start":
            run = runs.setdefault((event["concurrency"], event["run_index"]), [])
        if event["type"] in ("request_start", "request_end"):
            run.append(event)
    rates: dict[int, list[float]] = {count: [] for count in batches}
    for (count, _), run in runs.items():
        # The tool does not count the few tokens that have no text.
        if sum(event.get("total_tokens", 0) for event in run) < 0.95 * count * REPLY:
            raise RuntimeError("the load tool did not get its tokens")
        rates[count].append(count * REPLY / (run[-1]["ts"] - run[0]["ts"]))
    return {count: median(own) for count, own in rates.items()}


def in_vllm(folder: Path, batches: list[int]) -> Figures:
    from mxfour.bench.peers.vllm import Process

    with ExitStack() as stack:
        # Both start at once, which takes minutes, and are then timed in turn.
        own, ours = (stack.enter_context(Process(folder, name)) for name in (None, "mxfour"))
        text = random.Random(0).choices(range(100_000), k=PROMPT)
        gaps = (torch.tensor(own.log_probs(text)) - torch.tensor(ours.log_probs(text))).abs()
        yield "log-probabilities with and without, mean gap", gaps.mean().item(), "nats"
        yield "log-probabilities with and without, largest gap", gaps.max().item(), "nats"
        for count in batches:
            for name, each in (("without", own), ("with", ours)):
                rate = each.rate(count, PROMPT, REPLY)
                yield f"{count} x ({PROMPT} + {REPLY}) in vLLM {name} the plug-in", rate, "tokens/s"
