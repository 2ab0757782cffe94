"""Runs tasks in transformers. Run as `oracle.py FILE`: the pickled tasks become their answers."""

import pickle
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

_INPUTS = {"tokens": "input_ids", "positions": "position_ids"}


def load(name, dtype=torch.float32):
    model, report = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval(), AutoTokenizer.from_pretrained(name)


def save(name, folder):
    """Writes the model again, in bfloat16 and in several files."""
    model, tokenizer = load(name, torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="20KB")
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def describe(name, texts, prompt, count, messages=None):
    """The tokens of each text, the logits of the first, and the greedy text after a prompt."""
    model, tokenizer = load(name)
    start = tokenizer(prompt, return_tensors="pt")
    if is_chat := bool(messages and tokenizer.chat_template):
        start = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
    (greedy,) = model.generate(**start, max_new_tokens=count, do_sample=False).tolist()
    size, ends = start["input_ids"].shape[1], model.generation_config.eos_token_id
    if greedy[-1] in (ends if isinstance(ends, list) else [ends]):
        greedy.pop()
    return {
        "architecture": type(model).__name__,
        "tokens": [tokenizer(text)["input_ids"] for text in texts],
        "logits": model(**tokenizer(texts[0], return_tensors="pt")).logits[0].numpy(),
        "is_chat": is_chat,
        "start": greedy[:size],
        "greedy": tokenizer.decode(greedy).removeprefix(tokenizer.decode(greedy[:size])),
    }


def tune(name, batches, rates, betas, weight_decay, clip_norm, tokens):
    """The loss of each step of AdamW, and then the logits of `tokens`."""
    model, _ = load(name, torch.float64)  # In float32, its own logits drift by 3e-3.
    groups = [
        {"params": [x for x in model.parameters() if x.ndim > 1], "weight_decay": weight_decay},
        {"params": [x for x in model.parameters() if x.ndim == 1], "weight_decay": 0},
    ]
    optimizer, losses = torch.optim.AdamW(groups, betas=betas), []
    for (features, labels), rate in zip(batches, rates, strict=True):
        inputs = {_INPUTS[key]: torch.tensor(x).long() for key, x in features.items()}
        logits = model(**inputs, use_cache=False).logits  # Positions then keep documents apart.
        loss = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), torch.tensor(labels).long().flatten(), ignore_index=-1
        )
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        return {"losses": losses, "logits": model(torch.tensor([tokens])).logits[0].numpy()}


file = Path(sys.argv[1])
tasks = pickle.loads(file.read_bytes())
answers = {key: globals()[task](**arguments) for key, (task, arguments) in tasks.items()}
file.write_bytes(pickle.dumps(answers))
