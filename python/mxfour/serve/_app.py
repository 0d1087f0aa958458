"""The routes."""

import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import StringConstraints
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from mxfour.serve import _chat, _completions, _responses
from mxfour.serve._call import Call, Json
from mxfour.serve._errors import Refusal
from mxfour.serve._exchange import Exchange, Service, as_json, read_body
from mxfour.serve._metrics import Metrics
from mxfour.serve._models import Models, Served
from mxfour.serve._options import Options, Strict
from mxfour.serve._worker import Worker

_APIS: dict[str, tuple[type[Options], Callable[[Any, Served], Call]]] = {
    "/chat/completions": (_chat.Body, _chat.Chat),
    "/completions": (_completions.Body, _completions.Completions),
    "/responses": (_responses.Body, _responses.Responses),
}


def make_app(
    worker: Worker,
    models: Models,
    places: int,
    api_key: str | None,
    adapters: Path | None,
    is_local: bool,
) -> FastAPI:
    """Adapters may be loaded from within the folder `adapters`. `is_local` is on loopback."""
    service, started = Service(worker, Metrics(worker), places), int(time.time())

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with worker:
            yield

    async def check_key(request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if api_key and not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise Refusal("the API key is wrong or missing", status=401, code="invalid_api_key")
        # A web page could reach loopback under a name of its own.
        if not api_key and is_local and not is_loopback(request.url.hostname or ""):
            raise Refusal("without an --api-key, the Host must be localhost", status=403)

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    api = APIRouter(prefix="/v1", dependencies=[Depends(check_key)])
    for kind in (Refusal, HTTPException, ValueError):
        app.add_exception_handler(kind, _refuse)

    def add_api(path: str, body: type[Options], call: Callable[[Any, Served], Call]) -> None:
        def prepare(text: bytes) -> Call:
            return call(options := body.read(text), models.find(options.model))

        @api.post(path)
        async def answer() -> Response:
            return Exchange(service, prepare)

    for path, parts in _APIS.items():
        add_api(path, *parts)

    def describe(served: Served) -> Json:
        own = {"id": served.name, "object": "model", "created": started, "owned_by": "mxfour"}
        return own | {"max_model_len": served.vocabulary.longest}

    @api.get("/models")
    async def list_models() -> Response:
        return as_json({"object": "list", "data": [*map(describe, models.by_name.values())]})

    @api.get("/models/{name:path}")
    async def one_model(name: str) -> Response:
        return as_json(describe(models.find(name)))

    @api.post("/load_lora_adapter")
    async def load_adapter(request: Request) -> Response:
        root = _allowed(adapters)
        body = _Loading.read(await read_body(request))
        name, folder = _own_name(body, models), (root / body.lora_path).resolve()
        try:
            if not folder.is_relative_to(root) or not folder.is_dir():
                raise Refusal("lora_path must name a folder within --adapter-folder", "lora_path")
            served = await run_in_threadpool(models.prepare, name, folder)
            await worker.call(lambda: models.add(served, folder))
        except (OSError, RuntimeError) as error:
            raise Refusal(str(error), "lora_path") from None
        return as_json(describe(served))

    @api.post("/unload_lora_adapter")
    async def unload_adapter(request: Request) -> Response:
        _allowed(adapters)
        name = _own_name(_Unloading.read(await read_body(request)), models)
        await worker.call(lambda: models.remove(name))
        return as_json({"id": name, "object": "model", "deleted": True})

    @app.get("/health")
    async def health() -> Response:
        if not worker.is_well:
            raise Refusal("the engine's latest step has failed", status=503)
        return as_json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(api)
    return app


class _Unloading(Strict):
    lora_name: Annotated[str, StringConstraints(min_length=1, max_length=256)]


class _Loading(_Unloading):
    lora_path: Annotated[str, StringConstraints(max_length=4096)]


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def _allowed(adapters: Path | None) -> Path:
    if adapters is None:
        raise Refusal("adapters can change only if the server has an --adapter-folder", status=403)
    return adapters


def _own_name(body: _Unloading, models: Models) -> str:
    if body.lora_name == models.name:
        raise Refusal(f"{models.name} is the model's own name", "lora_name")
    return body.lora_name


async def _refuse(_: Request, error: Exception) -> Response:
    refusal = Refusal.of(error)
    return as_json({"error": refusal.body}, refusal.status)
