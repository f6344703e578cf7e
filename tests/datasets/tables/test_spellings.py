"""What people put in and around a table: code pages, units, and a header that is late or missing."""

import pytest

from hvd_rl import InputError, open_dataset
from hvd_rl.datasets.opening import open_with, reading_settings
from hvd_rl.specs.spaces import ActionSpec, TaskSpec
from tests.datasets.samples import steps_of


def labelled_log(folder, labels, encoding):
    rows = "".join(f"{row},{labels[row % len(labels)]},2.5,true\n" for row in range(12))
    (folder / "log.csv").write_text(f"x,action,reward,terminated\n{rows}", encoding=encoding)
    return folder / "log.csv"


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1251", "звонок письмо"),
        ("cp1250", "dzwoń wyślij"),
        ("cp1250", "žádná přeskočit"),
        ("cp1252", "Zürich Köln"),
        ("cp1252", "señor Málaga"),
        ("cp1252", "crème été où"),
        ("cp1252", "São ação"),
        ("cp1253", "κλήση μήνυμα"),
        ("cp932", "電話 メール"),
    ],
)
def test_a_code_page_that_the_text_shows_is_read(tmp_path, encoding, labels):
    dataset = open_dataset(labelled_log(tmp_path, labels.split(), encoding))
    assert (set(dataset.action_spec.labels), dataset.warnings) == (set(labels.split()), [])


@pytest.mark.parametrize(
    ("encoding", "labels"), [("cp1250", ("dzień", "tydzień")), ("cp1252", ("Giovedì", "Venerdì"))]
)
def test_a_code_page_that_the_text_does_not_show_is_asked_for(tmp_path, encoding, labels):
    file = labelled_log(tmp_path, labels, encoding)
    with pytest.raises(InputError, match=f"dataset.encoding={encoding} for '{labels[0]}'"):
        open_dataset(file)
    assert open_dataset(file, encoding=encoding).action_spec.labels == labels


def test_one_bad_byte_does_not_turn_utf_8_into_a_code_page(tmp_path):
    file = labelled_log(tmp_path, ["hält", "fährt"], "utf-8")
    file.write_bytes(file.read_bytes() + b"1,h\xe4lt,0,true\n")
    with pytest.raises(InputError, match="line 14: is not UTF-8"):
        open_dataset(file)


@pytest.mark.parametrize(
    "units",
    [
        ",-,,-,",
        ",kg,-,EUR,",
        "id,[kg],[-],[$],[-]",
        "---,---,---,---,---",
        "Id,Mass,Act,Gain,End / ,kg,,EUR,",
    ],
)
def test_a_row_of_units_is_left_out(table, units):
    file = table(f"episode,x,action,reward,terminated / {units} / A,1,call,5,false / A,2,wait,6,true")
    assert steps_of(file) == [([1], "call", 5, [2]), ([2], "wait", 6, None)]


def test_a_first_row_with_dashes_for_missing_values_is_data(table):
    file = table("episode,x,action,reward,terminated / A,-,call,5,true / B,2,wait,6,true / C,3,wait,6,true")
    assert len(steps_of(file)) == 3


@pytest.mark.parametrize("rows", ["0.1,-0.2,0 / 0.6,0.1,1", "C1,call,12.5 / C1,wait,3", "5;a;1,5 / 6;r;2,5"])
def test_a_file_without_a_header_is_told_so(table, rows):
    with pytest.raises(InputError, match="has no header row"):
        open_dataset(table(rows))


def test_numbers_may_be_names(table):
    assert steps_of(table("400,410,action,reward,terminated / 1,2,0,5,1")) == [([1, 2], 0, 5, None)]
    columns = {"action": "1", "reward": "2", "terminated": "3"}
    assert steps_of(table("0,1,2,3 / 7,0,5,1"), columns=columns) == [([7], 0, 5, None)]


def test_a_header_past_the_limit_is_refused_by_that_limit(table):
    rows = "x,action,reward,terminated / 1,0,5,1"
    assert len(steps_of(table("title / " * 99 + rows))) == 1
    with pytest.raises(InputError, match="line 101: is the header, but at most 99 lines may come before it"):
        open_dataset(table("title / " * 100 + rows))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" * 100_000 + "]" * 100_000, "line 1: is nested more than 32 deep"),
        ("[" * 40 + "]" * 40, "line 1: is nested more than 32 deep"),
        (
            "0," + "".join(f'"k{key}":0,' for key in range(110_000)) + '"k109999":0',
            "line 1: has more than 100,000",
        ),
        (
            "0," + "".join(f'"k{key}":0,' for key in range(90_000)) + '"k89999":0',
            "line 1: has the key `k89999` twice",
        ),
    ],
    ids=["very deep", "deep", "wide", "repeated"],
)
def test_a_json_record_past_a_limit_is_refused_by_that_limit(table, value, message):
    with pytest.raises(InputError, match=message):
        open_dataset(table(f'{{"action":0,"reward":1,"x":{value}}}', "log.jsonl"))


def log_of(table, cells):
    return table(" / ".join(["x;action;reward;terminated", *(f"{cell};0;1;true" for cell in cells)]))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["5 kg", "12 kg", "0"], [5, 12, 0]),
        (["5kg", "1.200,5kg"], [5, 1200.5]),
        (["-3.5 °C", "21 °C"], [-3.5, 21]),
        (["1 day", "30 days"], [1, 30]),
        (["EUR 5", "EUR 12.50"], [5, 12.5]),
    ],
)
def test_numbers_with_one_unit_are_numbers(table, cells, values):
    assert [step[0] for step in steps_of(log_of(table, cells))] == [[value] for value in values]


@pytest.mark.parametrize(
    "cells",
    [
        ["1st", "2nd"],
        ["1A", "2B"],
        ["18-24", "25-34"],
        ["zone 1", "zone 2"],
        ["4G", "LTE"],
        ["1 year", "6 months"],
    ],
)
def test_codes_that_start_with_a_digit_are_categories(table, cells):
    assert open_dataset(log_of(table, cells)).observation_spec.features[0].categories == tuple(cells)


@pytest.mark.parametrize("cells", [["5 kg", "500 g"], ["3 m", "3 ms"], ["$5", "€5"]])
def test_mixed_units_are_refused(table, cells):
    with pytest.raises(InputError, match=r"line 3: `x` is .*, but other rows are in"):
        open_dataset(log_of(table, cells))


def test_a_policy_takes_its_own_unit_or_none(table):
    task = TaskSpec(open_dataset(log_of(table, ["5 kg", "7 kg"])).observation_spec, ActionSpec(1))
    later = open_with([str(log_of(table, ["6", "8 kg"]))], reading_settings({}), task=task)
    assert [step.observation.tolist() for step in later.transitions()] == [[6], [8]]
    with pytest.raises(InputError, match=r"'11 lb'.*The column is in kg"):
        open_with([str(log_of(table, ["11 lb", "9 lb"]))], reading_settings({}), task=task)


def test_letters_that_differ_only_in_case_may_be_two_codes(table):
    file = log_of(table, ["a", "A", "b"])
    with pytest.raises(InputError, match=r"may be one value or two.*columns\.categorical"):
        open_dataset(file)
    assert open_dataset(file, columns={"categorical": "x"}).observation_spec.features[0].width == 3
    assert open_dataset(log_of(table, ["m", "M", "F"])).observation_spec.features[0].width == 2


@pytest.mark.parametrize(
    ("odd_cells", "message"),
    [
        (["call|emial"], "the action is 'email'"),
        (["call email"], "Separate the actions"),
        ([""] * 12, "take the same action"),
    ],
)
def test_allowed_actions_that_may_mean_something_else_are_refused(table, odd_cells, message):
    rows = [f"{row},call|email,{('call', 'email')[row % 2]},1,true" for row in range(30)]
    rows += [f"0,{cell},call,1,true" for cell in odd_cells]
    with pytest.raises(InputError, match=message):
        open_dataset(table(" / ".join(["x,allowed,action,reward,terminated", *rows])))


def test_an_action_keeps_its_commonest_spelling(tmp_path):
    file = labelled_log(tmp_path, ["call", "call", "call.", "wait"], "utf-8")
    assert open_dataset(file).action_spec.labels == ("call", "wait")


def test_a_column_in_mixed_currencies_can_be_left_out(table):
    file = table("x,price,action,reward,terminated / 1,$5,0,1,1 / 2,€5,0,1,1")
    assert [step[0] for step in steps_of(file, columns={"ignore": "price"})] == [[1], [2]]
