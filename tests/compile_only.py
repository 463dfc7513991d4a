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
    ops.load("triton").plans.can_overlap = lambda device: capability >= 90
    return compiled


def main(capability):
    torch.empty_like = torch.zeros_like  # no kernel runs, and some results serve as indices
    compiled = compile_instead_of_launching(capability)
    for format, layout, dtype, dim, counts, options in [
        ("int4", Static(512), torch.bfloat16, 128, (1, 40), {}),
        ("fp8", Ring(64, sinks=4), torch.float16, 48, (3,), {"softcap": 30.0, "sink_logits": torch.zeros(8)}),
        ("k4v2", Paged(Pool(4, 16)), torch.float32, 16, (1,), {}),
        ("plain-int8", Static(512, token_major=True), torch.float16, 64, (1,), {}),
        ("exact", Ring(64), torch.bfloat16, 256, (1, 40), {}),
    ]:
        layer = kvfold.KVLayer(format, layout)
        layer.append(*torch.zeros(2, 1, 2, 1, dim, dtype=dtype))
        for count in counts:
            layer(*(torch.zeros(1, heads, count, dim, dtype=dtype) for heads in (8, 2, 2)), **options)
    for policy in (kvfold.RKV(70), kvfold.SnapKV(70)):
        kvfold.KVLayer("int4", Static(512), policy)(
            *(torch.zeros(1, h, 80, 128, dtype=torch.bfloat16) for h in (8, 2, 2))
        )
    for kernel in compiled:
        print(kernel.name, kernel.metadata.shared, len(kernel.asm["cubin"]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
