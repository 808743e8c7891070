"""The tokenizer that a GGUF file describes. transformers' own conversion ignores which pre-tokenizer the file names."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from framework.contract.errors import UnsupportedError

_SUFFIX, _LEAD, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2 = _GPT4.replace("{1,3}", "")
_QWEN35 = rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}?|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_TEKKEN = _GPT4O.replace(f"{_SUFFIX}?", "").replace("{1,3}", "")


class _PreTokenizer(NamedTuple):
    splits: tuple[str, ...]  # each splits what the one before it left
    whole_words: bool = False  # a word in the vocabulary is one token, whatever its merges would make
    adds_bos: bool = False  # where the file does not say
    nfc: bool = False  # likewise


_PRE_TOKENIZERS = {
    **dict.fromkeys(("gpt-2", "phi-2"), _PreTokenizer((_GPT2,))),
    **dict.fromkeys(("olmo", "mpt"), _PreTokenizer((_GPT2,), nfc=True)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _PreTokenizer((r"\p{N}", _GPT2))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2"), _PreTokenizer((_GPT4,), True, adds_bos=True)),
    **dict.fromkeys(("smaug-bpe", "glm4"), _PreTokenizer((_GPT4,), whole_words=True)),
    "dbrx": _PreTokenizer((_GPT4,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _PreTokenizer((_QWEN2,), nfc=True)),
    "qwen35": _PreTokenizer((_QWEN35,), nfc=True),
    "gpt-4o": _PreTokenizer((_GPT4O,), whole_words=True),
    **dict.fromkeys(("tekken", "pixtral"), _PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True)),
}
_OTHER_NORMALISERS = (
    "remove_extra_whitespaces",
    "precompiled_charsmap",
    "normalizer.lowercase",
    "normalizer.strip_accents",
)
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
# The converter keeps one EOS id of the generation config's. llama.cpp too knows the others by their text.
_ENDS = frozenset(
    (
        *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
        *("<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
    )
)


class GgufVocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self._tokens: Sequence[str] = self._get("tokens", ())
        self._types: Sequence[int] = self._get("token_type") or [TokenType.NORMAL] * len(self._tokens)
        self._is_sentencepiece = self._get("model") == "llama"
        defaults = _SENTENCEPIECE_IDS if self._is_sentencepiece else {}
        ids = {role: self._get(f"{name}_token_id", defaults.get(role)) for role, name in _ROLES.items()}
        self.ids = {role: each for role, each in ids.items() if each in range(len(self._tokens))}

    def __len__(self) -> int:
        return len(self._tokens)

    def eos_ids(self) -> list[int]:
        ends = {token: at for at, token in enumerate(self._tokens) if token in _ENDS}
        if "<|return|>" in ends:  # in gpt-oss's format, it only parts one message from the next
            ends.pop("<|end|>", None)
        named = (self.ids.get("eos", -1), self._get("eot_token_id"), self._get("eom_token_id"))
        return sorted({*ends.values(), *(each for each in named if each in range(len(self)))})

    def tokenizer(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        kind, pre = self._get("model"), self._get("pre")
        for name in filter(self._get, _OTHER_NORMALISERS):
            raise UnsupportedError(
                f"it does not implement the GGUF tokenizer's {name}; give the original as tokenizer="
            )
        # The converter fills the rows that pad a model's vocabulary with tokens that the original lacks.
        vocabulary = {
            token: at
            for at, (token, type_) in enumerate(zip(self._tokens, self._types, strict=True))
            if type_ != TokenType.UNUSED or not re.fullmatch(r"\[PAD\d+]", token)
        }
        if self._is_sentencepiece or "gemma4" in (kind, pre):
            backend, adds_bos = self._with_byte_fallback(vocabulary), True
        elif kind == "gpt2" and pre in _PRE_TOKENIZERS:
            backend, adds_bos = self._byte_level(vocabulary, _PRE_TOKENIZERS[pre]), _PRE_TOKENIZERS[pre].adds_bos
        else:
            what = f"pre-tokenizer {pre or 'default'!r}" if kind == "gpt2" else f"tokenizer {kind!r}"
            raise UnsupportedError(f"it does not know the GGUF {what}; give the original model as tokenizer=")
        backend.add_tokens(self._added_tokens())
        adds_bos = self._get("add_bos_token", adds_bos) and "bos" in self.ids
        backend.post_processor = self._ends(adds_bos, self._get("add_eos_token", False))
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            chat_template=self._chat_template(adds_bos),
            clean_up_tokenization_spaces=False,
            **{f"{role}_token": self._tokens[at] for role, at in self.ids.items() if self._tokens[at] in vocabulary},
        )

    def _get(self, name: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{name}", default)

    def _saved_merges(self) -> list[tuple[str, str]]:
        pairs = ((merge, merge.index(" ", 1)) for merge in self._get("merges", ()))
        return [(merge[:at], merge[at + 1 :]) for merge, at in pairs]

    def _byte_level(self, vocabulary: dict[str, int], pre: _PreTokenizer) -> Any:
        backend = Tokenizer(models.BPE(vocabulary, self._saved_merges(), ignore_merges=pre.whole_words))
        if self._get("normalizer.nfc", pre.nfc):
            backend.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.splits]
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        )
        backend.decoder = decoders.ByteLevel()
        return backend

    def _with_byte_fallback(self, vocabulary: dict[str, int]) -> Any:
        merges = self._merges_by_score() if self._is_sentencepiece else self._saved_merges()
        unknown = self._tokens[self.ids["unk"]] if "unk" in self.ids else None
        backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._get("add_space_prefix", self._is_sentencepiece):
            backend.pre_tokenizer = pre_tokenizers.Metaspace(
                "▁", self._get("metaspace.prepend_scheme", "always"), False
            )
            steps.append(decoders.Strip(" ", 1, 0))
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", "never", False)
        backend.decoder = decoders.Sequence(steps)
        return backend

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins whichever two neighbours make the piece with the best score."""
        scores = self._get("scores") or [0.0] * len(self)
        pieces = {
            token: score
            for token, score, type_ in zip(self._tokens, scores, self._types, strict=True)
            if type_ == TokenType.NORMAL
        }
        return [
            (piece[:at], piece[at:])
            for piece in sorted(pieces, key=pieces.__getitem__, reverse=True)
            for at in range(len(piece) - 1, 0, -1)
            if piece[:at] in pieces and piece[at:] in pieces
        ]

    def _added_tokens(self) -> list[Any]:
        special = (TokenType.CONTROL, TokenType.UNKNOWN)
        # The file does not say that Phi-3's marks of a turn swallow the white space after them.
        strips = self._is_sentencepiece and self._metadata.get("general.architecture") == "phi3"
        return [
            AddedToken(
                token,
                special=type_ in special or token in _ENDS,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, type_ in zip(self._tokens, self._types, strict=True)
            if type_ in (*special, TokenType.USER_DEFINED) or token in _ENDS
        ]

    def _ends(self, adds_bos: bool, adds_eos: bool) -> Any:
        ids = {
            role: self.ids[role] for role, adds in (("bos", adds_bos), ("eos", adds_eos)) if adds and role in self.ids
        }
        before, after = (["bos"] if "bos" in ids else []), (["eos"] if "eos" in ids else [])
        return processors.TemplateProcessing(
            single=[*before, "$A", *after],
            pair=[*before, "$A", *after, *before, "$B", *after],
            special_tokens=[{"id": role, "ids": [at], "tokens": [self._tokens[at]]} for role, at in ids.items()],
        )

    def _chat_template(self, adds_bos: bool) -> str | dict[str, str] | None:
        def starting(template: str) -> str:
            """llama.cpp adds BOS to a chat too, so tools such as Unsloth take it out of the template."""
            if not adds_bos or "bos_token" in template or self._tokens[self.ids["bos"]] in template:
                return template
            return "{{ bos_token }}{# the file adds it #}\n" + template  # a comment swallows the line's end

        key = "tokenizer.chat_template"
        default = starting(self._metadata[key]) if self._metadata.get(key) else None
        named = {name: starting(self._metadata[f"{key}.{name}"]) for name in self._metadata.get(f"{key}s", ())}
        return named | ({"default": default} if default else {}) if named else default
