import json

from hvd_rl.runs.metrics import MetricsLog


def test_an_evaluation_that_a_resumed_job_repeats_replaces_the_first(tmp_path):
    where = {"env_steps": 256, "updates": 4}
    log = MetricsLog(tmp_path, 0, (0, 0), 0)
    log.write(256, where | {"seconds": 1, "train/loss": 0.5})
    log.write(256, where | {"seconds": 2, "eval/return": 5})
    log = MetricsLog(tmp_path, 1, (256, 4), 256)
    log.write(256, where | {"seconds": 3, "eval/return": 7})
    log.write(512, {"env_steps": 512, "updates": 4, "seconds": 4, "eval/return": 9})
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert ([line.get("eval/return") for line in lines], log.lines) == ([None, 7, 9], 3)
