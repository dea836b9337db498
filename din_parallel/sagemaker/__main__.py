import sys

from din_parallel.sagemaker.layout import Layout
from din_parallel.sagemaker.supervisor import supervise

sys.exit(supervise(Layout.from_environment()))
