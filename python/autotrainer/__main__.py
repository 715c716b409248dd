"""Runs the command line for `python -m autotrainer`."""

import sys

from autotrainer._cli._main import main

sys.exit(main())
