"""Runs a command on the mock: python -m tests.mock_gpu horovodrun -np 2 hvd-rl doctor"""

import os
import sys

from tests.mock_gpu import environment

mock_options = {name: value for name, value in os.environ.items() if name.startswith("MOCK_")}
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment() | mock_options)
