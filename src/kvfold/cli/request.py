"""The options that `generate` and `chat` share, checked against each other without torch."""

from dataclasses import dataclass
from pathlib import Path

from . import inputs

PREFIX_SIZE = "20GB"
LONGEST_ANSWER = 256


@dataclass
class Request:
    model: str
    document: inputs.Text
    system: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    max_new_tokens: int = LONGEST_ANSWER
    memory: str | None = None
    format: str | None = None
    policy: str | None = None
    budget: str | None = None
    profile: Path | None = None
    no_profile: bool = False
    sparse: str | None = None
    sparse_prefill: bool = False
    offload: bool = False
    keep: float | None = None
    save_cache: Path | None = None
    load_cache: Path | None = None
    prefix_cache: Path | None = None
    prefix_cache_size: str | None = None
    dtype: str | None = None
    device: str | None = None
    backend: str | None = None

    def __post_init__(self) -> None:
        saved, evicting = self.load_cache, self.policy or self.budget
        inputs.check_files(self.save_cache, saved)
        inputs.check_prefix_cache(self.prefix_cache, self.prefix_cache_size, saved or self.keep)
        inputs.check_system(self.system, saved)
        inputs.check_keep(self.keep, evicting, self.document or saved)
        self.sampling = inputs.check_sampling(self.temperature, self.top_p)
        self.tokens_kept = inputs.check_budget(self.policy, self.budget)
        self.max_bytes = inputs.check_memory(self.memory, self.keep, saved)
        may_evict = self.tokens_kept is not None or self.max_bytes is not None
        self.profile_source = inputs.check_profile(self.profile, self.no_profile, may_evict, saved)
        self.tokens_read = inputs.check_sparse(
            self.sparse, self.sparse_prefill, self.offload, evicting or self.keep, saved
        )
