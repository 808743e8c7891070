"""`framework-infer run`"""

import codecs
import sys
from typing import Annotated

import typer

import framework
from framework.cli.answer import show, stream_answer
from framework.cli.flags import Setup, with_shared_flags
from framework.errors import InvalidRequestError

_MAX_STDIN_BYTES = 64 << 20


@with_shared_flags
def run(
    setup: Setup,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="Read from stdin if absent or -.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole response.")] = False,
) -> None:
    """Answer one prompt, streaming to stdout."""
    config = setup.config
    if (config.logprobs or config.top_logprobs or config.prompt_logprobs is not None) and not as_json:
        raise InvalidRequestError("logprobs are printed only with --json")
    if raw and system is not None:
        raise InvalidRequestError("--system needs the chat template, which --raw turns off")
    text = _read_stdin() if prompt is None or prompt == "-" else prompt
    if not text:
        raise InvalidRequestError("the prompt is empty")
    request: str | framework.InferRequest = framework.InferRequest(prompt=text) if raw else text
    if system is not None:
        request = framework.InferRequest([{"role": "system", "content": system}, {"role": "user", "content": text}])

    with setup.load() as engine:
        if as_json:
            print(engine.infer([request], config)[0].model_dump_json(indent=2))
        elif config.n == 1:
            stream_answer(engine, request, config)
        else:
            for choice in engine.infer([request], config)[0].choices:
                show(f"[{choice.index}] {choice.message.content}\n")


def _read_stdin() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        raise InvalidRequestError("give a prompt as the argument, or pipe one in")
    data = sys.stdin.buffer.read(_MAX_STDIN_BYTES + 1)
    if len(data) > _MAX_STDIN_BYTES:
        raise InvalidRequestError(f"stdin holds more than {_MAX_STDIN_BYTES >> 20} MiB")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"stdin is not UTF-8 text (see byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise InvalidRequestError("stdin holds NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    # Which system saved a file, and whether it ends in a newline, must not change the answer.
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")
