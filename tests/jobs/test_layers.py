"""The library's modules import only from the layers before them, and no files import each other in a circle."""

import graphlib
import pathlib
import tempfile
import unittest

from imports import Source

SOURCE = pathlib.Path(__file__).resolve().parents[2] / "src"

# As in docs/architecture.md.
LAYERS = [
    "error",
    "element",
    "progress",
    "layout",
    "plan",
    "memory",
    "device",
    "transport",
    "transport/carriers",
    "transport/engine",
    "transport/team_copy",
    "transport/persistent",
    "transport/queued",
    "transport/shm_collectives",
    "comm",
    "collective",
    "group",
    "array",
    "linalg",
    "io",
    "job",
    "binding",
]


def layer(module):
    folder = "/".join(module[:2])
    return LAYERS.index(folder if folder in LAYERS else module[0])


def faults(folder):
    source = Source(folder)
    imports = {module: source.imports(module) for module in source.code if module}
    found = [
        f"{'::'.join(user)} imports {'::'.join(used)}, from a later layer"
        for user in imports
        for used in imports[user]
        if layer(used) > layer(user)
    ]
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        found.append("a circle: " + " <- ".join("::".join(module) for module in error.args[1]))
    return found


class Layers(unittest.TestCase):
    @unittest.skipUnless(SOURCE.is_dir(), "it needs the library's source")
    def test_the_library(self):
        self.assertEqual(faults(SOURCE), [])

    def faults_of(self, files):
        with tempfile.TemporaryDirectory() as folder:
            for name, text in {"lib.rs": "", **files}.items():
                path = pathlib.Path(folder, name)
                path.parent.mkdir(exist_ok=True)
                path.write_text(text)
            return faults(pathlib.Path(folder))

    def test_an_import_against_the_layers_is_found(self):
        for code in ["use crate::{error::Error, job::Job};", "fn f() { crate::job::run(); }"]:
            found = self.faults_of({"error.rs": "", "job.rs": "", "plan.rs": code})
            self.assertEqual(found, ["plan imports job, from a later layer"])

    def test_a_circle_is_found_through_a_re_export(self):
        files = {"io/mod.rs": "mod a;\nmod b;\npub use b::B;", "io/a.rs": "use super::B;", "io/b.rs": ""}
        self.assertEqual(self.faults_of(files), [])
        (found,) = self.faults_of({**files, "io/b.rs": "use super::a::A;"})
        self.assertRegex(found, "a circle: .*io::a.*io::b")
