"""The MPIJob manifest. Its launcher's script runs with a real ssh and MPI in `tests/cluster/test_orchestrators.py`."""

import copy
import os
import subprocess

import jsonschema
import kubernetes_validate
import pytest
from ruamel.yaml import YAML

import hvd_rl
from tests.cluster.programs import write_program
from tests.support.jobs import ROOT

MANIFEST = YAML(typ="safe").load(ROOT / "scripts/mpijob.yaml")


def record(*required, **fields):
    return {"type": "object", "properties": fields, "required": list(required), "additionalProperties": False}


# The fields of kubeflow.org/v2beta1 around the pod templates, which are Kubernetes' own.
COUNT = {"type": "integer", "minimum": 0}
TEXT = {"type": "string"}
REPLICAS = record(
    "template", replicas=COUNT, restartPolicy={"enum": ["Never", "OnFailure"]}, template={"type": "object"}
)
POLICY = record(
    cleanPodPolicy={"enum": ["None", "Running", "All"]},
    **dict.fromkeys(["backoffLimit", "activeDeadlineSeconds", "ttlSecondsAfterFinished"], COUNT),
)
SPEC = record(
    "mpiReplicaSpecs",
    mpiReplicaSpecs=record("Launcher", Launcher=REPLICAS, Worker=REPLICAS),
    slotsPerWorker=COUNT,
    runLauncherAsWorker={"type": "boolean"},
    sshAuthMountPath=TEXT,
    runPolicy=POLICY,
)
MPIJOB = record(
    "apiVersion",
    "kind",
    "spec",
    apiVersion={"const": "kubeflow.org/v2beta1"},
    kind={"const": "MPIJob"},
    metadata={"type": "object"},
    spec=SPEC,
)


def validate(manifest):
    jsonschema.validate(manifest, MPIJOB)
    for replicas in manifest["spec"]["mpiReplicaSpecs"].values():
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": manifest["metadata"], **replicas["template"]}
        kubernetes_validate.validate(pod, kubernetes_validate.latest_version(), strict=True)


def test_the_manifest_fits_the_schema_and_a_misspelt_one_does_not():
    validate(MANIFEST)
    wrong = copy.deepcopy(MANIFEST)
    wrong["spec"]["mpiReplicaSpecs"]["Worker"]["template"]["spec"]["containers"][0]["volumeMount"] = []
    with pytest.raises(jsonschema.ValidationError, match="volumeMount"):
        validate(wrong)


def test_its_settings_exist_and_its_slots_are_its_gpus():
    launcher, worker = (
        spec["template"]["spec"]["containers"][0] for spec in MANIFEST["spec"]["mpiReplicaSpecs"].values()
    )
    _, _, preset, *settings, _ = launcher["args"]
    assert hvd_rl.load_config(preset, settings).checkpoint.mirror
    assert int(worker["resources"]["limits"]["nvidia.com/gpu"]) == MANIFEST["spec"]["slotsPerWorker"]


def launch(folder, env, *, ssh, mpirun):
    """Runs the launcher's script with stand-ins for its two programs."""
    write_program(folder / "ssh", ssh)
    write_program(folder / "mpirun", mpirun)
    (folder / "hostfile").write_text("worker-0 slots=4\nworker-1.job.svc slots=4\n")
    (container,) = MANIFEST["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]["spec"]["containers"]
    variables = {variable["name"]: variable["value"] for variable in container["env"]}
    variables["PATH"] = f"{folder}:{os.environ['PATH']}"
    variables["OMPI_MCA_orte_default_hostfile"] = str(folder / "hostfile")
    return subprocess.run(
        container["command"], env=variables | env, capture_output=True, text=True, timeout=60
    )


def test_a_failed_worker_is_restarted_and_one_that_stays_away_fails_the_attempt(tmp_path):
    assert MANIFEST["spec"]["mpiReplicaSpecs"]["Worker"]["restartPolicy"] == "OnFailure"
    attempt = launch(tmp_path, {"WAIT_SECONDS": "0"}, ssh='[ "$4" = worker-0 ]', mpirun="echo started")
    assert (attempt.returncode, attempt.stdout) == (1, "")
    assert "worker-1.job.svc did not answer" in attempt.stderr


def test_a_launcher_that_is_a_worker_does_not_wait_for_its_own_sshd(tmp_path):
    env = {"WAIT_SECONDS": "0", "HOSTNAME": "worker-1"}
    attempt = launch(tmp_path, env, ssh='[ "$4" = worker-0 ]', mpirun="echo started")
    assert (attempt.returncode, attempt.stdout) == (0, "started\n")


def test_the_ranks_get_every_variable_of_the_secret_and_the_command_line_only_its_name(tmp_path):
    (container,) = MANIFEST["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]["spec"]["containers"]
    secret = {container["envFrom"][0]["prefix"] + "SIM_TOKEN": "two words"}
    attempt = launch(tmp_path, secret, ssh="true", mpirun='echo "$*"; echo "$SIM_TOKEN"')
    assert attempt.stdout.splitlines() == ["--bind-to none -x PATH -x SIM_TOKEN", "two words"]
