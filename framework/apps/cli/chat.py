"""`framework-infer chat`"""

import contextlib
import sys
from typing import Annotated, Any

import typer

import framework
from framework.apps.cli.answer import stream_answer
from framework.apps.cli.flags import ImageFlag, with_shared_flags
from framework.apps.cli.setup import Setup
from framework.contract.errors import InvalidRequestError, UnsupportedError


@with_shared_flags
def chat(
    setup: Setup, system: Annotated[str | None, typer.Option(help="A system message.")] = None, image: ImageFlag = None
) -> None:
    """Hold a conversation in the terminal.

    Images go with the first message. /reset starts again, /exit or Ctrl-D leaves, and Ctrl-C drops the answer being
    written.
    """
    from framework.runtime.bare import as_engine

    config = setup.config
    if (
        config.n > 1
        or config.logprobs
        or config.top_logprobs
        or config.prompt_logprobs is not None
        or config.return_hidden_states
        or config.return_sampling_mask
        or config.return_routed_experts
    ):
        raise InvalidRequestError(
            "chat shows one answer and no logprobs or hidden states; use run for those and for --n"
        )
    interactive = sys.stdin.isatty()
    opening = [] if system is None else [{"role": "system", "content": system}]
    images = framework.InferRequest(prompt="", images=image).images  # read once, and before the model loads
    parts = [{"type": "image_url", "image_url": {"url": each}} for each in images]

    with setup.load() as engine:
        # A model with no chat template fails now, not after the first message.
        with contextlib.suppress(UnsupportedError):  # a server keeps the template
            as_engine(engine).tokenize([*opening, {"role": "user", "content": "Hello"}])
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 (gives input() editing and history)
            print("/reset starts again, /exit leaves.", file=sys.stderr)
        messages: list[dict[str, Any]] = opening
        while (line := _read_line(interactive)) not in (None, "/exit", "/quit"):
            if line == "/reset":
                messages = opening
            elif line:
                content = [*parts, {"type": "text", "text": line}] if parts and messages is opening else line
                asked = [*messages, {"role": "user", "content": content}]
                try:
                    answer = stream_answer(engine, framework.InferRequest(asked), config)
                except (KeyboardInterrupt, InvalidRequestError) as error:
                    if not interactive:
                        raise
                    print(f"[turn dropped: {str(error) or 'interrupted'}]", file=sys.stderr)
                else:
                    messages = [*asked, {"role": "assistant", "content": answer}]


def _read_line(interactive: bool) -> str | None:
    try:
        if interactive and not sys.stdout.isatty():  # input() would put its prompt among the answers
            print("> ", end="", file=sys.stderr, flush=True)
        return input("> " if interactive and sys.stdout.isatty() else "").removeprefix("\ufeff").strip()
    except EOFError:
        return None
    except UnicodeDecodeError:
        raise InvalidRequestError("stdin is not UTF-8 text") from None
