"""Packs the libraries that a GPU image with its own Python and torch lacks, for a machine with no network.

Run it with the Python of `make setup`, whose versions it takes. There, pass the archive as --libraries.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distribution, version
from pathlib import Path

MIB = 2**20
LARGEST = 60 * MIB  # so that it travels with the checkout where uploads are limited to 64 MiB
# The image is expected to have the large ones: torch, Triton, NumPy, pandas, pyarrow and pytest.
COMMON = "annotated-types bitsandbytes dill multiprocess pydantic pydantic-core typing-extensions typing-inspection"
FOR_FTRUN = (
    "accelerate anyio click datasets defusedxml filelock hjson httpcore2 httpx2 huggingface-hub nltk peft shtab "
    "tokenizers transformers trl truststore"
)
# Unsloth needs older libraries than ftrun does, so it has a folder of its own, over the image's transformers.
FOR_UNSLOTH = (
    "unsloth unsloth-zoo trl<=1.15.0 datasets<5 fsspec<=2026.2.0 cut-cross-entropy docstring-parser json5 msgspec "
    "nest-asyncio structlog torchao typeguard tyro xformers"
)


def pinned(names: str) -> list[str]:
    return [f"{name}=={version(name)}" for name in names.split()]


def fetch(folder: Path, requirements: list[str], python: str) -> None:
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (28, 24, 17)]
    options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", f"--python-version={python}", *platforms]
    pip = [sys.executable, "-m", "pip", "install", *options, f"--target={folder}", *requirements]
    subprocess.run(pip, check=True, env=os.environ | {"PIP_ROOT_USER_ACTION": "ignore"})
    shutil.rmtree(folder / "bin", ignore_errors=True)  # these scripts name this machine's Python


def copy_installed(name: str, folder: Path) -> None:
    """For a package that is pure Python but has no wheel."""
    for file in distribution(name).files or ():
        if not {"..", "__pycache__"} & set(file.parts):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file.locate(), folder / file)


def gather(stage: Path, python: str, cuda: str, *, unsloth: bool) -> None:
    fetch(stage / "common", pinned(COMMON), python)
    builds = {path.stem.removeprefix("libbitsandbytes_"): path for path in stage.glob("common/bitsandbytes/*.so")}
    wanted = f"cuda{cuda.replace('.', '')}"
    if wanted not in builds:
        raise SystemExit(f"bitsandbytes has no build for CUDA {cuda}. It has {', '.join(sorted(builds))}.")
    for name in builds.keys() - {wanted, "cpu"}:
        builds[name].unlink()

    fetch(stage / "ftrun", [*pinned(FOR_FTRUN), "liger-kernel"], python)
    for name in ("deepspeed", "rouge_score"):
        copy_installed(name, stage / "ftrun")
    if unsloth:
        fetch(stage / "unsloth", FOR_UNSLOTH.split(), python)
        shutil.rmtree(stage / "unsloth/studio", ignore_errors=True)  # its web interface
        for library in stage.glob("unsloth/torchao/**/*.so"):  # built for one torch, and optional
            library.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path(".gpu/libraries.tar.xz"), help="(default: %(default)s)")
    parser.add_argument("--python", default="3.12", help="the image's Python (default: %(default)s)")
    parser.add_argument("--cuda", default="13.0", help="the CUDA of the image's torch (default: %(default)s)")
    parser.add_argument("--unsloth", action="store_true", help="also pack Unsloth, as a peer")
    arguments = parser.parse_args()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as stage:
        gather(Path(stage), arguments.python, arguments.cuda, unsloth=arguments.unsloth)
        subprocess.run(["tar", "-c", "-I", "xz -3 -T0", "-f", arguments.output, "-C", stage, "."], check=True)
    size = arguments.output.stat().st_size
    print(f"{arguments.output}: {size / MIB:.1f} MiB")
    if size > LARGEST:
        raise SystemExit(f"That is over {LARGEST // MIB} MiB. It can be used, if it can be carried.")


if __name__ == "__main__":
    main()
