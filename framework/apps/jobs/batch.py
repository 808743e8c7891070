"""A file of requests, answered by any engine."""

import asyncio
import hashlib
import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from framework.apps.jobs.engine_facts import EngineFacts
from framework.apps.jobs.identity import digest
from framework.apps.jobs.job import Job, JobOptions, JobSummary
from framework.apps.jobs.openai_rows import body_of
from framework.apps.jobs.reading import read_rows
from framework.apps.jobs.row import Row, listed, usual_name
from framework.apps.jobs.row_requests import CONFIG_FIELDS, REQUEST_FIELDS, RowRequests
from framework.contract.base import BaseInferEngine
from framework.contract.capabilities import NEUTRAL_VALUES
from framework.contract.errors import InvalidRequestError
from framework.contract.requests import CONSTRAINTS, ConfigLike, RequestConfig
from framework.contract.responses import ChatCompletionResponse
from framework.contract.seeds import fresh_seed

logger = logging.getLogger(__name__)

_CONSTRAINTS = {*CONSTRAINTS, "structured_outputs_regex"}
# Other tools' names for options. As columns they are only data, which their writer may not expect.
_LOOKALIKES = {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "response_format": "json_schema",
    "do_sample": "temperature",
}


def run_batch(
    engine: BaseInferEngine,
    input_path: str | os.PathLike[str],
    output_path: str | os.PathLike[str],
    request_config: ConfigLike = None,
    *,
    field: str | None = None,
    template: str | None = None,
    system: str | None = None,
    raw: bool = False,
    keep: Collection[str] = (),
    limit: int | None = None,
    output_prefix: str = "",
    retry_failed: bool = False,
    overwrite: bool = False,
    max_in_flight: int | None = None,
    use_tqdm: bool = True,
) -> JobSummary:
    """Answers each row of a file, as `framework-infer batch` does. Called again, it resumes."""
    if not isinstance(engine, BaseInferEngine):
        raise InvalidRequestError(f"expected an engine from load_engine, not {type(engine).__name__}")
    source, output = Path(input_path).expanduser(), Path(output_path).expanduser()
    task = BatchTask(source, request_config, field=field, template=template, system=system, raw=raw, keep=keep)
    options = JobOptions(
        limit=limit,
        output_prefix=output_prefix,
        retry_failed=retry_failed,
        overwrite=overwrite,
        max_in_flight=max_in_flight,
        use_tqdm=use_tqdm,
    )
    with Job(task, source, output, options) as job:
        return job.run(engine, {})


def row_seed(job_seed: int, index: int) -> int:
    """Part of the stored format: a job that another release resumes must go on with the same seeds."""
    return int.from_bytes(hashlib.sha256(f"{job_seed}:{index + 1}".encode()).digest()[:8]) >> 11


class BatchTask:
    columns: Sequence[str] = ("response", "finish_reason", "usage", "choices", "prompt_logprobs", "inexact")

    def __init__(
        self,
        source: Path,
        config: ConfigLike,
        *,
        field: str | None,
        template: str | None,
        system: str | None,
        raw: bool,
        keep: Collection[str],
    ) -> None:
        self._config = RequestConfig.snapshot({} if config is None else config)
        if self._config.stream:
            raise InvalidRequestError("a batch writes whole responses, so stream cannot be set")
        self._keep = keep = sorted(map(usual_name, [keep] if isinstance(keep, str) else keep))
        self._requests = RowRequests(source.absolute().parent, field, template, system, raw, keep)
        self._settings = {"field": field, "template": template, "system": system, "raw": raw, "keep": keep}
        self._options_in_rows: set[str] = set()
        self._lookalikes: set[str] = set()
        self._models_in_rows: set[str] = set()
        self._has_raw_prompts = False

    def rows(self, source: Path) -> Iterator[Row]:
        return read_rows(source, self._requests.wanted)

    def settings(self) -> dict[str, Any]:
        return {"command": "batch", **self._settings}

    def inspect(self, row: Row) -> None:
        fields = self._requests.fields(row)
        self._has_raw_prompts |= "prompt" in fields
        if (body := body_of(row)) is None:
            self._options_in_rows |= fields.keys() & CONFIG_FIELDS
            self._lookalikes |= _LOOKALIKES.keys() & map(usual_name, row.columns)
        elif isinstance(body.get("model"), str) and len(self._models_in_rows) < 8:
            self._models_in_rows.add(body["model"])

    def start(self, engine: BaseInferEngine, recorded: Mapping[str, Any]) -> dict[str, Any]:
        self._engine, self._facts = engine, EngineFacts.of(engine, self._config)
        self._seed = self._config.seed
        if self._seed is None:
            self._seed = recorded.get("seed") if recorded else fresh_seed() if self._facts.takes_seeds else None
        if not recorded:
            self._warn()
        # Only what departs from the usual, so that a release with more fields finds the same settings.
        usual = RequestConfig().model_dump(mode="json") | (
            dict(NEUTRAL_VALUES) if self._facts.resolves_defaults else {}
        )
        resolved = self._facts.config.model_dump(mode="json", exclude={"seed"})
        sampling = {name: value for name, value in resolved.items() if value != usual[name]}
        if "extra_body" in sampling:  # it may hold a key
            sampling["extra_body"] = digest(sampling["extra_body"])
        return {
            "seed": self._seed,
            "sampling": sampling,
            "chat_template": self._facts.template_digest,
            "max_model_len": self._facts.context if self._config.max_tokens is None else None,
        }

    def _warn(self) -> None:
        if self._has_raw_prompts and self._facts.chat_template and not self._settings["raw"]:
            logger.warning(
                "this is a chat model, and `prompt` rows are continued as raw text, with no chat template; "
                "--field prompt sends them as a user's messages, and --raw says that raw text is meant"
            )
        if self._options_in_rows:
            names = listed(sorted(self._options_in_rows))
            logger.warning("the rows set the sampling options %s; --keep NAME takes a column as data only", names)
        for name in sorted(self._lookalikes - {*self._keep, *map(usual_name, self._requests.wanted)}):
            logger.warning("the column %r is only kept as data; the option is named %r", name, _LOOKALIKES[name])
        if others := self._models_in_rows - {self._facts.model}:
            logger.warning("the rows name the model %s, but the loaded model answers them all", listed(sorted(others)))

    async def answer(self, index: int, row: Row) -> dict[str, Any]:
        fields = self._requests.fields(row, chat=self._facts.takes_chats)
        config = self._config_for(index, {name: value for name, value in fields.items() if name not in REQUEST_FIELDS})
        if _is_only_text(fields):
            request = self._requests.request(fields, row)
        else:  # reading images must not hold up the other rows
            request = await asyncio.to_thread(self._requests.request, fields, row)
        return _columns(await self._engine.infer_async(request, config), config)

    def _config_for(self, index: int, own: dict[str, Any]) -> RequestConfig:
        shared = dict(self._config)
        if own.keys() & _CONSTRAINTS:
            shared |= dict.fromkeys(_CONSTRAINTS)
        if self._facts.takes_extra_body and (unknown := [name for name in own if name not in CONFIG_FIELDS]):
            own["extra_body"] = self._config.extra_body | {name: own.pop(name) for name in unknown}
        seed = None if self._seed is None else row_seed(self._seed, index)
        return RequestConfig.snapshot(shared | {"seed": seed} | own)


def _is_only_text(fields: Mapping[str, Any]) -> bool:
    messages = fields.get("messages")
    contents = (each.get("content") for each in messages if isinstance(each, dict)) if type(messages) is list else ()
    return "images" not in fields and not any(isinstance(content, list) for content in contents)


def _columns(response: ChatCompletionResponse, config: RequestConfig) -> dict[str, Any]:
    """Nothing here depends on timing or on the cache, so that a resumed job equals an unbroken one."""
    first = response.choices[0]
    columns: dict[str, Any] = {
        "response": first.message.content,
        "finish_reason": first.finish_reason,
        "usage": response.usage.model_dump(include={"prompt_tokens", "completion_tokens", "total_tokens"}),
    }
    in_message = first.message.model_dump(exclude={"role", "content"}).values()
    in_choice = (first.logprobs, first.hidden_states, getattr(first, "details", None))  # the last is a controller's
    if len(response.choices) > 1 or any(in_choice) or any(in_message) or config.return_details:
        columns["choices"] = [choice.model_dump(exclude_none=True) for choice in response.choices]
    if response.prompt_logprobs is not None:
        columns["prompt_logprobs"] = [entry and entry.model_dump(mode="json") for entry in response.prompt_logprobs]
    if response.inexact:
        columns["inexact"] = response.inexact
    return columns
