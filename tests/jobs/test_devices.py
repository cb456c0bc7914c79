"""Ranks with several devices, and back ends and launchers that do not fit."""

import json

import numpy as np
from harness import BACKENDS, JobTest, gemm, source

HIDDEN = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1", "ROCR_VISIBLE_DEVICES": ""}


class Devices(JobTest):
    def info(self, *settings, **more):
        arguments = [word for setting in settings for word in ("--set", f"runtime.{setting}")]
        return json.loads(self.command("info", "--json", *arguments, **more).stdout)

    def test_a_product_is_spread_over_listed_devices(self):
        a, b, c = (self.random(shape, "c16") for shape in [(300, 170), (300, 90), (170, 90)])
        self.store(A=a, B=b, C=c)
        for backend in BACKENDS:
            for ranks, transfer in [(None, "copy"), (2, "stream")]:
                step = gemm(source("A"), source("B"), c=source("C"), beta=2, transa="C", transfer=transfer)
                self.write_job(step)
                settings = ["devices=[0, 0, 0, 0]", "cut_at=4096", f"backend={backend}"]
                arguments = [word for setting in settings for word in ("--set", f"runtime.{setting}")]
                self.assert_close(self.run_job(*arguments, ranks=ranks)["C"], a.conj().T @ b + 2 * c, "c16")
        log = self.command("run", "job.toml", *arguments, environment={"RANKWEAVE_LOG": "debug"}).stderr
        for rows in ["128..170", "86..128", "44..86"]:
            self.assertIn(f"takes rows {rows} of a 170x90x300 product", log)

    def test_listed_devices_are_dealt_to_the_ranks_in_turn(self):
        def dealt(devices, ranks):
            info = self.info("backend=strict", f"devices={devices}", ranks=ranks)
            self.assertEqual([device["ordinal"] for device in info["devices"]], [0, 1, 2, 3])
            return [
                [one["ordinal"] for one in [rank["device"], *rank["other_devices"]]] for rank in info["ranks"]
            ]

        self.assertEqual(dealt([3, 2, 1, 0, 3], 2), [[3, 1, 3], [2, 0]])
        self.assertEqual(dealt([2, 1], 3), [[2], [1], [2]])
        text = self.command(
            "info", "--set", "runtime.backend=strict", "--set", "runtime.devices=[0,1,2]"
        ).stdout
        self.assertRegex(text, r"0: strict 0: .*peers \[1\]\n.*\n.*2: strict 2: .*peers \[\]")

    def test_a_wrong_list_is_refused(self):
        self.write_job(gemm({"random": [4, 4]}, {"random": [4, 4]}))
        for devices, words in [
            ("[0, 77]", ["device 77"]),
            ("[]", ["1 to 256"]),
            ("2", ["list"]),
            ("[-1]", ["-1"]),
        ]:
            self.assert_refused(["devices", *words], "--set", f"runtime.devices={devices}")

    def test_without_a_gpu_hip_is_an_error_and_auto_falls_back(self):
        self.write_job(gemm({"random": [4, 4]}, {"random": [4, 4]}))
        info = self.info(environment=HIDDEN)
        has_hip = any(library["name"] == "HIP runtime" for library in info["libraries"])
        why = "no usable AMD GPU" if has_hip else "--features hip"
        self.assert_refused(['"hip" cannot be used', why], "--set", "runtime.backend=hip", environment=HIDDEN)
        self.assertEqual((info["backend"], "AMD" in info["fallback"]), ("cpu", has_hip))
        found = self.run_job("--set", "runtime.backend=auto", ranks=2, environment=HIDDEN)
        self.assertTrue(np.isfinite(found["C"]).all())

    def test_a_launcher_of_another_mpi_is_explained_once(self):
        self.write_job(gemm({"random": [4, 4]}, {"random": [4, 4]}))
        for variables in [("PMI_SIZE", "PMI_RANK"), ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID")]:
            if "MPICH" in self.info()["libraries"][0]["detail"]:
                variables = ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")
            first, second = (dict(zip(variables, ["4", rank], strict=True)) for rank in "01")
            self.assert_refused(["4 separate one-rank jobs", "mpirun"], ranks=None, environment=first)
            self.assertEqual(self.command("run", "job.toml", status=2, environment=second).stderr, "")
        self.run_job(ranks=None, environment={**first, "RANKWEAVE_ALLOW_SINGLETONS": "1"})

    def test_the_scatter_benchmark_checks_itself(self):
        settings = ["--set", f"runtime.backend={BACKENDS[-1]}", "--set", "runtime.devices=[0,0,0]"]
        done = self.command("bench", "scatter", "--size", "100KB", "--repeats", "1", "--json", *settings)
        cases = [json.loads(line) for line in done.stdout.splitlines()]
        self.assertEqual(len({case["case"] for case in cases}), 12)
        self.assertTrue(all(case["seconds"] > 0 < case["baselines"]["copy"] for case in cases))
