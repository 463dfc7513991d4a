import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


class PlainCpu(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None

    @classmethod
    def check_and_update_config(cls, config):
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False
        runs_ahead = config.scheduler_config.async_scheduling  # a GPU's default, which vLLM's CPU platform turns off
        super().check_and_update_config(config)
        config.scheduler_config.async_scheduling = runs_ahead

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """As on an H100, take the user's choice if it says that it can serve. vLLM's CPU platform would ignore it."""
        settings = attn_selector_config._asdict() | {"device_capability": DeviceCapability(9, 0)}
        if reasons := selected_backend.get_class().validate_configuration(**settings):
            raise ValueError(f"{selected_backend} is not valid: {reasons}")
        return selected_backend.get_path()
