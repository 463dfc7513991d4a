"""The kernels compile for Ampere and Hopper, with no GPU present."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_fits_in_shared_memory(capability):
    script = Path(__file__).with_name("compile_only.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, script, str(capability)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [line.split() for line in done.stdout.splitlines()]
    names = {"split", "merge", "store_few", "claim", "store_many", "unpack", "dense"}
    names |= {"remember", "normalize", "received", "direction", "alignment", "similar", "compact"}
    assert {name for name, *_ in kernels} == {f"{name}_kernel" for name in names}
    assert all(int(shared) <= 99 * 1024 and int(size) > 0 for _, shared, size in kernels)
