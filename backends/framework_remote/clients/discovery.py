"""Finds out what kind of server is behind an OpenAI-compatible URL."""

from typing import Any

from framework import InferError, InvalidRequestError
from framework_remote.clients import llama_cpp, vllm
from framework_remote.endpoint import Endpoint
from framework_remote.failures import UnreachableError
from framework_remote.server_info import OWN_KIND, ServerInfo

_OWNERS = {"llamacpp": "llama.cpp", "vllm": "vllm", "library": "ollama", "lmdeploy": "lmdeploy", OWN_KIND: OWN_KIND}


async def describe(kind: str, model: str, endpoint: Endpoint) -> ServerInfo:
    if kind == "auto" and endpoint.host.endswith((".openai.com", ".openai.azure.com")):
        kind = "openai"
    if kind in ("auto", "llama.cpp"):
        entries = await _listed_models(endpoint)
        if kind == "auto":
            owner = next(filter(None, (_OWNERS.get(str(entry.get("owned_by"))) for entry in entries)), None)
            kind = owner or ("ollama" if await _is_ollama(endpoint) else "generic")
        if kind == "llama.cpp":
            return await llama_cpp.describe(model, endpoint, entries)
    return await vllm.describe(model, endpoint) if kind in ("vllm", OWN_KIND) else ServerInfo(kind=kind, model=model)


async def _listed_models(endpoint: Endpoint) -> list[Any]:
    try:
        listing = await endpoint.fetch_if_served(f"{endpoint.api}/models")
    except InvalidRequestError:
        return []
    entries = listing.get("data") if isinstance(listing, dict) else listing
    return [entry for entry in entries or () if isinstance(entry, dict)]


async def _is_ollama(endpoint: Endpoint) -> bool:
    """It gives a model's namespace as the owner, so only its own route tells."""
    try:
        reply = await endpoint.fetch(f"{endpoint.root}/api/version")
    except UnreachableError:
        raise
    except InferError:
        return False
    return isinstance(reply, dict) and "version" in reply
