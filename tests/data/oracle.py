"""Prints the tokens that transformers makes. Run as: oracle.py MODEL < CASES."""

import json
import sys

from transformers import PreTrainedTokenizerFast

# AutoTokenizer may put its own pre-tokenizer in the place of the one in tokenizer.json.
tokenizer, cases = PreTrainedTokenizerFast.from_pretrained(sys.argv[1]), json.load(sys.stdin)


def chat(messages, prompting):
    options = {"add_generation_prompt": prompting, "return_dict": False}
    return tokenizer.apply_chat_template(messages, **options)


messages = cases["messages"]
answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
results = {
    "text": tokenizer(cases["text"])["input_ids"],
    "prompts": [chat(messages[:at], True) for at in answers],
    "wholes": [chat(messages[: at + 1], False) for at in answers],
}
print(json.dumps(results))
