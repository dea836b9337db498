import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
(VERSION,) = re.findall(r'__version__ = "(.+)"', (ROOT / "din_parallel/__init__.py").read_text())

setup(
    name="din-parallel",
    version=VERSION,
    description="Train an unmodified TensorFlow 1 script on N devices, with the result of one.",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["din_parallel", "din_parallel.*"]),
    python_requires=">=3.7",
    # TensorFlow is the user's choice. Horovod and mpi4py must be compiled against it and
    # against the system's MPI, which `din-parallel setup` does.
    install_requires=["psutil>=5.6", "pyyaml>=5.1", "wrapt>=1.11"],
    extras_require={
        "contrib": ["tf-slim>=1.1"],
        # To submit a job.
        "sagemaker": ["boto3>=1.28"],
        # To run one. Later releases need a protobuf that TensorFlow 1.15 and 2.15 reject.
        "sagemaker-training": ["sagemaker-training==4.9.0", "protobuf==3.20.3"],
        "test": ["pytest>=7", "boto3>=1.28"],
    },
    entry_points={"console_scripts": ["din-parallel = din_parallel.commands.main:main"]},
)
