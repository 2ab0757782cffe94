"""The commands, with folders on another file system of `tf.io.gfile`."""

import numpy as np

from meshipu import durable
from tests.buckets import download, names, new_bucket, read, write
from tests.cli.runs import losses, weights

TOY = ("train", "--model=toy", "--seed=1", "--log_every=1", "--save_every=2")


def test_a_run_in_a_bucket_is_the_run_that_a_local_folder_gets(cli, tmp_path, monkeypatch):
    run, append, sent = f"{new_bucket()}/run", durable.append, []
    cli(*TOY, "--model_dir=local", "--train_steps=6")
    write(f"{run}/metrics.jsonl", b"somebody's")
    cli(*TOY, f"--model_dir={run}", "--train_steps=2", "--profile")
    write(f"{run}/metrics.jsonl", read(f"{run}/metrics.jsonl") + b'{"step": 3, "loss": 0}\n')

    def noting(path, rows):
        sent.append((rows.count(b"\n"), names(run, "*.index")[-1]))
        append(path, rows)

    monkeypatch.setattr(durable, "UPLOAD_SECONDS", 3600)
    monkeypatch.setattr(durable, "append", noting)
    result = cli("train", f"--model_dir={run}/", "--train_steps=6", *TOY[-2:]).json
    assert sent == [(2, "model.ckpt-2.index"), (2, "model.ckpt-4.index")]

    copy = download(run, tmp_path / "copy")
    assert losses(copy) == losses("local")
    np.testing.assert_equal(weights(copy), weights("local"))
    assert (copy / "metrics.1.jsonl").read_text() == "somebody's"
    assert names(run, "trace-*.json")
    assert cli("eval", f"--model_dir={run}").json == result
    assert [x["step"] for x in cli("checkpoint", "verify", run, "--json").json] == [0, 2, 4, 6]

    export = cli("export", "--model_dir=local", f"--export_dir={run}/served").out.strip()
    assert export.startswith(f"{run}/served/")
    cli(*TOY, "--model_dir=new", f"--warm_start_from={export}", "--train_steps=1")
    started, expected = weights("new/model.ckpt-0"), weights("local")
    for name in weights(f"{export}/variables/variables").keys() - {"global_step"}:
        np.testing.assert_array_equal(started[name], expected[name])


def test_urls_that_cannot_be_used_are_refused(refusal, tmp_path):
    assert "no file system for 'nosuch://a'" in refusal(*TOY, "--model_dir=nosuch://a")
    assert "neither a path nor a URL" in refusal(*TOY, "--model_dir=://a")
    assert "is a URL" in refusal(*TOY, "--data=ram://a")
    assert "no folder or checkpoint 'ram://a/b'" in refusal("checkpoint", "inspect", "ram://a/b")
    assert not list(tmp_path.iterdir())
