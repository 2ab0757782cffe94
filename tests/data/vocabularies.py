"""Small tokenizers that cut text as each family's does, and chat templates of several habits."""

import functools
import json
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

TEXT = (Path(__file__).parents[2] / "LICENSE").read_text()
SPECIAL = BOS, EOS, TURN, OVER = "<s>", "</s>", "<|turn|>", "<|over|>"

TURNS = """{{ bos_token }}{% for m in messages %}
<|turn|>{{ m.role }}
{{ m.content }}<|over|>
{% endfor %}
{% if add_generation_prompt %}
<|turn|>assistant
{% endif %}"""


@functools.cache
def built(family):
    """ "words" cuts as GPT-2 and SmolLM2 do, "lines" as Llama 3 and Qwen, "pieces" as Llama 2."""
    result = tokenizers.Tokenizer(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    result.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    result.decoder = decoders.ByteLevel()
    if family == "lines":  # Line ends join the punctuation before them.
        words = tokenizers.Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        result.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(words, "isolated"), as_bytes]
        )
    if family == "pieces":  # Each text starts with a space.
        alphabet = list(map(chr, range(10, 127)))
        result.normalizer = normalizers.Prepend(" ")
        result.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Metaspace(prepend_scheme="never"),
                pre_tokenizers.Split("\n", "isolated"),
            ]
        )
        result.decoder = decoders.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=list(SPECIAL), initial_alphabet=alphabet, show_progress=False
    )
    result.train_from_iterator([TEXT, "yes.\n" * 200], trainer)
    if family != "words":
        result.post_processor = processors.TemplateProcessing(
            single=f"{BOS} $A", special_tokens=[(BOS, result.token_to_id(BOS))]
        )
    return result


def write(folder, family="lines", template=TURNS):
    """Returns the paths of a tokenizer.json and its config."""
    path, config = Path(folder, "tokenizer.json"), Path(folder, "tokenizer_config.json")
    built(family).save(str(path))
    config.write_text(json.dumps({"bos_token": BOS, "eos_token": EOS, "chat_template": template}))
    return path, config
