"""From a row's columns to a request and its sampling options."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from framework.apps.jobs.cells import as_messages, as_number, as_token_ids, structured
from framework.apps.jobs.conversations import from_sharegpt
from framework.apps.jobs.openai_rows import body_of, row_body_fields
from framework.apps.jobs.row import Row, is_null, listed, usual_name
from framework.apps.jobs.template import Template, text_of
from framework.contract.errors import InvalidRequestError
from framework.contract.image_parts import IMAGE_PART, image_of
from framework.contract.requests import InferRequest, RequestConfig

PROMPT_FORMS = ("messages", "prompt", "prompt_token_ids")
REQUEST_FIELDS = frozenset(InferRequest.model_fields) - {"id", "prompt_embeds"}
CONFIG_FIELDS = frozenset(RequestConfig.model_fields) - {"stream", "logits_processors", "activations", "steering"}

_ALWAYS_TEXT = ("prompt", "regex", "grammar", "structured_outputs_regex", "adapter", "cache_salt")
_SHAREGPT = "conversations"
_NUMBERS = {  # and whether each is whole
    name: kind is int
    for name, field in RequestConfig.model_fields.items()
    for kind in (int, float)
    if field.annotation in (kind, kind | None)
}
_NOT_A_FILE = ("data:", "http://", "https://")


class RowRequests:
    def __init__(
        self,
        folder: Path,
        field: str | None,
        template: str | None,
        system: str | None,
        raw: bool,
        keep: Collection[str],
    ) -> None:
        if field is not None and template is not None:
            raise InvalidRequestError("give --field or --template, not both")
        if raw and system is not None:
            raise InvalidRequestError("--system needs the chat template, which --raw turns off")
        self._folder, self._field, self._system, self._raw = folder, field, system, raw
        self._template = None if template is None else Template(template)
        named = self._template.columns if self._template else [] if field is None else [field]
        self.wanted: Collection[str] = named or (*PROMPT_FORMS, _SHAREGPT)
        data = {*map(usual_name, [*named, *keep]), *(PROMPT_FORMS if named else ())}
        self._meaningful = (REQUEST_FIELDS | CONFIG_FIELDS) - data
        self._is_named = bool(named)
        self.read_body = row_body_fields
        self.reads_data_sets = True  # ShareGPT's conversations, and TRL's prompts
        self.keeps_reply = False

    def fields(self, row: Row, *, chat: bool = True) -> dict[str, Any]:
        """The request's and config's fields that the row sets. `chat` is whether the model has a chat template."""
        if not self._is_named and (body := body_of(row)) is not None:
            fields = self.read_body(row, body)
        else:
            fields = self.column_fields(row)
            if row.is_untyped and "prompt" in fields and not self._raw:
                fields["prompt"] = as_messages(fields["prompt"])
        if self._is_named or isinstance(row.value, str):
            fields |= self._prompt(row, chat)
        if self.reads_data_sets:
            fields = self._with_conversation(fields, row)
        if not fields.keys() & set(PROMPT_FORMS):
            if any(map(row.column_named, PROMPT_FORMS)):
                raise InvalidRequestError("the prompt is empty")
            raise InvalidRequestError(
                f"there is no messages or prompt column (the row has {listed(row.columns)}); "
                "name the user's message with --field or --template"
            )
        return self._with_system(fields)

    def column_fields(self, row: Row) -> dict[str, Any]:
        """The fields that the row's columns are named after."""
        names = [name for name in map(usual_name, row.columns) if name in self._meaningful]
        return {name: _typed(name, value, row) for name in names if not _is_unset(value := row.get(name))}

    def request(self, fields: Mapping[str, Any], row: Row) -> InferRequest:
        """Reads the row's images."""
        own = {name: value for name, value in fields.items() if name in REQUEST_FIELDS}
        if "images" in own:
            images = own["images"] if isinstance(own["images"], list) else [own["images"]]
            own["images"] = [self._located(image) for image in images]
        if isinstance(own.get("messages"), list):
            own["messages"] = [self._message(message) for message in own["messages"]]
        name = row.columns.get("custom_id", row.columns.get("id"))
        return InferRequest(**own, id=name if type(name) in (str, int) else None)

    def _prompt(self, row: Row, chat: bool) -> dict[str, Any]:
        value = self._template.fill(row) if self._template else row.require(self._field or "text")
        if row.is_untyped and not (self._template or self._raw):
            value = as_messages(value)
        if isinstance(value, list) and not self._raw:
            return {"messages": value}
        if isinstance(value, dict | list):
            raise InvalidRequestError(f"the column {self._field!r} holds no text; --template writes it as JSON")
        if not (text := text_of(value)).strip():
            raise InvalidRequestError("the prompt is empty")
        if self._raw or not (chat or self._system is not None):
            return {"prompt": text}
        return {"messages": [{"role": "user", "content": text}]}

    def _with_conversation(self, fields: dict[str, Any], row: Row) -> dict[str, Any]:
        if isinstance(prompt := fields.get("prompt"), list) and all(isinstance(each, dict) for each in prompt):
            del fields["prompt"]
            if not (self.keeps_reply and "messages" in fields):  # those beside it end in the data set's own answer
                fields["messages"] = prompt
        elif not fields.keys() & set(PROMPT_FORMS) and not _is_unset(turns := row.get(_SHAREGPT)):
            fields["messages"] = as_messages(turns) if row.is_untyped else turns
        if "messages" in fields:
            turns, system = fields["messages"], row.get("system") if row.column_named(_SHAREGPT) else None
            fields["messages"] = messages = from_sharegpt(turns, keep_reply=self.keeps_reply)
            if messages is not turns and system and isinstance(system, str) and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
        return fields

    def _with_system(self, fields: dict[str, Any]) -> dict[str, Any]:
        if self._system is None:
            return fields
        match fields.get("messages"):
            case [{"role": "system" | "developer"}, *_]:
                return fields
            case [*messages]:
                return fields | {"messages": [{"role": "system", "content": self._system}, *messages]}
        raise InvalidRequestError("--system needs messages; if the prompt is a user's message, add --field prompt")

    def _message(self, message: Any) -> Any:
        message = _without_nulls(message)
        match message:
            case {"content": [*parts]}:
                return {**message, "content": [self._part(_without_nulls(part)) for part in parts]}
        return message

    def _part(self, part: Any) -> Any:
        if (image := image_of(part)) is None or image is IMAGE_PART:
            return part
        return {"type": "image", "image": self._located(image)}

    def _located(self, image: Any) -> Any:
        image = _unpacked(image)
        return (
            str(self._folder / image) if isinstance(image, str) and not image.startswith((*_NOT_A_FILE, "~")) else image
        )


def image_files(fields: Mapping[str, Any]) -> Iterator[str]:
    """The paths among a request's images, as written."""
    listed, messages = fields.get("images"), fields.get("messages")
    images = [*listed] if isinstance(listed, list) else [listed]
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict) and isinstance(parts := message.get("content"), list):
            images += map(image_of, parts)
    return (image for image in map(_unpacked, images) if isinstance(image, str) and not image.startswith(_NOT_A_FILE))


def _unpacked(image: Any) -> Any:
    """The datasets library stores an image as its bytes or its path."""
    return image.get("bytes") or image.get("path") if isinstance(image, dict) else image


def _without_nulls(value: Any) -> Any:
    """Parquet gives every message the fields of all the others, and chat templates ask only whether one is there."""
    return {name: each for name, each in value.items() if each is not None} if isinstance(value, dict) else value


def _is_unset(value: object) -> bool:
    return is_null(value) or value == ""


def _typed(name: str, value: Any, row: Row) -> Any:
    """A table's cell holds a list or an object as JSON. Numbers and booleans are read by the request itself."""
    if name == "prompt" and type(value) in (int, float):
        return text_of(value)
    if not isinstance(value, str) or name in _ALWAYS_TEXT:
        return value
    if row.is_untyped and name in _NUMBERS:
        return as_number(value, is_whole=_NUMBERS[name], has_decimal_point=row.has_decimal_point)
    if name.endswith("token_ids") and (ids := as_token_ids(value)):
        return ids
    parsed = structured(value)
    is_stop_list = isinstance(parsed, list) and parsed and all(type(each) is str for each in parsed)
    return parsed if name != "stop" or is_stop_list else value
