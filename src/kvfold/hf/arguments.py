"""The keyword by which transformers takes a cache, which is changing from `past_key_values` to `cache`."""

import inspect

from transformers.masking_utils import create_causal_mask

CACHE = "cache" if "cache" in inspect.signature(create_causal_mask).parameters else "past_key_values"
