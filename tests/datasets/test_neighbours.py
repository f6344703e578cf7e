"""A folder's files: each part of the log is read once, and nothing else is."""

import shutil
import zipfile

import pandas as pd
import pytest

from hvd_rl import InputError, open_dataset
from tests.datasets.samples import copy_of, digest_of, expected


def month(number):
    """Returns three episodes of one step, whose rewards are 10 * number and the two numbers after it."""
    rewards = [10 * number + row for row in range(3)]
    columns = {
        "episode": rewards,
        "date": pd.Timestamp(2024, number, 1),
        "x": [0.5, 1.25, 2],
        "action": ["call", "wait", "call"],
    }
    return pd.DataFrame(columns | {"reward": rewards, "terminated": True})


def save(frame, file):
    file.parent.mkdir(exist_ok=True)
    match file.suffix:
        case ".xlsx":
            frame.to_excel(file, index=False)
        case ".parquet":
            frame.to_parquet(file)
        case ".pkl":
            frame.to_pickle(file)
        case ".zip":
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(f"{file.stem}.csv", frame.to_csv(index=False))
        case _:
            frame.to_csv(file, index=False)


def rewards_in(path):
    return sorted(step.reward for step in open_dataset(path).transitions())


@pytest.fixture
def folder(tmp_path):
    save(month(1), tmp_path / "log-1.csv")
    return tmp_path


@pytest.mark.parametrize("name", ["february.xlsx", "february.zip", "february.txt", "more/february.parquet"])
def test_more_of_the_log_in_another_format_is_read(folder, name):
    save(month(2), folder / name)
    assert rewards_in(folder) == [10, 11, 12, 20, 21, 22]
    assert open_dataset(folder).warnings == []


@pytest.mark.parametrize(
    "name",
    [
        "log-1.xlsx",
        "export.xlsx",
        "log-1.zip",
        "log-1.parquet",
        "log-1 (1).csv",
        "log-1.xls",
        "log-1.csv.bak",
    ],
)
def test_a_copy_counts_once(folder, name):
    save(month(1), folder / name)
    assert rewards_in(folder) == [10, 11, 12]


@pytest.mark.parametrize(
    "name", ["february.xls", "february.pkl", "february.csv.bz2", "log-2.tar.gz", "log-1.xlsx", "log-1.zip"]
)
def test_what_may_be_more_of_the_log_or_another_version_is_not_skipped(folder, name):
    save(month(2), folder / name)
    with pytest.raises(InputError, match=rf"{name}: .*dataset\.path"):
        open_dataset(folder)
    assert rewards_in(str(folder / "*.csv")) == [10, 11, 12]


def test_notes_plots_code_and_analyses_are_no_obstacle(folder):
    save(pd.DataFrame({"month": ["january"], "mean": [11]}), folder / "summary.xlsx")
    (folder / "README.txt").write_text("Sales, by month\n")
    (folder / "log-2.png").write_bytes(b"\x89PNG")
    (folder / "settings.json").write_text('{"seed": 1}')
    with zipfile.ZipFile(folder / "code.zip", "w") as archive:
        archive.writestr("settings.json", '{"seed": 22}')
    assert rewards_in(folder) == [10, 11, 12]


def test_a_workbook_with_renamed_columns_is_not_taken_for_an_analysis(folder):
    save(
        month(2).set_axis(["Folge", "Tag", "y", "Aktion", "Gewinn", "Ende"], axis=1), folder / "february.xlsx"
    )
    with pytest.raises(InputError, match="lacks"):
        open_dataset(folder)


@pytest.mark.parametrize(("training", "held_out"), [("train.csv", "test.csv"), ("train/0.csv", "val/0.csv")])
def test_a_file_for_testing_is_not_trained_on(tmp_path, training, held_out):
    save(month(1), tmp_path / training)
    save(month(2), tmp_path / held_out)
    with pytest.raises(InputError, match=rf"for testing, such as .*{held_out}.*dataset\.path"):
        open_dataset(tmp_path)
    assert len(rewards_in([tmp_path / training, tmp_path / held_out])) == 6


def test_a_table_beside_another_format_is_passed_over_only_if_it_is_no_log(tmp_path):
    folder = copy_of("sb3_cartpole", tmp_path)
    (folder / "monitor.csv").write_text("r,l,t\n21,21,0.5\n")
    assert digest_of(folder) == expected("sb3_cartpole")["recoverable"]["digest"]
    save(month(1), folder / "more.csv")
    with pytest.raises(InputError, match="several formats"):
        open_dataset(folder)


def test_a_damaged_archive_beside_the_log_is_refused(folder):
    save(month(2), folder / "february.zip")
    shutil.move(folder / "february.zip", folder / ".whole")
    (folder / "february.zip").write_bytes((folder / ".whole").read_bytes()[:-30])
    with pytest.raises(InputError, match=r"february\.zip: .*damaged"):
        open_dataset(folder)
