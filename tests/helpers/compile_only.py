"""Compile the kernels for a GPU that is not here: `python compile_only.py 90` prints one line for each.

It runs in a process of its own, because the rest of the suite has Triton in interpreter mode.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import kvfold
from kvfold import Paged, Pool, Ring, Static, ops
from kvfold.layer.sparse_index import sketch_of
from kvfold.layer.stores import pinned_memory
from kvfold.ops import pages
from kvfold.ops.attention import attend
from kvfold.ops.pooled import PagedSketch, sketch_fields
from kvfold.ops.state import Bounds, Chunk, FlatKeys, Ragged, Sequences, Softmax, Spec, Turn

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def compile_instead_of_launching(capability):
    """Returns the list that compiled kernels are added to."""

    class Driver:
        get_current_device = staticmethod(lambda: 0)
        get_current_stream = staticmethod(lambda device=None: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", capability, 32))

    compiled, run = [], JITFunction.run
    triton.runtime.driver.set_active(Driver())
    JITFunction.run = lambda self, *args, warmup, **options: compiled.append(run(self, *args, warmup=True, **options))
    ops.choose = lambda requested, device: "triton"
    plans = ops.load("triton").plans
    plans.can_overlap, plans.is_hopper = lambda device: capability >= 90, lambda device: capability == 90
    return compiled


def write(layer, dtype, dim, count, **options):
    layer(*(torch.zeros(1, heads, count, dim, dtype=dtype) for heads in (8, 2, 2)), **options)


def flat_batch():
    """Uneven heads in a table of one page, with indices."""
    layer = kvfold.KVLayer("int4", Paged(Pool(4, 1024)))
    layer.allocate(2, 2, 64, dtype=BF16)
    (storage, sequences), index = layer.store.view(), torch.zeros(2, dtype=torch.int32)
    sequences = sequences._replace(residual_index=index, stats_index=index, even_heads=False)
    chunk = Chunk.flat(*(torch.zeros(41, heads, 64, dtype=BF16) for heads in (8, 2, 2)), Ragged.of([1, 40], "cpu"))
    attend(ops.load("triton"), storage, sequences, chunk, Softmax(1.0), Bounds(), write_kv=True)
    ops.load("triton").unpack_flat(
        storage, sequences, chunk, FlatKeys(torch.tensor([0, 1, 41]).int(), 41, 40), range(2)
    )


def sparse_step(format, dtype, dim, group, offload):
    ops.load("triton").plans.processors = lambda device: 132  # with few, the scan never overlaps the sample
    pinned_memory.require_gpu, pinned_memory.empty = (
        lambda device: None,
        lambda shape, device: torch.empty(shape, dtype=torch.uint8),
    )
    layer = kvfold.KVLayer(format, Static(512), sparse=kvfold.Sparse(64), offload=offload)
    keys = torch.zeros(1, 2, 64, dim)
    layer.allocate(1, 2, dim, dtype=dtype)
    layer.operations.encode_sketch(sketch_of(layer.store, 0), keys, keys[..., 0])
    layer(
        *(torch.zeros(1, heads, 1, dim, dtype=dtype) for heads in (2 * group, 2, 2)), softcap=30.0 if offload else None
    )


def pooled_step(format, dtype, dim, group, _):
    backend, ints = ops.load("triton"), torch.zeros(2, dtype=torch.int32)
    spec = Spec(*kvfold.Format(format).codings(dim, dim), 2, 4, 64, True, fixed_stats=True)
    fields = pages.fields_of(spec, dtype) | sketch_fields(dim)
    tensors = pages.carve(torch.zeros(2, 512 * pages.token_bytes(fields), dtype=torch.uint8), fields, 2, 256)
    exact, stats = torch.zeros(2, 2, 68, dim, dtype=dtype), torch.zeros(2, 2, dim)
    storage = pages.storage_of(spec, tensors | {"key_exact": exact, "value_exact": exact, "frame": stats})
    sketch = PagedSketch(tensors["sketch_codes"], tensors["sketch_scales"], stats, 64, 6, 0)
    sequences = Sequences(ints.expand(2, 2), ints.expand(2, 2, 2), even_heads=True)
    query = Chunk(torch.zeros(2, 2 * group, 1, dim, dtype=dtype), None, None)
    backend.store_sketched(storage, sequences, sketch, Chunk(None, exact[:, :, :1], exact[:, :, :1]), Bounds())
    drawn = backend.draw_pooled(storage, sequences, sketch, query, Softmax(1.0), ints)
    backend.step_pooled(storage, sequences, query, Softmax(1.0), drawn)


def sparse_prefill(dtype, dim, **options):
    write(kvfold.KVLayer(prefill=kvfold.SparsePrefill(256)), dtype, dim, 1200, **options)


def misfit(dtype, dim):
    layer, keys = kvfold.KVLayer("int4", Static(512)), torch.zeros(1, 2, 40, dim, dtype=dtype)
    layer.allocate(1, 2, dim, dtype=dtype)
    chunk = Chunk(keys.repeat(1, 4, 1, 1), keys, keys)
    layer.operations.misfit(*layer.store.view(), chunk, Turn(2000, torch.ones(dim // 2), False))


def main(capability):
    torch.empty_like = torch.zeros_like  # no kernel runs, and some results serve as indices
    compiled = compile_instead_of_launching(capability)
    capped = {"softcap": 30.0, "sink_logits": torch.zeros(8)}
    # Compiling is slow, so each target has the plans that differ on it, or that strain its shared memory.
    cases = {
        80: [("fp8", Ring(64, sinks=4), F16, 48, (3,), capped), ("k4v2", Paged(Pool(4, 16)), F32, 16, (1,), {})],
        86: [("int8", Static(512), BF16, 512, (4, 40), {}), ("exact", Ring(64), F32, 512, (4, 40), {})],
        90: [("plain-int8", Static(512, token_major=True), F16, 64, (1,), {})],
        120: [("exact", Ring(64), BF16, 256, (1, 40), {}), ("exact", Static(512), BF16, 512, (4,), {})],
    }[capability] + [("int4", Static(512), BF16, 128, (1, 40), {})] * (capability in (80, 90))
    for format, layout, dtype, dim, counts, options in cases:
        layer = kvfold.KVLayer(format, layout)
        layer.append(*torch.zeros(2, 1, 2, 1, dim, dtype=dtype))
        for count in counts:
            write(layer, dtype, dim, count, **options)
    for policy in {80: [kvfold.RKV(70), kvfold.SnapKV(70)], 86: [kvfold.RKV(70)], 90: [kvfold.RKV(70)]}.get(
        capability, []
    ):
        write(
            kvfold.KVLayer("exact" if capability == 86 else "int4", Static(512), policy),
            BF16,
            512 if capability == 86 else 128,
            80,
        )
    sparse = {80: ("int4", F16, 64, 3, True), 86: ("int8", BF16, 256, 8, True), 90: ("int4", BF16, 128, 4, False)}
    if capability in sparse:
        sparse_step(*sparse[capability])
        pooled_step(*sparse[capability])
    prefills = {80: [(F16, 128)], 86: [(BF16, 512), (F32, 256)], 90: [(BF16, 128)], 120: []}[capability]
    for dtype, dim in prefills:
        sparse_prefill(dtype, dim, **capped if capability == 80 else {})
    if capability == 90:
        flat_batch()
        misfit(BF16, 128)
    if capability != 120:
        keys = torch.zeros(1, 2, 80, 128, dtype=BF16)
        kvfold.ops.load("triton").apply_rope(keys, torch.zeros(1, 2, 80), torch.ones(64), False)
        real = torch.ones(1, 40, dtype=torch.bool)
        kvfold.ops.load("triton").peak_weights(keys[:, :, :40], keys, real[None], real, Softmax(1.0))
    kvfold.ops.load("triton").digest([torch.zeros(8), torch.zeros(2)])
    for kernel in compiled:
        print(kernel.name, kernel.metadata.shared, len(kernel.asm["cubin"]), kernel.metadata.enable_fp_fusion)


if __name__ == "__main__":
    main(int(sys.argv[1]))
