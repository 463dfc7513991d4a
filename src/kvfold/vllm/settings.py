"""Read kvfold's keys of vLLM's `--additional-config`. vLLM hashes that option, so its compile cache sees them."""

from typing import NamedTuple, TypeVar

from ..errors import CacheError
from ..layer import Sparse, SparsePrefill
from .plugin import PROFILE, SPARSE, SPARSE_PREFILL

Setting = TypeVar("Setting", Sparse, SparsePrefill)


class Settings(NamedTuple):
    profile: str | None = None  # the path of its file
    sparse: Sparse | None = None
    prefill: SparsePrefill | None = None


def read_settings(extra: object) -> Settings:
    """Check kvfold's keys in a config's `additional_config`, and return what they ask for."""
    if not isinstance(extra, dict):
        return Settings()
    known = PROFILE, SPARSE, SPARSE_PREFILL
    if unknown := [key for key in extra if str(key).startswith("kvfold") and key not in known]:
        raise CacheError(f"--additional-config has {unknown[0]}, and kvfold knows only {', '.join(known)}.")
    return Settings(
        extra.get(PROFILE), _budgeted(Sparse, SPARSE, extra), _budgeted(SparsePrefill, SPARSE_PREFILL, extra)
    )


def _budgeted(kind: type[Setting], key: str, extra: dict[str, object]) -> Setting | None:
    value = extra.get(key)
    if value is None or value is False:
        return None
    if value is True or value == "auto":
        return kind()
    if not isinstance(value, int):
        raise CacheError(f'{key} must be "auto", true, false or a number of tokens, not {value!r}.')
    try:
        return kind(value)
    except CacheError as error:
        raise CacheError(f"{key}: {error}") from None
