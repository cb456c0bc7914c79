"""Runs the files named test_*.py on this rank, with unittest's options. Only rank 0 reports, unless another fails."""

import io
import sys
import unittest
from pathlib import Path

from common import comms

report = sys.stderr if comms()[0].rank == 0 else io.StringIO()
arguments = [sys.argv[0], "discover", "-s", str(Path(__file__).parent), *sys.argv[1:]]
runner = unittest.TextTestRunner(report, verbosity=2, failfast="-f" in sys.argv)
result = unittest.main(None, argv=arguments, testRunner=runner, exit=False).result
if not result.wasSuccessful() or result.testsRun == 0:
    raise RuntimeError(
        f"rank {comms()[0].rank} has failed:\n" + "".join(text for _, text in result.failures + result.errors)
    )
