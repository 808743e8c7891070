"""Rows in OpenAI's batch format: `{"custom_id": ..., "url": ..., "body": {...}}`."""

from collections.abc import Mapping
from typing import Any

from framework.apps.jobs.row import Row
from framework.bodies import body_fields


def body_of(row: Row) -> Mapping[str, Any] | None:
    """None for a row in any other format."""
    body = row.columns.get("body")
    return body if isinstance(body, dict) and row.columns.keys() & {"custom_id", "url"} else None


def row_body_fields(row: Row, body: Mapping[str, Any]) -> dict[str, Any]:
    """Read as the server reads it, under the names of InferRequest and RequestConfig."""
    default_url = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    return body_fields(str(row.columns.get("url", default_url)), body)
