"""`framework-infer run`"""

import sys
from typing import Annotated

import typer

import framework
from framework.apps.cli.answer import show_choices, stream_answer
from framework.apps.cli.flags import ImageFlag, with_shared_flags
from framework.apps.cli.setup import Setup
from framework.apps.jobs.text import read_text
from framework.contract.errors import InvalidRequestError, escape_controls


@with_shared_flags
def run(
    setup: Setup,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="Read from stdin if absent or -.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    image: ImageFlag = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole response.")] = False,
) -> None:
    """Answer one prompt, streaming to stdout."""
    config = setup.config
    if (config.logprobs or config.top_logprobs or config.prompt_logprobs is not None) and not as_json:
        raise InvalidRequestError("logprobs are printed only with --json")
    if config.return_hidden_states and not as_json:
        raise InvalidRequestError("hidden states are printed only with --json")
    if (config.return_sampling_mask or config.return_routed_experts) and not as_json:
        raise InvalidRequestError("sampling masks and routed experts are printed only with --json")
    if raw and system is not None:
        raise InvalidRequestError("--system needs the chat template, which --raw turns off")
    text = _read_stdin() if prompt is None or prompt == "-" else prompt
    if not text:
        raise InvalidRequestError("the prompt is empty")
    request: str | framework.InferRequest = text
    if raw:
        request = framework.InferRequest(prompt=text, images=image)
    elif system is not None or image:
        opening = [] if system is None else [{"role": "system", "content": system}]
        request = framework.InferRequest([*opening, {"role": "user", "content": text}], images=image)

    with setup.load() as engine:
        if as_json:
            _print_json(engine.infer([request], config)[0])
        elif config.n == 1:
            stream_answer(engine, request, config)
        else:
            show_choices(engine.infer([request], config)[0], config)


def _print_json(response: "framework.ChatCompletionResponse") -> None:
    from framework.apps.reporting.records import ascii_json

    is_utf8 = (sys.stdout.encoding or "").lower().replace("-", "") == "utf8"  # else stdout would add its own escapes
    text = response.model_dump_json(indent=2)
    print(text if is_utf8 and escape_controls(text) == text else ascii_json(response))


def _read_stdin() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        raise InvalidRequestError("give a prompt as the argument, or pipe one in")
    return read_text(sys.stdin.buffer, "stdin")
