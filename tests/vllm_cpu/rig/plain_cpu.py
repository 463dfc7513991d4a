"""Entry points that run vLLM's CUDA wheel on a CPU, with none of its compiled code. This folder goes on PYTHONPATH.

The scheduler and the model runner are those of a GPU. The runner's Triton kernels are interpreted.
"""

import gc
import os

ENVIRONMENT = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# Importing this is the first thing that vLLM does with a platform, in every process.
os.environ.update(ENVIRONMENT)
gc.disable()


def platform():
    return "plain_cpu_platform.PlainCpu"


def speed_up():
    from vllm.model_executor.models import registry
    from vllm.v1.worker.gpu.sample import prompt_logprob, sampler

    gc.collect = lambda *args: 0  # vLLM calls it seven times as it starts, at half a second each
    registry._run_in_subprocess = lambda work: work()  # which would import vLLM again
    # Interpreting the sampler's kernels over a real vocabulary takes many seconds a step.
    sampler.gumbel_sample, sampler.compute_topk_scores = sample, scores
    prompt_logprob.compute_topk_scores = scores


def sample(logits, slots, temperatures, *args, **options):
    """The temperature is in the logits already."""
    noise = -logits.new_empty(logits.shape).exponential_().log()
    return (logits + noise * (temperatures[slots, None] > 0)).argmax(-1)


def scores(logits, count, sampled, *args, **options):
    import torch
    from vllm.v1.outputs import LogprobsTensors

    ids = torch.cat([sampled[:, None].long(), logits.topk(count).indices], 1)
    ranks = (logits >= logits.gather(-1, ids[:, :1])).sum(-1)
    return LogprobsTensors(ids, logits.float().log_softmax(-1).gather(-1, ids), ranks)
