"""A SQLite file that is replaced while in use, or read by a user who may not write it."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.scale import key, promote, trial, winner
from tests.support.servers import ROOT, eventually
from tuner.db import history
from tuner.db.sqlite_file import log_files
from tuner.db.store import Store
from tuner.search.exchange import push
from tuner.spec.errors import StorageError

# It answers each line with the revision, and with a count of trials that the same transaction read twice.
GUEST = """if True:
    import os, sys
    from tuner.db.serving import read_directly
    from tuner.db.store import Store

    Store(sys.argv[1], "read").close()
    os.setgid(65534), os.setuid(65534)
    store = Store(sys.argv[1], "read")
    for line in sys.stdin:
        read_directly(sys.argv[1], "cpu", "x", None, None)
        with store.reading() as connection:
            counts = {connection.exec_driver_sql("SELECT count(*) FROM tuner_trials").scalar() for _ in "ab"}
        print(store.revision(), *counts, flush=True)
"""


@pytest.mark.parametrize("how", ["moved over", "made again"])
def test_a_service_follows_a_file_that_was_replaced(store, service, tmp_path, monkeypatch, how):
    monkeypatch.setenv("TUNER_PUBLISH_TOKEN", "publish")
    promote(store, winner(2, gpu="H100"))
    client, path = service(publish_token="publish"), tmp_path / "tuner.db"
    if how == "made again":
        path.unlink()
        eventually(lambda: client.get("/healthz").json()["status"] == "degraded")
        assert client.post("/v1/misses", json={"misses": []}).status_code == 503
    with Store(str(tmp_path / "new.db" if how == "moved over" else path)) as new:
        promote(new, winner(4, gpu="H100"))
    os.replace(new.name, path)
    eventually(lambda: client.get("/v1/lookup?op=scale&gpu=H100&rows=8").json()["config"]["block"] == 4)
    with Store(str(tmp_path / "other.db")) as other:
        promote(other, winner(8, rows=99))
        assert push(other, str(client.base_url)).promoted == 1
    with Store(mode="read") as reopened:
        assert [one.config["block"] for one in reopened.winners()] == [4, 8]


def test_a_write_to_a_file_that_is_gone_is_not_acknowledged(store, tmp_path):
    spare = shutil.copy(store.name, tmp_path / "spare.db")
    with pytest.raises(StorageError, match="replaced"), store.writing():
        os.replace(spare, store.name)


@contextmanager
def read_by_a_guest(folder_mode):
    """A store, and a function that has another user read it while `meanwhile` runs."""
    if os.geteuid() != 0:
        pytest.skip("needs root, to become another user")
    with tempfile.TemporaryDirectory() as folder, Store(f"{folder}/t.db") as store:
        os.chmod(folder, folder_mode)
        promote(store, winner())
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        with subprocess.Popen([sys.executable, "-c", GUEST, store.name], cwd=ROOT, **pipes) as guest:

            def ask(meanwhile=lambda: None):
                guest.stdin.write("\n")
                meanwhile()
                return [int(number) for number in guest.stdout.readline().split()]

            assert ask() == [1, 0]
            yield store, ask
        assert {path.stat().st_uid for path in Path(folder).iterdir()} == {0}


@pytest.mark.parametrize("folder_mode", [0o777, 0o755], ids=["shared folder", "read-only folder"])
def test_another_user_sees_every_change_and_leaves_no_file(folder_mode):
    with read_by_a_guest(folder_mode) as (store, ask):
        history.rollback(store, 0)
        assert ask() == [2, 0]
        for count in range(0, 150, 3):
            revision, seen = ask(lambda: [store.add_trials(key(), [trial()]) for _ in range(3)])
            assert revision == 2 and count <= seen <= count + 3


def test_another_user_waits_for_a_writer_that_is_building_the_logs_index():
    with read_by_a_guest(0o755) as (store, ask):
        log, index = log_files(Path(store.name))
        log.touch()
        with index.open("w+b") as empty:
            # By its lock on this byte, a connection tells others that the index is in use.
            fcntl.lockf(empty, fcntl.LOCK_SH, 1, 128)
            assert ask(lambda: (time.sleep(0.3), store.revision())) == [1, 0]
