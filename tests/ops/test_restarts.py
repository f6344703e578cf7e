"""`supervise --restarts` and `--hosts-command`. Shell scripts stand in for jobs, but in the long tests."""

import signal
import time

import psutil
import pytest

from hvd_rl.errors import InputError
from hvd_rl.ops.supervision.live_hosts import in_earlier_order, parse_hosts
from tests.support.jobs import BIN, QUICK, Job, factory, run, summary_of, the_error, train, wait_for


def supervised(folder, script, *options, status):
    """Returns the job, and the arguments of each start. The script finds the number of its start in $n."""
    counting = 'echo "$@" >> starts; n=$(wc -l < starts); '
    placeholders = ["{ranks}", "{hosts}"] if "--hosts-command" in options else []
    job = run(
        "supervise", *options, "sh", "-c", counting + script, "sh", *placeholders, status=status, cwd=folder
    )
    return job, (folder / "starts").read_text().splitlines()


def test_a_failed_command_starts_again_until_it_succeeds_or_the_restarts_are_spent(tmp_path):
    job, starts = supervised(tmp_path, "echo try $n >&2; [ $n = 2 ]", "--restarts", 5, status=0)
    assert len(starts) == 2
    assert job.err == "try 1\nsupervise: restart 1 of 5, in 1 s\ntry 2\n"
    job, starts = supervised(tmp_path, "kill -KILL $$", "--restarts", 1, status=137)
    assert len(starts) == 4
    assert "giving up, since --restarts is 1" in job.err


def test_a_restart_ends_what_the_command_left_and_spares_what_the_shell_had_started(tmp_path):
    command = "sleep 60 >&- 2>&- & echo $! >> left; [ $(wc -l < left) = 2 ]"
    script = (
        f"sleep 60 >&- 2>&- & echo $! > server; exec {BIN}/hvd-rl supervise --restarts 1 sh -c '{command}'"
    )
    with Job("-c", script, program="/bin/sh", cwd=tmp_path) as job:
        assert job.process.wait(60) == 0
        assert psutil.Process(int((tmp_path / "server").read_text())).status() == psutil.STATUS_SLEEPING
        assert not psutil.pid_exists(int((tmp_path / "left").read_text().split()[0]))


@pytest.mark.parametrize(
    ("script", "status"),
    [("exit 2", 2), ("echo 'Exit code: 2' >&2; exit 1", 2)],
    ids=["mpirun", "horovodrun"],
)
def test_bad_input_is_not_tried_again(tmp_path, script, status):
    assert len(supervised(tmp_path, script, "--restarts", 5, status=status)[1]) == 1


def test_a_stop_that_the_user_asked_for_is_known_by_a_real_jobs_words(tmp_path, capsys):
    class Stopping:
        def on_metrics(self, metrics):
            return True

    train(tmp_path / "run", *QUICK, callbacks=[Stopping()])
    (tmp_path / "said").write_text(
        "".join(f"[0]<stderr>:{line}\n" for line in capsys.readouterr().err.splitlines())
    )
    assert len(supervised(tmp_path, "cat said >&2; exit 1", "--restarts", 5, status=75)[1]) == 1


def test_the_hosts_fill_the_command_and_those_that_stay_keep_their_places(tmp_path):
    (tmp_path / "alive").write_text("alpha:2\nbeta:1\ngamma:4\n")
    script = "printf 'delta:1\\ngamma:4\\nalpha:2\\n' > alive; [ $n = 2 ]"
    _, starts = supervised(tmp_path, script, "--restarts", 1, "--hosts-command", "cat alive", status=0)
    assert starts == ["7 alpha:2,beta:1,gamma:4", "7 alpha:2,gamma:4,delta:1"]


def test_a_list_of_hosts_is_read_as_people_and_tools_write_it():
    text = "# the pool\r\n alpha : 2 \r\n\r\n10.0.0.7\nb-1.example slots=8 # spot\nalpha:2\ndrained:0"
    assert parse_hosts(text) == {"alpha": 2, "10.0.0.7": 1, "b-1.example": 8}
    assert list(in_earlier_order({"c": 1, "a": 3}, {"a": 1, "b": 1}).items()) == [("a", 3), ("c", 1)]


@pytest.mark.parametrize("line", ["a:two", "a;touch x:1", "-oProxyCommand:1", "a:1,b:1", "$(id):1", "ok:2"])
def test_a_line_that_is_no_host_is_named(line):
    with pytest.raises(InputError, match="--hosts-command: line 2: "):
        parse_hosts(f"ok:1\n{line}\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--hosts-command", "echo a:1", "true"], "neither {hosts} nor {ranks}"),
        (["--restarts", 1, "echo", "{hosts}"], "only --hosts-command can fill"),
        (["--hosts-command", "exit 3", "echo", "{hosts}"], "ended with the status 3"),
        (["--hosts-command", "yes a:1", "echo", "{hosts}"], "printed more than"),
    ],
)
def test_a_wrong_command_line_starts_nothing(arguments, words):
    job = run("supervise", *arguments, status=2)
    assert words in the_error(job)
    assert not job.out


def test_a_signal_during_the_pause_ends_it_all(tmp_path):
    with Job("supervise", "--restarts", 9, "sh", "-c", "echo >> starts; exit 1", cwd=tmp_path) as job:
        job.process.stderr.readline()
        job.process.send_signal(signal.SIGTERM)
        assert job.finish(10).status == 75
    assert (tmp_path / "starts").read_text() == "\n"


@pytest.mark.slow
def test_restarts_without_progress_pause_ever_longer_and_then_end(tmp_path):
    began = time.monotonic()
    job, starts = supervised(tmp_path, "exit 1", "--restarts", 100, status=1)
    assert len(starts) == 4
    assert time.monotonic() - began > 1 + 2 + 4
    assert "3 restarts in a row have reached no new checkpoint" in job.err


def training(folder, *more):
    settings = [
        *QUICK,
        *factory("Forever", sleep=0.004),
        "evaluation.max_episode_steps=5",
        "cluster.threads=1",
    ]
    return [
        BIN / "hvd-rl",
        "train",
        "cartpole",
        *settings,
        "checkpoint.every_seconds=0",
        *more,
        "--run",
        folder,
    ]


def checkpoints_in(job, folder):
    assert job.process.poll() is None, job.finish().err
    return max((int(path.name) for path in folder.glob("checkpoints/*") if path.name.isdigit()), default=0)


@pytest.mark.slow
def test_a_job_goes_on_after_more_losses_than_would_be_allowed_without_progress(tmp_path):
    command = [BIN / "horovodrun", "-np", 2, *training(tmp_path, "train.env_steps=6144")]
    with Job("supervise", "--restarts", 9, *command) as job:
        for loss in range(5):
            goal = checkpoints_in(job, tmp_path) + 4
            wait_for(lambda goal=goal: checkpoints_in(job, tmp_path) >= goal)
            job.rank(loss % 2).send_signal(signal.SIGTERM if loss == 2 else signal.SIGKILL)
        assert job.finish().status == 0, job.err
    assert job.err.count("supervise: restart") == 5
    assert summary_of(tmp_path)["env_steps"] == 6144


@pytest.mark.slow
def test_a_stop_file_and_bad_input_end_a_real_job_for_good(tmp_path):
    launcher = ["supervise", "--restarts", 3, BIN / "horovodrun", "-np", 2]
    with Job(*launcher, *training(tmp_path, "train.env_steps=1_000_000")) as job:
        wait_for(lambda: checkpoints_in(job, tmp_path))
        (tmp_path / "STOP").touch()
        assert job.finish().status == 75, job.err
    assert "supervise: restart" not in job.err
    assert (
        "no restart, since the input is wrong" in run(*launcher, *training(tmp_path, "seed=5"), status=2).err
    )


@pytest.mark.slow
def test_a_job_that_cannot_use_more_ranks_goes_on_at_its_size(tmp_path):
    alive = tmp_path / "alive"
    alive.write_text("localhost:2")
    launcher = ["--hosts-command", f"cat {alive}", BIN / "horovodrun", "-np", "{ranks}", "-H", "{hosts}"]
    with Job(
        "supervise", *launcher, *training(tmp_path / "run", "actors.envs=2", "train.env_steps=4096")
    ) as job:
        wait_for(lambda: checkpoints_in(job, tmp_path / "run"))
        alive.write_text("localhost:3")
        assert job.finish().status == 0, job.err
    assert job.err.count("supervise: starting") == 3
    assert "the larger job was refused, so it stays at 2 ranks" in job.err
