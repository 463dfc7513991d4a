"""The plugin for vLLM, which finds `register` by its entry point. docs/vllm.md is its manual."""

from .plugin import register

__all__ = ["register"]
