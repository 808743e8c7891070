"""Reads the JSON bodies of OpenAI's and Anthropic's APIs into the contract's fields, for the server and for batches."""

from framework.bodies.batch import body_fields
from framework.bodies.chat import read_chat, read_completion, read_conversation
from framework.bodies.common import Arguments, InputPolicy, read_cache_salt
from framework.bodies.constraints import read_schema, read_tgi_grammar
from framework.bodies.fields import Fields, checked, parse_json, set_once, shown
from framework.bodies.messages import read_messages
from framework.bodies.responses import messages_from_items, read_responses

__all__ = [
    "Arguments",
    "Fields",
    "InputPolicy",
    "body_fields",
    "checked",
    "messages_from_items",
    "parse_json",
    "read_cache_salt",
    "read_chat",
    "read_completion",
    "read_conversation",
    "read_messages",
    "read_responses",
    "read_schema",
    "read_tgi_grammar",
    "set_once",
    "shown",
]
