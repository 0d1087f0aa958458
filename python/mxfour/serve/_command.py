"""`mxfour serve`"""

import gc
import os
import signal
import socket
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import uvicorn

from mxfour._hub import locate
from mxfour._loading import from_source
from mxfour.generation._engine import FixedEngine
from mxfour.generation._request import Request
from mxfour.kernels import choose_device
from mxfour.models._settings import beyond_the_sampler
from mxfour.models._source import open_source
from mxfour.serve._app import is_loopback, make_app
from mxfour.serve._models import Models
from mxfour.serve._worker import Worker

# Python's 5 ms would leave the device idle whenever the engine's thread waits for the interpreter.
_SWITCH_SECONDS = 2e-4
# Longer than clients keep an idle connection, or one would reuse it just as it is closed.
_IDLE_SECONDS = 75


def run(arguments: Namespace) -> None:
    adapters = _adapters(arguments)
    folder = arguments.adapter_folder and arguments.adapter_folder.expanduser().resolve()
    if folder and not folder.is_dir():
        raise NotADirectoryError(f"--adapter-folder {folder} is not a folder")
    api_key = os.environ.get("MXFOUR_API_KEY") if arguments.api_key is None else arguments.api_key
    if api_key == "":
        raise ValueError("the API key is empty")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # uvicorn passes it on when it is done

    with (
        _listen(arguments.host, arguments.port) as listener,
        open_source(arguments.model, arguments.revision) as source,
    ):
        model = from_source(
            replace(source, adapter=source.adapter or next(iter(adapters.values()), None)),
            choose_device(arguments.device),
            quantize=arguments.quantize,
            experts_device=arguments.experts_device,
        )
        for name in beyond_the_sampler(model.generation_config):
            raise ValueError(f"the engine lacks {name}; take it out of generation_config.json")
        engine = FixedEngine(model, arguments.cache_tokens, drafter=arguments.drafter)
        models = Models(
            arguments.model, model, engine, source, arguments.ignore_fields, arguments.any_base
        )
        for name, adapter in adapters.items():
            models.add(models.prepare(name, adapter), adapter)
        engine.generate([Request([0], 2, seed=0)])  # so that no client waits for the first step

        host, port = listener.getsockname()[:2]
        places, is_local = arguments.max_requests, is_loopback(host)
        app = make_app(Worker(engine), models, places, api_key, folder, is_local)
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        print(f"Serving {', '.join(models.by_name)} at {address}", file=sys.stderr, flush=True)
        gc.freeze()  # or a full collection would stop every stream for half a second
        sys.setswitchinterval(_SWITCH_SECONDS)
        config = uvicorn.Config(
            app, log_level="warning", lifespan="on", timeout_keep_alive=_IDLE_SECONDS
        )
        uvicorn.Server(config).run([listener])


def _adapters(arguments: Namespace) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for word in arguments.adapter:
        name, _, folder = word.partition("=")
        if not name or not folder:
            raise ValueError(f"--adapter takes NAME=DIR, got {word}")
        if name in (arguments.model, *found):
            raise ValueError(f"two models have the name {name}")
        found[name] = locate(folder)
    return found


def _listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is known at once and early clients wait."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
