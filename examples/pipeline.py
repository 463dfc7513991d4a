"""A chat through a transformers pipeline. Each turn computes only its own tokens."""

from transformers import pipeline

import kvfold

chat = pipeline("text-generation", model="HuggingFaceTB/SmolLM2-135M-Instruct")
switch = kvfold.enable(chat.model, "int4", prefix_cache="1GB")

messages = [{"role": "system", "content": "You are a helpful assistant. The user's dog is called Biscuit."}]
for question in ("What is the capital of France?", "What is my dog called?"):
    messages.append({"role": "user", "content": question})
    messages = chat(messages, max_new_tokens=12, do_sample=False)[0]["generated_text"]
    print(f"{question} {messages[-1]['content']} [{switch.last.reused_tokens} tokens reused]")
