"""SageMaker's mpirun line and the MPIJob's launcher, on two hosts that share no disk."""

import json
import shutil
import signal

import pytest
from ruamel.yaml import YAML

from hvd_rl.runs.policy_file import read_policy
from tests.cluster.hosts import SLEEPY
from tests.cluster.programs import SYSTEM_PATH, call
from tests.support.jobs import ROOT, summary_of, wait_for

pytestmark = pytest.mark.slow
SETTINGS = [*SLEEPY, "train.env_steps=8192", "checkpoint.every_seconds=1", "checkpoint.keep=3"]
# As sagemaker-training 5.1 writes it, less the variables for NCCL and its own gethostname.
MPIRUN = [
    *("mpirun", "--host", "alpha,beta", "-np", 2, "--allow-run-as-root", "--display-map", "--tag-output"),
    *("-mca", "btl_tcp_if_include", "eth0", "-mca", "oob_tcp_if_include", "eth0"),
    *("-mca", "plm_rsh_no_tree_spawn", 1, "-bind-to", "none", "-map-by", "slot", "-mca", "pml", "ob1"),
    *("-mca", "btl", "^openib", "-mca", "orte_abort_on_non_zero_status", 1),
    *("-mca", "btl_vader_single_copy_mechanism", "none", "-x", "PATH", "-x", "PYTHONPATH"),
]


def has_checkpoint(job, run, number):
    assert job.process.poll() is None, job.finish().err
    return any(int(file.parent.name) >= number for file in run.glob("checkpoints/0*/manifest.json"))


def sagemaker_job(hosts, flavoured, *settings):
    values = {"config": "cartpole"} | dict(word.split("=", 1) for word in settings)
    env = {"SM_HOSTS": '["alpha","beta"]', "SM_HPS": json.dumps(values), "SM_CURRENT_HOST": "alpha"}
    env |= {"SM_MODEL_DIR": f"{hosts[0].local}/model", "SM_OUTPUT_DIR": f"{hosts[0].local}/output"}
    program = [flavoured / "python", "-m", "mpi4py", ROOT / "scripts/sagemaker/train.py"]
    arguments = [word for name, value in values.items() for word in (f"--{name}", value)]
    passed = [word for name in env for word in ("-x", name)]
    return hosts[0].start(
        "hvd-rl", "supervise", *MPIRUN, *passed, *program, *arguments, env=env, programs=flavoured
    )


def test_sagemaker_resumes_after_a_preemption_whose_last_upload_is_incomplete(flavoured, hosts, folder):
    call(flavoured / "python", "-m", "pip", "install", "mpi4py", seconds=900)
    with sagemaker_job(hosts, flavoured, *SETTINGS) as job:
        wait_for(lambda: has_checkpoint(job, hosts[0].disk / "checkpoints", 4), 600)
        job.process.send_signal(signal.SIGTERM)
        assert job.finish().status == 75, job.err
    bucket = folder / "bucket"
    for host in reversed(hosts):
        shutil.copytree(host.disk / "checkpoints", bucket, dirs_exist_ok=True)
    *_, whole, newest = (
        json.loads(file.read_text())["checkpoint"]
        for file in sorted(bucket.glob("checkpoints/*/manifest.json"))
    )
    # A stop that comes right after a checkpoint adds no rows.
    *_, lost = newest["learner"], *(entry for entry in newest["replay"] if entry not in whole["replay"])
    (bucket / "checkpoints" / lost["file"]).unlink()
    for host in hosts:
        for name in ("checkpoints", "model"):
            shutil.rmtree(host.disk / name, ignore_errors=True)
        shutil.copytree(bucket, host.disk / "checkpoints")

    with sagemaker_job(hosts, flavoured, *SETTINGS) as job:
        assert job.finish(600).status == 0, job.err
    summary = summary_of(hosts[0].disk / "model")
    assert (summary["status"], summary["world_size"], summary["env_steps"]) == ("finished", 2, 8192)
    assert summary["resumed_from_updates"] == whole["progress"]["updates"] > 0
    assert summary["replay_restored"] == whole["transitions"]
    assert read_policy(hosts[0].disk / "model/policy.npz").digest == summary["weights_sha256"][1]

    with sagemaker_job(hosts, flavoured, *SETTINGS, "agent.gamma=0.5") as job:
        assert job.finish(600).status == 2, job.err
    assert "agent.gamma" in (hosts[0].disk / "output/failure").read_text()[:1024]


def test_the_mpijobs_launcher_outlasts_a_preempted_worker_and_ends_on_an_error(flavoured, hosts, folder):
    launcher, worker = hosts
    manifest = YAML(typ="safe").load(ROOT / "scripts/mpijob.yaml")
    script = manifest["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]["spec"]["containers"][0]["command"]
    (folder / "hostfile").write_text("beta slots=2\n")
    with (folder / "ssh_config").open("a") as ssh_config:
        ssh_config.write("Port 2222\n")
    settings = f"HostKey={folder}/host-key", f"AuthorizedKeysFile={folder}/key.pub", "StrictModes=no"
    settings += "PidFile=none", f"SetEnv=PYTHONPATH={ROOT} HOME={folder}"
    sshd = [shutil.which("sshd", path=SYSTEM_PATH), "-De", "-f", "/dev/null", "-p", 2222]
    pod = ["hvd-rl", "supervise", *sshd, *(f"-o{setting}" for setting in settings)]
    env = {"OMPI_MCA_orte_default_hostfile": str(folder / "hostfile"), "OMPI_ALLOW_RUN_AS_ROOT": "1"}
    env |= {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "WAIT_SECONDS": "900"}
    mirror = folder / "mirror"
    run = worker.disk / "run"
    train = ["hvd-rl", "train", "cartpole", *SETTINGS, f"checkpoint.mirror={mirror}"]
    train += [f"--run={worker.local}/run"]

    with launcher.start(*script, *train, env=env, programs=flavoured) as job:
        with worker.start(*pod) as first:
            wait_for(lambda: has_checkpoint(job, run, 3), 600)
            first.process.send_signal(signal.SIGTERM)
            first.process.wait(120)
        stopped = summary_of(run)
        assert stopped["stop_reason"] == "SIGTERM"
        shutil.rmtree(run)
        with worker.start(*pod):
            assert job.finish(600).status == 0, job.err
            assert summary_of(run)["status"] == "finished"
            assert summary_of(run)["resumed_from_updates"] == stopped["updates"] > 0
            with launcher.start(*script, *train, "agent.gamma=0.5", env=env, programs=flavoured) as wrong:
                assert wrong.finish(600).status == 2, wrong.err
