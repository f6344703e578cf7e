"""The MPIJob manifest. Its launcher's script runs in `tests/cluster/test_orchestrators.py`."""

import copy

import jsonschema
import kubernetes_validate
import pytest
from ruamel.yaml import YAML

import hvd_rl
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
