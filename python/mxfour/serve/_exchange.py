"""One request's life over HTTP, from its body to its last token or its client's hanging up."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from mxfour.serve._call import Call, Event
from mxfour.serve._choices import Delta, Reader
from mxfour.serve._errors import Refusal
from mxfour.serve._metrics import Metrics
from mxfour.serve._options import MAX_BODY_BYTES
from mxfour.serve._worker import Job, Worker

PATIENCE = 60  # seconds, for a client to send its body or to take what is sent
HUNG_UP = 499  # as nginx counts it

_AT_ONCE = 3  # requests being prepared, so that the threads need not wait for the loop
_TURN = 0.02  # seconds, after which a request that is slow to prepare lets the next one begin
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass
class Service:
    worker: Worker
    metrics: Metrics
    places: int  # that are free. A request takes one for each of its choices
    turn: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_AT_ONCE))


async def read_body(request: Request) -> bytes:
    """A web page cannot send this type to another origin unasked."""
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        raise Refusal("the Content-Type must be application/json", status=415)
    too_large = Refusal(f"the body goes past the limit of {MAX_BODY_BYTES:,} bytes", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(PATIENCE):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(f"the body took more than {PATIENCE} seconds", status=408) from None
    return bytes(body)


def as_json(content: Any, status: int = 200) -> Response:
    headers = {"retry-after": "1"} if status == 429 else None
    return Response(_encode(content), status, headers, "application/json")


class Exchange(Response):
    """`prepare` makes a call of the body, on another thread."""

    def __init__(self, service: Service, prepare: Callable[[bytes], Call]) -> None:
        super().__init__()
        self._service, self._prepare, self._job = service, prepare, Job()
        self._start, self._places = time.perf_counter(), 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_soon(message: Any) -> None:
            try:
                async with asyncio.timeout(PATIENCE):
                    await send(message)
            except TimeoutError:
                raise ClientDisconnect from None

        status = HUNG_UP
        try:
            with suppress(ClientDisconnect):
                try:
                    status = await self._answer(Request(scope, receive), send_soon)
                except ClientDisconnect:
                    raise
                except Exception as error:
                    refusal = Refusal.of(error)
                    status = refusal.status
                    await as_json({"error": refusal.body}, status)(scope, receive, send_soon)
        finally:
            self._service.worker.cancel(self._job.handles)
            self._service.places += self._places
            self._service.metrics.requests.labels(status).inc()

    def _take_places(self, count: int) -> None:
        if count > self._service.places:
            raise Refusal("the queue is full; try again", status=429, code="rate_limit_exceeded")
        self._service.places -= count
        self._places += count

    @asynccontextmanager
    async def _in_turn(self) -> AsyncIterator[None]:
        """Threads share the interpreter, so a crowd prepared all at once would all start late."""
        turn, is_held = self._service.turn, True

        def pass_on() -> None:
            nonlocal is_held
            if is_held:
                is_held = False
                turn.release()

        self._service.worker.arriving += 1
        try:
            await turn.acquire()
        finally:
            self._service.worker.arriving -= 1
        asyncio.get_running_loop().call_later(_TURN, pass_on)
        try:
            yield
        finally:
            pass_on()

    async def _answer(self, request: Request, send: Send) -> int:
        def prepare(body: bytes) -> tuple[Call, list[Reader]]:
            return (call := self._prepare(body)), [*map(call.reader, call.requests)]

        self._take_places(1)
        body = await read_body(request)
        async with self._in_turn():
            call, readers = await run_in_threadpool(prepare, body)
        self._take_places(len(call.requests) - 1)
        await self._service.worker.submit(self._job, call.requests)
        call.begin(self._job.handles, readers)
        hanging_up = asyncio.ensure_future(request.receive())  # which is all that can still come
        hanging_up.add_done_callback(lambda _: self._job.has_news.set())
        try:
            if call.options.stream:
                return await self._stream(call, self._deltas(call, hanging_up), send)
            async for _ in self._deltas(call, hanging_up):
                pass
            whole = await run_in_threadpool(lambda: as_json(call.whole()))
            await whole(request.scope, request.receive, send)
            return 200
        finally:
            hanging_up.cancel()
            self._service.metrics.count(call.choices, call.n)

    async def _deltas(
        self, call: Call, hanging_up: asyncio.Future[Any]
    ) -> AsyncIterator[list[Delta]]:
        """A loop that falls behind the engine gets several tokens at once."""
        metrics, is_first = self._service.metrics, True
        while not all(choice.finish for choice in call.choices):
            await self._job.has_news.wait()
            self._job.has_news.clear()
            if hanging_up.done():
                raise ClientDisconnect
            deltas = [delta for choice in call.choices if (delta := choice.advance())]
            if cut := [d.choice.handle for d in deltas if d.finish and not d.choice.handle.done]:
                self._service.worker.cancel(cut)
            if deltas and is_first:
                metrics.first_token.observe(time.perf_counter() - self._start)
                is_first = False
            yield deltas
        metrics.reply.observe(time.perf_counter() - self._start)

    async def _stream(self, call: Call, deltas: AsyncIterator[list[Delta]], send: Send) -> int:
        async def write(events: Iterable[Event], goes_on: bool = True) -> None:
            if (body := "".join(map(_line, events)).encode()) or not goes_on:
                await send({"type": "http.response.body", "body": body, "more_body": goes_on})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await write(call.opening())
            async for news in deltas:
                await write(event for delta in news for event in call.events(delta))
            await write(call.closing(), goes_on=False)
        except ClientDisconnect:
            raise
        except Exception as error:
            await write(call.failure(refusal := Refusal.of(error)), goes_on=False)
            return refusal.status
        return 200


def _line(event: Event) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {_encode(event)}\n\n"
