"""Cache each text's `Encoding`. transformers' tokenizers gain through this, and keep `word_ids` and the like."""

import os
from typing import Any
from weakref import WeakKeyDictionary

from tokenizers import Encoding, Tokenizer
from torch.utils.data import get_worker_info

from speedtune.cache.calls import key_of
from speedtune.fastpath.cached_calls import Site, cached_call, cached_items, version_of
from speedtune.fastpath.patches import Patch
from speedtune.fastpath.results import STORABLE
from speedtune.fastpath.scope import Scope
from speedtune.fastpath.stamps import Unknown
from speedtune.fastpath.values import DESCRIBERS, Description

_SITE = Site("tokenizer")
_RANDOM = ("dropout", "alpha")
_SETTINGS = ("byte_fallback", "continuing_subword_prefix", "end_of_word_suffix", "fuse_unk", "ignore_merges")
_SETTINGS += ("max_input_chars_per_word", "unk_token")  # type: ignore[assignment]
_models: WeakKeyDictionary[Any, tuple[Any, bytes]] = WeakKeyDictionary()


def _describe(description: Description, tokenizer: Any) -> Any:
    """Describe a tokenizer. Hashing the vocabulary is slow, so that waits for a change in a sample of it."""
    description.trace(is_lasting=False)  # Text is usually stored data, but is often read only once.
    model, size = tokenizer.model, tokenizer.get_vocab_size(False)
    if any(getattr(model, name, None) for name in _RANDOM):
        raise Unknown
    sample = size, [model.id_to_token(size * eighths // 8 - 1) for eighths in range(1, 9) if size > 8]
    outline = type(model), sample, [getattr(model, name, None) for name in _SETTINGS]
    if _models.get(tokenizer, [None])[0] != outline:
        _models[tokenizer] = outline, key_of(version_of("tokenizers"), model.__getstate__())
    # A stage that is written in Python has no state to give, and raises.
    stages = tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.post_processor
    states = tuple(None if stage is None else stage.__getstate__() for stage in stages)
    added = repr(sorted(tokenizer.get_added_tokens_decoder().items())), tokenizer.encode_special_tokens
    return _models[tokenizer][1], description.of(states), added, tokenizer.padding, tokenizer.truncation


def _encode_batch(
    scope: Scope, self: Any, input: Any, is_pretokenized: Any = False, add_special_tokens: Any = True
) -> Any:
    def encode(texts: Any) -> Any:
        return _BATCH.original(self, texts, is_pretokenized, add_special_tokens)

    if type(input) is not list or len(input) == 1:
        return cached_call(
            scope, _SITE, lambda: (self, input, is_pretokenized, add_special_tokens), lambda: encode(input)
        )
    # In the training process, the library spreads a batch over all the cores.
    if not (get_worker_info() or os.environ.get("TOKENIZERS_PARALLELISM") == "false") or not _SITE.is_open(scope):
        return NotImplemented
    shared = key_of(Description().of((self, is_pretokenized, add_special_tokens)))
    if not (encodings := cached_items(scope, _SITE, shared, input, lambda at: encode([input[at]])[0])):
        return NotImplemented
    if (padding := self.padding) and padding["length"] is None:
        longest = max(map(len, encodings))
        for encoding in encodings:
            encoding.pad(
                longest, **{name: padding[name] for name in ("direction", "pad_id", "pad_type_id", "pad_token")}
            )
    return encodings


def _encode(scope: Scope, *arguments: Any, **keywords: Any) -> Any:
    return cached_call(
        scope, _SITE, lambda: ("one", arguments, keywords), lambda: _ONE.original(*arguments, **keywords)
    )


DESCRIBERS[Tokenizer] = _describe
DESCRIBERS[Encoding] = lambda description, encoding: (encoding.ids, encoding.offsets, encoding.attention_mask)
STORABLE.add(Encoding)
_BATCH = Patch("tokenizers:Tokenizer.encode_batch", _encode_batch, None)
_ONE = Patch("tokenizers:Tokenizer.encode", _encode, None)
PATCHES = [_BATCH, _ONE]
