"""The task of `batch`: a row's request, and the columns of its response."""

import asyncio
import contextlib
import hashlib
import json
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from framework.apps.jobs.engine_facts import EngineFacts
from framework.apps.jobs.openai_rows import body_of
from framework.apps.jobs.record import Difference
from framework.apps.jobs.row import AmbiguousRowError, Row, listed, usual_name, usual_names
from framework.apps.jobs.row_requests import CONFIG_FIELDS, REQUEST_FIELDS, RowRequests
from framework.apps.jobs.same_engine import ModelWatch
from framework.apps.jobs.source import Source
from framework.contract.capabilities import NEUTRAL_VALUES
from framework.contract.errors import InvalidRequestError, unknown_name
from framework.contract.requests import CONSTRAINTS, ConfigLike, InferRequest, RequestConfig
from framework.contract.responses import ChatCompletionResponse
from framework.contract.seeds import fresh_seed
from framework.runtime.engine import InferEngine
from framework.runtime.fingerprint import digest, unidentified

logger = logging.getLogger(__name__)

_CONSTRAINTS = {*CONSTRAINTS, "structured_outputs_regex"}
# Other tools' names for options. As columns they are only data, which their writer may not expect.
_LOOKALIKES = {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "response_format": "json_schema",
    "do_sample": "temperature",
}


def row_seed(job_seed: int, index: int) -> int:
    """Part of the stored format: a job that another release resumes must go on with the same seeds."""
    return int.from_bytes(hashlib.sha256(f"{job_seed}:{index + 1}".encode()).digest()[:8]) >> 11


@dataclass(kw_only=True)
class BatchTask:
    columns: ClassVar[Sequence[str]] = (
        *("response", "parsed", "finish_reason", "usage"),
        *("choices", "prompt_logprobs", "inexact"),
    )

    source: Source
    config: ConfigLike = None
    field: str | None = None
    template: str | None = None
    system: str | None = None
    raw: bool = False
    keep: Collection[str] = ()
    per_row: Collection[str] = ()

    def __post_init__(self) -> None:
        self._config = RequestConfig.snapshot({} if self.config is None else self.config)
        if self._config.stream:
            raise InvalidRequestError("a batch writes whole responses, so stream cannot be set")
        self._keep = keep = usual_names(self.keep)
        per_row = usual_names(self.per_row)
        for name in per_row:
            if name not in CONFIG_FIELDS:
                raise InvalidRequestError("--per-row has an " + unknown_name("option", name, CONFIG_FIELDS))
            if name in keep:
                raise InvalidRequestError(f"give {name} to --keep or to --per-row, not both")
        self._per_row = set(per_row)
        given = self.config.model_fields_set if isinstance(self.config, RequestConfig) else self.config or ()
        self._explicit = {name for name in given if getattr(self._config, name) not in (None, [], {})}
        self._requests = RowRequests(self.source.folder, self.field, self.template, self.system, self.raw, keep)
        self._settings = {name: getattr(self, name) for name in ("field", "template", "system", "raw")} | {"keep": keep}
        self._longest = 0  # of the prompts and answers of earlier runs, in tokens
        self._options_in_rows: set[str] = set()
        self._lookalikes: set[str] = set()
        self._models_in_rows: set[str] = set()
        self._has_raw_prompts = False

    def rows(self) -> Iterator[Row]:
        return self.source.rows(self._requests.wanted)

    def settings(self) -> dict[str, Any]:
        return {"command": "batch", **self._settings}

    def inspect(self, row: Row, answered: Mapping[str, Any]) -> Mapping[str, Any]:
        if isinstance(usage := answered["usage"], dict):
            self._longest = max(self._longest, usage.get("total_tokens", 0))
        fields = self._requests.fields(row)
        self._has_raw_prompts |= "prompt" in fields
        if (body := body_of(row)) is None:
            self._options_in_rows |= (fields.keys() & CONFIG_FIELDS) - self._per_row
            self._lookalikes |= _LOOKALIKES.keys() & map(usual_name, row.columns)
        elif isinstance(body.get("model"), str) and len(self._models_in_rows) < 8:
            self._models_in_rows.add(body["model"])
        self._refuse_conflicts(fields, in_body=body is not None)
        return fields

    def _refuse_conflicts(self, fields: Mapping[str, Any], in_body: bool) -> None:
        """A column may be named like an option by chance, so neither it nor an explicit flag wins unasked."""
        for name in sorted((fields.keys() & CONFIG_FIELDS) - self._per_row):
            rivals = self._explicit & (_CONSTRAINTS if name in _CONSTRAINTS else {name})
            if rivals and not self._is_the_jobs_value(name, fields[name]):
                flag = "--" + min(rivals).replace("_", "-")
                ours = f"leave {name} out of the bodies" if in_body else f"--keep {name} takes the column as data only"
                raise AmbiguousRowError(
                    f"the row sets {name} to {fields[name]!r:.40}, but {flag} is given too; {ours}, and "
                    f"--per-row {name} lets a row's value replace the flag's"
                )

    def _is_the_jobs_value(self, name: str, value: Any) -> bool:
        try:
            own = RequestConfig.snapshot(dict(self._config) | {name: value})
        except InvalidRequestError:
            return False
        return name != "seed" and bool(getattr(own, name) == getattr(self._config, name))  # rows' seeds are derived

    def start(self, engine: InferEngine, recorded: Mapping[str, Any], watch: ModelWatch) -> dict[str, Any]:
        self._engine, self._facts, self._watch = engine, EngineFacts.of(engine, self._config), watch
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
            "logits_processors": unidentified() if self._config.logits_processors else None,
            "chat_template": self._facts.template_digest,
            "max_model_len": self._facts.context,
        }

    def changes_no_answer(self, difference: Difference) -> bool:
        """With `max_tokens`, another context gives the same answers so long as none so far has reached either."""
        if difference.name != "max_model_len" or self._config.max_tokens is None:
            return False
        return all(self._longest < context for context in (difference.before, difference.now) if context)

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
        response = await self._respond(fields, row, config)
        names_model = "model" in config.extra_body
        self._watch.check(fields.get("adapter"), response.weight_version, None if names_model else response.model)
        return {name: value for name, value in _columns(response, config).items() if name in self.columns}

    async def _respond(self, fields: Mapping[str, Any], row: Row, config: RequestConfig) -> ChatCompletionResponse:
        response: ChatCompletionResponse = await self._engine.infer_async(await self._request(fields, row), config)
        return response

    async def _request(self, fields: Mapping[str, Any], row: Row) -> InferRequest:
        if _is_only_text(fields):
            return self._requests.request(fields, row)
        return await asyncio.to_thread(self._requests.request, fields, row)  # images must not hold up the other rows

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
    if config.json_schema is not None and first.finish_reason == "stop":
        with contextlib.suppress(ValueError, RecursionError):  # an engine may hold a schema only loosely
            columns["parsed"] = json.loads(first.message.content or "")
    in_message = first.message.model_dump(exclude={"role", "content"}).values()
    details = getattr(first, "details", None)  # a controller's
    in_choice = (first.logprobs, first.hidden_states, first.sampling_mask, first.routed_experts, first.activations)
    if len(response.choices) > 1 or any(in_choice) or any(in_message) or details or config.return_details:
        columns["choices"] = [choice.model_dump(exclude_none=True) for choice in response.choices]
        for choice in columns["choices"]:
            if "activations" in choice:
                choice["activations"] = {str(layer): rows.tolist() for layer, rows in choice["activations"].items()}
    if response.prompt_logprobs is not None:
        columns["prompt_logprobs"] = [entry and entry.model_dump(mode="json") for entry in response.prompt_logprobs]
    if response.inexact:
        columns["inexact"] = response.inexact
    return columns
