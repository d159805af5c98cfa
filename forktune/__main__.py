"""`python -m forktune COMMAND`, for launchers such as torchrun."""

import sys

from forktune.engine.cli import main

sys.exit(main())
