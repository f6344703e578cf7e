"""The program that SageMaker's training toolkit starts, once for each rank. See docs/clusters.md."""

import os
import sys

os.execv(sys.executable, [sys.executable, "-m", "hvd_rl", "sagemaker", *sys.argv[1:]])
