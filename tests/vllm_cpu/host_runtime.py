"""Offloading's copies, which are all of it that needs a GPU. vLLM 0.35 has no such interface."""

import ctypes

import torch
from vllm.v1.kv_offload.cpu.engines.torch import TorchCopyEngine, TorchEngineConfig
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities


class HostRuntime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

    def create_copy_engine(self, *, device_to_cpu, **others):
        def copy(sources, targets, sizes, **options):
            for arguments in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
                ctypes.memmove(*arguments)

        return TorchCopyEngine(TorchEngineConfig(torch.cuda, copy, enable_timing=False), device_to_cpu=device_to_cpu)
