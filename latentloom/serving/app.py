"""The routes. uvicorn and Ray Serve run this same app."""

import asyncio
import base64
import dataclasses
import io
import logging
import secrets
import time
from collections.abc import Awaitable
from pathlib import Path
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from starlette.exceptions import HTTPException

from latentloom.inference.painter import ChangingPainter, Sampling, Subject
from latentloom.serving import messages
from latentloom.serving.batcher import Batcher, Drawn
from latentloom.serving.gate import Gate
from latentloom.serving.offer import Offer
from latentloom.serving.refusals import Error, Refusal
from latentloom.system.errors import UserError, is_out_of_memory
from latentloom.system.version import __version__

T = TypeVar("T")
_PAGE = {"/": "index.html", "/page.js": "page.js", "/page.css": "page.css"}
_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"

log = logging.getLogger(__name__)


def create_app(offer: Offer) -> FastAPI:
    """Loads the model."""
    painter = ChangingPainter(offer.base, offer.overlays(), offer.precision, offer.device)
    batcher, started = Batcher(painter, offer.limits), int(time.time())
    app = FastAPI(
        title="latentloom",
        version=__version__,
        docs_url=None,  # Both of FastAPI's own pages load their scripts from another site.
        redoc_url=None,
        responses={status: {"model": Error} for status in ("4XX", "5XX")},
        exception_handlers=dict.fromkeys((Refusal, RequestValidationError, HTTPException), _answer),
    )
    app.add_middleware(Gate, offer, frozenset([*_PAGE, "/health", "/openapi.json"]))
    app.state.batcher = batcher
    limited: Any = messages.generation_for(offer)

    @app.post("/v1/images/generations")
    async def generate(body: limited, request: Request) -> messages.Pictures:
        how = _checked(body, offer)
        first = secrets.randbelow(2**32) if body.seed is None else body.seed
        subjects = [Subject(body.prompt, body.negative_prompt, first + n) for n in range(body.n)]
        drawing = asyncio.wrap_future(batcher.submit(body.model, how, subjects))
        drawn = await _while_connected(drawing, request)
        data = await asyncio.to_thread(_encoded, drawn, first, body.output_format)
        return messages.Pictures(
            created=int(time.time()), data=data, output_format=body.output_format
        )

    @app.get("/v1/models")
    async def models() -> messages.Models:
        return messages.Models(data=[messages.Model(id=x, created=started) for x in offer.models])

    @app.get("/health")
    async def health() -> messages.Health:
        counts = {name: getattr(batcher, name) for name in ("waiting", "batches", "pictures")}
        return messages.Health(**counts)

    async def page(request: Request) -> FileResponse:
        file = Path(__file__).with_name("page") / _PAGE[request.scope["path"]]
        return FileResponse(file, headers={"Content-Security-Policy": _POLICY})

    for path in _PAGE:
        app.add_route(path, page, include_in_schema=False)
    return app


def _checked(body: messages.Generation, offer: Offer) -> Sampling:
    if body.model not in offer.models:
        message = f"There is no such model. This server has {', '.join(offer.models)}."
        raise Refusal(404, "model_not_found", message, "model")
    try:
        how = body.sampling()
        width, height = how.sides(offer.base)
        if max(width, height) > offer.limits.size:
            raise UserError(f"A side can have {offer.limits.size} pixels at most.")
        how.check(offer.base)
    except UserError as error:
        raise Refusal(400, "invalid_value", str(error).replace("--size ", ""), "size") from None
    return dataclasses.replace(how, size=width, height=height)  # one spelling, to batch by


async def _while_connected(work: Awaitable[T], request: Request) -> T:
    """A client that has left gives up its place in the queue."""
    drawing, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([drawing, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not drawing.done():
            raise Refusal(499, "client_left", "The client has closed the connection.")
        if error := drawing.exception():
            log.error("Drawing failed.", exc_info=error)
            if is_out_of_memory(repr(error)):
                raise Refusal(503, "out_of_memory", "Memory ran out. Try a smaller size.")
            raise Refusal(500, "drawing_failed", "Drawing failed. The server's log says why.")
        return drawing.result()
    finally:
        drawing.cancel()
        leaving.cancel()


def _encoded(drawn: list[Drawn], first_seed: int, kind: str) -> list[messages.Picture]:
    pictures = []
    for seed, (picture, blanked) in enumerate(drawn, start=first_seed):
        picture.save(file := io.BytesIO(), kind, quality=95)
        text = base64.b64encode(file.getvalue()).decode()
        pictures.append(messages.Picture(b64_json=text, seed=seed, blanked=blanked))
    return pictures


async def _answer(_: Request, error: Any) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        param = next((step for step in fault["loc"][1:] if isinstance(step, str)), None)
        is_unknown = fault["type"] == "extra_forbidden"
        reason = "This server has no such parameter" if is_unknown else fault["msg"]
        error = Refusal(400, "invalid_value", f"{param or 'The body'}: {reason}.", param)
    elif isinstance(error, HTTPException):
        error = Refusal(error.status_code, "invalid_request", f"{error.detail}.")
    response: JSONResponse = error.response()
    return response
