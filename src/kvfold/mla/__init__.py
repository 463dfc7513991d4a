"""DeepSeek's latent cache (MLA) as fp8 records, and decode attention straight from them."""

from .decoding import decode, decode_sparse
from .packing import dequantize, quantize, quantize_separate, store

__all__ = ["decode", "decode_sparse", "dequantize", "quantize", "quantize_separate", "store"]
