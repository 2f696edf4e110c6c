"""Runs the workers under faults, and then checks what is left."""

import argparse
import collections
import contextlib
import json
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig import Rig
from work import NAMES, Model, Worker

LIFETIME, IDLE, GRACE = 15, 2, 10
# For a loaded machine, and for the time that the faults keep a container paused.
SLACK = 10


def containers(rig):
    return rig.docker("ps", "-aq").split()


def inflict(rig, model, chance, faults):
    (fault,) = chance.choices(["kill", "remove", "pause", "fill", "restart"], [40, 3, 3, 2, 1])
    target = chance.choice(containers(rig) or ["none"])
    happened = True
    if fault == "kill":
        happened = rig.kill_one(chance)
    elif fault == "remove":
        happened = rig.docker("rm", "-f", target)
    elif fault == "pause":
        happened = rig.docker("pause", target)
        time.sleep(chance.uniform(0, 3))
        rig.docker("unpause", target)
    elif fault == "fill":
        with contextlib.suppress(OSError):
            (rig.disk / "filler").write_bytes(bytes(64 << 20))
        time.sleep(chance.uniform(0, 2))
        (rig.disk / "filler").unlink()
    else:
        rig.stop_engine()
        rig.start_engine()
    faults[fault] += bool(happened)
    for line in rig.docker("ps", "--format", '{{.Label "napbox.spec"}}').splitlines():
        overdue = time.time() - json.loads(line)["container"]["expires"]["secs"]
        model.expect(
            overdue < IDLE + GRACE + SLACK, f"a container is running {overdue:.0f} s past its lifetime"
        )


def check_remains(rig, model):
    rig.kill_all()
    time.sleep(LIFETIME + 3)
    model.expect(not rig.docker("ps", "-q"), f"still running with no controller: {rig.docker('ps')}")
    swept = rig.cli("sweep")
    model.expect(not containers(rig), f"containers are left after {swept}: {rig.docker('ps', '-a')}")
    for name in NAMES:
        model.verify(name, rig.home / "sandboxes" / name / "workspace")
    strays = [path for area in ["spares", "trash", "locks"] for path in rig.home.glob(f"{area}/*")]
    strays += [
        it
        for it in rig.home.glob("sandboxes/*/*")
        if it.name not in {"record.json", "workspace", "home", "control", "origin", "uploads"}
    ]
    tagged = {tag.resolve() for tag in rig.home.glob("tags/*")}
    strays += [folder for folder in rig.home.glob("checkpoints/*") if folder not in tagged]
    model.expect(not strays, f"stray files: {strays}")
    mounts = [
        line
        for line in Path("/proc/mounts").read_text().splitlines()
        if f"{rig.root}/data/" in line or str(rig.home) in line
    ]
    model.expect(not mounts, f"mounts are left: {mounts}")
    shims = subprocess.run(
        ["pgrep", "-af", f"shim.*{rig.root.name}"], capture_output=True, text=True, check=False
    ).stdout
    model.expect(not shims, f"processes are left: {shims}")


def soak(rig, seconds, seed):
    model, faults, done = Model(), collections.Counter(), threading.Event()
    for name in NAMES:
        rig.cli("create", name, "--runtime=bash", "--grace=1s")
        assert rig.cli("exec", name, "mkdir log")["exit_code"] == 0

    def work(number):
        worker = Worker(number, rig, model, random.Random(seed * 100 + number))
        while not done.wait(0.15):
            worker.step()

    chance, end = random.Random(seed), time.monotonic() + seconds
    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(work, number) for number in range(4)]
        try:
            while time.monotonic() < end:
                time.sleep(chance.uniform(0.2, 1.6))
                inflict(rig, model, chance, faults)
        finally:
            done.set()
        for worker in workers:
            worker.result()
    check_remains(rig, model)
    writes = sum(len(model.acknowledged(name)) + len(model.files[name]) for name in NAMES)
    model.expect(writes > 0 and faults["kill"] > 0, "nothing was written, or nothing was killed")
    print(f"seed {seed}, {seconds} s, {writes} acknowledged writes")
    print(f"operations: {dict(model.counts)}\nfaults: {dict(faults)}\nerrors met: {dict(model.errors)}")
    print("\n".join(model.faults[:20]) or "every promise held")
    return bool(model.faults)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--programs", type=Path, required=True)
    parser.add_argument("--seconds", type=int, default=1200)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    with contextlib.closing(Rig(arguments.programs)) as rig:
        return soak(rig, arguments.seconds, arguments.seed)


if __name__ == "__main__":
    sys.exit(main())
