"""Write smollm2.safetensors: queries, keys and values of one KV head in two layers of a real model."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

NAME, LAYERS, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", (3, 20), 448
here, seen = Path(__file__).parent, []


def record(module, q, k, v, *args, **kwargs):
    if module.layer_idx in LAYERS:
        seen.append((q[:, : module.num_key_value_groups], k[:, :1], v[:, :1]))
    return sdpa_attention_forward(module, q, k, v, *args, **kwargs)


AttentionInterface.register("record", record)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, attn_implementation="record")
text = (here / "../../examples/first-chapters.txt").read_text(encoding="utf-8")
with torch.no_grad():
    model(AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[:, :TOKENS])
tensors = {name: torch.cat(parts, 1).bfloat16() for name, parts in zip("qkv", zip(*seen, strict=True), strict=True)}
save_file(tensors | {"frequencies": model.model.rotary_emb.inv_freq}, here / "smollm2.safetensors")
