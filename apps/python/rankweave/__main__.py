"""`python -m rankweave` is the `rankweave` command."""

import sys

from ._command import main

sys.exit(main())
