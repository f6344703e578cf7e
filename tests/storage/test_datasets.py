"""Datasets at a URL give what the same files give on disk."""

import functools
import http.server
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hvd_rl
from tests.datasets.samples import SAMPLES, digest_of, steps_of
from tests.support.jobs import train_each
from tests.support.logs import write_cartpole_log
from tests.support.marks import slow


def table(episode, reward):
    return (
        f"episode,x,action,reward,terminated\n{episode},1,0,{reward},0\n{episode},2,1,{reward},1\n".encode()
    )


def rewards(path, **options):
    return [reward for _, _, reward, _ in steps_of(path, **options)]


@pytest.mark.parametrize(
    ("sample", "part"),
    [
        slow("rlds_envlogger_cartpole", ""),
        ("rlds_envlogger_cartpole", "/*.tfrecord-0000[01]"),
        ("dopamine_cartpole", "/$store$_action_ckpt.0.gz"),
        ("minari_hdf5_cartpole", "/cartpole/test-v0/data/main_data.hdf5"),
        slow("sb3_cartpole", "/replay_buffer.pkl"),
        slow("minari_arrow_cartpole", "/"),
        slow("minari_parquet_cartpole", "/**/1?/part-0.parquet"),
        slow("rllib_parquet_columns_cartpole_lz4", ""),
        slow("d3rlpy_v2_cartpole", ""),
    ],
)
def test_every_way_to_name_a_dataset_works_in_a_bucket(bucket, sample, part):
    bucket.upload(SAMPLES / sample, "logs")
    local = f"{SAMPLES / sample}{part}"
    url = bucket.url(f"logs{part}")
    assert digest_of(url) == digest_of(local)
    since = len(bucket.log)
    assert hvd_rl.open_dataset(url).fingerprint == hvd_rl.open_dataset(local).fingerprint
    assert bucket.requests("GET", since) == []
    names_whole_rlds_folder = sample.startswith("rlds") and part == ""
    assert ("logs/cartpole-train.tfrecord-00002" in bucket.requests("GET")) == names_whole_rlds_folder


def test_the_copy_follows_the_bucket(bucket, tmp_path):
    for key, data in {"": b"", "/": b"", "/a.csv": table(1, 1), "/_temporary/0/c.csv": table(9, 9)}.items():
        bucket.put(f"log{key}", data)
    bucket.put("log/b ü [1].csv", table(2, 2))
    bucket.put("log/.b.csv", table(8, 8))
    bucket.put("log2/a.csv", table(7, 7))
    url = bucket.url("log")
    assert rewards(url) == rewards(f"{url}/*.csv") == [1, 1, 2, 2]
    assert rewards([f"{url}/b ü [1].csv", f"{url}/b*"]) == [2, 2]
    bucket.put("log/a.csv", table(1, 3))
    bucket.delete("log/b ü [1].csv")
    assert rewards(f"{url}/*.csv") == rewards(url) == [3, 3]
    (copy,) = tmp_path.glob("cache/**/log/a.csv")
    copy.write_bytes(table(1, 4))
    assert rewards(url) == [3, 3]
    bucket.delete("log/a.csv")
    with pytest.raises(hvd_rl.InputError, match=r"log/a\.csv: no such file or folder"):
        rewards(f"{url}/a.csv")


def test_hive_partitions_keep_their_meaning(bucket):
    for episode, action in enumerate((1, 0)):
        bucket.put(
            f"log/action={action}/part.csv", f"episode,x,reward,done\n{episode},1,{action + 5},1\n".encode()
        )
    assert [step[1:3] for step in steps_of(bucket.url("log"))] == [(1, 6), (0, 5)]


@pytest.mark.parametrize("pattern", ["log", "log/**/*.csv"])
def test_a_listing_that_fails_midway_is_not_taken_for_the_whole(bucket, pattern):
    for month in "ab":
        bucket.put(f"log/{month}/part.csv", table(month, 1))
    since = len(bucket.log)
    listings = []

    def note_listings(request):
        if not request.key:
            listings.append(request)

    bucket.before = note_listings
    assert len(rewards(bucket.url(pattern))) == 4
    assert len(bucket.requests("GET", since)) == 2
    allowed = iter(listings[:-1])

    def deny_the_last_listing(request):
        is_listing = not request.key
        if is_listing and next(allowed, None) is None:
            return "AccessDenied", "Denied"
        return None

    bucket.before = deny_the_last_listing
    with pytest.raises(hvd_rl.InputError, match="cannot be read: Denied"):
        rewards(bucket.url(pattern))


def test_a_file_is_read_from_a_web_server_and_a_file_url(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "log.csv").write_bytes(table(1, 5))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        assert rewards(f"http://127.0.0.1:{server.server_port}/log.csv") == [5, 5]
        server.shutdown()
    assert rewards(f"file://{tmp_path}/log.csv") == [5, 5]


@pytest.mark.slow
def test_two_ranks_learn_the_same_weights_from_parquet_and_rlds_in_a_bucket_as_from_disk(bucket, tmp_path):
    write_cartpole_log(tmp_path / "logs/rlds", 40)
    steps = list(hvd_rl.open_dataset(tmp_path / "logs/rlds").transitions())
    (tmp_path / "logs/parquet").mkdir()
    for half in (0, 1):
        part = [step for step in steps if int(step[0]) % 2 == half]
        columns = {"episode": [int(step[0]) for step in part], "action": [step.action for step in part]}
        columns |= {
            "reward": [step.reward for step in part],
            "terminated": [step.terminated for step in part],
        }
        columns |= {
            f"x{index}": feature
            for index, feature in enumerate(np.array([step.observation for step in part]).T)
        }
        pq.write_table(pa.table(columns), tmp_path / f"logs/parquet/{half}.parquet")
    bucket.upload(tmp_path / "logs", "logs")
    paths = [
        f"{root}/{kind}" for kind in ("rlds", "parquet") for root in (tmp_path / "logs", bucket.url("logs"))
    ]
    runs = [
        [
            "offline-cql",
            [f"dataset.path={path}", "train.updates=200", "agent.hidden_units=[16]"],
            tmp_path / str(index),
        ]
        for index, path in enumerate(paths)
    ]
    weights = [summary["weights_sha256"] for summary in train_each(runs, 2)]
    assert weights[0] == weights[1] != weights[2] == weights[3]
    assert len(bucket.requests("GET")) == len(bucket.keys())
