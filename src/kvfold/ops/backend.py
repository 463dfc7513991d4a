"""The operations of a back end. `ops.reference` defines their results; `ops.state` describes their arguments."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .blocks import Segment, Tiles
from .pooled import PagedSketch, PooledDraw
from .sketch import Buffer, Draw, Fetched, Sketch
from .state import Attended, Bounds, Chunk, FlatKeys, Partial, QueryRing, Sequences, Softmax, Spec, Storage, Turn


class Backend(Protocol):
    """A module of operations. No kernel waits for the device. An axis of `heads` may be 1, to serve every head."""

    # Whether PyTorch's SDPA beats this back end's own attention where it can serve.
    PREFERS_SDPA: bool

    def step(
        self, storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, bounds: Bounds, write_kv: bool
    ) -> Attended:
        """Attend up to MAX_DECODE_TOKENS queries a sequence over the history and the chunk. `write_kv` stores it.

        If the chunk has no keys, its queries' own tokens are the newest stored.
        """

    def encode_sketch(self, sketch: Sketch, keys: Tensor, slots: Tensor) -> None:
        """Sketch fp32 keys [sequences, heads, tokens, dim] into their `slots`, but for those at -1.

        A key that is not finite gets a NaN scale, and is then always read.
        """

    def draw(
        self, storage: Storage, sequences: Sequences, sketch: Sketch, chunk: Chunk, softmax: Softmax, bounds: Bounds
    ) -> Draw:
        """Choose the packed slots to read for one query a sequence, in a storage with no window; see `ops.sketch`."""

    def fetch(self, buffer: Buffer, drawn: Draw) -> Fetched:
        """Copy the drawn records that the buffer lacks over its oldest ones. Some may find no line."""

    def step_drawn(
        self, storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, bounds: Bounds, write_kv: bool,
        drawn: Draw, fetched: Fetched | None,
    ) -> Attended:  # fmt: skip
        """Run `step` over only the drawn packed slots, each with its weight divided by its chance."""

    def store(self, storage: Storage, sequences: Sequences, chunk: Chunk, bounds: Bounds) -> None:
        """Pack the chunk's real tokens into the slots after each length. A head that would pass a limit takes none."""

    def misfit(self, storage: Storage, sequences: Sequences, chunk: Chunk, turn: Turn | None) -> Tensor:
        """Estimate a chunk's squared error of logits under each head's statistics, as a multiple of the least possible.

        Returns fp32 [sequences, heads], with 1 for a head that has no statistics yet or that gets only a few tokens.
        """

    def store_sketched(
        self, storage: Storage, sequences: Sequences, sketch: PagedSketch, chunk: Chunk, bounds: Bounds
    ) -> None:
        """Run `store`, and sketch the keys into their pages. The caller advances the lengths; see `ops.pooled`."""

    def draw_pooled(
        self, storage: Storage, sequences: Sequences, sketch: PagedSketch, chunk: Chunk, softmax: Softmax,
        may_draw: Tensor,
    ) -> PooledDraw:  # fmt: skip
        """Run `draw` for each sequence that brings one query and has a 1 in the int32 `may_draw`."""

    def step_pooled(
        self, storage: Storage, sequences: Sequences, chunk: Chunk, softmax: Softmax, drawn: PooledDraw
    ) -> Attended:
        """Run `step_drawn` for the sequences that drew, and `step` for the others. The chunk is stored already."""

    def unpack(
        self, storage: Storage, sequences: Sequences, positions: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Decode keys and values [sequences, heads, tokens, dim] at [sequences, heads, tokens] positions, 0 at -1."""

    def unpack_side(
        self, storage: Storage, sequences: Sequences, positions: Tensor, dtype: torch.dtype, is_key: bool
    ) -> Tensor:
        """Decode only the keys, or only the values."""

    def unpack_flat(
        self, storage: Storage, sequences: Sequences, chunk: Chunk, keys: FlatKeys, heads: range
    ) -> tuple[Tensor, Tensor]:
        """Lay out decoded history and a flat chunk's own tokens, as keys and values [len(heads), keys.total, dim]."""

    def attend_segment(
        self, spec: Spec, chunk: Chunk, segment: tuple[Tensor, Tensor] | None, spans: Tensor, softmax: Softmax,
        total: Partial,
    ) -> Partial:  # fmt: skip
        """Add to `total` the attention over a segment of decoded keys and values, or else over the chunk's own.

        `spans` is [sequences, heads, 3]: the position of the first query, of the first key, and past the last key.
        """

    def probe_blocks(self, tiles: Tiles, segment: Segment, softmax: Softmax, weights: Tensor) -> None:
        """Write the log of the weight that each probe gives each of the segment's blocks; see `ops.blocks`.

        `weights` is fp32 [sequences, heads, all blocks, tiles * group * probes]. Blocks after a probe are undefined.
        """

    def draw_blocks(self, tiles: Tiles, weights: Tensor, budget: int, seed: int) -> Draw:
        """Choose the blocks before each tile that it reads. There is a list, in order, for each query head and tile."""

    def attend_blocks(self, tiles: Tiles, segment: Segment, drawn: Draw, softmax: Softmax, total: Partial) -> Partial:
        """Add to `total` the attention over the segment's drawn blocks, and causally over those that a tile overlaps.

        For the first segment, `total.out` is only room. Where more follow, it is fp32.
        """

    def compact(self, target: Storage, targets: Sequences, source: Storage, sources: Sequences, picks: Tensor) -> None:
        """Copy into slot i of each head the bytes of slot `picks[sequence, head, i]`, unless that is -1.

        Picks rise, and the two storages may be the same.
        """

    def remember(self, ring: QueryRing, sequences: Sequences, chunk: Chunk, bounds: Bounds) -> None:
        """Keep the chunk's newest queries. Call it before the chunk is stored."""

    def received(self, q: Tensor, k: Tensor, reach: Tensor, scale: float, merged: int, power: int) -> Tensor:
        """Sum each key's attention weights, raised to `power`, over the queries. Returns [batch, heads, tokens].

        Query i sees the first `reach[sequence, head, i]` keys. Each run of `merged` query heads counts as one, with
        their largest logit.
        """

    def peak_weights(self, q: Tensor, k: Tensor, held: Tensor, counted: Tensor, softmax: Softmax) -> Tensor:
        """Find the log of the largest weight that each key gets from a `counted` query, as [batch, heads, tokens].

        `k` has the keys, of which `held` [batch, heads, tokens] says which exist, and then one for each query, which
        are seen causally. `counted` is [batch, queries]. Sink logits have no part in it.
        """

    def apply_rope(self, x: Tensor, shifts: Tensor, frequencies: Tensor, interleaved: bool) -> Tensor:
        """Rotate [batch, heads, tokens, dim] as it would be `shifts` [batch, heads, tokens] positions later."""

    def digest(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return the int64 digest of each tensor; see `ops.digest`. They are on one device, in words, and not empty."""

    def alignment(self, k: Tensor, inverse: Tensor) -> Tensor:
        """Sum each key's cosines with all keys, as [batch, heads, tokens]. `inverse` is 1 / each key's norm."""

    def last_similar(self, k: Tensor, inverse: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
        """Find each key's newest other one with a cosine above `threshold`, or key 0. Returns it and the cosine."""
