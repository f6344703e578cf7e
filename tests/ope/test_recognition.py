"""A run knows its episodes again, however their log has been changed, and takes no others for them."""

import numpy as np
import pandas as pd
import pytest

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import DatasetSettings
from hvd_rl.console import Console
from hvd_rl.ope.recognition import recognize, record_episodes
from hvd_rl.replay.holdout import hold_out
from hvd_rl.replay.offline_data import load_data

ROWS = 2000
SHARES = {"validation_fraction": 0.15, "verdict_fraction": 0.15}


def offers(seed, count=ROWS, *, rich=True, ids=None, dated=False):
    """Returns one-step rows. Without `rich` features they take only 12 different values."""
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame({"plan": generator.choice(["basic", "plus"], count)})
    if rich:
        frame[["age", "visits", "spend"]] = generator.normal(size=(count, 3))
    frame["action"] = generator.choice(["call", "mail", "none"], count)
    frame["reward"] = generator.normal(size=count) if rich else generator.integers(0, 2, count)
    frame["terminated"] = True
    if ids:
        frame["episode"] = [f"C{seed}-{row}" for row in range(count)] if ids == "own" else np.arange(count)
    if dated:
        seconds = np.sort(generator.choice(30 * 86_400, count, replace=False)) + seed * 30 * 86_400
        frame["timestamp"] = pd.Timestamp("2025-01-01") + pd.to_timedelta(seconds, "s")
    return frame.assign(row=[f"{seed}-{row}" for row in range(count)])


def loaded(frame, file, task=None, **settings):
    table = frame.drop(columns="row")
    table.to_parquet(file, index=False) if file.suffix == ".parquet" else table.to_csv(file, index=False)
    dataset = DatasetSettings(path=str(file), **SHARES | settings)
    return load_data(dataset, Coordinator(Ranks()), Console(speaks=False), task, "the policy", task), dataset


def first_rows(frame, data, chosen=True):
    """Returns the `row` of each episode's first step."""
    arrays = data.shard.arrays
    return frame["row"].to_numpy()[arrays["table_row"][(arrays["depth"] == 1) & chosen]]


def seen_and_found(first, later, folder, suffix="csv"):
    """Returns the rows that a run on the first log has seen, and those that it finds in the later one."""
    data, settings = loaded(first, folder / "first.csv")
    is_seen = hold_out(data, settings, Ranks()).seen(picks=True)
    later_data, _ = loaded(later, folder / f"later.{suffix}", data.task)
    recognized = recognize(later_data, record_episodes(data, is_seen, Ranks()))
    return (
        set(first_rows(first, data, is_seen)),
        set(first_rows(later, later_data)[recognized.is_seen]),
        recognized,
    )


CHANGES = {
    "same": lambda log, month: log,
    "one more row": lambda log, month: pd.concat([log, month[:1]]),
    "grown": lambda log, month: pd.concat([log, month]),
    "newest first": lambda log, month: pd.concat([log, month])[::-1],
    "shuffled": lambda log, month: pd.concat([log, month]).sample(frac=1, random_state=0),
    "rolling window": lambda log, month: pd.concat([log[700:], month]),
    "shuffled and rounded": lambda log, month: (
        pd.concat([log, month]).sample(frac=1, random_state=0).round(3)
    ),
    "columns reordered": lambda log, month: log[log.columns[::-1]],
}
KINDS = {
    "rich": {},
    "rich with ids": {"ids": "own"},
    "poor with ids": {"rich": False, "ids": "own"},
    "poor with times": {"rich": False, "dated": True},
}


@pytest.mark.filterwarnings("ignore:obj.round has no effect")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", CHANGES)
def test_the_seen_rows_are_found_and_hardly_another(tmp_path, kind, change):
    first = offers(0, **KINDS[kind])
    later = CHANGES[change](first, offers(1, 500, **KINDS[kind]))
    seen, found, _ = seen_and_found(first, later, tmp_path, "parquet" if change == "grown" else "csv")
    assert len(seen) == pytest.approx(0.85 * ROWS, abs=3)
    assert seen & set(later["row"]) <= found
    assert len(found - seen) <= 0.03 * len(set(later["row"]) - seen)


@pytest.mark.parametrize(
    "kind", [*KINDS.values(), {"rich": False}, {"ids": "numbers"}, {"rich": False, "ids": "numbers"}]
)
def test_another_log_is_whole_even_with_the_same_ids_and_rows_alike(tmp_path, kind):
    _, found, _ = seen_and_found(offers(0, **kind), offers(1, **kind), tmp_path)
    assert not found


def test_shuffled_rows_that_cannot_be_told_apart_are_left_out_by_their_count(tmp_path):
    first = offers(0, rich=False)
    later = CHANGES["shuffled"](first, offers(1, 500, rich=False))
    seen, found, recognized = seen_and_found(first, later, tmp_path)

    def counts(rows):
        return later[later["row"].isin(rows)].value_counts(["plan", "action", "reward"]).to_dict()

    assert counts(found) == counts(seen)
    assert recognized.by_count == len(seen)


def machines(seed, weeks):
    """Returns 200 machines that all run through these weeks. Every log uses the same ids and dates."""
    generator = np.random.default_rng(seed)
    machine, week = np.indices((200, 30)).reshape(2, -1)
    frame = pd.DataFrame(
        {"episode": machine, "date": pd.Timestamp("2025-01-06") + pd.to_timedelta(7 * week, "D")}
    )
    frame["wear"] = generator.integers(0, 4, len(week))
    frame["action"] = generator.choice(["run", "service"], len(week))
    frame["reward"] = generator.integers(-3, 0, len(week))
    return frame.assign(row=machine)[np.isin(week, weeks)]


@pytest.mark.parametrize(
    ("seed", "weeks", "is_same"), [(0, range(30), True), (0, range(10, 30), True), (1, range(20), False)]
)
def test_an_episode_is_known_when_it_has_grown_or_lost_its_beginning(tmp_path, seed, weeks, is_same):
    seen, found, _ = seen_and_found(machines(0, range(20)), machines(seed, weeks), tmp_path)
    assert found == (seen if is_same else set())


def test_the_latest_episodes_are_held_out_and_the_very_latest_kept_for_the_verdict(tmp_path):
    frame = offers(0, dated=True).sample(frac=1, random_state=0)
    data, settings = loaded(frame, tmp_path / "log.csv")
    holdout = hold_out(data, settings, Ranks())
    for part, rows in [(holdout.training, range(1400)), (holdout.validation, range(1400, 1700))]:
        assert set(first_rows(frame, data, part)) == {f"0-{row}" for row in rows}


def test_an_action_that_is_new_in_the_latest_episodes_is_still_trained_on(tmp_path):
    frame = offers(0, dated=True)
    frame.loc[1800::2, "action"] = "visit"
    data, settings = loaded(frame, tmp_path / "log.csv")
    holdout = hold_out(data, settings, Ranks())
    assert "the action visit is new" in holdout.remark
    trained_on = frame[frame["row"].isin(first_rows(frame, data, holdout.training))]
    assert (trained_on["action"] == "visit").sum() == pytest.approx(70, abs=10)
