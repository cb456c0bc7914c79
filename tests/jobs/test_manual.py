"""The manual's jobs and commands run, and so do the files of earlier versions. Its Rust examples are doc tests."""

import re
import shlex
import shutil
import subprocess
import unittest

import h5py
import numpy as np
from harness import COMMAND, MPIRUN, ROOT, JobTest

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, pages=PAGES):
    return [
        text for page in pages for text in re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    ]


class Manual(JobTest):
    def test_the_jobs_and_plans(self):
        self.store(A=self.random((50, 4096), "f8"))
        jobs, plans = blocks("toml"), blocks("json")
        self.assertTrue(jobs and plans)
        for text in jobs:
            (self.folder / "job.toml").write_text(text)
            self.run_job(ranks=2)
        for text in plans:
            (self.folder / "plan.json").write_text(text)
            self.command("plan", "check", "plan.json")

    def test_the_commands(self):
        """All but the benchmarks, which have tests of their own at small sizes, and what needs a cluster or a build."""
        shutil.copytree(ROOT / "configs", self.folder / "configs")
        lines = [line for text in blocks("sh") for line in text.splitlines()]
        lines = [line for line in lines if re.match(r"(mpirun -n \d )?rankweave (?!bench)", line)]
        self.assertGreater(len(lines), 3)
        for line in lines:
            words = [
                {"mpirun": MPIRUN, "rankweave": COMMAND}.get(word, word)
                for word in shlex.split(line, comments=True)
            ]
            done = subprocess.run(words, cwd=self.folder, capture_output=True, text=True, check=False)
            self.assertEqual(done.returncode, 0, line + done.stderr)

    @unittest.skipUnless((ROOT / "src").exists(), "it needs the source, to which some links lead")
    def test_the_links(self):
        for page in PAGES:
            for path, anchor in re.findall(
                r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub("```.*?```", "", page.read_text(), flags=re.DOTALL)
            ):
                target = page.parent / path if path else page
                headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
                self.assertIn(
                    anchor,
                    ["", *(re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings)],
                    page,
                )


class Format1(JobTest):
    """The files in tests/fixtures/format-1 must never change."""

    def setUp(self):
        super().setUp()
        shutil.copytree(ROOT / "tests/fixtures/format-1", self.folder, dirs_exist_ok=True)
        with h5py.File(self.folder / "result.h5") as file:
            self.stored = {name: dataset[()] for name, dataset in file.items()}

    def assert_as_stored(self, path):
        with h5py.File(self.folder / path) as file:
            self.assertEqual(set(file), set(self.stored))
            for name, expected in self.stored.items():
                if expected.dtype.kind == "i":
                    self.assert_same(file[name][()], expected)
                else:
                    self.assert_close(file[name][()], expected, expected.dtype)

    def test_its_job_gives_the_same_and_replaces_it(self):
        self.assert_close(self.stored["gram"], self.stored["moved"].conj().T @ self.stored["moved"], "c16")
        self.command("run", "job.toml", ranks=2)
        self.assert_as_stored("result.h5")

    def test_its_results_are_read(self):
        self.store(eye=np.eye(3))
        self.write_job(
            {
                "op": "gemm",
                "a": {"file": "result.h5", "dataset": "/C"},
                "b": {"file": "in.h5", "dataset": "/eye"},
                "result": "/C",
            }
        )
        self.assert_same(self.run_job(ranks=2)["C"], self.stored["C"])

    def test_its_draft_is_resumed(self):
        (self.folder / "draft").rename(self.folder / ".result.h5.0000000000000000.part")
        self.assertIn("resumed after step 2", self.command("run", "job.toml", "--resume", ranks=3).stdout)
        self.assert_as_stored("result.h5")
