"""Benchmarks. Each suite times kvfold beside its peers in one run, checks the outputs, and yields rows."""

from importlib import import_module
from types import ModuleType
from typing import NamedTuple


class Suite(NamedTuple):
    module: str  # under `kvfold.bench`; its `measure(device, small)` yields the rows
    on_cpu: bool = False  # where its published figures are measured. The others run small shapes without a GPU
    is_slow: bool = False  # it downloads a model or starts processes, so it runs only when it is named

    def load(self) -> ModuleType:
        return import_module(f"{__name__}.{self.module}")


SUITES = {
    "attention": Suite("kernels.attention"),
    "lengths": Suite("kernels.lengths"),
    "uneven": Suite("kernels.uneven"),
    "drafts": Suite("kernels.drafts"),
    "heads": Suite("kernels.heads"),
    "writes": Suite("kernels.writes"),
    "memory": Suite("generation.memory"),
    "generate": Suite("generation.generate"),
    "overheads": Suite("generation.overheads", is_slow=True),
    "startup": Suite("generation.startup", is_slow=True),
    "request": Suite("generation.request", is_slow=True),
    "prefill": Suite("generation.prefill", is_slow=True),
    "prefill_cpu": Suite("generation.prefill_cpu", on_cpu=True, is_slow=True),
    "million": Suite("generation.million"),
    "sparse": Suite("kernels.sparse"),
    "load": Suite("generation.load"),
    "mla": Suite("kernels.mla"),
    "indexer": Suite("generation.indexer"),
    "paging": Suite("kernels.paging"),
    "throughput": Suite("generation.throughput"),
    "compress": Suite("generation.compress"),
    "switch": Suite("generation.prefix_cache"),
    "prefix_tiers": Suite("generation.prefix_tiers", is_slow=True),
    "video": Suite("kernels.video"),
    "cpu": Suite("generation.cpu", on_cpu=True, is_slow=True),
    "switch_cpu": Suite("generation.prefix_cache_cpu", on_cpu=True, is_slow=True),
    "sparse_cpu": Suite("kernels.sparse_cpu", on_cpu=True, is_slow=True),
    "quality": Suite("accuracy.quality", on_cpu=True, is_slow=True),
    "eviction": Suite("accuracy.eviction", on_cpu=True, is_slow=True),
    "endless": Suite("accuracy.streaming", on_cpu=True, is_slow=True),
    "facts": Suite("accuracy.facts", is_slow=True),
    "long_facts": Suite("accuracy.long_facts", is_slow=True),
    "limits": Suite("accuracy.limits", is_slow=True),
}
