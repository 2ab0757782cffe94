import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf, nn
from meshipu.data import Text
from meshipu.nn.sampling import sample

PARAMS = {"length": 8, "context": 100, "vocab": 11}
TOKENS = np.random.default_rng(0).integers(0, 11, 100, np.int32)


@nn.language_model(PARAMS)
def model(text, params):
    """Its two layers share their weights."""
    embed, vocab = mtf.Dimension("embed", 6), mtf.Dimension("vocab", 11)
    table = nn.weight(text.mesh, "embedding", [vocab, embed], stddev=1)
    x = mtf.gather(table, text.ids, vocab, text.ids.shape + embed)
    for layer in range(2):
        with tf.variable_scope("layer", reuse=layer > 0):
            x += nn.self_attention(x, text, 3, output_stddev=10)
    return mtf.einsum([x, table], text.ids.shape + vocab)


@pytest.mark.parametrize("backend", ["tensorflow", pytest.param("xla", marks=pytest.mark.full)])
def test_one_predictor_draws_samples_of_any_size_side_by_side_and_from_any_weights(
    tmp_path, backend
):
    for seed in (0, 1):
        trained = meshipu.Estimator(model, model_dir=tmp_path / str(seed), seed=seed)
        trained.train(lambda: Text(TOKENS, 8).training_dataset(0, 1), max_steps=1)
    split = meshipu.Estimator(model, "all:2", "heads:all", tmp_path / "0", backend=backend)
    texts = [TOKENS[:5], TOKENS[10:30], TOKENS[30:]]

    def follow(text, rows):
        def choose(logits, seen):
            rows.append(logits)
            return int(text[len(seen)])

        return sample(predict, text[:-3].tolist(), 3, 100, choose)

    with split.predictor() as predict:
        for seed in (0, 1):
            predict.restore(tmp_path / str(seed))
            found = [[] for _ in texts]
            list(zip(*map(follow, texts, found)))
            with meshipu.Estimator(model, model_dir=tmp_path / str(seed)).predictor() as whole:
                logits = whole([np.pad(x, (0, 70 - len(x))) for x in texts])["logits"]
            expected = [rows[len(x) - 4 : len(x) - 1] for rows, x in zip(logits, texts)]
            np.testing.assert_allclose(found, expected, atol=1e-4)
