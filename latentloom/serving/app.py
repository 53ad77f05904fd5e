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

from latentloom.inference.generator import GenerationRequest, MultiAdapterGenerator, Sampling
from latentloom.serving import messages
from latentloom.serving.auth import AuthMiddleware
from latentloom.serving.batcher import Batcher, Generated
from latentloom.serving.errors import APIError, Error
from latentloom.serving.server_config import ServerConfig
from latentloom.system.errors import UserError, is_out_of_memory
from latentloom.system.version import __version__

T = TypeVar("T")
# The types are given because Windows' registry often calls a script plain text.
_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"

log = logging.getLogger(__name__)


def create_app(server_config: ServerConfig) -> FastAPI:
    """Load the model and build the app."""
    generator = MultiAdapterGenerator(
        server_config.base, server_config.patches(), server_config.precision, server_config.device
    )
    batcher, started = Batcher(generator, server_config.limits), int(time.time())
    app = FastAPI(
        title="latentloom",
        version=__version__,
        # Both of FastAPI's documentation pages load their scripts from another site.
        docs_url=None,
        redoc_url=None,
        responses={status: {"model": Error} for status in ("4XX", "5XX")},
        exception_handlers=dict.fromkeys(
            (APIError, RequestValidationError, HTTPException), _answer
        ),
    )
    app.add_middleware(
        AuthMiddleware, server_config, frozenset([*_PAGE, "/health", "/openapi.json"])
    )
    app.state.batcher = batcher
    limited: Any = messages.generation_for(server_config)

    @app.post("/v1/images/generations")
    async def generate(body: limited, request: Request) -> messages.Pictures:
        how = _checked(body, server_config)
        first = secrets.randbelow(2**32) if body.seed is None else body.seed
        wanted = [
            GenerationRequest(body.prompt, body.negative_prompt, first + n) for n in range(body.n)
        ]
        generating = asyncio.wrap_future(batcher.submit(body.model, how, wanted))
        generated = await _while_connected(generating, request)
        data = await asyncio.to_thread(_encoded, generated, first, body.output_format)
        return messages.Pictures(
            created=int(time.time()), data=data, output_format=body.output_format
        )

    @app.get("/v1/models")
    async def models() -> messages.Models:
        return messages.Models(
            data=[messages.Model(id=x, created=started) for x in server_config.models]
        )

    @app.get("/health")
    async def health() -> messages.Health:
        return messages.Health(
            waiting=batcher.waiting, batches=batcher.batches, pictures=batcher.images
        )

    async def page(request: Request) -> FileResponse:
        name, media_type = _PAGE[request.scope["path"]]
        file = Path(__file__).with_name("page") / name
        headers = {"Content-Security-Policy": _POLICY}
        return FileResponse(file, headers=headers, media_type=media_type)

    for path in _PAGE:
        app.add_route(path, page, include_in_schema=False)
    return app


def _checked(body: messages.Generation, server_config: ServerConfig) -> Sampling:
    if body.model not in server_config.models:
        message = f"There is no such model. This server has {', '.join(server_config.models)}."
        raise APIError(404, "model_not_found", message, "model")
    try:
        how = body.sampling()
        width, height = how.sides(server_config.base)
        if max(width, height) > server_config.limits.size:
            raise UserError(f"A side can have {server_config.limits.size} pixels at most.")
        how.check(server_config.base)
    except UserError as error:
        raise APIError(400, "invalid_value", str(error).replace("--size ", ""), "size") from None
    # Make the size explicit, so that requests for the same size can be batched together.
    return dataclasses.replace(how, size=width, height=height)


async def _while_connected(work: Awaitable[T], request: Request) -> T:
    """Wait for `work`. If the client disconnects, cancel it to free its place in the queue."""
    generating, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([generating, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not generating.done():
            raise APIError(499, "client_left", "The client has closed the connection.")
        if error := generating.exception():
            log.error("Generation failed.", exc_info=error)
            if is_out_of_memory(repr(error)):
                raise APIError(503, "out_of_memory", "Memory ran out. Try a smaller size.")
            raise APIError(500, "drawing_failed", "Generation failed. The server's log says why.")
        return generating.result()
    finally:
        generating.cancel()
        leaving.cancel()


def _encoded(generated: list[Generated], first_seed: int, kind: str) -> list[messages.Picture]:
    images = []
    for seed, (image, blanked) in enumerate(generated, start=first_seed):
        image.save(file := io.BytesIO(), kind, quality=95)
        text = base64.b64encode(file.getvalue()).decode()
        images.append(messages.Picture(b64_json=text, seed=seed, blanked=blanked))
    return images


async def _answer(_: Request, error: Any) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        param = next((step for step in fault["loc"][1:] if isinstance(step, str)), None)
        is_unknown = fault["type"] == "extra_forbidden"
        reason = "This server has no such parameter" if is_unknown else fault["msg"]
        error = APIError(400, "invalid_value", f"{param or 'The body'}: {reason}.", param)
    elif isinstance(error, HTTPException):
        error = APIError(error.status_code, "invalid_request", f"{error.detail}.")
    response: JSONResponse = error.response()
    return response
