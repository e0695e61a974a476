"""`lockstep serve`."""

import gc
import ipaddress
import signal
import sys
from typing import Annotated

import typer

from lockstep.apps.cli.console import describe, note
from lockstep.apps.cli.options import LoadFlags, ModelArgument

_EXTRA = {"anyio", "fastapi", "prometheus_client", "pydantic", "pydantic_core", "starlette", "uvicorn"}


def serve(
    source: ModelArgument = None,
    *,
    load: LoadFlags,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 for all of them.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="LOCKSTEP_API_KEY", help="Require this bearer token.")] = None,
    served_model_name: Annotated[str | None, typer.Option(help="The name that clients use: --model, if unset.")] = None,
    max_body_bytes: Annotated[int, typer.Option(help="A larger request gets 413.")] = 4 << 20,
    max_queue: Annotated[int, typer.Option(help="Sequences that may wait for their turn. More get 429.")] = 256,
    drain_seconds: Annotated[int, typer.Option(help="How long requests may go on after SIGTERM.")] = 30,
    parse_replies: Annotated[
        bool, typer.Option("--parse-replies", help="Split reasoning from the content of every chat reply.")
    ] = False,
    lora_modules: Annotated[
        list[str] | None, typer.Option(metavar="NAME=SOURCE", help="Serve a LoRA adapter as a model. Can be repeated.")
    ] = None,
) -> None:
    """Serve the OpenAI protocol under /v1."""
    load = load.with_model(source)
    if load.tensor_parallel:
        raise ValueError("serve does not support --tensor-parallel: requests would reach only one of the ranks")
    try:
        from lockstep.apps import server
    except ModuleNotFoundError as error:
        if (missing := (error.name or "").partition(".")[0]) not in _EXTRA:
            raise
        raise ValueError(f"serve needs {missing}: install Lockstep's `serve` extra, pip install '.[serve]'") from None

    settings = server.Settings(
        served_model_name=served_model_name,
        api_key=api_key,
        max_body_bytes=max_body_bytes,
        max_queue=max_queue,
        drain_seconds=drain_seconds,
        parse_replies=parse_replies,
    )
    adapters = _read_adapters(lora_modules or [], served_model_name or load.model)
    with server.bind(host, port) as listener, load.engine() as engine:
        for name, source in adapters.items():
            engine.load_adapter(name, source)
        if api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            note(f"warning: anyone who can reach {host} can use this server, since it has no --api-key")
        running = server.create_server(engine, settings)
        # uvicorn drains and then passes the signal on, which would kill the process before the engine is closed.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        gc.freeze()  # A collection stops every thread, so it should not scan what PyTorch and the model have loaded.
        listener.listen()
        note(f"serving {served_model_name or load.model} ({describe(engine.stats())}) at {server.url_of(listener)}/v1")
        running.run([listener])


def _read_adapters(modules: list[str], model_name: str) -> dict[str, str]:
    """Return the source of each adapter, by its name."""
    adapters: dict[str, str] = {}
    for module in modules:
        name, _, source = module.partition("=")
        if not (name and source):
            raise ValueError(f"--lora-modules takes NAME=SOURCE, not {module!r}")
        if name == model_name or name in adapters:
            raise ValueError(f"--lora-modules gives the name {name!r} to a second model")
        adapters[name] = source
    return adapters
