"""The kernels compile for Ampere, Hopper and Blackwell, with no GPU present."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


STEPS = {"split", "merge", "store_few", "claim", "store_many", "unpack", "dense", "digest"}
SCORES = {"remember", "normalize", "received", "direction", "alignment", "similar", "compact", "rope", "lse", "peak"}
SPARSE = {"sample", "scan", "drawn", "sketch", "pooled_sample", "pooled_scan", "pooled"}
SPARSE |= {"probe", "tally", "choose", "blocks"}  # of a prefill
HOPPER = {"unpack_flat", "misfit", "pipeline"}


@pytest.mark.parametrize("capability", [80, 86, 90, 120])
def test_every_kernel_compiles_and_fits_in_shared_memory(capability):
    script = Path(__file__).parents[1] / "helpers" / "compile_only.py"
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DEFAULT_FP_FUSION": "0"}
    done = subprocess.run([sys.executable, script, str(capability)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [line.split() for line in done.stdout.splitlines()]
    wanted = STEPS if capability == 120 else STEPS | SCORES | SPARSE | ({"fetch"} if capability < 90 else HOPPER)
    assert {name for name, *_ in kernels} == {f"{name}_kernel" for name in wanted}
    most = (227 if capability == 90 else 99) * 1024
    assert all(int(shared) <= most and int(size) > 0 for _, shared, size, _ in kernels)
    assert all(is_fused == "True" for name, _, _, is_fused in kernels if name != "compact_kernel")
