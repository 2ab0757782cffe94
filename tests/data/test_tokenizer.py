import datetime
import json

import pytest

from meshipu import UserError
from meshipu.data import Tokenizer, tokenizer
from tests.data import vocabularies
from tests.data.vocabularies import built

FAMILIES = ["words", "lines", "pieces"]
HELLO = [{"role": "user", "content": "Héllo <b>"}]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_text_in_parts_gets_the_tokens_that_it_would_whole(tmp_path, monkeypatch, family):
    monkeypatch.setattr(tokenizer, "_PART", 997)
    ours = Tokenizer(*vocabularies.write(tmp_path, family))
    for text in (vocabularies.TEXT, "yes.\n" * 700):
        assert ours.encode(text).tolist() == built(family).encode(text, None, False, False).ids
        assert family == "pieces" or len(list(ours._parts(text))) > 3


@pytest.mark.parametrize("family", FAMILIES)
def test_a_text_begins_as_the_post_processor_says(tmp_path, family):
    ours = Tokenizer(*vocabularies.write(tmp_path, family))
    for text in ("", "The Work"):
        assert ours.begin(text).tolist() == built(family).encode(text).ids
    assert ours.end == built(family).token_to_id("</s>")
    joined = [*ours.encode("The Wo"), *ours.following("rk")]
    assert built(family).decode(joined) == "The Work"


def test_a_chat_ends_where_the_answer_starts(tmp_path):
    ours = Tokenizer(*vocabularies.write(tmp_path))
    text = "<s><|turn|>user\nHéllo <b><|over|>\n<|turn|>assistant\n"
    assert ours.has_template
    assert ours.chat(HELLO).tolist() == built("lines").encode(text, add_special_tokens=False).ids


def test_a_template_has_what_transformers_gives_it(tmp_path):
    template = (
        "  {% for m in messages %}\n{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}"
        "{% endfor %}{{ tools is none }} {{ strftime_now('%Y') }}{{ eos_token }}"
    )
    ours = Tokenizer(*vocabularies.write(tmp_path, template=template))
    text = ours.template.render(HELLO * 2, False, now=datetime.datetime(1999, 1, 1))
    assert text == '{"role": "user", "content": "Héllo <b>"}True 1999</s>'


@pytest.mark.parametrize(
    "template, complaint",
    [
        (None, "needs the model's chat template, and .* has none"),
        ("{% if %}", "is wrong on its line 1"),
        ("{{ raise_exception('No system role') }}", "refuses these messages: No system role"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_template_that_fails_is_named(tmp_path, template, complaint):
    with pytest.raises(UserError, match=complaint):
        Tokenizer(*vocabularies.write(tmp_path, template=template)).chat(HELLO)


@pytest.mark.parametrize(
    "config, complaint", [([], "is not a Hugging Face"), ({"eos_token": "<x y>"}, "not one token")]
)
def test_a_config_of_another_kind_is_refused(tmp_path, config, complaint):
    paths = vocabularies.write(tmp_path)
    paths[1].write_text(json.dumps(config))
    with pytest.raises(UserError, match=complaint):
        Tokenizer(*paths)
