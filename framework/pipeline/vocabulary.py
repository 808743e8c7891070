"""The bytes that each token adds to a text."""

import contextlib
import functools
import json
import re
from collections.abc import Sequence
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# How many earlier tokens can bear on what a token adds: a character has at most four bytes.
CONTEXT_TOKENS = 4
_LONGEST_PIECE = 32


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(0x100 + rank): byte for rank, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()
# Decoders made of these treat only a text's first token apart.
_TOKENWISE_STEPS = frozenset({"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"})


def _decoder_steps(tokenizer: Any) -> set[str] | None:
    """None where the tokenizer is not built on the `tokenizers` library."""
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    if decoder is None:
        return None
    description = json.loads(decoder.__getstate__())
    return {step["type"] for step in description.get("decoders", [description])}


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int) -> None:
        """`size` is the model's number of logits, which padding can put above the tokenizer's number of tokens."""
        self.size = size
        self._tokenizer = tokenizer
        self._tokens: dict[int, str] = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
        added = tokenizer.added_tokens_decoder
        self._added = frozenset(added)
        self._added_ids = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(tokenizer.all_special_ids) | {key for key in added if added[key].special}
        self.ids_without_token = tuple(token_id for token_id in range(size) if token_id not in self._tokens)
        steps = _decoder_steps(tokenizer)
        self._byte_level = steps is not None and "ByteLevel" in steps
        self._opaque = steps is None  # its tokens may be parts of characters, and only `decode` knows
        self._byte_fallback = steps is None or "ByteFallback" in steps
        self._is_tokenwise = self._byte_level or (steps is not None and steps <= _TOKENWISE_STEPS)
        self._later_pieces: dict[int, bytes] = {}  # of such a vocabulary's tokens, anywhere but at a text's start
        self.plain_texts: list[str | None] = [None] * size  # filled by `learn_plain_text`

    def learn_plain_text(self, token_id: int) -> None:
        """Notes what the token adds after any other, unless it is special, splits a character, or that varies."""
        is_new = 0 <= token_id < self.size and self.plain_texts[token_id] is None
        if is_new and self._is_tokenwise and token_id not in self.special_ids:
            with contextlib.suppress(UnicodeDecodeError):
                self.plain_texts[token_id] = self.piece(token_id, self.mid_text).decode()

    def has_token(self, token_id: int) -> bool:
        return token_id in self._tokens

    def is_added(self, text: str) -> bool:
        return text in self._added_ids

    def special_id(self, text: str) -> int | None:
        token_id = self._added_ids.get(text)
        return token_id if token_id in self.special_ids else None

    def special_tokens_in(self, texts: Sequence[str]) -> dict[int, str]:
        """The special tokens whose whole text is in one of `texts`."""
        if not (joined := "\0".join(texts)):
            return {}
        return {key: text for text, key in self._added_ids.items() if text in joined and key in self.special_ids}

    @functools.cached_property
    def mid_text(self) -> list[int]:
        """Tokens after which any other reads as it does in the middle of a text."""
        return self._encode("a")[-1:]

    @functools.cached_property
    def pieces(self) -> list[bytes]:
        """What each token adds in the middle of a text."""
        return [self.piece(token_id, self.mid_text) for token_id in range(self.size)]

    @functools.cached_property
    def hides_first_space(self) -> bool:
        """As SentencePiece does at the start of a text."""
        return any(
            self.piece(token_id, ()) != self.piece(token_id, self.mid_text) for token_id in self._encode("a")[:1]
        )

    def spell(self, text: str, special_tokens: bool = False) -> list[int]:
        """Ids that add exactly `text` in the middle of another, where the tokenizer might put a space before it."""
        data = text.encode()
        for lead in ("", "\n", "="):
            ids = self._encode(lead + text)[len(self._encode(lead)) if lead else 0 :]
            is_plain = special_tokens or self.special_ids.isdisjoint(ids)
            if is_plain and b"".join(self.piece(token_id, self.mid_text) for token_id in ids) == data:
                return ids
        return self._spell_greedily(data)

    def _spell_greedily(self, data: bytes) -> list[int]:
        ids, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + _LONGEST_PIECE), start, -1)
            if (end := next((end for end in ends if data[start:end] in self._plain_ids), None)) is None:
                start += 1  # as the tokenizer does with a byte that has no token
            else:
                ids.append(self._plain_ids[data[start:end]])
                start = end
        return ids

    @functools.cached_property
    def _plain_ids(self) -> dict[bytes, int]:
        return {piece: token_id for token_id, piece in enumerate(self.pieces) if token_id not in self.special_ids}

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def piece(self, token_id: int, before: Sequence[int]) -> bytes:
        """Needs the last few tokens before, since many tokenizers drop a word's space when they decode it alone."""
        if not (self._byte_level or (before and self._is_tokenwise)):
            return self._piece_after(token_id, before)
        if (piece := self._later_pieces.get(token_id)) is None:
            piece = self._later_pieces[token_id] = self._piece_after(token_id, before)
        return piece

    def _piece_after(self, token_id: int, before: Sequence[int]) -> bytes:
        token = self._tokens.get(token_id)
        if token is None:
            return b""
        if self._byte_level:
            if token_id in self._added or not _ALPHABET.keys() >= {*token}:
                return token.encode()
            return bytes(map(_ALPHABET.__getitem__, token))
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        # An id with no token decodes to nothing, and would leave this one looking like the first.
        context = [earlier if earlier in self._tokens else token_id for earlier in before]
        old, new = self._decode(context), self._decode([*context, token_id])
        if self._opaque:  # a character counts for the token that completes it
            old, new = old.rstrip("\ufffd"), new.rstrip("\ufffd")
        return new[len(old) :].encode()

    @functools.cached_property
    def fragments(self) -> dict[bytes, int]:
        """The tokens that hold part of a character, by their bytes."""
        ids = [key for key, token in self._tokens.items() if self._byte_level or _BYTE_TOKEN.fullmatch(token)]
        pieces = {self.piece(token_id, ()): token_id for token_id in ids}
        return {piece: key for piece, key in pieces.items() if piece.decode(errors="ignore").encode() != piece}

    def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        kept = [token_id for token_id in token_ids if not (skip_special_tokens and token_id in self.special_ids)]
        pieces = (self.piece(token_id, kept[max(0, at - CONTEXT_TOKENS) : at]) for at, token_id in enumerate(kept))
        return b"".join(pieces).decode(errors="replace")

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))
