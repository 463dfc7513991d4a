"""What the user types and the files they name, checked before any model is loaded."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ..errors import CacheError
from ..io import header
from ..io.sizes import parse_tokens


def read_document(path: Path | None) -> str:
    if path is None:
        return ""
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        raise CacheError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise CacheError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    if not text:
        raise CacheError(f"{path} is empty.")
    if "\0" in text:
        raise CacheError(f"{path} is not UTF-8 text: it has zero bytes, as UTF-16 does. Save it as UTF-8.")
    return text


def join(document: str, question: str) -> str:
    text = "\n\n".join(part for part in (document, question) if part.strip())
    if not text:
        raise CacheError("The prompt is empty.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise CacheError("The prompt is not UTF-8 text.") from None
    return text


def check_files(save: Path | None, load: Path | None) -> None:
    """A long prompt should not be read only to find that its cache has nowhere to go."""
    if load is not None:
        header.require_file(load)
    if save is not None and save.is_dir():
        raise CacheError(f"Cannot save the cache as {save}: it is a folder.")
    if save is not None and save.is_file() and save.stat().st_size and not header.is_saved_cache(save):
        raise CacheError(f"Cannot save the cache as {save}: that would replace a file that is not a saved cache.")
    if save is not None and not _is_writable(save.parent):
        raise CacheError(f"Cannot save the cache as {save}: {save.parent} is not a folder that can be written to.")


def check_budget(policy: str | None, budget: str | None) -> int | None:
    if policy is not None and budget is None:
        raise CacheError(f"--policy {policy} needs --budget, the number of tokens to keep, such as --budget 1024.")
    return None if budget is None else parse_tokens(budget)


def check_picture(path: Path | None) -> None:
    if path is not None and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CacheError(f"Cannot plot to {path}: the name must end in .png, .svg or .pdf.")
    if path is not None and (path.is_dir() or not _is_writable(path.parent)):
        raise CacheError(f"Cannot plot to {path}: it is not a file in a folder that can be written to.")


def _is_writable(folder: Path) -> bool:
    return folder.is_dir() and os.access(folder, os.W_OK)


def typed_lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff")
        except EOFError:
            return
        except UnicodeDecodeError:
            raise CacheError("The prompt is not UTF-8 text.") from None
        if line.strip():
            yield line.strip()
