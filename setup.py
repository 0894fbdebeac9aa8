from pathlib import Path

from setuptools import find_packages, setup

SUBPACKAGES = ("launch", "trainer", "data_tools", "modeling")  # installed inside `winsum`
TEACHER_REQUIREMENTS = ["ctranslate2>=4.9", "httpx2>=2.19", "openai>=3.80", "transformers>=5.27"]
SERVE_REQUIREMENTS = ["aiohttp>=3.14", "uvloop>=0.24"]

setup(
    name="winsum",
    version="0.1.0",
    description="Distributed training of small, very fast abstractive summarizers",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.14",
    packages=["winsum", *(f"winsum.{name}" for name in find_packages(include=[f"{name}*" for name in SUBPACKAGES]))],
    package_dir={"winsum": "winsum"} | {f"winsum.{name}": name for name in SUBPACKAGES},
    package_data={"winsum.launch": ["*.yaml", "*/*.yaml", "slurm/*.sbatch"], "winsum.trainer.report": ["templates/*"]},
    entry_points={"console_scripts": ["winsum = winsum.launch.cli:main"]},
    install_requires=[
        # winsum uses private APIs of these four packages, so each is capped at the newest tested release.
        "torch>=2.16,<2.17",
        "accelerate>=1.16,<1.17",
        "deepspeed>=0.20,<0.21; sys_platform == 'linux'",
        "wandb>=0.32,<0.33",
        "datasets>=5.3",
        "sentencepiece>=0.2",
        "filelock>=4.7",
        "fsspec>=2027.1",
        "huggingface_hub>=2.10",
        "icu4py>=1.2",
        "ijson>=3.6",
        "jinja2>=3.1",
        "markdown-it-py>=4.4",
        "msgspec>=0.23",
        "nltk>=3.10",
        "numpy>=2.6",
        "onnxruntime>=1.32; python_version < '3.15'",  # has no build for Python 3.15
        "onnxscript>=0.7; python_version < '3.15'",
        "openpyxl>=3.1",
        "psutil>=7.2",
        "pyarrow>=27.0",
        "pyyaml>=6.0",
        "regex>=2027.1",
        "rouge-score>=0.1",
        "sacrebleu>=2.6",
        "safetensors>=0.8",
        "tqdm>=4.70",
        "xxhash>=4.1",
    ],
    extras_require={
        "dashboard": ["wandb-workspaces>=0.5"],
        "serve": SERVE_REQUIREMENTS,
        "teacher": TEACHER_REQUIREMENTS,
        "dev": [
            *SERVE_REQUIREMENTS,
            *TEACHER_REQUIREMENTS,
            "build>=1.6",
            "hypothesis>=6.179",
            "import-linter>=2.18",
            "mypy>=2.5",
            "pytest>=9.2",
            "pytest-xdist>=3.9",
            "ruff>=0.17",
            "types-PyYAML>=6.0",
            "wandb-workspaces>=0.5",
        ],
    },
)
