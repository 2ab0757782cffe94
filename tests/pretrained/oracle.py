"""Saves what Hugging Face's own GPT-2 computes. Run as: oracle.py MODEL TEXT PROMPT COUNT OUT."""

import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name, text, prompt, count, out = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
with torch.no_grad():
    logits = model(**tokenizer(text, return_tensors="pt")).logits[0]
    (greedy,) = model.generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=int(count), do_sample=False
    )
np.savez(out, logits=logits.numpy(), greedy=tokenizer.decode(greedy))
