"""The task of `embed` and `classify`: what a model that does not generate makes of each row."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from framework.apps.jobs.cells import as_messages
from framework.apps.jobs.record import Difference
from framework.apps.jobs.row import Row, listed, usual_names
from framework.apps.jobs.row_requests import CONFIG_FIELDS, RowRequests
from framework.apps.jobs.same_engine import ModelWatch
from framework.apps.jobs.source import Source
from framework.apps.jobs.template import text_of
from framework.contract.errors import InvalidRequestError
from framework.contract.pooling import PoolingConfig, PoolingInput
from framework.runtime.engine import InferEngine


class PoolingJobTask:
    def __init__(
        self,
        source: Source,
        config: PoolingConfig,
        *,
        field: str | None = None,
        template: str | None = None,
        pair_field: str | None = None,
        keep: Collection[str] = (),
    ) -> None:
        self.source, self._config, self._pair_field = source, config, pair_field
        self.columns: Sequence[str] = ("embedding",) if config.task == "embed" else ("logits", "predicted_label")
        self._settings = {"field": field, "template": template, "pair_field": pair_field, "keep": usual_names(keep)}
        self._is_named = field is not None or template is not None
        data = [*usual_names(keep), *CONFIG_FIELDS, *([] if pair_field is None else [pair_field])]
        self._requests = RowRequests(source.folder, field, template, None, False, data)
        self._texts = RowRequests(source.folder, "text", None, None, False, data)
        self._requests.keeps_reply = self._texts.keeps_reply = True

    def rows(self) -> Iterator[Row]:
        return self.source.rows([*self._requests.wanted, *(() if self._is_named else ["text"])])

    def settings(self) -> dict[str, Any]:
        options = self._config.model_dump(exclude={"task", "cache_salt"})
        return {"command": self._config.task, **self._settings, **options}

    def inspect(self, row: Row, answered: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._fields(row)[0]

    def start(self, engine: InferEngine, recorded: Mapping[str, Any], watch: ModelWatch) -> dict[str, Any]:
        self._engine, self._watch = engine, watch
        # Raises if the model or the options would fail every row.
        engine.pool(self._config.task, ["a"], **self._options | {"truncate": True})
        return {"max_model_len": engine.info.max_model_len}

    def changes_no_answer(self, difference: Difference) -> bool:
        """Where nothing is cut, another context only changes which rows are refused."""
        return difference.name == "max_model_len" and not self._config.truncate

    async def answer(self, index: int, row: Row) -> dict[str, Any]:
        fields, second = self._fields(row)
        given: PoolingInput = self._requests.request(fields, row) if second is None else (fields["prompt"], second)
        (result,) = await self._engine.pool_async(self._config.task, [given], return_exceptions=True, **self._options)
        if isinstance(result, Exception):
            raise result
        self._watch.check(fields.get("adapter"), None)
        values, labels = result.values, self._engine.info.labels
        if self._config.task == "embed":
            return {"embedding": values.tolist()}
        if not labels or len(labels) < 2:  # a reward has no rival
            return {"logits": values.tolist()}
        best = values.argmax(-1).tolist()
        label = [labels[each] for each in best] if isinstance(best, list) else labels[best]
        return {"logits": values.tolist(), "predicted_label": label}

    @property
    def _options(self) -> dict[str, Any]:
        return self._config.model_dump(exclude={"task"}, exclude_defaults=True)

    def _fields(self, row: Row) -> tuple[dict[str, Any], str | None]:
        """Those of its request, and the second text of a pair."""
        has_text = row.column_named("text") is not None
        if not (self._is_named or has_text or any(map(row.column_named, self._requests.wanted))):
            raise InvalidRequestError(
                f"there is no text or messages column (the row has {listed(row.columns)}); name one with --field"
            )
        fields = (self._texts if has_text and not self._is_named else self._requests).fields(row, chat=False)
        if self._pair_field is None:
            return fields, None
        if isinstance(second := row.require(self._pair_field), dict):
            raise InvalidRequestError(f"the column {self._pair_field!r} holds no text")
        if isinstance(fields.get("messages"), list):
            second = as_messages(second) if row.is_untyped else second
            reply = second if isinstance(second, list) else [{"role": "assistant", "content": text_of(second)}]
            return fields | {"messages": [*fields["messages"], *reply]}, None
        if isinstance(second, list) or fields.keys() != {"prompt"}:
            other = min(fields.keys() - {"prompt"}, default="a list")
            raise InvalidRequestError(f"a pair is two texts alone, so it cannot have {other}")
        return fields, text_of(second)
