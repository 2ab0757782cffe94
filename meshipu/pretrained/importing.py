"""Reads all of a Hugging Face model but the entries of its tensors. Loads no TensorFlow."""

from dataclasses import dataclass
from typing import Any

from meshipu.errors import UserError
from meshipu.pretrained import configs, sampling, vocabulary, weights
from meshipu.pretrained.families import FAMILIES
from meshipu.pretrained.hub import Repository, Tensors

# In our tokenizer config, the key of what only an export needs to know about the import.
ORIGIN = "imported_from"


@dataclass(frozen=True)
class Imported:
    """A model that `gpt` or `llama` can compute.

    Attributes:
        model: Which of the two.
        params: Its parameters, as far as the files decide them.
        tokenizer: A `tokenizers.Tokenizer`.
        tokenizer_config: Its special tokens and chat template.
        variables: Where each of the model's variables is in `tensors`.
    """

    model: str
    params: dict[str, Any]
    tokenizer: Any
    tokenizer_config: dict[str, Any]
    variables: dict[str, weights.Weight]
    tensors: Tensors


def read(repository: Repository, config: configs.Config) -> Imported:
    """Refuses what it must before it asks for the weights, which may be a long download."""
    name = repository.name
    params, family = configs.read(config, name), FAMILIES[config["model_type"]]
    tokenizer, options = vocabulary.read(repository, config)
    # An added token may lack an embedding, as padding often does. A text with one is refused.
    if (size := max(tokenizer.get_vocab(False).values(), default=-1) + 1) > params["vocab"]:
        raise UserError(
            f"The tokenizer of {name} has {size} tokens, but its vocab_size is "
            f"{params['vocab']}. Use the tokenizer that the model was trained with."
        )
    own = {k: x for k, x in repository.optional(sampling.GENERATION).items() if x is not None}
    generation = {**config, **own}
    named = vocabulary.special_ids(tokenizer, options)
    params |= sampling.read(generation, named, params["vocab"], name)
    advice = {key: generation[key] for key in sampling.ADVICE if generation.get(key) is not None}
    options[ORIGIN] = {"model_type": config["model_type"], "generation_config": advice}
    tensors = repository.tensors()
    # A model that was saved without its output layer has no prefix.
    prefix = family.prefix * any(x.startswith(family.prefix) for x in tensors.shapes)
    variables = weights.match(dict(family.variables(params, prefix)), tensors, name)
    return Imported(family.model, params, tokenizer, options, variables, tensors)
