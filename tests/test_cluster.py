"""Runs on a local Ray cluster, which listens on loopback alone."""

import os
import signal
import sys
from pathlib import Path

import pytest
from endpoint_tools import QUICK, serve  # noqa: F401
from stand_ins import MLflow
from toys import Whole, pictures, spent, verdicts

import feint
from feint.audit.cluster import connected

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sends SIGKILL")

IMAGES = pictures(12)
OPTIONS = {"attack": ["square", "rays"], "eps": "8/255,12/255", "queries": 40, "batch_size": 3}


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch:
        paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
        patch.setenv("PYTHONPATH", os.pathsep.join(paths))
        with connected(None, 2) as module:
            yield module


def deadly(folder, die_at):
    """A victim that kills one worker, once all together have sent it so many images."""
    model, driver, log = Whole(), os.getpid(), folder / "log"

    def victim(pixels):
        with log.open("ab") as file:
            file.write(b"." * len(pixels))
        if log.stat().st_size > die_at and os.getpid() != driver:
            try:
                (folder / "killed").touch(exist_ok=False)
            except FileExistsError:
                return model(pixels)
            os.kill(os.getpid(), signal.SIGKILL)
        return model(pixels)

    return feint.Model(victim, "whole", identity="whole")


def results(run):
    return {
        key: (row | {"overhead_queries": 0}, file) for key, (row, file) in verdicts(run).items()
    }


def test_a_killed_worker_costs_no_row(ray, tmp_path):
    model = deadly(tmp_path, die_at=500)
    run = feint.attack(model, IMAGES, out=tmp_path / "run", workers=2, **OPTIONS)
    assert (tmp_path / "killed").exists()
    assert len({row.key for row in run.rows}) == len(run.rows) == 12 * 4
    alone = feint.attack(feint.Model(Whole(), "whole"), IMAGES, out=tmp_path / "one", **OPTIONS)
    assert results(run) == results(alone)


def test_the_cap_holds_across_the_workers_of_an_endpoint(ray, serve, tmp_path):  # noqa: F811
    server = serve(MLflow())
    options = OPTIONS | {"out": tmp_path / "run", "endpoint": QUICK}
    with pytest.raises(feint.Halt, match="max-total-queries"):
        feint.attack(server.url, IMAGES, workers=2, max_total_queries=400, **options)
    assert 360 < len(server.seen) <= 400
    assert spent(feint.attack(server.url, IMAGES, **options)) == len(server.seen)


def test_the_cluster_listens_on_loopback(ray):
    (node,) = ray.nodes()
    ports = {node["NodeManagerPort"], int(ray.get_runtime_context().gcs_address.split(":")[-1])}
    tables = (Path(f"/proc/net/{name}") for name in ("tcp", "tcp6"))
    lines = [line.split() for table in tables if table.exists() for line in table.open()]
    listening = [line[1].split(":") for line in lines if line[3] == "0A"]
    hosts = [host for host, port in listening if int(port, 16) in ports]
    assert len(hosts) >= 2
    assert all(host.endswith("0100007F") for host in hosts)
