"""Ranks that are killed or stopped, disks that fill, and going on afterwards."""

import contextlib
import json
import os
import signal
import subprocess
import time
import unittest
from pathlib import Path

import h5py
import numpy as np
from harness import BACKENDS, COMMAND, MPIRUN, JobTest, alltoallv, gemm, source

CAN_MOUNT = (
    subprocess.run(
        "unshare -rm mount -t tmpfs none /mnt", shell=True, check=False, capture_output=True
    ).returncode
    == 0
)
needs_mounts = unittest.skipUnless(CAN_MOUNT, "this user cannot make a mount namespace")
# Each rank notes its process, and then becomes the command.
NOTING = ["sh", "-c", 'echo $$ >"rank${OMPI_COMM_WORLD_RANK:-$PMI_RANK}.pid"; exec "$0" "$@"', COMMAND]
SMALL_SLABS = ["--set", "runtime.cut_at=65536"]


class Recovery(JobTest):
    def setUp(self):
        super().setUp()
        a = self.rng.integers(-3, 4, (400, 400)).astype("f8")
        turn, owner = np.eye(400)[self.rng.permutation(400)], self.rng.integers(0, 2, 400)
        records = np.array([(index, b"x%d" % index) for index in range(400)], "i2,S5")
        self.store(a=a, turn=turn, owner=owner, records=records)
        order = np.argsort(owner, kind="stable")
        self.steps = [
            alltoallv(source("records"), "/records", destination=source("owner")),
            gemm(source("a"), source("turn"), "/p/0"),
        ]
        self.expected = {"records": records[order], "p/0": a @ turn}
        for index in range(1, 7):
            self.steps.append(gemm({"result": f"/p/{index - 1}"}, source("turn"), f"/p/{index}"))
            self.expected[f"p/{index}"] = self.expected[f"p/{index - 1}"] @ turn
        self.steps.append(alltoallv({"result": "/records"}, "/again", destination=source("owner")))
        self.expected["again"] = records[order][order]
        self.write_job(*self.steps)

    def assert_whole(self, path="out.h5"):
        with h5py.File(self.folder / path) as file:
            for name, expected in self.expected.items():
                self.assert_same(file[name][()], expected)
                self.assertEqual(file[name].attrs["backend"], BACKENDS[-1])

    def start(self, *arguments, ranks=2, environment=()):
        command = [MPIRUN, "-n", str(ranks), *NOTING, "run", "job.toml", *arguments]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(
            command,
            cwd=self.folder,
            env={**os.environ, "DEADLINE": "100", **dict(environment)},
            text=True,
            **options,
        )

    def interrupt(self, after, delay, victims, number, *arguments):
        """Signals some ranks `delay` seconds after a step's report. Returns the status and the rest of the output."""
        with self.start(*arguments) as job:
            self.assertTrue(any(line.startswith(after) for line in job.stdout))
            time.sleep(delay)
            for rank in victims:
                try:
                    os.kill(int((self.folder / f"rank{rank}.pid").read_text()), number)
                except ProcessLookupError:
                    pass
            return job.stdout.read(), job.wait()

    def resume(self, *arguments, ranks, **more):
        report = json.loads(
            self.command("run", "job.toml", "--resume", "--json", *arguments, ranks=ranks, **more).stdout
        )
        self.assertEqual([step["step"] for step in report["steps"]], list(range(report["resumed"] + 1, 10)))
        self.assert_whole()
        return report["resumed"]

    def test_signals_at_seeded_moments_lose_nothing(self):
        self.assertEqual(self.resume(ranks=2), 0)
        shared, resumed = set(Path("/dev/shm").glob("*rankweave*")), []
        for number, victims in 2 * [
            (signal.SIGKILL, [0]),
            (signal.SIGKILL, [1]),
            (signal.SIGTERM, [0, 1]),
        ] + [(signal.SIGSTOP, [1])]:
            step, slabs = int(self.rng.integers(0, 7)), SMALL_SLABS * int(self.rng.integers(0, 2))
            after, before = f"step {step}:" if step else "rankweave", (self.folder / "out.h5").read_bytes()
            text, status = self.interrupt(
                after, self.rng.uniform(0, 0.02), victims, number, "--set", "runtime.timeout=2s", *slabs
            )
            self.assertNotEqual(status, 124, text)
            self.assertEqual(set(Path("/dev/shm").glob("*rankweave*")), shared)
            if (self.folder / "out.h5").read_bytes() != before:
                # The signal came too late.
                self.assert_whole()
                continue
            if number == signal.SIGSTOP:
                self.assertRegex(text, "no answer from rank 1|rank 1 has stopped")
            resumed.append(self.resume(ranks=int(self.rng.integers(2, 5))))
            # A large result is saved during the next step.
            self.assertGreaterEqual(resumed[-1], step - bool(slabs))
        self.assertGreater(max(resumed), 0)

    def fail_after(self, step):
        """Leaves a draft with so many steps. The first has two datasets."""
        self.command(
            "run",
            "job.toml",
            ranks=2,
            status=None,
            environment={**self.preload("stop_in_write.c"), "KILL_AT": str(step + 2)},
        )
        (draft,) = self.folder.glob(".out.h5.*.part")
        self.assertEqual(draft.stat().st_mode & 0o777, 0o700)
        return draft

    def test_a_changed_job_or_input_is_refused(self):
        draft = self.fail_after(2)
        for words, setting in [(["step 1 "], "step.1.result=/other"), (["step 8 "], "step.8.alpha=2")]:
            self.assert_refused(["cannot resume", *words], "--resume", "--set", setting, keeps_draft=True)
        self.store(more=1)
        self.assert_refused(["cannot resume", "in.h5 has changed"], "--resume", keeps_draft=True)
        self.assertTrue(draft.exists())

    def test_inputs_that_have_changed_places_are_refused(self):
        for name in "ab":
            with h5py.File(self.folder / f"{name}.h5", "w") as file:
                file["m"] = self.rng.random((8, 8))
        a, b = ({"file": f"{name}.h5", "dataset": "/m"} for name in "ab")
        self.write_job(*(gemm(a, b, f"/c{index}") for index in range(3)))
        self.fail_after(1)
        for old, new in ["ac", "ba", "cb"]:
            (self.folder / f"{old}.h5").rename(self.folder / f"{new}.h5")
        self.assert_refused(["cannot resume", "a.h5 has changed"], "--resume", keeps_draft=True)

    def test_a_change_behind_two_virtual_datasets_is_refused(self):
        for name, behind in [("middle.h5", "in.h5"), ("top.h5", "middle.h5")]:
            layout = h5py.VirtualLayout((400, 400), "f8")
            layout[:] = h5py.VirtualSource(behind, "a", (400, 400))
            with h5py.File(self.folder / name, "w") as file:
                file.create_virtual_dataset("a", layout)
        a = {"file": "top.h5", "dataset": "/a"}
        self.write_job(*(gemm(a, a, f"/c{index}") for index in range(3)))
        self.fail_after(1)
        self.store(more=1)
        self.assert_refused(["cannot resume", "in.h5 has changed"], "--resume", keeps_draft=True)

    def test_a_draft_that_was_cut_short_is_refused(self):
        os.truncate(self.fail_after(2) / "out.h5", 40_000)
        self.assert_refused(["cannot resume", "cut short"], "--resume", keeps_draft=True)

    def test_bad_values_in_a_later_step_keep_the_earlier_ones(self):
        self.store(bad=np.full((2, 2), np.nan))
        self.write_job(*self.steps[:-1], gemm(source("bad"), source("bad"), "/bad"))
        self.assert_refused(["step 9", "NaN"], keeps_draft=True)
        del self.expected["again"]
        # A job that fails says so in its draft, which any node can then take over.
        (draft,) = self.folder.glob(".out.h5.*.part")
        self.move_to_another_node(draft)
        inode = (draft / "out.h5").stat().st_ino
        self.assertEqual(self.resume("--set", "step.9.verify=false", ranks=2), 8)
        self.assertEqual((self.folder / "out.h5").stat().st_ino, inode)

    def test_one_rank_speaks_for_a_silent_first_one(self):
        self.write_job(*(gemm(source("a"), source("a"), f"/c{index}") for index in range(100)))
        with self.start("--set", "runtime.timeout=1s", ranks=4) as job:
            while not any("number" in path.read_text() for path in self.folder.glob(".*.part/journal")):
                self.assertIsNone(job.poll())
                time.sleep(0.002)
            os.kill(int((self.folder / "rank0.pid").read_text()), signal.SIGSTOP)
            text = job.stdout.read()
        self.assertEqual(text.count("rankweave: "), 1, text)
        self.assertRegex(text, "no answer from rank 0|rank 0 has stopped")

    def test_a_rank_that_is_stuck_inside_mpi_ends_the_job(self):
        self.assert_refused(
            ["rank 0 waited 1m for a non-blocking MPI call to return", "rank 1 has stopped"],
            "--set",
            "runtime.timeout=1s",
            status=1,
            environment=self.preload("stuck_in_mpi.c"),
        )

    def test_tuning_may_change_and_a_damaged_draft_is_mended(self):
        draft = self.fail_after(3)
        # A crash may tear the journal's last line, and the file's own structure.
        with open(draft / "journal", "a") as journal, open(draft / "out.h5", "r+b") as file:
            journal.write('{"step":{"numb')
            file.write(bytes(800))
        self.write_job(*(step | {"grid": [3, 1]} if step["op"] == "gemm" else step for step in self.steps))
        plan = json.loads(
            self.command(
                "run", "job.toml", "--resume", "--dry-run", "--json", ranks=3, keeps_draft=True
            ).stdout
        )
        respelt = ["--set", "step.2.result=p//0", "--set", "step.2.op=GEMM"]
        self.assertEqual(self.resume("--set", "runtime.timeout=1m", *respelt, ranks=3), 3)
        self.assertEqual(plan["steps"][0]["step"], 4)

    def test_a_fresh_run_keeps_an_earlier_draft_until_it_has_finished(self):
        draft = self.fail_after(2)
        self.assertIn(draft.name, self.command("run", "job.toml", ranks=2).stderr)

    def test_two_jobs_at_one_output(self):
        jobs = [self.start(ranks=2), self.start("--resume", ranks=3)]
        ends = [(job.communicate()[0], job.returncode) for job in jobs]
        self.assertTrue(ends[0][1] == 0 and (ends[1][1] == 0 or "still running" in ends[1][0]), ends)
        self.assert_whole()
        self.assertEqual(list(self.folder.glob("*.part")), [])

    def move_to_another_node(self, draft, ranks=(0, 1)):
        """Makes a draft say that these ranks of its job are under another kernel."""
        for record in [*draft.glob("*.running"), *draft.glob("*.left")]:
            owner = json.loads(record.read_text())
            for rank in ranks:
                owner["ranks"][rank]["system"] = "another node"
            record.write_text(json.dumps(owner))

    @contextlib.contextmanager
    def job_without_shared_locks(self):
        """Holds a job up after its second step. Yields its draft, and an environment in which no lock is ever taken.

        The job must then go on to succeed.
        """
        environment, hold = self.preload("local_flock.c"), self.folder / "hold"
        with self.start(environment={**environment, "HOLD_WITH": str(hold)}) as job:
            try:
                while not hold.exists():
                    self.assertIsNone(job.poll())
                    time.sleep(0.01)
                (draft,) = self.folder.glob(".out.h5.*.part")
                yield draft, environment
            finally:
                hold.unlink(missing_ok=True)
                text = job.stdout.read()
        self.assertEqual(job.returncode, 0, text)
        self.assert_whole()
        self.assertEqual(list(self.folder.glob("*.part")), [])

    def test_a_running_job_keeps_its_draft_without_shared_locks(self):
        with self.job_without_shared_locks() as (draft, environment):
            self.command("run", "job.toml", ranks=2, environment=environment, keeps_draft=True)
            self.assertTrue(draft.exists())
            self.assert_refused(
                ["still running"], "--resume", ranks=None, environment=environment, keeps_draft=True
            )

    def test_a_job_on_another_node_is_resumed_from_a_copy_without_shared_locks(self):
        with self.job_without_shared_locks() as (draft, environment):
            self.move_to_another_node(draft)
            before = (draft / "out.h5").read_bytes()
            self.assertEqual(self.resume(ranks=3, environment=environment, keeps_draft=True), 2)
            self.assertEqual(list(self.folder.glob("*.part")), [draft])
            self.assertEqual((draft / "out.h5").read_bytes(), before)

    def test_a_job_killed_on_another_node_leaves_a_draft_that_blocks_nothing(self):
        draft = self.fail_after(2)
        self.move_to_another_node(draft)
        changed = ["--resume", "--set", "step.8.alpha=2"]
        self.assert_refused(["step 8 "], *changed, keeps_draft=True)
        done = self.command("run", "job.toml", "--resume", ranks=2, keeps_draft=True)
        self.assertIn(f"{draft.name} stays", done.stderr)
        self.assertNotIn(
            "resumed", self.command("run", "job.toml", *changed, ranks=2, keeps_draft=True).stdout
        )

    def test_a_rank_that_outlives_its_job_cannot_spoil_the_resumed_one(self):
        draft = self.fail_after(2)
        self.move_to_another_node(draft, ranks=[1])
        with open(draft / "out.h5", "r+b", buffering=0) as still_open:
            self.assertEqual(self.resume(ranks=2), 2)
            still_open.write(bytes(2 << 20))
        self.assert_whole()

    def in_mounts(self, script):
        """Runs a script that can mount, with $RUN to start the job."""
        environment = {**os.environ, "RUN": f"{MPIRUN} -n 2 {COMMAND} run job.toml", "DEADLINE": "100"}
        done = subprocess.run(
            ["unshare", "-rm", "bash", "-ec", script],
            cwd=self.folder,
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        return done.stdout + done.stderr

    @needs_mounts
    def test_a_full_disk(self):
        self.preload("no_reserve.c")
        text = self.in_mounts(
            """mkdir small; mount -t tmpfs -o size=13m none small; RUN="$RUN --output small/out.h5"
            $RUN >/dev/null; cp small/out.h5 earlier.h5
            $RUN || echo "refused with $?"
            LD_PRELOAD=$PWD/shim.so $RUN || echo "failed with $?"
            cmp small/out.h5 earlier.h5
            mount -o remount,size=30m small; $RUN --resume; cp small/out.h5 .; echo left: $(ls -A small)"""
        )
        for words in [
            "refused with 2",
            "failed with 1",
            "No space left",
            "resumed after step 4",
            "left: out.h5\n",
        ]:
            self.assertIn(words, text)
        self.assert_whole()

    @needs_mounts
    def test_a_small_dev_shm(self):
        self.assertIn("route ipc", self.in_mounts("mount -t tmpfs -o size=64k none /dev/shm; $RUN"))
        self.assert_whole()


class Patience(JobTest):
    def test_a_rank_that_computes_for_longer_than_the_timeout_is_waited_for(self):
        a = {"random": [4000, 4000]}
        self.write_job(gemm(a, a, dtype="c64", grid=[2, 1], block=[4000, 4000], panel=4000))
        settings = [
            "--set",
            "runtime.timeout=2",
            "--set",
            "runtime.backend=cpu",
            "--set",
            "runtime.threads=1",
        ]
        step = json.loads(self.command("run", "job.toml", "--json", *settings, ranks=2).stdout)["steps"][0]
        self.assertLess(step["residual"], 1e-6)

    def slowed(self, call, seconds):
        self.store(a=self.rng.random((300, 300)))
        with h5py.File(self.folder / "in.h5", "a") as file:
            file.create_dataset("chunked", data=file["a"][()], chunks=(150, 300))
        self.write_job(gemm(source("chunked"), source("a")))
        return {**self.preload("slow_disk.c"), "SLOW_CALL": call, "SLOW_SECONDS": str(seconds)}

    def test_a_slow_flush_is_waited_for(self):
        environment = self.slowed("fdatasync", 3)
        self.command("run", "job.toml", "--set", "runtime.timeout=1s", ranks=2, environment=environment)

    def test_a_read_that_stalls_ends_the_job(self):
        environment = self.slowed("pread", 100)
        done = self.command(
            "run", "job.toml", "--set", "runtime.timeout=1s", status=1, environment=environment
        )
        self.assertRegex(done.stderr, "waited 10s for .*in.h5")

    def test_a_pipe_is_refused(self):
        os.mkfifo(self.folder / "pipe")
        for step in [
            gemm({"file": "pipe", "dataset": "/a"}, {"random": [2, 2]}),
            {"op": "collective", "plan": "pipe", "send": {"random": [2, 4]}, "result": "/c"},
        ]:
            self.write_job(step)
            self.assert_refused(["not a file"])
