"""vLLM around a transformers model, whose own attention over the whole text is the oracle."""

from typing import NamedTuple
from unittest import mock

import pytest
import torch
from vllm import LLM, SamplingParams

import kvfold
from kvfold.vllm.attention import layers_of
from models import HYBRID, eager, tiny

ON_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA device")
needs_rig = pytest.mark.skipif(ON_GPU, reason="imitates a GPU, or looks into the CPU's code")
OPTIONS = {
    "dtype": "float32",
    "attention_backend": "CUSTOM",
    "enforce_eager": not ON_GPU,
    "skip_tokenizer_init": True,
    "max_model_len": 1024,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 1024,
    "kv_cache_memory_bytes": 2**22,
    "max_logprobs": -1,
    "disable_log_stats": False,
}
if ON_GPU:  # Compiling would take most of a test's time.
    OPTIONS |= {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}, "gpu_memory_utilization": 0.03}
# The largest error of any log-probability. The tiny models' attention is sharp, so int8 costs them up to 0.1, while
# four wrong sinks among 300 tokens cost over 0.5. With every token exact, fp32's rounding is left.
INT8, EXACT = 0.15, 1e-4
# With this, a hit may leave a request one token. Otherwise its first chunk is so short only if a step is nearly full.
WHOLE_HITS = {"disable_hybrid_kv_cache_manager": True}


def text(count):
    return torch.randint(2, 90, (count,)).tolist()


def drafts(count, **settings):
    """Options for speculative decoding. A random model's drafts would all fail, so vLLM accepts them by chance."""
    chance = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 1 + count / 2}
    return {"speculative_config": {"num_speculative_tokens": count} | chance | settings}


def ngram(count):
    return drafts(count, method="ngram_gpu", prompt_lookup_min=1, prompt_lookup_max=2)


def connector(name, policy="fail", **extra):
    settings = {"kv_connector": name, "kv_role": "kv_both", "kv_load_failure_policy": policy}
    return {"kv_transfer_config": settings | {"kv_connector_extra_config": extra}}


def qwen3_5():
    """A gated delta rule, then attention."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "mtp_num_hidden_layers": 1}
    return tiny("qwen3_5_text", **HYBRID | layers, rope_parameters=rope)


def with_outliers(**changes):
    """As in trained models, a few channels of the keys are large. Here each head and layer has its own."""
    model = tiny(**changes)
    for layer in model.model.layers:
        scales = torch.randn(2, 1, 8).mul(1.5).exp().repeat(1, 2, 1)  # the same for both channels of a RoPE pair
        layer.self_attn.k_proj.weight.data *= scales.view(-1, 1)
        layer.self_attn.q_proj.weight.data /= scales.repeat_interleave(2, 0).view(-1, 1)
    return model


def profile_of(model, path):
    kvfold.calibrate(model, text(200)).save(path)
    return {"additional_config": {"kvfold_profile": str(path)}}


class Answer(NamedTuple):
    prompt: list
    ids: list
    logprobs: torch.Tensor  # [new tokens, vocabulary]
    cached: int


class Engine:
    def __init__(self, model, folder, format, **options):
        self.model = eager(model)
        if ON_GPU and model.config.model_type == "qwen3_5_text":  # vLLM's kernels for it refuse fp32
            options = {"dtype": "float16"} | options
        with torch.random.fork_rng():  # vLLM sets the seed
            self.llm = LLM(str(folder), **OPTIONS | {"kv_cache_dtype": f"kvfold_{format}"} | options)
        self.layers = list(layers_of(self.llm.llm_engine.vllm_config).values())
        self.spoil_blocks()
        self.spoil_slots()

    @property
    def worker(self):
        return self.llm.llm_engine.model_executor.driver_worker.worker

    def spoil_blocks(self):
        for layer in self.layers:  # these bytes are NaN in every float, so a read of what was never written shows
            reserved = self.worker.model_runner.extensible_kv_cache  # its later blocks have no memory
            layer.kv_cache[: reserved and reserved.num_committed_blocks].fill_(255)

    def spoil_slots(self):
        for layer in self.layers:
            layer.impl.memory.residual.fill_(torch.nan)

    def count(self, metric):
        return sum(x.value for x in self.llm.get_metrics() if x.name == f"vllm:{metric}")

    def sampling(self, new, **changes):
        size = self.model.config.get_text_config().vocab_size
        return SamplingParams(**{"temperature": 0, "max_tokens": new, "logprobs": size, "detokenize": False} | changes)

    def answer(self, *prompts, new=4, lora=None, **changes):
        sampling = self.sampling(new, **changes)
        prompts, size = [x if isinstance(x, dict) else {"prompt_token_ids": x} for x in prompts], sampling.logprobs
        results = self.llm.generate(prompts, sampling, lora_request=lora, use_tqdm=False)
        return [
            Answer(
                result.prompt_token_ids,
                list(sample.token_ids),
                torch.tensor([[step[token].logprob for token in range(size)] for step in sample.logprobs]),
                result.num_cached_tokens,
            )
            for result in results
            for sample in result.outputs
        ]

    @torch.no_grad()
    def errors(self, answers, **inputs):
        """Of every log-probability. A NaN stays one, and fails any comparison."""
        logits = [
            self.model(torch.tensor([x.prompt + x.ids]), **inputs).logits[0, len(x.prompt) - 1 : -1] for x in answers
        ]
        return (torch.cat([x.logprobs for x in answers]) - torch.cat(logits).log_softmax(-1)).abs()

    def check(self, *prompts, within=INT8, **options):
        answers = self.answer(*prompts, **options)
        assert self.errors(answers).max() < within
        return answers

    def check_hit_and_preemption(self, size=256, keeps_blocks=True, **options):
        """`size` is that of a block. Of the two requests that are preempted, one can resume with a hit."""
        prompt, front = text(size + 80), self.llm.llm_engine
        self.check(prompt, text(2), **options)
        self.spoil_slots()
        assert self.check(prompt, **options)[0].cached == size
        step, scheduler = front.step, front.engine_core.engine_core.scheduler

        def preempting():
            if [x.num_output_tokens > 2 and not x.num_preemptions for x in scheduler.running] == [True, True]:
                with mock.patch.object(scheduler.kv_cache_manager, "reset_prefix_cache"):  # so it only preempts
                    front.reset_prefix_cache(reset_running_requests=True)
                if not keeps_blocks:
                    (pool := scheduler.kv_cache_manager.block_pool).evict_blocks(set(range(1, len(pool.blocks))))
                self.spoil_slots()
            return step()

        before = self.count("num_preemptions")
        with mock.patch.object(front, "step", preempting):
            self.check(prompt, text(size - 2), new=16, **options)
        assert self.count("num_preemptions") == before + 2
