"""What vLLM's `flash_attn_varlen_func` computes, in plain PyTorch, for machines on which it cannot run."""

from itertools import pairwise

import torch


def flash_attn_varlen_func(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k, *, out, causal, softmax_scale, window_size,
    softcap, s_aux, num_splits, fa_version,
):  # fmt: skip
    assert causal and cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert all(x.stride(2) == 1 for x in (q, k, v, out)) and out.shape == q.shape
    if q.is_meta:
        return
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(q), len(k))
    for (first, last), (start, end) in zip(*(pairwise(x.tolist()) for x in (cu_seqlens_q, cu_seqlens_k)), strict=True):
        assert last - first <= max_seqlen_q and end - start <= max_seqlen_k
        keys, values = (x[start:end].float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        logits = torch.einsum("qhd,khd->hqk", q[first:last].float(), keys) * softmax_scale
        if softcap:
            logits = softcap * (logits / softcap).tanh()
        positions = torch.arange(end - start, device=q.device)
        ages = positions[len(positions) - (last - first) :, None] - positions
        logits.masked_fill_((ages < 0) | (ages > (window_size[0] if window_size else end)), -torch.inf)
        total = logits.logsumexp(2, keepdim=True)
        if s_aux is not None:
            total = total.logaddexp(s_aux.float()[:, None, None])
        out[first:last] = torch.einsum("hqk,khd->qhd", (logits - total).exp(), values)
