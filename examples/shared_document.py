"""Many questions about one document, which is read once and stored once."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvfold

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Who has taken Netherfield?", "How many daughters does Mr. Bennet have?", "Where is Mr. Bingley from?"]

model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
text = Path(__file__).with_name("first-chapters.txt").read_text(encoding="utf-8")[:4000]
document = tokenizer(text, return_tensors="pt").input_ids

# A page holds 64 tokens of one layer. Each question needs up to two of its own in every layer.
pool = kvfold.Pool(pages=model.config.num_hidden_layers * (document.shape[1] // 64 + 1 + 2 * len(QUESTIONS)))
shared = kvfold.for_model(model, "int4", layout=kvfold.Paged(pool))
# A token is cached when it is fed, so the one that this generates is not.
kvfold.generate(model, document, attention_mask=torch.ones_like(document), past_key_values=shared, max_new_tokens=1)
print(f"The document takes {pool.pages - pool.free} pages.")

caches = [shared.fork() for _ in QUESTIONS]
for question, cache in zip(QUESTIONS, caches, strict=True):
    asked = tokenizer(f"\n\nQuestion: {question}\nAnswer:", return_tensors="pt").input_ids
    ids = torch.cat([document, asked], 1)
    output = kvfold.generate(model, ids, attention_mask=torch.ones_like(ids), past_key_values=cache, max_new_tokens=12)
    print(question, tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True).partition("\n")[0])
print(f"With {len(QUESTIONS)} conversations about it, {pool.pages - pool.free} pages are in use.")
