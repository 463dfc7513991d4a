"""Windows that differ by layer."""

from collections.abc import Sequence

from ..errors import CacheError, require_int


def window_pattern(windows: int | Sequence[int] | None, layers: int) -> list[int]:
    """One window for each layer, from one for all or from a pattern that repeats. 0 means no window."""
    if windows is None:
        return [0] * layers
    if not isinstance(windows, Sequence):
        require_int("window", windows, 1)
        return [windows] * layers
    for window in windows:
        require_int("Each window", window, 0)
    if not windows or layers % len(windows):
        raise CacheError(f"A pattern of {len(windows)} windows does not divide {layers} layers.")
    return list(windows) * (layers // len(windows))
