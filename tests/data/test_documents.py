import collections
import gzip
import itertools
import json
import random
import re

import numpy as np
import pyarrow
import pytest
import tensorflow as tf
from pyarrow import parquet

from meshipu import UserError
from meshipu.data import Tokenizer, corpus, documents, formats, read_documents
from tests.data import vocabularies

LENGTH = 48


@pytest.fixture
def small(monkeypatch):
    """Makes a few kilobytes take many blocks, windows and bundles."""
    monkeypatch.setattr(formats, "BLOCK", 100)
    monkeypatch.setattr(corpus, "_LEAST_SPACING", 1)
    monkeypatch.setattr("meshipu.data.contents._CHUNK", 300)
    for name, value in {
        "_WINDOW": 4000,
        "_LEAST_BLOCKS": 4,
        "_BUNDLE": 900,
        "_BUNDLE_PER_TOKEN": 0,
    }.items():
        monkeypatch.setattr(documents, name, value)
    monkeypatch.setattr(documents, "_FIRST_CHECKED", 200)


def texts(count=300):
    rng = random.Random(0)
    return [
        f"<{n}é" + "".join(rng.choices("abc ", k=rng.randrange(30))) + ">" for n in range(count)
    ]


def jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = ({"text": x} if isinstance(x, str) else x for x in records)
    path.write_text("".join(json.dumps(x, ensure_ascii=False) + "\n" for x in rows))
    return path


def as_parquet(path, records):
    rows = [{"id": 7, **({"text": x} if isinstance(x, str) else x)} for x in records]
    parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=70)


def as_tfrecord(path, records):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in records:
            example = tf.train.Example()
            for name, x in ({"text": record} if isinstance(record, str) else record).items():
                x = x if isinstance(x, str) else json.dumps(x)
                example.features.feature[name].bytes_list.value.append(x.encode())
            writer.write(example.SerializeToString())


def read(path, tokenizer=None, length=LENGTH):
    return read_documents(path, tokenizer or Tokenizer(), length, 400)


def pieces(features, labels):
    """Each document of a batch: its tokens, and their labels."""
    for tokens, positions, own in zip(features["tokens"], features["positions"], labels):
        assert (own >= 0).any()
        edges = [*np.flatnonzero(positions == 0), len(tokens)]
        for start, stop in itertools.pairwise(edges):
            assert positions[start:stop].tolist() == list(range(stop - start))
            if (own[start:stop] >= 0).any():
                inner = own[start : stop - 1]
                assert (inner == tokens[start + 1 : stop])[inner >= 0].all()
                yield tokens[start:stop].tolist(), own[start:stop].tolist()


def found(*batch):
    return [bytes([*tokens, labels[-1]]).decode() for tokens, labels in pieces(*batch)]


def whole(data):
    examples = data.in_memory()
    return examples.features, examples.labels


def shown(data, family="lines"):
    """Each document as text, with brackets around what is learned."""
    results, names = [], vocabularies.built(family).id_to_token
    for tokens, labels in pieces(*whole(data)):
        marks = [-1, *labels]
        parts = [
            names(x) if y < 0 else f"[{names(x)}]" for x, y in zip([*tokens, labels[-1]], marks)
        ]
        results.append("".join(parts).translate(str.maketrans("ĠĊ▁", " \n ")).replace("][", ""))
    return sorted(results)


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(contents)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("write", [jsonl, as_parquet, as_tfrecord])
def test_each_pass_has_every_record_once_in_a_new_order(tmp_path, small, write, zipped):
    records = texts()
    for name, own in ("a", records[:200]), ("b", records[200:]):
        write(path := tmp_path / name, own)
        if zipped:  # In two members, as `cat` joins them.
            raw = path.read_bytes()
            path.write_bytes(gzip.compress(raw[:999]) + gzip.compress(raw[999:]))
    data = read(tmp_path)
    assert sorted(found(*whole(data))) == sorted(records)
    seen = found(*data.batch(3, 0, 400))
    assert sorted(seen[:300]) == sorted(seen[300:600]) == sorted(records)
    assert seen[:300] != seen[300:600] and seen[:20] != found(*data.batch(4, 0, 400))[:20]
    numbers = [records.index(x) for x in seen[:300]]
    assert abs(np.corrcoef(numbers, range(300))[0, 1]) < 0.4
    assert np.median(np.abs(np.diff(numbers))) > 30


def test_batches_are_slices_of_one_series(tmp_path, small):
    data = read(jsonl(tmp_path / "a", texts()))
    features, labels = data.batch(1, 0, 7 * 30)
    for step, batch in enumerate(data.training_dataset(1, 7, 3).take(27).as_numpy_iterator(), 3):
        rows = slice(7 * step, 7 * step + 7)
        np.testing.assert_equal(batch, ({k: x[rows] for k, x in features.items()}, labels[rows]))
    assert labels.dtype == features["tokens"].dtype == features["positions"].dtype == np.int32
    assert (labels >= 0).mean() > 0.85
    ordered = data.ordered_dataset(7)
    for _ in range(2):
        labels = np.concatenate([y for _, y in ordered.as_numpy_iterator()])
        np.testing.assert_equal(labels, whole(data)[1])


@pytest.mark.parametrize("glue", ["\r\n", " ", ""])
def test_plain_text_is_read_once_in_passages(tmp_path, glue):
    text = glue.join(x.replace(" ", "€") for x in texts())
    (path := tmp_path / "a.txt").write_bytes(text.encode())
    (file,), _ = corpus.find(path, 16)
    passages = [file.parse(x)["text"] for x in file.read(range(file.blocks))]
    assert len(passages) > 50 and "".join(passages) == text.replace("\r", "")
    labels = whole(read(path, length=16))[1]
    expected = b"".join(x.encode()[1:] for x in passages)
    assert collections.Counter(labels[labels >= 0].tolist()) == collections.Counter(expected)


def test_the_held_out_part_is_stable_and_never_trained_on(tmp_path, small):
    records = texts()
    train, held_out = read(jsonl(tmp_path / "a", records * 2)).split()
    held = found(held_out.features, held_out.labels)
    assert 5 < len(held) == len(set(held)) <= 30
    assert set(found(*train.batch(0, 0, 600))) == set(found(*whole(train))) == {*records} - {*held}


def test_the_held_out_part_goes_by_contents_and_is_bounded(tmp_path, monkeypatch):
    def held(path):
        held_out = read(path).split()[1]
        return sorted(found(held_out.features, held_out.labels))

    as_parquet(tmp_path / "b", texts()[::-1])
    first = held(jsonl(tmp_path / "a", texts()))
    assert len(first) == 30 and first == held(tmp_path / "b")
    monkeypatch.setattr(documents, "_MOST_HELD_OUT", 100)
    assert 80 < len("".join(held(tmp_path / "a"))) <= 100


def test_a_folder_keeps_its_test_files_out_of_training(tmp_path):
    records, root = texts(40), tmp_path / "test [1]"
    jsonl(root / "data" / "train-0.jsonl", records[:32])
    jsonl(root / "data" / "validation-0.jsonl", records[30:])
    for name in ("README.md", ".gitattributes", "_SUCCESS"):
        (root / name).write_text("This is not data.")
    for path in (root, root / "*" / "*.jsonl", root / "**"):
        train, held_out = read(path).split()
        assert sorted(found(*whole(train))) == sorted(records[:30])
        assert sorted(found(held_out.features, held_out.labels)) == sorted(records[30:])


def test_a_fingerprint_tells_changed_from_moved(tmp_path, monkeypatch):
    records = texts()
    first = read(jsonl(tmp_path / "a", records)).fingerprint
    assert read(jsonl(tmp_path / "b" / "c", records).parent).fingerprint == first
    records[150] = records[150].replace("<", "(")
    assert read(jsonl(tmp_path / "a", records)).fingerprint != first


def test_the_order_of_a_seed_never_changes(tmp_path):
    data = read(jsonl(tmp_path / "a", [f"{n} " + "x" * 40 for n in range(20000)]))
    assert data.fingerprint == "1f615a870f627367"
    assert [int(x.split()[0]) for x in found(*data.split()[0].batch(5, 3000, 4))] == [
        13496,
        5687,
        9701,
        13000,
    ]


@pytest.mark.parametrize("write", [jsonl, as_parquet, as_tfrecord])
def test_only_answers_are_learned_with_the_token_that_ends_them(tmp_path, write):
    write(tmp_path / "a", [chat("Hi", "yes", "Hi", "no", "unanswered", system="Be")])
    data = read(tmp_path / "a", Tokenizer(*vocabularies.write(tmp_path)), 99)
    turn = "<|turn|>user\nHi<|over|>\n<|turn|>assistant\n"
    assert data.has_chats
    assert shown(data) == [
        f"<s><|turn|>system\nBe<|over|>\n{turn}[yes<|over|>]\n{turn}[no<|over|>]"
    ]


LOOP = "{% for m in messages %}BODY{% endfor %}{% if add_generation_prompt %}A:{% endif %}"


@pytest.mark.parametrize(
    "body, expected",
    [
        # No token ends a turn, so the model's own end must.
        ("{{ m.role[0]|upper }}:{{ m.content }}.", ["U:a.A:[b.</s>]", "U:a.A:b.U:c.A:[d.</s>]"]),
        # Earlier answers are written differently, as they are without their reasoning.
        (
            "{{ m.role[0]|upper }}:{{ m.content if loop.last or m.role == 'user' }}</s>",
            ["U:a</s>A:</s>U:c</s>A:[d</s>]", "U:a</s>A:[b</s>]"],
        ),
        # A question is written differently while it is the last message.
        (
            "{{ m.role[0]|upper }}:{{ '!' if loop.last and m.role == 'user' }} {{ m.content }}</s>",
            ["U: a</s>A: b</s>U:! c</s>A:[ d</s>]", "U:! a</s>A:[ b</s>]"],
        ),
    ],
)
def test_an_answer_follows_what_would_prompt_it(tmp_path, body, expected):
    tokenizer = Tokenizer(*vocabularies.write(tmp_path, template=LOOP.replace("BODY", body)))
    assert shown(read(jsonl(tmp_path / "a", [chat(*"abcd")]), tokenizer)) == expected


def test_answers_that_are_given_as_context_are_not_learned(tmp_path):
    messages = chat(*"abcd")["messages"]
    records = [{"prompt": messages[:3], "completion": messages[3:]}, chat(*"abcd")]
    records[1]["messages"][1]["weight"] = 0
    data = read(jsonl(tmp_path / "a", records), Tokenizer(*vocabularies.write(tmp_path)), 99)
    assert [re.findall(r"\[(.*?)]", x) for x in shown(data)] == [["d<|over|>"]] * 2


@pytest.mark.parametrize("family, start", [("words", ""), ("lines", "<s>"), ("pieces", "<s> ")])
def test_pairs_and_texts_begin_and_end_as_the_model_expects(tmp_path, family, start):
    pairs = [("The", " Work"), ("The Wo", "rk"), ("The ", "Work")]
    records = [*({"prompt": x, "completion": y} for x, y in pairs), "A Work", ""]
    data = read(jsonl(tmp_path / "a", records), Tokenizer(*vocabularies.write(tmp_path, family)))
    text = f"{start[:3]}[{start[3:]}A Work</s>]" if start else "A[ Work</s>]"
    assert shown(data, family) == sorted([text, *(f"{start}{x}[{y}</s>]" for x, y in pairs)])
    assert not data.has_chats


@pytest.mark.parametrize("asked, answered", [(3, 40), (15, 3), (16, 1), (17, 9), (60, 33)])
def test_a_long_answer_is_learned_once_after_what_precedes_it(tmp_path, caplog, asked, answered):
    text = bytes(range(33, 33 + asked + answered)).decode()
    path = jsonl(tmp_path / "a", [{"prompt": text[:asked], "completion": text[asked:]}])
    learned = []
    for tokens, labels in pieces(*whole(read(path, length=16))):
        assert tokens[0] == 33 or labels[:8] == [-1] * 8
        learned += [x for x in labels if x >= 0]
    assert bytes(sorted(learned)).decode() == text[asked:]
    assert (f"{path}, line 1 has {len(text)} bytes" in caplog.text) == (len(text) > 17)


@pytest.mark.parametrize(
    "line, complaint",
    [
        (b'{"text": "a', "line 3: This is not JSON"),
        (b'{"text": "\xe9"}', "not UTF-8: line 3 has the byte 0xe9"),
        (b'{"text": "\\ud83d"}', "line 3: Its text is not valid Unicode"),
        (b'"a"', "line 3: This is not an object"),
        (b'{"prompt": "a", "answer": "b"}', "line 3: A record needs .* has 'prompt', 'answer'"),
        (b'{"text": 4}', "line 3: Its text is 4, which is not text"),
        (b'{"messages": "a"}', "line 3: Its messages is 'a', which is not a list"),
        (b'{"messages": [{"from": "gpt"}]}', "line 3: Message 1 has no role"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "line 3: No message is an answer"),
        (json.dumps(chat("a", None)).encode(), "line 3: Its content in message 2 is None"),
        (json.dumps(chat("a", "b")).encode(), "line 3: A chat needs the model's chat template"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, line, complaint):
    (path := tmp_path / "a.txt").write_bytes(b'\xef\xbb\xbf{"text": "ab"}\r\n\r\n' + line)
    with pytest.raises(UserError, match=f"{path}.*{complaint}"):
        read(path)


@pytest.mark.parametrize(
    "name, text, complaint",
    [
        ("a.txt", ' [\n {"text": "a"}]', "one JSON array"),
        ("a.json", '{\n "text": "a"\n}', "line 1: This is not JSON"),
        ("a.txt", "{'text': 'a'}", "line 1: This is not JSON"),
        ("a.txt", 'My data\n{"text": "ab"}\n', "line 1: This is not JSON"),
        ("a.csv", "text\nab\n", "a table"),
        ("a.txt", 'question;answer\n"a;\nb";c\nd;e\n', "a table"),
        ("a.txt", "id,text\n1,Well, yes\n2,no\n3,so\n", "a table"),
        ("a.jsonl.zst", "(", "is a .zst file"),
        ("a", "PAR1 and so on", "damaged Parquet"),
        ("a", "", "is empty"),
    ],
)
def test_what_is_not_prose_is_never_read_as_prose(tmp_path, name, text, complaint):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=complaint):
        read(tmp_path / name)


@pytest.mark.parametrize("text", ["[[Paris]] is\n", "{{cite}}\n", "Well, yes\nOh, no\nAh, so\n"])
def test_prose_may_look_a_little_like_data(tmp_path, text):
    (tmp_path / "a").write_text(text)
    assert found(*whole(read(tmp_path / "a"))) == [text]


def test_damage_is_found(tmp_path):
    as_tfrecord(path := tmp_path / "a", texts(9))
    raw = path.read_bytes()
    for damaged, complaint in [
        (raw[:-3], "record 9: The file is truncated"),
        (raw.replace(b"<4", b"<5"), "record 5: It is damaged"),
        (gzip.compress(raw)[:-20], "truncated or damaged gzip"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=complaint):
            read(path)


def test_missing_and_useless_data_is_refused(tmp_path):
    path = jsonl(tmp_path / "chats.jsonl", ["a", "b", "c"])
    for action, complaint in [
        (lambda: read(tmp_path / "chat.jsonl"), "does not exist. Did you mean 'chats.jsonl'"),
        (lambda: read(tmp_path / "*.parquet"), "There is no data file like"),
        (lambda: read(path).batch(0, 0, 1), "There is nothing to learn"),
        (lambda: read(jsonl(path, ["ab", "ab"])).split(), "too little"),
        (lambda: read_documents(path, Tokenizer(), 8, 98), "byte 98 in .*, line 1, but"),
    ]:
        with pytest.raises(UserError, match=complaint):
            action()
