"""Where a URL is taken or refused, and that no credential in one is shown."""

import sys
from pathlib import Path

import pytest

import hvd_rl
from hvd_rl.urls import url_of
from tests.support.jobs import run, the_error
from tests.support.marks import slow

WITH_SECRETS = [
    "s3://AKIAEXAMPLE:hunter2@bucket/run",
    "S3://AKIAEXAMPLE:12/hunter2+x@y@bucket/run",
    "https://hunter2@127.0.0.1/log.csv",
    "sftp://me:hunter2@127.0.0.1/run",
    "https://127.0.0.1/log.csv?X-Amz-Credential=hunter2&X-Amz-Signature=hunter2",
    "simplecache::s3://AKIAEXAMPLE:hunter2@bucket/run",
]


@pytest.mark.parametrize("url", WITH_SECRETS)
def test_a_url_with_a_credential_is_refused_without_showing_it(bucket, url):
    for use in [
        lambda: hvd_rl.load_config("cartpole", [f"checkpoint.mirror={url}"]),
        lambda: hvd_rl.load_config("offline", {"dataset.path": ["log.csv", url]}),
        lambda: hvd_rl.open_dataset([url, "log.csv"]),
        lambda: hvd_rl.load_policy(url),
    ]:
        with pytest.raises(hvd_rl.InputError, match="Credentials belong in the environment") as raised:
            use()
        assert "hunter2" not in str(raised.value)
        assert "AKIA" not in str(raised.value)


@pytest.mark.parametrize(
    "url", ["s3://b/day=*/part-?.csv", "s3://b/12:30/a@b.csv", "abfs://box@account.dfs.core.windows.net/log"]
)
def test_other_urls_are_stored_as_they_are(url):
    config = hvd_rl.load_config("offline", [f"dataset.path={url}", f"checkpoint.mirror={url}"])
    assert (config.dataset.path, config.checkpoint.mirror, url_of(Path(url))) == (url, url, url)


@pytest.mark.parametrize(
    ("override", "told"),
    [
        ("checkpoint.mirror=s3:/bucket/run", "such as s3://BUCKET/FOLDER"),
        ("checkpoint.mirror=https://127.0.0.1/bucket/run", "AWS_ENDPOINT_URL"),
        ("agent.initial_weights=s3://bucket/run", "takes a folder on this host"),
        ("tracking.uri=postgresql://me:hunter2@127.0.0.1/mlflow", r"postgresql://\*\*\*@127"),
    ],
)
def test_a_url_in_the_wrong_form_or_place_is_refused(override, told):
    with pytest.raises(hvd_rl.InputError, match=told):
        hvd_rl.load_config("cartpole", [override])


def test_an_unknown_scheme_and_a_missing_client_are_named(bucket, monkeypatch):
    with pytest.raises(hvd_rl.InputError, match="no storage called s4"):
        hvd_rl.open_dataset("s4://bucket/log")
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(hvd_rl.InputError, match=r"pip install '\.\[s3\]'"):
        hvd_rl.open_dataset(bucket.url("log"))


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["train", "cartpole", "--run", "s3://bucket/run"], "add checkpoint.mirror=s3://bucket/run\n"),
        slow(["sweep", "cartpole", "--seeds", 1, "--run", "s3://k:hunter2@b/run"], "mirror=s3://***@b/run\n"),
        slow(["train", "cartpole", "checkpoint.mirror", "s3://k:hunter2@b/run"], "form key=value"),
        slow(["train", "s3://k:hunter2@b/config.yaml"], "s3://***@b/config.yaml is neither"),
        slow(["convert", "log.csv", "s3://bucket/out"], "output goes to this host's disk"),
    ],
)
def test_commands_take_no_url_for_a_folder(bucket, tmp_path, words, told):
    (tmp_path / "log.csv").write_text("episode,x,action,reward,terminated\n1,1,0,1,1\n")
    job = run(*words, status=2, cwd=tmp_path)
    assert told in the_error(job)
    assert "hunter2" not in job.err
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]
