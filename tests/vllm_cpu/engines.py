"""vLLM around a transformers model, whose own attention over the whole text is the oracle."""

from typing import NamedTuple

import torch
from vllm import LLM, SamplingParams

from models import eager

OPTIONS = {
    "dtype": "float32",
    "attention_backend": "CUSTOM",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 1024,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 1024,
    "kv_cache_memory_bytes": 2**22,
    "max_logprobs": -1,
}
# The largest error of any log-probability. The tiny models' attention is sharp, so int8 costs them up to 0.1, while
# four wrong sinks among 300 tokens cost over 0.5. With every token exact, fp32's rounding is left.
INT8, EXACT = 0.15, 1e-4
# With this, a hit may leave a request one token. Otherwise its first chunk is so short only if a step is nearly full.
WHOLE_HITS = {"disable_hybrid_kv_cache_manager": True}


def text(count):
    return torch.randint(2, 90, (count,)).tolist()


class Answer(NamedTuple):
    prompt: list
    ids: list
    logprobs: torch.Tensor  # [new tokens, vocabulary]
    cached: int


class Engine:
    def __init__(self, model, folder, format, **options):
        self.model = eager(model)
        with torch.random.fork_rng():  # vLLM sets the seed
            self.llm = LLM(str(folder), **OPTIONS | {"kv_cache_dtype": f"kvfold_{format}"} | options)
        self.layers = list(self.llm.llm_engine.vllm_config.compilation_config.static_forward_context.values())
        for layer in self.layers:  # these bytes are NaN in every float, so a read of what was never written shows
            layer.kv_cache.fill_(255)
        self.spoil_slots()

    def spoil_slots(self):
        for layer in self.layers:
            layer.impl.memory.residual.fill_(torch.nan)

    def answer(self, *prompts, new=4, **sampling):
        size = self.model.config.vocab_size
        settings = {"temperature": 0, "max_tokens": new, "logprobs": size, "detokenize": False} | sampling
        results = self.llm.generate(
            [{"prompt_token_ids": x} for x in prompts], SamplingParams(**settings), use_tqdm=False
        )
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
    def errors(self, answers):
        """Of every log-probability. A NaN stays one, and fails any comparison."""
        logits = [self.model(torch.tensor([x.prompt + x.ids])).logits[0, len(x.prompt) - 1 : -1] for x in answers]
        return (torch.cat([x.logprobs for x in answers]) - torch.cat(logits).log_softmax(-1)).abs()

    def check(self, *prompts, within=INT8, **options):
        answers = self.answer(*prompts, **options)
        assert self.errors(answers).max() < within
        return answers
