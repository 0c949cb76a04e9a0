"""Serve a model over HTTP, with OpenAI's and Anthropic's APIs and a chat page."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from engine.server.flags import DEFAULT_HOST, DEFAULT_PORT, SERVER_FLAGS
from engine.server.limits import DEFAULT_MAX_QUEUE
from engine.settings import (
    DEFAULT_MODEL,
    GENERATION_FLAGS,
    MACHINE_FLAGS,
    MODEL_HELP,
    Settings,
    add_flags,
    add_loading_flags,
    read_loading_flags,
)
from engine.terminal.entry import Parser, run
from engine.terminal.following import follow_unless_leading
from engine.terminal.status import Status

if TYPE_CHECKING:
    from engine.api.engine import Engine
    from engine.server.catalog import Entry


def make_parser() -> Parser:
    parser = Parser("engine.serve", __doc__)
    add_flags(parser, "server", SERVER_FLAGS)
    add_loading_flags(parser, f"{MODEL_HELP} (default: {DEFAULT_MODEL})")
    add_flags(parser, "several machines (on a trusted network)", MACHINE_FLAGS)
    add_flags(parser, "defaults for what a request leaves out", GENERATION_FLAGS)
    parser.set_defaults(host=DEFAULT_HOST, port=DEFAULT_PORT, max_queue=DEFAULT_MAX_QUEUE)
    return parser


def for_another_model(settings: Settings) -> Settings:
    """Without the files that belong to the first model, and with a context that any can take."""
    return replace(
        settings,
        context=None,
        preferred_context=settings.context,
        chat_template=None,
        config_path=None,
        tokenizer=None,
        expert_path=None,
        mmproj=None,
        vision=False if settings.vision is False else None,
        draft_model=None,
        draft_head=False if settings.draft_head is False else None,
    )


def open_engine(
    first: "Entry | None",
    settings: Settings,
    note: Callable[[str], None],
    progress: Callable[[str, float | None], None],
    entry: "Entry",
) -> "Engine":
    from engine.api.engine import Engine

    def on_progress(task: str, fraction: float | None) -> None:
        if fraction is None or task == "Loading":  # not each request's prompt
            progress(task, fraction)

    note(f"Model: {entry.name}")
    return Engine(
        entry.source,
        settings if entry == first else for_another_model(settings),
        preload=False,
        restart_at_once=True,
        on_status=note,
        on_progress=on_progress,
    )


def main() -> None:
    flags = make_parser().parse_args()
    model, settings = read_loading_flags(flags, Status().note)
    follow_unless_leading(model, settings)

    from engine.api.options import options_from_flags
    from engine.server.address import is_loopback, listen, url_of
    from engine.server.catalog import Catalog
    from engine.server.keys import choose_key
    from engine.server.library import Library

    defaults = {
        name: value for name, value in options_from_flags(flags).items() if value is not None
    }
    switches = bool(flags.inline_model_loading)
    catalog = Catalog.from_flags(
        model, flags.served_model_name, flags.model_dir, flags.model_name, switches
    )
    # A Windows console blocks writers while text is selected, so only this thread writes.
    with Status() as status, ThreadPoolExecutor(1) as log, listen(flags.host, flags.port) as socket:

        def note(text: str) -> None:
            log.submit(status.note, text)

        def progress(task: str, fraction: float | None) -> None:
            log.submit(status.progress, task, fraction)

        key = choose_key(flags.api_key, is_loopback(socket), note)
        opener = partial(open_engine, catalog.first, settings, note, progress)
        with closing(Library(catalog, opener)) as library:
            # Only now, so that the worker starts while these imports take time.
            from engine.server.access import Access
            from engine.server.image_links import ImageFetcher
            from engine.server.service import Service
            from engine.server.web_server import WebServer
            from engine.terminal.reply import describe_usage

            images = ImageFetcher(flags.allow_image_host or ())
            service = Service(
                library, note, describe_usage, defaults, flags.max_queue, images=images
            )
            server = WebServer(service, Access(key, tuple(flags.allow_origin or ()), flags.host))
            note(f"Listening on {url_of(socket)}")
            server.run([socket])


if __name__ == "__main__":
    run(main)
