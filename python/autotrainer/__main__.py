"""`python -m autotrainer`."""

import sys

from autotrainer._cli import main

sys.exit(main())
