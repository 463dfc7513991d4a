"""Compile the kernels of the plugin's steps for an H100 that is not here, and print a line of their names for each.

It runs in a process of its own, because the rig has Triton in interpreter mode.
"""

from types import SimpleNamespace

import numpy as np
import torch
from graphs import steps_of
from vllm.utils import torch_utils

from compile_only import compile_instead_of_launching
from kvfold import Format, ops
from kvfold.ops.blocks import Prefill
from kvfold.ops.state import Softmax
from kvfold.vllm import flash, prefill
from kvfold.vllm.attention import KvfoldAttention
from kvfold.vllm.batch import BatchBuilder
from kvfold.vllm.memory import BLOCK_SIZE, LayerMemory, spec_of, token_bytes
from kvfold.vllm.slots import Slots

HEADS, DIM, SLOTS, LONGEST = 8, 128, 8, 140000


def main():
    torch_utils.PIN_MEMORY = False
    compiled, format, cpu = compile_instead_of_launching(90), Format("int4"), torch.device("cpu")
    impl = object.__new__(KvfoldAttention)
    impl.memory = LayerMemory(spec_of(format, HEADS, DIM), SLOTS, torch.bfloat16, cpu)
    impl.backend, impl.softmax = ops.load("triton"), Softmax(0.1, returns_lse=False)
    impl.source, impl.last_reader, impl.slots = impl, impl, Slots(SLOTS)
    blocks = torch.zeros(2, HEADS, BLOCK_SIZE, token_bytes(format, DIM, torch.bfloat16), dtype=torch.uint8)
    config = SimpleNamespace(
        compilation_config=SimpleNamespace(
            static_forward_context={"": SimpleNamespace(impl=impl, sliding_window=None)}
        ),
        scheduler_config=SimpleNamespace(max_num_seqs=SLOTS),
        model_config=SimpleNamespace(dtype=torch.bfloat16, max_model_len=LONGEST),
        additional_config={"kvfold_sparse_prefill": True},
        num_speculative_tokens=0,
    )
    builder, seen = BatchBuilder(SimpleNamespace(num_kv_heads=HEADS, head_size=DIM), [""], config, cpu), set()
    table = torch.zeros(SLOTS, -(-LONGEST // BLOCK_SIZE), dtype=torch.int32)
    impl.config, impl.num_heads, impl.prefill_method = config, 4 * HEADS, prefill.Method(3, Prefill(16384, 1))
    flash.attend = lambda *arguments: None
    prefill.warm_up(impl, blocks)

    def run(counts, held=None):
        held = held or [1000] * len(counts)
        impl.slots.begin_step(np.arange(len(counts)), np.array(counts), np.array(counts) > 4)
        batch = builder.build(0, steps_of(held, table[: len(counts)], counts))
        q, k, v = torch.zeros(sum(counts), 6 * HEADS, DIM, dtype=torch.bfloat16).split([4 * HEADS, HEADS, HEADS], 1)
        impl.forward(None, q, k, v, blocks, batch, torch.zeros_like(q))
        print("compiled:", *sorted(name for name, _ in {(x.name, x.hash) for x in compiled} - seen))
        seen.update((x.name, x.hash) for x in compiled)

    run([1, 1, 1, 1, 2], [0] * 5)
    for counts in [1, 1, 1, 50, 300], [1, 1, 2], [1, 1, 1, 5, 16], [1] * 8:
        run(counts)
    run([20, 30, 41], [0, 30000, 0])  # in two groups, of which one is gathered
    impl.slots.sparse_ends[:] = LONGEST
    for count, held in (2048, 0), (1000, 256), (640, 30000), (129, 139001):
        run([1, 1, 1, 1, count], [5, 5, 5, 5, held])
    builder.drafts = 3
    for counts in [4] * 4, [4, 2, 1], [4, 4, 3, 50]:
        run(counts)


if __name__ == "__main__":
    main()
