"""`framework-infer serve`"""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from framework import InvalidRequestError
from framework.commands import Setup, parse_adapters, with_controller_flags
from framework_server import defaults
from framework_server.extra import require_extra

KEY_VARIABLE = "FRAMEWORK_INFER_API_KEY"


def _repeatable(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{text} Repeatable.")


@with_controller_flags
def serve(
    setup: Setup,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, typer.Option(help=f"Guards every route but /health. Or set {KEY_VARIABLE}.")] = None,
    no_api_key: Annotated[bool, typer.Option("--no-api-key", help="Let other machines call with no key.")] = False,
    served_model_name: Annotated[str | None, typer.Option(help="The model's name in the API.")] = None,
    adapter: Annotated[list[str] | None, _repeatable("NAME=PATH", "An adapter that requests may name.")] = None,
    image_dir: Annotated[list[Path] | None, _repeatable("FOLDER", "Requests may name image files in it.")] = None,
    image_host: Annotated[list[str] | None, _repeatable("HOST[:PORT]", "Requests may name image URLs on it.")] = None,
    allowed_host: Annotated[list[str] | None, _repeatable("NAME", "A name that a proxy gives this server.")] = None,
    allowed_origin: Annotated[list[str] | None, _repeatable("URL", "A site whose pages may call it.")] = None,
    logprobs_mode: Annotated[str, typer.Option(help="The default: raw, tempered or processed.")] = "raw",
    enable_training_routes: Annotated[
        bool, typer.Option("--enable-training-routes", help="Let the key's holder pause, sleep and change weights.")
    ] = False,
    weights_dir: Annotated[list[Path] | None, _repeatable("FOLDER", "Those routes may name weights in it.")] = None,
    max_body_bytes: Annotated[int, typer.Option(help="The largest request.")] = defaults.MAX_BODY_BYTES,
    max_reply_bytes: Annotated[int, typer.Option(help="The largest reply.")] = defaults.MAX_REPLY_BYTES,
    max_store_bytes: Annotated[int, typer.Option(help="Memory for stored responses.")] = defaults.MAX_STORE_BYTES,
    max_n: Annotated[int, typer.Option(help="Most choices for one prompt.")] = defaults.MAX_N,
    max_images: Annotated[int, typer.Option(help="Most images in one request.")] = defaults.MAX_IMAGES,
    max_queue: Annotated[int, typer.Option(help="Most choices running or waiting.")] = defaults.MAX_QUEUE,
    request_timeout: Annotated[float, typer.Option(help="Seconds for a request.")] = defaults.REQUEST_TIMEOUT,
    stall_timeout: Annotated[
        float, typer.Option(help="Seconds with no progress before /health fails.")
    ] = defaults.STALL_TIMEOUT,
    drain_timeout: Annotated[
        float, typer.Option(help="Seconds for requests to finish after SIGTERM.")
    ] = defaults.DRAIN_TIMEOUT,
) -> None:
    """Serve OpenAI's, Anthropic's, SGLang's and TGI's HTTP APIs."""
    require_extra()
    from framework_server.app import build_app
    from framework_server.listening import bind, run
    from framework_server.options import ServerOptions

    if not 0 <= drain_timeout <= 1e9:
        raise InvalidRequestError(f"--drain-timeout is a number of seconds from 0 up, not {drain_timeout}")
    adapters = parse_adapters(adapter)
    options = ServerOptions.of(
        {
            # An empty key is refused rather than taken for none: it is what an unset shell variable leaves.
            "api_key": os.environ.get(KEY_VARIABLE) if api_key is None else api_key,
            "no_api_key": no_api_key,
            "served_model_name": setup.model if served_model_name is None else served_model_name,
            "adapters": tuple(adapters),
            "image_dirs": image_dir or (),
            "image_hosts": image_host or (),
            "allowed_hosts": allowed_host or (),
            "allowed_origins": allowed_origin or (),
            "logprobs_mode": logprobs_mode,
            "enable_training_routes": enable_training_routes,
            "weights_dirs": weights_dir or (),
            "max_body_bytes": max_body_bytes,
            "max_reply_bytes": max_reply_bytes,
            "max_store_bytes": max_store_bytes,
            "max_n": max_n,
            "max_images": max_images,
            "max_queue": max_queue,
            "request_timeout": request_timeout,
            "stall_timeout": stall_timeout,
        }
    )
    # The address comes first, so that a port in use is found before the model loads.
    with bind(host, port, only_loopback=not options.serves_other_machines) as listener, setup.load(adapters) as engine:
        run(build_app(engine, options), listener, drain_timeout)
