"""The routes."""

import asyncio
import time
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from importlib.resources import files

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, Response
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException

from engine.server.access import Access, Guard
from engine.server.body import Json
from engine.server.dialects import tokens
from engine.server.dialects.chat_completions import ChatReply
from engine.server.dialects.completions import CompletionReply
from engine.server.dialects.messages import MessageReply
from engine.server.dialects.response_store import ResponseStore
from engine.server.dialects.responses import ResponseReply
from engine.server.errors import HttpError, error_response
from engine.server.event_stream import encode_json
from engine.server.exchange import Dialect, Exchange
from engine.server.library import Library
from engine.server.service import Service

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(service: Service, access: Access) -> FastAPI:
    # FastAPI's own pages load scripts from the network.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, access=access, public={*_PAGE, "/health"})
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
        )
    for kind in (HttpError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    store = ResponseStore()
    _add_dialects(app, service, store)
    _add_stored_responses(app, store)
    _add_models(app, service.library)
    _add_reports(app, service)
    for path, (name, media_type) in _PAGE.items():
        _add_file(app, path, files(__package__).joinpath("page", name).read_bytes(), media_type)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        route = f"{request.method} {request.scope['path'][:200]}"
        hint = "OpenAI clients take a base URL that ends in /v1, and Anthropic clients one without."
        error = HttpError(error.status_code, f"There is no route {route}. {hint}")
    assert isinstance(error, HttpError)
    return error_response(request, error)


def _add_dialects(app: FastAPI, service: Service, store: ResponseStore) -> None:
    def add(path: str, dialect: Dialect) -> None:
        @app.post(path)
        async def answer() -> Response:
            return Exchange(service, dialect)

    add("/v1/chat/completions", ChatReply)
    add("/v1/completions", CompletionReply)
    add("/v1/responses", partial(ResponseReply, store=store))
    add("/v1/responses/input_tokens", partial(tokens.count_response_tokens, store=store))
    add("/v1/messages", MessageReply)
    add("/v1/messages/count_tokens", tokens.count_message_tokens)
    add("/tokenize", tokens.tokenize)
    add("/detokenize", tokens.detokenize)


def _add_stored_responses(app: FastAPI, store: ResponseStore) -> None:
    missing = partial(HttpError, 404, "This server holds no response with that id.", "response_id")

    @app.get("/v1/responses/{id}")
    async def retrieve(id: str) -> Response:
        if (response := store.response(id)) is None:
            raise missing()
        return JSONResponse(response)

    @app.delete("/v1/responses/{id}")
    async def delete(id: str) -> Response:
        if not store.forget(id):
            raise missing()
        return JSONResponse({"id": id, "object": "response", "deleted": True})


def _add_models(app: FastAPI, library: Library) -> None:
    started = int(time.time())

    async def described() -> list[Json]:
        """With the keys of both APIs. The loaded one comes first, since clients take the first."""
        entries, resident = await asyncio.to_thread(library.catalog.entries), library.resident
        contexts = {resident.entry.name: resident.engine.context} if resident else {}
        return [
            {
                "id": name,
                "object": "model",
                "created": started,
                "owned_by": "windlass",
                "type": "model",
                "display_name": name,
                "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
                "lifecycle": "active",
                "loaded": name in contexts,
                **dict.fromkeys(("max_model_len", "max_input_tokens"), contexts.get(name)),
            }
            for name in contexts | {entry.name: None for entry in entries.values()}
        ]

    @app.get("/v1/models")
    async def list_models() -> Response:
        models = await described()
        ids = [model["id"] for model in models] or [None]
        paging = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
        return JSONResponse({"object": "list", "data": models, **paging})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        for model in await described():
            if model["id"] == name:
                return JSONResponse(model)
        raise HttpError(404, "There is no such model. See /v1/models.", "model", "model_not_found")


def _add_reports(app: FastAPI, service: Service) -> None:
    library = service.library

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        state = library.state
        usable = state in ("ready", "empty")
        return JSONResponse({"status": "ok" if usable else state}, 200 if usable else 503)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), media_type=media_type)

    @app.get("/status")
    async def status() -> Response:
        report: Json = {"state": library.state, "switches": library.catalog.switches}
        if resident := library.resident:
            engine, last = resident.engine, service.last_usage
            statistics = engine.statistics()
            report |= {
                "model": resident.entry.name,
                "context": engine.context,
                "reads_images": engine.reads_images,
                "failure": engine.failure,
                "pids": engine.pids,
                "placement": engine.placement.table(),
                "statistics": asdict(statistics)
                | {
                    "prefix_hit_rate": statistics.prefix_hit_rate,
                    "draft_acceptance": statistics.draft_acceptance,
                },
                "last": last and {"prompt_rate": last.prompt_rate, "reply_rate": last.reply_rate},
            }
        return Response(encode_json(report), media_type="application/json")


def _add_file(app: FastAPI, path: str, content: bytes, media_type: str) -> None:
    @app.api_route(path, methods=["GET", "HEAD"])
    async def page() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)
