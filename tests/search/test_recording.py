import bz2
import gzip
import lzma

import pytest

from tuner.search import recording
from tuner.search.recording import read_recording
from tuner.spec.errors import InputError

CLEAN = "tile,cluster,fast,ms,stdev_ms\n16,1x2,True,2.5,0.1\n16,2x1,False,,\n32,2x1,,1.25,0.1\n"
CONFIGS = [
    {"tile": 16, "cluster": (1, 2), "fast": True},
    {"tile": 16, "cluster": (2, 1), "fast": False},
    {"tile": 32, "cluster": (2, 1), "fast": None},
]


def read(tmp_path, content, name="space.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_recording(tmp_path / name)


def each_line(change):
    return "\n".join(map(change, CLEAN.splitlines()))


SAVED = {
    "clean.csv": CLEAN,
    "a.csv.xz": lzma.compress(CLEAN.encode()),
    "a.CSV.GZ": gzip.compress(CLEAN.encode()),
    "a.csv.bz2": bz2.compress(CLEAN.encode()),
    "excel.csv": "\ufeffsep=;\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n").upper().replace("X", "x"),
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "titled.csv": "Timings, H100\n\n" + CLEAN + ",,,,\n",
    "typed.csv": CLEAN.replace(",", " , ").replace("stdev_ms", "Stdev ms"),
    "pandas.csv": ',tile,cluster,fast,ms\n0,16.0,"(1, 2)",True,2.5\n1,16.0,"(2, 1)",False,NaN\n'
    '2,32.0,"(2, 1)",,1.25e0\n',
    "reversed.csv": each_line(lambda line: ",".join(line.split(",")[::-1])),
    "remarks.csv": each_line(lambda line: f"{line},{len(line)}"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    got = read(tmp_path, SAVED[name], name)
    assert (list(got.space), got.times, got.costs) == (CONFIGS, [2.5, None, 1.25], None)


def test_a_cost_column_is_no_knob(tmp_path):
    got = read(tmp_path, "tile,cost,ms\n16,3,2\n32,4,1\n")
    assert (list(got.space), got.costs) == ([{"tile": 16}, {"tile": 32}], [3, 4])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header with an ms column"),
        ("tile,time\n16,1\n", "no header with an ms column"),
        ("tile,ms\n", "no config below"),
        ("ms\n1\n", "names 0 knobs"),
        ("tile,Tile,ms\n1,2,3\n", "'tile' twice"),
        ("tile,ms\n16,\n", "no config has a time"),
        ("tile,ms\n16,1\n32,2\n16.0,3\n", "lines 2 and 4 hold the same config"),
        ("tile,ms\n16,1\n32\n", "line 3 does not have the header's 2 cells"),
        ("tile,ms\n16,1,5\n", "line 2 does not have the header's 2 cells"),
        ("tile;ms\n16;1,500\n", "line 2: ms is '1,500'.*decimal point"),
        ("tile,ms\n16,0\n", "line 2: ms is '0'"),
        ("tile,ms,cost\n16,1,1\n32,1,\n", "line 3: cost is ''"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=f"space.csv.*{cause}"):
        read(tmp_path, content)


@pytest.mark.parametrize("name", ["a.csv.xz", "a.CSV.GZ", "a.csv.bz2"])
def test_a_damaged_archive_is_refused(tmp_path, name):
    for content in (SAVED[name][:-20], SAVED[name][:12] + b"\xff" * 60, CLEAN):
        with pytest.raises(InputError, match="cannot read"):
            read(tmp_path, content, name)


def test_the_limits_hold_after_decompression(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="more than 32 MiB"):
        read(tmp_path, gzip.compress(b"1" * (33 << 20), 1), "big.csv.gz")
    monkeypatch.setattr(recording, "MAX_CONFIGS", 2)
    with pytest.raises(InputError, match="more than 2 configs"):
        read(tmp_path, CLEAN)
