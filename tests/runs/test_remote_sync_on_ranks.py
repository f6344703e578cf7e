"""`checkpoint.mirror` under horovodrun, with machines that vanish and a server that does."""

import json
import random
import shutil
import signal
import threading
import time
from collections import Counter

import pytest

from tests.runs.mirrors import ENDLESS, files_of, manifests_in, newest_number
from tests.support.jobs import (
    BIN,
    PROGRAMS,
    QUICK,
    Job,
    factory,
    metrics_of,
    run,
    run_script,
    summary_of,
    the_error,
    train_each,
    wait_for,
)

pytestmark = pytest.mark.slow
COUNTING = [
    *QUICK,
    *factory("Counting", endings=[[5, True], [9, False]]),
    "actors.envs=6",
    "actors.processes=3",
    "replay.capacity=3000",
    "replay.prioritized=true",
    ENDLESS,
]


def test_a_job_killed_at_ten_random_moments_resumes_whole_on_empty_machines(bucket, tmp_path):
    settings = [*COUNTING, "checkpoint.every_seconds=0.2", f"checkpoint.mirror={bucket.url('run')}"]
    generator = random.Random(0)
    folder = tmp_path / "run"
    updates = 0
    writes = ["/replay/", "learner.npz", "priorities-1", "policy.npz", "manifest.json"]
    moments = [*(("PUT", word) for word in writes), ("DELETE", "manifest.json"), ("DELETE", "/replay/")]
    for attempt, moment in enumerate(generator.sample([*moments, None, None, None], 10)):
        start = newest_number(bucket)
        reached = threading.Event()
        killed = threading.Event()

        def hold(request, moment=moment, reached=reached, killed=killed):
            method, part_of_key = moment
            if request.method == method and part_of_key in request.key and not killed.is_set():
                reached.set()
                killed.wait(30)
                return "InternalError", "The client is gone"

        with Job("train", "cartpole", *settings, "--run", folder, ranks=2):
            wait_for(lambda start=start: time.sleep(0.1) or newest_number(bucket) > start)
            time.sleep(generator.uniform(0, 1.5))
            if moment:
                bucket.before = hold
                assert reached.wait(60)
        killed.set()
        time.sleep(0.5)
        shutil.rmtree(folder)
        last = manifests_in(bucket)[0]
        since = len(bucket.log)
        assert last["progress"]["updates"] >= updates
        updates = last["progress"]["updates"]
        held = run_script("resumed_replay.py", json.dumps(settings), folder, ranks=1 + attempt % 3)
        assert held["progress"] == [last["progress"]["env_steps"], updates]
        assert len(held["transitions"]) == last["transitions"] > 0
        for _, _, observation, action, reward, next_observation, priority in held["transitions"]:
            assert (reward, next_observation) == (
                10 * observation[1] + observation[2] + (action - 1) / 4,
                [*observation[:2], observation[2] + 1],
            )
            assert priority > 0
        fetched = Counter(
            key for key in bucket.requests("GET", since) if key.endswith((".lz4", "learner.npz"))
        )
        assert fetched == Counter(files_of(last))
        shutil.rmtree(folder)
    assert updates > 100
    assert max(Counter(key for key in bucket.requests("PUT") if "/replay/" in key).values()) == 1


def test_with_the_server_down_for_a_minute_training_goes_on_and_the_mirror_catches_up(bucket, tmp_path):
    settings = [*QUICK, ENDLESS, *factory("Uneven"), "actors.processes=2"]
    settings += ["checkpoint.every_seconds=2", f"checkpoint.mirror={bucket.url('run')}"]
    folder = tmp_path / "run"
    usual_retries = {"AWS_MAX_ATTEMPTS": "5"}

    def local_number():
        return max(int(file.parent.name) for file in folder.glob("checkpoints/0*/manifest.json"))

    with Job("train", "cartpole", *settings, "--run", folder, ranks=2, env=usual_retries) as job:
        wait_for(lambda: time.sleep(0.2) or newest_number(bucket) > 4)  # by when compiling is over
        bucket.stop()
        numbers = [local_number()]
        for _ in range(6):
            time.sleep(10)
            numbers.append(local_number())
        assert numbers == sorted(set(numbers))
        assert len(list(folder.glob("checkpoints/0*"))) <= 4
        bucket.start()
        wait_for(lambda: time.sleep(0.2) or newest_number(bucket) >= numbers[-1], 60)
        job.process.send_signal(signal.SIGTERM)
        job.finish()
    assert (job.err.count("warning: The mirror is delayed"), job.err.count("has caught up")) == (1, 1)
    summary = summary_of(folder)
    last = manifests_in(bucket)[0]
    assert (summary["status"], summary["updates"]) == ("stopped", last["progress"]["updates"])
    assert files_of(last) <= set(bucket.keys())
    assert bucket.get("run/metrics.jsonl") == (folder / "metrics.jsonl").read_bytes()


def test_hosts_without_a_shared_disk_each_fetch_their_share_whatever_one_has_kept(bucket, tmp_path):
    settings = [*QUICK, "replay.prioritized=true", f"checkpoint.mirror={bucket.url('run')}"]

    def job(hosts, steps, *overrides):
        return [
            ["cartpole", [*settings, f"train.env_steps={steps}", *overrides], tmp_path / hosts / "host{rank}"]
        ]

    first, second = train_each(job("a", 1024) + job("b", 1280), 2)
    assert (second["resumed_from_updates"], second["replay_restored"]) == (first["updates"], 1024)
    for rank in (0, 1):
        segments = manifests_in(bucket)[0]["replay"]
        share = {segment["file"] for segment in segments if segment["first_env"] == 2 * rank}
        root = tmp_path / f"b/host{rank}/checkpoints"
        assert {str(file.relative_to(root)) for file in root.glob("replay/*")} == share
        assert len(share) == 2
    # These hosts' folders are finished, stale, and have another rank's rows.
    shutil.copytree(tmp_path / "a/host1", tmp_path / "c/host0")
    shutil.copytree(tmp_path / "a/host0", tmp_path / "d/host1")
    third, fourth = train_each(job("c", 1536) + job("d", 1792), 2)
    assert (third["replay_restored"], fourth["replay_restored"]) == (1280, 1536)
    assert fourth["resumed_from_updates"] == third["updates"]
    assert [line["env_steps"] for line in metrics_of(tmp_path / "d/host0") if "eval/return" in line] == [
        *range(1024, 1793, 256)
    ]

    # One host got further than the mirror, but the rows of the other are gone with it.
    shutil.copytree(tmp_path / "d/host1", tmp_path / "e/host1")
    script = [PROGRAMS / "train_each.py", json.dumps(job("e", 2048), default=str)]
    train_each(job("d", 2048, "checkpoint.mirror=null"), 2)
    shutil.rmtree(tmp_path / "d/host0")
    assert train_each(job("d", 2304), 2)[0]["replay_restored"] == 1792

    bucket.stop()
    assert "nothing is started without it" in run(*script, ranks=2, program="python", status=1).err


def test_ranks_that_do_not_reach_the_same_mirror_are_refused(tmp_path):
    mirror = "checkpoint.mirror=/proc/self/cwd/mirror"
    script = f"mkdir $HOROVOD_RANK; cd $HOROVOD_RANK; exec {BIN}/hvd-rl train cartpole {mirror} train.env_steps=256"
    (tmp_path / "rank.sh").write_text(script)
    job = run(tmp_path / "rank.sh", ranks=2, program="/bin/sh", cwd=tmp_path, status=1)
    assert "All hosts have to reach the same place" in the_error(job)


def test_each_run_of_a_sweep_has_its_own_mirror(bucket, tmp_path):
    words = ["sweep", "cartpole", *QUICK, f"checkpoint.mirror={bucket.url('sweep')}", "--seeds", 2, "--run"]
    run(*words, tmp_path / "a")
    run(*words, tmp_path / "b")
    for name in ("seed=0", "seed=1"):
        assert summary_of(tmp_path / "b" / name) == summary_of(tmp_path / "a" / name)
        assert json.loads(bucket.get(f"sweep/{name}/summary.json")) == summary_of(tmp_path / "a" / name)


def test_hosts_that_swap_their_ranks_keep_the_replay_and_the_metrics(tmp_path):
    settings = [*QUICK, "train.warmup_env_steps=1024", f"checkpoint.mirror={tmp_path / 'mirror'}"]
    for rank in (0, 1):
        (tmp_path / f"first{rank}").mkdir()
        (tmp_path / f"then{1 - rank}").symlink_to(tmp_path / f"first{rank}")
    jobs = [("first{rank}", 256), ("then{rank}", 512), ("first{rank}", 512)]
    runs = [["cartpole", [*settings, f"train.env_steps={steps}"], tmp_path / name] for name, steps in jobs]
    assert [summary["replay_restored"] for summary in train_each(runs, 2)] == [0, 256, 256]
    assert [line["env_steps"] for line in metrics_of(tmp_path / "mirror") if "eval/return" in line] == [
        256,
        512,
    ]
