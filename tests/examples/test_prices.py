"""The parts of the trading example that need no simulator."""

import numpy as np
import pytest

from hvd_rl import InputError
from hvd_rl.config.reading import ReadingSettings
from scripts.examples.trading.prices import load_prices
from scripts.examples.trading.series import generate, observe, split
from tests.support.jobs import ROOT, run, the_error

# Each holds the closes 1000.5, 1002.25 and 999 in the order of time.
FILES = {
    "clean": "Date,Open,Close\n2020-01-31,1,1000.5\n2020-02-01,1,1002.25\n2020-02-02,1,999\n",
    "a title, newest first": (
        "Made today,by an exchange\r\ndate,symbol,open,close\r\n"
        "2020-02-02,X,1,999\r\n2020-02-01,X,1,1002.25\r\n2020-01-31,X,1,1000.5\r\n"
    ),
    "twelve hours": "date,close\n2020-01-01 01-PM,999\n2020-01-01 12-AM,1000.5\n2020-01-01 12-PM,1002.25\n",
    "a German spreadsheet": "\ufeffTime;Close\n01.02.2020;1.002,25\n31.01.2020;1.000,50\n\n02.02.2020;999,00\n",
    "dollars": 'Date,Close/Last\n02/02/2020,$999\n02/01/2020,"$1,002.25"\n01/31/2020,"$1,000.50"\n',
    "date and time apart": "Date,Time,Close\n2020-01-02,9:00,999\n2020-01-01,9:30,1000.5\n2020-01-01,10:00,1002.25\n",
    "a split": "Date,Close,Adj Close\n2020-01-01,2001,1000.5\n2020-01-02,1002.25,1002.25\n2020-01-03,999,999\n",
    "a row twice": "unix,price\n999,1000.5\n1000,1002.25\n1000,1002.25\n1001,999\n",
}


def saved(folder, text):
    (folder / "prices.csv").write_text(text, newline="")
    return folder / "prices.csv"


@pytest.mark.parametrize("name", FILES)
def test_prices_come_oldest_first_however_they_were_saved(name, tmp_path):
    assert load_prices(saved(tmp_path, FILES[name])).closes.tolist() == [1000.5, 1002.25, 999]


def test_a_day_without_a_price_is_left_out_and_mentioned(tmp_path):
    prices = load_prices(saved(tmp_path, "Date,Close\n2020-01-03,3\n2020-01-02,null\n2020-01-01,1\n"))
    assert (prices.times, prices.closes.tolist()) == (["2020-01-01", "2020-01-03"], [1, 3])
    assert "line 3: has no price" in prices.notes[0]


def test_what_a_file_leaves_open_can_be_stated(tmp_path):
    file = saved(tmp_path, "Tag,Kurs\n01/02/2020,2\n02/01/2020,1\n")
    with pytest.raises(InputError, match="day or the month first"):
        load_prices(file, "kurs", ReadingSettings(columns={"time": "Tag"}))
    settings = ReadingSettings(columns={"time": "Tag"}, time_format="%d/%m/%Y")
    assert load_prices(file, "kurs", settings).closes.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no rows"),
        ("Date,Close\n2020-01-01,\n", "holds no prices"),
        ("Date,Open\n2020-01-01,1\n", "closing prices: .*Open.*--column"),
        ("Open,Close\n1,1\n", "times: .*dataset.columns.time"),
        ("Date,Close\n2020-01-01,1\n2020-01-02,0\n", "line 3: `Close` is '0', and a price has to be above 0"),
        ("Date,Close\n2020-01-01,1\n2020-01-02,abc\n", "line 3: `Close` is 'abc'"),
        ("Date,Close\n2020-01-01,1\nsoon,2\n", "line 3: `Date` is 'soon'"),
        ("Date,Close\n2020-01-01,1\n2020-01-01,2\n", "line 3: .* as on line 2, but with another price"),
        ("Date,Ticker,Close\n2020-01-01,A,1\n2020-01-02,B,2\n", "line 3: `Ticker` is 'B', a second asset"),
    ],
)
def test_a_wrong_file_is_refused_with_the_place(text, words, tmp_path):
    with pytest.raises(InputError, match=f"prices.csv: .*{words}"):
        load_prices(saved(tmp_path, text))


def test_the_held_out_bars_follow_every_training_bar():
    assert split(100, 16, 0.2) == {"training": range(16, 80), "held_out": range(80, 100)}


def test_an_observation_is_the_past_returns_and_the_position():
    closes = np.exp([5.0, 0.0, 0.01, -0.01, 9.0])
    assert observe(closes, 3, 2, True) == pytest.approx([1, -2, 1])
    assert observe(closes, 3, 2, False)[-1] == 0


def test_later_prices_change_no_earlier_observation():
    closes = generate("random_walk")
    changed = np.concatenate([closes[:101], 3 * closes[:100:-1]])
    same = [
        np.array_equal(observe(closes, bar, 16, False), observe(changed, bar, 16, False))
        for bar in range(16, 102)
    ]
    assert same == [True] * 85 + [False]


def test_a_short_file_is_refused_before_anything_is_written(tmp_path):
    arguments = ["--python", "python", "--prices", saved(tmp_path, FILES["clean"]), "--run", tmp_path / "run"]
    job = run(ROOT / "scripts/examples/trading/train.py", *arguments, program="python", status=2)
    assert "3 bars are too few" in the_error(job) and not (tmp_path / "run").exists()
