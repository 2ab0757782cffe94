"""Packaging. `models/` and `flags/` ship inside the `meshipu` namespace."""

from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
HUGGING_FACE = [
    "huggingface-hub>=1,<3",
    "jinja2>=3.1.6,<4",
    "safetensors>=0.6,<1",
    "tokenizers>=0.22,<1",
]
PARQUET = ["pyarrow>=18"]
# JAX keeps its cache within bounds only with filelock.
XLA = ["filelock>=3.12,<4", "jax>=0.10,<0.12"]

setup(
    name="meshipu",
    version="0.1.0",
    description="Mesh TensorFlow models on current TensorFlow, with one answer under every layout",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11,<3.14",
    packages=[*find_packages(include=["meshipu", "meshipu.*"]), "meshipu.models", "meshipu.flags"],
    package_dir={"meshipu": "meshipu", "meshipu.models": "models", "meshipu.flags": "flags"},
    package_data={
        "meshipu": ["py.typed"],
        "meshipu.report": ["*.css"],
        "meshipu.models": ["*.npz", "*.md"],
        "meshipu.flags": ["*.flags"],
    },
    install_requires=[
        "absl-py>=2.1,<3",
        "google-crc32c>=1.5,<2",
        "mesh-tensorflow==0.1.21",
        "ml-dtypes>=0.5,<1",
        "numpy>=2.1,<3",
        "tensorflow>=2.21,<2.23",
        "tensorflow-estimator==2.15.0",
        "tf-keras>=2.21,<2.23",
        "tqdm>=4.66,<5",
    ],
    extras_require={
        "auto": ["ortools>=9.10,<10"],
        "huggingface": HUGGING_FACE,
        "parquet": PARQUET,
        "xla": XLA,
        "cuda": [*XLA, "jax[cuda12]", "tensorflow[and-cuda]"],
        "tpu": [*XLA, "jax[tpu]"],
        "peers": ["jax>=0.10,<0.11", "torch==2.13.0"],
        "dev": [
            *HUGGING_FACE,
            *PARQUET,
            *XLA,
            "build",
            "hypothesis>=6.100,<7",
            "import-linter>=2,<3",
            "mock>=5,<6",
            "mypy>=2,<3",
            "ortools>=9.10,<10",
            "pytest>=8,<10",
            "pytest-timeout>=2.3,<3",
            "pytest-xdist>=3.5,<4",
            "ruff>=0.17,<0.18",
            "scipy>=1.14,<2",
            "tensorflow-probability>=0.25,<0.26",
        ],
    },
    entry_points={"console_scripts": ["meshipu = meshipu.cli.main:main"]},
)
