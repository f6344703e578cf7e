"""`checkpoint.mirror` on one rank."""

import io
import json
import shutil
import tarfile
import time
from collections import Counter
from pathlib import Path

import lz4.frame
import numpy as np
import pytest

import hvd_rl
from hvd_rl.runs.checkpoints import writing
from hvd_rl.runs.code import is_private_copy
from hvd_rl.runs.remote_sync.restoring import Restorer
from hvd_rl.runs.remote_sync.sync import RemoteSync
from tests.runs.mirrors import ENDLESS, EVERY_ROUND, files_of, manifests_in, newest_number, snapshot
from tests.support.bucket import KEY_ID, SECRET
from tests.support.jobs import QUICK, TINY, factory, metrics_of, summary_of, train, wait_for
from tests.support.marks import slow

LONGER = "train.env_steps=1280"
NETWORK = "import keras\n\ndef torso(inputs):\n    return keras.layers.Dense(5)(inputs)\n"


class AtCheckpoints:
    def __init__(self, act):
        self.on_checkpoint = lambda path: act(int(path.name))


def train_with(act, run, *overrides):
    """Trains, and calls `act` with each checkpoint's number. The job stops once that returns true."""
    return hvd_rl.train(hvd_rl.load_config("cartpole", overrides), run, callbacks=[AtCheckpoints(act)])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirrored")
    train(folder / "run", *EVERY_ROUND, f"checkpoint.mirror={folder / 'mirror'}")
    return folder


@pytest.fixture
def mirrored(original, tmp_path):
    """Puts a finished run in `run` and its mirror in `mirror`, and gives the settings."""
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    return [*QUICK, f"checkpoint.mirror={tmp_path / 'mirror'}"]


def test_the_bucket_always_holds_a_whole_checkpoint_and_gets_each_row_once(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_SPILL_BYTES", 5000)
    settings = [*QUICK, "replay.capacity=600", "replay.prioritized=true", "checkpoint.keep=1"]
    settings += ["checkpoint.every_seconds=0.1", f"checkpoint.mirror={bucket.url('run')}", ENDLESS]
    manifests = {}  # all that the bucket has ever held, by key

    def inspect(request):  # what is about to be deleted is still there
        if request.method in ("DELETE", "POST") and request.key.endswith("manifest.json"):
            manifests[request.key] = json.loads(bucket.get(request.key))["checkpoint"]

    def enough(_):
        return len([key for key in bucket.requests("PUT") if key.endswith("manifest.json")]) >= 4

    bucket.before = inspect
    stopped = train_with(enough, tmp_path / "run", *settings)
    (last,) = manifests_in(bucket)
    manifests[f"run/checkpoints/{last['number']:06d}/manifest.json"] = last
    stored = set()  # the bucket's keys, as its log is played back
    committed = False
    for method, key in bucket.log:
        if method == "PUT" and key in manifests:
            assert {"run/config.yaml", "run/policy.npz", "run/metrics.jsonl"} <= stored
            committed = True
        if method == "PUT":
            stored.add(key)
        elif method == "DELETE":
            stored.discard(key)
        stored_manifests = stored & manifests.keys()
        assert bool(stored_manifests) == committed
        assert all(files_of(manifests[key]) <= stored for key in stored_manifests)
    assert len(manifests) >= 4
    assert set(bucket.keys("run/checkpoints/")) == files_of(last) | stored_manifests

    uploads = Counter(key for key in bucket.requests("PUT") if "/replay/" in key)
    assert set(uploads.values()) == {1}
    segments = {segment["file"]: segment for manifest in manifests.values() for segment in manifest["replay"]}
    rows = Counter()
    for segment in segments.values():
        spans = enumerate(zip(segment["starts"], segment["stops"], strict=True))
        rows.update((env, position) for env, span in spans for position in range(*span))
    assert set(rows.values()) == {1}
    held = [
        lz4.frame.decompress(bucket.get(f"run/checkpoints/{segment['file']}")) for segment in last["replay"]
    ]
    assert 600 <= sum(len(np.load(io.BytesIO(data))["kind"]) for data in held) < 1000

    assert json.loads(bucket.get("run/summary.json")) == stopped
    lines = metrics_of(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    since = len(bucket.log)
    again = train(tmp_path / "run", *settings, f"train.env_steps={stopped['env_steps'] + 128}")
    assert (again["resumed_from_updates"], again["replay_restored"]) == (
        stopped["updates"],
        stopped["transitions"][0],
    )
    assert metrics_of(tmp_path / "run")[: len(lines)] == lines
    assert not uploads.keys() & bucket.requests("PUT", since)
    for data in [*map(bucket.get, bucket.keys()), *snapshot(tmp_path / "run").values()]:
        assert SECRET.encode() not in data
        assert KEY_ID.encode() not in data


def test_a_finished_run_comes_back_as_finished_and_its_mirror_opens_as_a_run(mirrored, tmp_path, capsys):
    before = snapshot(tmp_path / "mirror")
    assert train(tmp_path / "empty", *mirrored) == summary_of(tmp_path / "run")
    assert "is already finished" in capsys.readouterr().err
    assert snapshot(tmp_path / "mirror") == before
    assert hvd_rl.load_policy(tmp_path / "mirror").act(np.zeros((1, 4))).shape == (1,)
    for name in ("policy.npz", "best_policy.npz", "metrics.jsonl", "config.yaml", "summary.json"):
        assert (
            before[name] == (tmp_path / "run" / name).read_bytes() == (tmp_path / "empty" / name).read_bytes()
        )


@pytest.mark.parametrize(
    "lost", ["mirror/policy.npz", "mirror/checkpoints/*/learner.npz", "run/metrics.jsonl"]
)
def test_what_one_side_of_a_finished_run_lacks_is_copied_again(mirrored, tmp_path, lost):
    """A host lacks the metrics if it has just become rank 0."""
    before = snapshot(tmp_path)
    max(tmp_path.glob(lost)).unlink()
    train(tmp_path / "run", *mirrored)
    assert snapshot(tmp_path) | {"mirror/mirror.json": b""} == before | {"mirror/mirror.json": b""}


@pytest.mark.parametrize("moment", ["restore", slow("fetch")])
def test_a_second_job_is_told_of_the_first_and_resumes_once_that_has_ended(
    mirrored, tmp_path, monkeypatch, moment
):
    """The first job replaces the checkpoints that the second has listed."""
    mirrored.append("checkpoint.keep=1")
    shutil.copytree(tmp_path / "mirror", tmp_path / "later")
    first = train(
        tmp_path / "run", *mirrored, "train.env_steps=1028", f"checkpoint.mirror={tmp_path / 'later'}"
    )
    read_on = getattr(Restorer, moment)

    def overtaken(*arguments):
        monkeypatch.undo()
        shutil.rmtree(tmp_path / "mirror")
        (tmp_path / "later").rename(tmp_path / "mirror")
        read_on(*arguments)

    monkeypatch.setattr(Restorer, moment, overtaken)
    with pytest.raises(hvd_rl.InputError, match="another job is training this run"):
        train(tmp_path / "second", *mirrored, "train.env_steps=1028")
    assert train(tmp_path / "second", *mirrored, "train.env_steps=1028") == first


def readable_by_others(folder):
    """Returns the names of the files in the folder that another user can reach and read."""
    names = []
    for name in snapshot(folder):
        can_reach = all((folder / parent).stat().st_mode & 0o001 for parent in Path(name).parents)
        if can_reach and (folder / name).stat().st_mode & 0o004:
            names.append(name)
    return names


def test_no_copy_is_more_readable_than_its_source(mirrored, bucket, tmp_path):
    code = "code/0123456789abcdef/net.py"
    (tmp_path / "run" / code).parent.mkdir(parents=True)
    (tmp_path / "run" / code).write_text(NETWORK)
    (tmp_path / "run/policy.npz").chmod(0o600)
    train(tmp_path / "run", *QUICK, f"checkpoint.mirror={tmp_path / 'second'}")
    train(tmp_path / "from second", *QUICK, f"checkpoint.mirror={tmp_path / 'second'}")
    for copy in (tmp_path / "second", tmp_path / "from second"):
        assert snapshot(copy).keys() - readable_by_others(copy) == {"policy.npz"}

    (tmp_path / "run").chmod(0o700)
    train(tmp_path / "run", *QUICK, f"checkpoint.mirror={tmp_path / 'third'}")
    bucket.upload(tmp_path / "second", "run")
    train(tmp_path / "from bucket", *QUICK, f"checkpoint.mirror={bucket.url('run')}")
    for copy in (tmp_path / "third", tmp_path / "from bucket"):
        assert code in snapshot(copy)
        assert readable_by_others(copy) == []
    assert not is_private_copy(tmp_path / "from bucket", code)


def test_a_policy_loads_from_a_url_and_follows_it(mirrored, bucket, tmp_path):
    bucket.upload(tmp_path / "mirror", "a run")
    observations = np.array([[0.1, -0.2, 0.03, 0.4]])
    url = bucket.url("a run")
    expected = hvd_rl.load_policy(tmp_path / "run").q_values(observations).tolist()
    assert hvd_rl.load_policy(url).q_values(observations).tolist() == expected
    assert hvd_rl.load_policy(f"{url}/", best=True).q_values(observations).tolist() == expected
    assert not [key for key in bucket.requests("GET") if "checkpoints/" in key]
    with pytest.raises(hvd_rl.InputError, match=f"Name the run's folder: {url}$"):
        hvd_rl.load_policy(f"{url}/policy.npz")
    bucket.delete("a run/best_policy.npz")
    with pytest.raises(hvd_rl.InputError, match=r"a run: has no best_policy\.npz"):
        hvd_rl.load_policy(url, best=True)
    bucket.put("a run/policy.npz", b"other")
    with pytest.raises(hvd_rl.InputError, match="is damaged"):
        hvd_rl.load_policy(url)


@pytest.mark.slow
def test_a_stale_folder_gives_way_to_the_mirror(mirrored, tmp_path):
    elsewhere = train(tmp_path / "empty", *mirrored, LONGER)
    assert (elsewhere["resumed_from_updates"], elsewhere["replay_restored"]) == (48, 1024)
    assert train(tmp_path / "run", *mirrored, LONGER) == elsewhere
    assert (tmp_path / "run/policy.npz").read_bytes() == (tmp_path / "empty/policy.npz").read_bytes()
    assert metrics_of(tmp_path / "run") == metrics_of(tmp_path / "empty")


@pytest.mark.slow
def test_work_that_the_run_went_on_without_is_set_aside_and_work_ahead_is_sent(mirrored, tmp_path, capsys):
    ahead = train(tmp_path / "run", *QUICK, "train.env_steps=1536")
    shutil.copytree(tmp_path / "mirror", tmp_path / "other mirror")
    assert train(
        tmp_path / "run", *QUICK, "train.env_steps=1536", f"checkpoint.mirror={tmp_path}/other mirror"
    )
    assert summary_of(tmp_path / "other mirror") == ahead
    policy = (tmp_path / "run/policy.npz").read_bytes()
    elsewhere = train(tmp_path / "empty", *mirrored, LONGER)
    assert train(tmp_path / "run", *mirrored, LONGER) == elsewhere
    (aside,) = (tmp_path / "run").glob("superseded-*")
    assert f"They are now in {aside}" in capsys.readouterr().err
    assert (summary_of(aside), (aside / "policy.npz").read_bytes()) == (ahead, policy)


def test_no_mirror_and_no_folder_of_another_run_is_overwritten(mirrored, tmp_path):
    train(tmp_path / "twin", *TINY)
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/config.yaml").write_text("theirs: true\n")
    shutil.copytree(tmp_path / "twin", tmp_path / "policy only", ignore=shutil.ignore_patterns("checkpoints"))
    before = snapshot(tmp_path)
    for run, changes, message in [
        ("new", ["seed=1"], r"mirror holds a different experiment:\n  seed: 0 there, 1 now"),
        ("new", ["optimizer.learning_rate=0.5", LONGER], "Add --allow-changes"),
        ("twin", [], "holds another run than .*twin does"),
        ("theirs", [], r"would overwrite its config\.yaml"),
        ("policy only", [], "holds a trained policy, which the run in .* would overwrite"),
        (
            "new",
            [f"checkpoint.mirror={tmp_path}/theirs"],
            r"is no run's mirror, and its config\.yaml would be",
        ),
        ("run", [f"checkpoint.mirror={tmp_path}/run"], "lies in the run folder"),
        ("new", [f"checkpoint.mirror={tmp_path}/new/backup"], "lies in the run folder"),
    ]:
        with pytest.raises(hvd_rl.InputError, match=message):
            train(tmp_path / run, *mirrored, *changes)
        assert snapshot(tmp_path) == before
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("victims", "data", "message"),
    [
        ("checkpoints/*/manifest.json", b"{", "its checkpoints are missing or damaged"),
        ("checkpoints/*/*", None, "its checkpoints are missing or damaged"),
        ("mirror.json", b'{"format_version": 2}', "Upgrade hvd_rl"),
        slow("checkpoints/*/learner.npz", b"", "every checkpoint is damaged"),
    ],
)
def test_a_damaged_mirror_is_not_started_afresh(mirrored, tmp_path, victims, data, message):
    (tmp_path / "mirror/summary.json").unlink()
    for file in (tmp_path / "mirror").glob(victims):
        if data is None:
            file.unlink()
        else:
            file.write_bytes(data)
    before = snapshot(tmp_path / "mirror")
    with pytest.raises(hvd_rl.InputError, match=message):
        train(tmp_path / "empty", *mirrored)
    assert snapshot(tmp_path / "mirror") == before


@pytest.mark.slow
def test_a_damaged_checkpoint_in_the_mirror_gives_way_to_the_one_before(mirrored, tmp_path, capsys):
    train(tmp_path / "run", *mirrored, LONGER)
    older, newer = sorted((tmp_path / "mirror/checkpoints").glob("0*"))
    (newer / "learner.npz").write_bytes(b"cut")
    summary = train(tmp_path / "empty", *mirrored, "train.env_steps=1536")
    assert f"Checkpoint {int(newer.name)} is damaged" in capsys.readouterr().err
    assert (summary["resumed_from_updates"], summary["replay_restored"], older.exists()) == (48, 1024, True)
    assert len(list((tmp_path / "mirror/checkpoints").glob("damaged-*/manifest.json"))) == 1
    assert train(tmp_path / "third", *mirrored, "train.env_steps=1664")["replay_restored"] == 1536


@pytest.mark.parametrize(
    ("fault", "error"),
    [("down", hvd_rl.JobError), ("AccessDenied", hvd_rl.InputError), slow("InternalError", hvd_rl.JobError)],
)
def test_a_new_run_does_not_start_without_its_mirror_and_shows_no_credential(bucket, tmp_path, fault, error):
    if fault == "down":
        bucket.stop()
    bucket.before = lambda _: (fault, f"{KEY_ID} signed http://me:hunter2@host/x?X-Amz-Signature=f00d badly")
    with pytest.raises(error, match="nothing is started without it") as raised:
        train(tmp_path / "run", *QUICK, f"checkpoint.mirror={bucket.url('run')}")
    assert not any(secret in str(raised.value) for secret in (KEY_ID, "hunter2", "f00d"))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_missing_bucket_or_one_that_takes_no_writes_is_refused_before_training(bucket, tmp_path):
    with pytest.raises(hvd_rl.InputError, match=r"mirror\.json: cannot be written: .*bucket does not exist"):
        train(tmp_path / "run", *QUICK, "checkpoint.mirror=s3://no-such-bucket/run")
    bucket.before = lambda request: request.method == "PUT" and ("AccessDenied", "Access Denied")
    with pytest.raises(hvd_rl.InputError, match="cannot be written: Access Denied"):
        train(tmp_path / "run", *QUICK, f"checkpoint.mirror={bucket.url('run')}")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_run_resumes_from_its_folder_in_an_outage_and_the_mirror_catches_up(
    mirrored, bucket, tmp_path, capsys
):
    bucket.upload(tmp_path / "mirror", "run")
    first = newest_number(bucket)
    bucket.stop()

    def act(number):
        if number == first + 5:
            bucket.start()
        return number > first + 5 and newest_number(bucket) > first

    summary = train_with(
        act, tmp_path / "run", *EVERY_ROUND, ENDLESS, f"checkpoint.mirror={bucket.url('run')}"
    )
    output = capsys.readouterr().err
    assert (output.count("warning: The mirror is delayed"), output.count("the mirror has caught up")) == (
        1,
        1,
    )
    last = manifests_in(bucket)[0]
    assert (summary["resumed_from_updates"], last["progress"]["updates"]) == (48, summary["updates"])
    assert files_of(last) <= set(bucket.keys())


@pytest.mark.slow
def test_a_job_that_ends_in_an_outage_says_so_and_the_same_command_sends_the_rest(
    bucket, tmp_path, monkeypatch
):
    monkeypatch.setattr(RemoteSync, "finish", lambda mirror: mirror.uploader.finish(patience_seconds=8))
    settings = [*EVERY_ROUND, f"checkpoint.mirror={bucket.url('run')}"]

    def stop_the_server(number):
        if number == 1:
            bucket.stop()

    with pytest.raises(hvd_rl.JobError, match="The same command there sends the rest"):
        train_with(stop_the_server, tmp_path / "run", *settings)
    bucket.start()
    summary = train(tmp_path / "run", *settings)
    assert summary == summary_of(tmp_path / "run") == json.loads(bucket.get("run/summary.json"))
    assert summary["status"] == "finished"
    assert train(tmp_path / "empty", *settings, LONGER)["replay_restored"] == 1024


@pytest.mark.slow
def test_a_slow_mirror_skips_checkpoints_and_needs_no_round_to_commit_one(bucket, tmp_path):
    bucket.before = lambda request: time.sleep(0.1 if request.method == "PUT" else 0)

    def act(number):
        if number == 1:
            wait_for(lambda: newest_number(bucket) == 1, 20)
        return number > 12 and newest_number(bucket) > 2

    settings = [*EVERY_ROUND, ENDLESS, "checkpoint.keep=1", "replay.capacity=300"]
    summary = train_with(act, tmp_path / "run", *settings, f"checkpoint.mirror={bucket.url('run')}")
    (last,) = manifests_in(bucket)
    assert last["progress"]["updates"] == summary["updates"]
    assert len([key for key in bucket.requests("PUT") if key.endswith("manifest.json")]) < last["number"] - 1
    assert [path.name for path in (tmp_path / "run/checkpoints").glob("0*/manifest.json")] == [
        "manifest.json"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("event", ["emptied", "taken over"])
def test_an_emptied_mirror_is_filled_again_and_one_that_is_taken_over_is_left(bucket, tmp_path, event):
    marks = []

    def act(number):
        if number == 1:
            wait_for(lambda: json.loads(bucket.get("run/mirror.json"))["trained"])
            record = json.loads(bucket.get("run/mirror.json")) | {"job_id": "another"}
            if event == "emptied":
                keys = bucket.keys()
                for key in keys:
                    bucket.delete(key)
            else:
                bucket.put("run/mirror.json", json.dumps(record))
            marks.append(len(bucket.log))

    settings = [*EVERY_ROUND, f"checkpoint.mirror={bucket.url('run')}"]
    if event == "emptied":
        train_with(act, tmp_path / "run", *settings)
        last = manifests_in(bucket)[0]
        assert files_of(last) <= set(bucket.keys())
        assert last["progress"]["updates"] == 48
    else:
        with pytest.raises(hvd_rl.JobError, match=r"(?s)taken it over.*with another checkpoint\.mirror"):
            train_with(act, tmp_path / "run", *settings)
        assert summary_of(tmp_path / "run")["status"] == "stopped"
        train(tmp_path / "run", *settings, f"checkpoint.mirror={tmp_path / 'own'}")
        assert summary_of(tmp_path / "own")["status"] == summary_of(tmp_path / "run")["status"] == "finished"
        assert bucket.requests("PUT", marks[0]) + bucket.requests("DELETE", marks[0]) == []


@pytest.mark.slow
def test_a_failed_job_leaves_its_checkpoint_and_cause_or_else_a_mirror_for_the_next_try(tmp_path):
    settings = [*QUICK, f"checkpoint.mirror={tmp_path / 'mirror'}"]
    with pytest.raises(hvd_rl.JobError, match="not finite"):
        train(tmp_path / "run", *settings, "optimizer.learning_rate=1e30", "optimizer.max_gradient_norm=null")
    assert summary_of(tmp_path / "mirror")["status"] == "failed"
    with pytest.raises(hvd_rl.JobError, match="ZeroDivisionError"):
        train_with(
            lambda number: 1 / (4 - number) > 9, tmp_path / "run", *settings, "checkpoint.every_seconds=0"
        )
    assert "ZeroDivisionError" in summary_of(tmp_path / "mirror")["error"]
    assert train(tmp_path / "empty", *settings)["replay_restored"] == 512


@pytest.mark.slow
def test_the_users_code_travels_with_the_policy_and_needs_trust(bucket, tmp_path):
    code = tmp_path / "net.py"
    code.write_text(NETWORK)
    settings = [*TINY, *factory("Counting", endings=[[5, True]]), f"agent.network={code}:torso"]
    train(tmp_path / "run", *settings, f"checkpoint.mirror={bucket.url('run')}")
    observations = np.array([[1.0, 2.0, 3.0]])
    expected = hvd_rl.load_policy(tmp_path / "run", trust_code=True).q_values(observations).tolist()
    code.unlink()
    with pytest.raises(hvd_rl.InputError, match="--trust-code"):
        hvd_rl.load_policy(bucket.url("run"))
    assert hvd_rl.load_policy(bucket.url("run"), trust_code=True).q_values(observations).tolist() == expected


@pytest.mark.slow
def test_a_run_of_the_first_release_gains_a_mirror(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "data/run_format_1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    config = tmp_path / "run/config.yaml"
    mirror = f"checkpoint.mirror={tmp_path / 'mirror'}"
    hvd_rl.train(hvd_rl.load_config(config, [mirror]), tmp_path / "run")
    longer = hvd_rl.load_config(config, [mirror, LONGER])
    summary = hvd_rl.train(longer, tmp_path / "empty")
    assert (summary["replay_restored"], hvd_rl.train(longer, tmp_path / "run")) == (1024, summary)
