"""Keeps text that spells a control token, such as `<|im_end|>`, from becoming that token.

`escape` disguises such text before the chat template sees it. `encode` then gives control ids only to what the template
wrote, and tokenises the rest as any other text.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from framework.contract.errors import InvalidRequestError

# With a code point in 7 digits after it, this stands for one character. No template's filter changes digits.
_ESCAPE = "73019462855204981637"
_ESCAPED = re.compile(rf"{_ESCAPE}(0\d{{6}}|10\d{{5}})", re.ASCII)
# Tokens that a template may build from parts, and so need not hold whole.
_MARKUP = re.compile(r"<[|\uff5c].*[|\uff5c]>|\W+(system|user|assistant|tool|think)\W+", re.IGNORECASE)
_TAG = re.compile(r"think|tool", re.IGNORECASE)


class ControlTokens:
    """A tokenizer's special tokens, and its other added tokens that give a chat its structure."""

    def __init__(self, tokenizer: Any, templates: Iterable[str] = (), token_ids: Collection[int] = ()) -> None:
        """`token_ids` are more of them, such as an image's placeholder."""
        self._tokenizer = tokenizer
        self._added = dict(tokenizer.added_tokens_decoder)
        special, source = {*tokenizer.all_special_ids, *token_ids}, "\n".join(templates)
        self._ids = {
            token.content: token_id
            for token_id, token in self._added.items()
            if _is_control(token.content, token.special or token_id in special, source)
        }
        self._id_set = frozenset(self._ids.values()) - {tokenizer.unk_token_id}  # which any unknown character becomes

    def escape(self, value: Any, *, keep_tags: bool = False) -> Any:
        """Every text in `value`. `keep_tags` leaves the tags of thinking and of tools, which instructions name."""
        if isinstance(value, str):
            return (self._all_but_tags if keep_tags else self._all).escape(value)
        escape = functools.partial(self.escape, keep_tags=keep_tags)
        if isinstance(value, Mapping):
            return {escape(key): escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [*map(escape, value)]
        return escape(value.model_dump()) if hasattr(value, "model_dump") else value

    @staticmethod
    def unescape(text: str) -> str:
        return _ESCAPED.sub(lambda match: chr(int(match[1])), text) if _ESCAPE in text else text

    def begins(self, text: str) -> bool:
        """Whether `text` begins with a control token."""
        return self._all.pattern.match(text) is not None

    def encode(self, text: str) -> list[int]:
        """The ids of a text that may hold escapes, with no special token added."""
        plain, written = self.unescape(text), len(self._all.pattern.findall(text))
        if plain is text or len(self._all.pattern.findall(plain)) == written:
            ids = self._encode(plain)
            # A normaliser can also make a control token, from look-alikes such as full-width brackets.
            if sum(map(self._id_set.__contains__, ids)) <= written:
                return ids
        if getattr(self._tokenizer, "backend_tokenizer", None) is None:
            return self._encode_in_pieces(text)
        return self._renamed.encode(self.unescape(self._all.pattern.sub(self._renamed.name_of, text)))

    def _encode(self, text: str, **settings: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False, **settings))

    def _encode_in_pieces(self, text: str) -> list[int]:
        """For a tokenizer written in Python, which itself encodes each stretch between added tokens alone."""
        ids, pieces = [], re.split(f"({self._all.pattern.pattern})", text)
        for index in range(1, len(pieces), 2):
            token = self._added[self._ids[pieces[index]]]
            pieces[index - 1] = pieces[index - 1].rstrip() if token.lstrip else pieces[index - 1]
            pieces[index + 1] = pieces[index + 1].lstrip() if token.rstrip else pieces[index + 1]
        for index, piece in enumerate(pieces):
            if index % 2:
                ids.append(self._ids[piece])
            elif self._id_set.isdisjoint(plain := self._encode(self.unescape(piece), split_special_tokens=True)):
                ids += plain
            else:
                raise InvalidRequestError("a message spells a control token, which this tokenizer cannot read as text")
        return ids

    @functools.cached_property
    def _all(self) -> "_Finder":
        return _Finder(self._ids)

    @functools.cached_property
    def _all_but_tags(self) -> "_Finder":
        return _Finder([text for text in self._ids if not _TAG.search(text)])

    @functools.cached_property
    def _renamed(self) -> "_RenamedTokenizer":
        return _RenamedTokenizer(self._tokenizer.backend_tokenizer, self._added, self._ids, self._id_set)


def _is_control(text: str, is_special: bool, template: str) -> bool:
    """Added words, runs of spaces and markup that no chat uses, such as `<table>`, are ordinary text."""
    if len(text) < 2 or not re.search(r"[^\w\s\u2581]|_", text):
        return False
    return is_special or (any(map(str.isalpha, text)) and (text in template or _MARKUP.fullmatch(text) is not None))


class _Finder:
    """Finds any of some tokens, in a time that does not grow with their number."""

    def __init__(self, tokens: Collection[str]) -> None:
        self.pattern = re.compile(_trie_pattern(sorted(tokens)) or "(?!)")
        self._starts = re.compile(_trie_pattern(sorted([*tokens, _ESCAPE])))
        self._prefixes = {text[:end] for text in tokens if not text[0].isalnum() for end in range(1, len(text))}
        self._longest = max(map(len, tokens), default=0)

    def escape(self, text: str) -> str:
        """Disguises the first character of each token, and of one that whatever follows `text` could complete."""
        places: list[int] = []
        while match := self._starts.search(text, places[-1] + 1 if places else 0):
            places.append(match.start())
        end = len(text.rstrip())
        places += [at for at in range(max(0, end - self._longest), end) if text[at:end] in self._prefixes]
        if not places:
            return text
        edges = itertools.pairwise([*sorted(set(places)), len(text)])
        return text[: min(places)] + "".join(f"{_ESCAPE}{ord(text[at]):07}{text[at + 1 : to]}" for at, to in edges)


def _trie_pattern(texts: list[str]) -> str:
    """Matches the longest of the sorted `texts`."""
    if len(texts) == 1:
        return re.escape(texts[0])
    groups = itertools.groupby(filter(None, texts), lambda text: text[0])
    branches = "|".join(re.escape(first) + _trie_pattern([text[1:] for text in group]) for first, group in groups)
    return branches and f"(?:{branches}){'?' if '' in texts else ''}"


class _RenamedTokenizer:
    """The same tokenizer, but that its control tokens have secret names. Their own names are then ordinary text."""

    def __init__(self, original: Any, added: Mapping[int, Any], ids: Mapping[str, int], never: Collection[int]) -> None:
        from tokenizers import AddedToken, Tokenizer

        secret = secrets.token_hex(16)
        self._names = {text: f"<{secret}{token_id}>" for text, token_id in ids.items()}
        self._never = never
        self._tokenizer = Tokenizer(original.model)  # which is shared, and not copied
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(original, step) is not None:
                setattr(self._tokenizer, step, getattr(original, step))
        tokens = {
            token_id: AddedToken(
                self._names.get(token.content, token.content),
                single_word=token.single_word and token.content not in ids,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in added.items()
        }
        self._tokenizer.add_tokens([*tokens.values()])
        self._added_ids = {self._tokenizer.token_to_id(token.content): key for key, token in tokens.items()}

    def name_of(self, match: re.Match[str]) -> str:
        return self._names[match[0]]

    def encode(self, text: str) -> list[int]:
        ids = []
        (encoding,) = self._tokenizer.encode_batch([text])  # which, unlike `encode`, lets other threads run
        for token_id in encoding.ids:
            if token_id in self._added_ids:
                ids.append(self._added_ids[token_id])
            elif token_id in self._never:  # a Unigram model has its special tokens among its pieces
                model = self._tokenizer.model
                piece = model.id_to_token(token_id)
                ids += [token.id for part in (piece[:1], piece[1:]) for token in model.tokenize(part)]
            else:
                ids.append(token_id)
        return ids
