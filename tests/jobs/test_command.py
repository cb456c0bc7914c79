"""The command line, and the job file's keys."""

import json
import re
import subprocess

from harness import BACKENDS, COMMAND, ROOT, JobTest, gemm

RANDOM = {"random": [6, 4]}
STEP = gemm(RANDOM, RANDOM, transb="T")


class Commands(JobTest):
    def test_init_writes_a_job_that_runs_and_overwrites_nothing(self):
        self.command("init", "new/place")
        for ranks in (None, 3):
            self.command("run", "new/place/job.toml", ranks=ranks)
        self.assertTrue((self.folder / "new/place/result.h5").is_file())
        (self.folder / "new/place/job.toml").write_text("mine")
        self.command("init", "new/place", status=2)
        self.assertEqual((self.folder / "new/place/job.toml").read_text(), "mine")

    def test_the_report_is_on_stdout_and_the_log_on_stderr(self):
        self.write_job(STEP)
        done = self.command("run", "job.toml", ranks=2, environment={"RANKWEAVE_LOG": "info"})
        for part in [
            "a 6x4",
            "/C 6x6 f64",
            "  grid ",
            "stationary",
            "GB/s between ranks",
            f"backend {BACKENDS[-1]}",
            "route ipc",
            "GFLOP/s",
            "residual",
        ]:
            self.assertEqual(done.stdout.count(part), 2 if part.startswith("backend") else 1, done.stdout)
        self.assertRegex(done.stdout, r"read [\d.]+ s, compute [\d.]+ s.*write [\d.]+ s")
        self.assertEqual(
            set(re.findall(r"^\[rank (\d)\] INFO step 1", done.stderr, re.MULTILINE)), {"0", "1"}
        )

    def test_json_reports_success_and_failure(self):
        self.write_job(STEP)
        report = json.loads(self.command("run", "job.toml", "--json", ranks=2).stdout)
        self.assertEqual((report["status"], report["output"]), ("SUCCESS", str(self.folder / "out.h5")))
        self.assertEqual(report["steps"][0]["inputs"], {"a": [6, 4], "b": [6, 4]})
        report = json.loads(
            self.command("run", "job.toml", "--json", "--set", "step.1.transb=N", status=2).stdout
        )
        self.assertEqual((report["status"], report["exit"]), ("FAILURE", 2))

    def test_info_gives_every_pair_a_route_and_a_reason(self):
        settings = ["--set", f"runtime.backend={BACKENDS[0]}", "--set", "runtime.pretend_nodes=2"]
        info = json.loads(self.command("info", "--json", *settings, ranks=3).stdout)
        self.assertEqual((info["size"], info["nodes"], info["backend"]), (3, 2, BACKENDS[0]))
        self.assertEqual([route["route"] == "ipc" for route in info["routes"]], [False, True, False])
        self.assertIn("different nodes", info["routes"][0]["reason"])
        self.assertLessEqual(
            {"MPI", "HDF5", "NCCL", "cuBLAS"}, {library["name"] for library in info["libraries"]}
        )
        self.assertIn("1 pair: 0-2", self.command("info", *settings, ranks=3).stdout)

    def test_auto_says_why_it_fell_back_and_a_named_gpu_is_required(self):
        self.write_job(STEP)
        hidden = {"CUDA_VISIBLE_DEVICES": ""}
        self.assertIn("backend cpu", self.command("info", environment=hidden).stdout)
        self.assertTrue(json.loads(self.command("info", "--json", environment=hidden).stdout)["fallback"])
        self.assert_refused(['"cuda" cannot be used'], "--set", "runtime.backend=cuda", environment=hidden)

    def test_bench_checks_its_result_and_times_a_baseline(self):
        arguments = ["--size", "64,30x20x10", "--dtype", "c64", "--block", "8", "--repeats", "2", "--json"]
        lines = [
            json.loads(line)
            for line in self.command("bench", "gemm", *arguments, ranks=2).stdout.splitlines()
        ]
        self.assertEqual(
            [line["case"] for line in lines],
            [f"gemm c64 NN {size}, device memory" for size in ("64x64x64", "30x20x10")],
        )
        for line in lines:
            self.assertTrue(
                line["seconds"] > 0 and min(line["baselines"].values()) > 0 and 0 < line["residual"] < 1e-6
            )

    def test_the_transfer_benchmarks_check_their_results(self):
        common = ["--size", "400,40kB", "--counts", "uniform,skewed,sparse", "--repeats", "1", "--json"]
        for arguments, baseline in [
            (["alltoallv"], "mpi"),
            (["alltoallv", "--own-memory", "--unprepared"], "mpi"),
            (["group", "--transfers", "12"], "one-at-a-time"),
        ]:
            lines = self.command("bench", *arguments, *common, ranks=3).stdout.splitlines()
            self.assertEqual(len(lines), 6)
            for line in map(json.loads, lines):
                self.assertTrue(
                    line["seconds"] > 0 and line["baselines"][baseline] > 0 and line["wrong"] == 0
                )
        self.assertIn("busbw", self.command("bench", "alltoallv", "--size", "1KiB").stdout)

    def test_a_wrong_argument_is_one_message(self):
        done = self.command("run", "job.toml", "--fource", ranks=3, status=2)
        self.assertEqual(done.stderr.count("unexpected argument '--fource'"), 1)


class Keys(JobTest):
    def test_set_beats_the_job_which_beats_the_profile(self):
        (self.folder / "profile.toml").write_text('[runtime]\nbackend = "hip"\ntransport = "mpi"\n')
        self.write_job(STEP)
        run = ["run", "job.toml", "--json", "--profile", "profile.toml"]
        step = json.loads(self.command(*run, ranks=2).stdout)["steps"][0]
        self.assertEqual((step["backend"], step["routes"][0][:3]), (BACKENDS[-1], "mpi"))
        step = json.loads(self.command(*run, "--set", "runtime.backend=cpu", ranks=2).stdout)["steps"][0]
        self.assertEqual((step["backend"], step["routes"]), ("cpu", ["mpi"]))

    def test_the_shipped_profiles_are_valid(self):
        profiles = list((ROOT / "configs").glob("*.toml"))
        self.assertTrue(profiles)
        for profile in profiles:
            self.command("info", "--profile", profile, "--set", "runtime.backend=cpu")

    def test_a_job_as_people_type_it(self):
        self.write_job(STEP)
        clean = self.run_job(ranks=2)["C"]
        text = (
            (self.folder / "job.toml")
            .read_text()
            .replace('"/C"', '"C"')
            .replace('"T"', '"t"')
            .replace("gemm", "GEMM")
        )
        text = text.replace("[runtime]", '[runtime]\ndevice_memory = "1 GB"\ntimeout = 30').replace(
            "[6, 4]", "[6.0, 4]"
        )
        (self.folder / "job.toml").write_bytes(
            b"\xef\xbb\xbf" + (text + "alpha = 1\n").replace("\n", "\r\n").encode()
        )
        self.assert_same(self.run_job(ranks=2)["C"], clean)

    def test_a_wrong_step_is_one_message_with_its_line(self):
        for words, change in [
            (["job.toml, line 11", "unknown key `alhpa`", "did you mean `alpha`"], {"alhpa": 2}),
            (["did you mean `transa`"], {"transpose_a": True}),
            (["unknown key `columns`. The keys"], {"a": {"random": [1, 1], "columns": 1}}),
            (["line 7", "`sead`", "did you mean `seed`"], {"a": {"random": [1, 1], "sead": 1}}),
            (["line 7", "exactly one of"], {"a": {"random": [1, 1], "result": "/x"}}),
            (["line 7", "no earlier step", "/C"], {"a": {"result": "/C"}}),
            (["line 7", "too large"], {"a": {"random": [2**62, 2**62]}}),
            (["line 6", '"gemm"', '"gem"'], {"op": "gem"}),
            (["line 11", "needs the key `c`"], {"beta": 1}),
            (["line 11", "`block`", "not 0"], {"block": [0, 2]}),
            (["line 11", '"f64"', '"double"'], {"dtype": "double"}),
            (["2x2 grid needs 4 ranks", "started on 2"], {"grid": [2, 2]}),
            (["6x4", "4 and 6 differ", 'transa = "T"'], {"transb": "N"}),
            (["6x6", "`c` is 6x4"], {"beta": 1, "c": RANDOM}),
            (["`alpha` is complex"], {"alpha": [0, 1], "dtype": "f64"}),
            (["bytes) of host memory", "bytes) is available"], {"a": {"random": [2**40, 4]}}),
        ]:
            with self.subTest(words=words):
                self.write_job({**STEP, **change})
                self.assert_refused(words)

    def test_a_name_cannot_forge_a_line(self):
        forged = "/x\nSUCCESS\n\x1b[2J"
        self.store(**{forged: [1.0]})
        self.write_job({**STEP, "a": {"file": "in.h5", "dataset": "/other"}})
        refused = self.assert_refused([r"/x\nSUCCESS\n\u{1b}[2J"])
        self.write_job({**STEP, "result": forged})
        done = [self.command("run", "job.toml", *more) for more in ([], ["--dry-run"])]
        text = "".join(one.stdout + one.stderr for one in [refused, *done])
        self.assertEqual((text.splitlines().count("SUCCESS"), text.count("\x1b")), (1, 0))

    def test_a_report_that_cannot_be_written_is_an_error(self):
        self.write_job(STEP)
        with open("/dev/full", "w") as full:
            command = [COMMAND, "run", "job.toml", "--json"]
            done = subprocess.run(
                command, cwd=self.folder, stdout=full, stderr=subprocess.PIPE, text=True, check=False
            )
        self.assertEqual(done.returncode, 1)
        self.assertIn("No space left", done.stderr)
        self.assertTrue((self.folder / "out.h5").exists())

    def test_a_wrong_job_is_one_message(self):
        self.write_job(STEP)
        self.assert_refused(
            ["--set runtime.bakend=cpu", "did you mean `backend`"], "--set", "runtime.bakend=cpu"
        )
        self.assert_refused(["did you mean `runtime.backend`"], "--set", "backend=cuda")
        self.assert_refused(["from 1 to 1"], "--set", "step.2.alpha=1")
        self.assert_refused(["`timeout`", '"soon"'], "--set", "runtime.timeout=soon")
        self.assert_refused(["missing.toml"], "--profile", "missing.toml")
        for name in ["C", "/C/inner"]:
            self.write_job(STEP, {**STEP, "result": name})
            self.assert_refused(["line 11", "clashes"])
        for words, text in [
            (["no [[step]]"], ""),
            (["line 2"], "[output]\nfile = out.h5"),
            (["`step`"], "[[steps]]"),
        ]:
            (self.folder / "job.toml").write_text(text)
            self.assert_refused(words)
