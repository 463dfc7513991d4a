"""Turn a user's text into a model's tokens."""

import sys

from ..errors import CacheError
from .models import causal_config, pretrained

_ANSWER = "<<the answer so far>>"


class Prompter:
    def __init__(self, name: str) -> None:
        config = causal_config(name)
        self.tokenizer = pretrained("AutoTokenizer", name)
        self.context: int = (
            getattr(config.get_text_config(decoder=True), "max_position_embeddings", None) or sys.maxsize
        )
        self.limit = self.context  # of the whole conversation
        self._longest_token = max(map(len, self.tokenizer.get_vocab()), default=1)

    def require_room(self, text: str) -> None:
        if self.limit < sys.maxsize:
            self.extend([], text)

    def extend(self, earlier: list[int], text: str) -> list[int]:
        """The conversation's ids with one more turn. Those that a cache has seen are never changed."""
        if len(text) > self.limit * self._longest_token:  # tokenizing it would take long
            raise self._too_long(f"{len(text):,} characters")
        is_chat = self.tokenizer.chat_template is not None
        if earlier:
            text = self._next_turn(text) if is_chat else f"\n\n{text}"
            # The last token of an answer is not in the cache yet, and the template closes the turn itself.
            if earlier[-1] in self.tokenizer.all_special_ids:
                earlier = earlier[:-1]
        elif is_chat:
            text = self._render([text])
        ids = earlier + self.tokenizer(text, add_special_tokens=not (earlier or is_chat))["input_ids"]
        if len(ids) >= self.limit:
            raise self._too_long(f"{len(ids):,} tokens")
        return ids  # type: ignore[no-any-return]

    def start_of(self, text: str, tokens: int) -> list[int]:
        """Up to that many of a plain text's tokens."""
        return list(self.tokenizer(text[: tokens * self._longest_token], split_special_tokens=True).input_ids[:tokens])

    def _next_turn(self, text: str) -> str:
        return self._render(["Hello", _ANSWER, text]).partition(_ANSWER)[2]

    def _render(self, turns: list[str]) -> str:
        messages = [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))

    def _too_long(self, size: str) -> CacheError:
        return CacheError(
            f"The prompt has {size}, and the model's context is {self.context:,} tokens, answer included. "
            "Shorten it, choose a model with a longer context, or use --policy endless."
        )
