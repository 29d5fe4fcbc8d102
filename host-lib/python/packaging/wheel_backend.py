"""The build backend: maturin's, after a step that builds the `outboard` command, the agent and the MPI layer.

Maturin puts either an extension module or programs in a wheel. So this builds the programs into the folder that
`tool.maturin.data` names, whose `scripts` pip installs on the PATH. The layer goes to `data/lib` there, which pip
installs beside that folder.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin

_PROGRAMS = {"outboard": "outboard-cli", "outboard-agent": "outboard-agent"}
_LAYER = "liboutboard_mpi.so"


def _scripts_folder() -> Path:
    """Makes the folder for the programs, without which maturin does not start."""
    if shutil.which("cargo") is None:
        sys.exit("Building outboard needs Rust, and `cargo` is not on the PATH; install it from https://rustup.rs")
    scripts = Path(maturin.get_config()["data"], "scripts")
    scripts.mkdir(parents=True, exist_ok=True)
    return scripts


def _build_programs(settings: Mapping[str, Any] | None) -> None:
    """Builds the programs and the layer with the profile, the target and the features that maturin will use."""
    config, scripts = maturin.get_config(), _scripts_folder()
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--profile", default="release")
    parser.add_argument("--features", default=",".join(config["features"]))
    parser.add_argument("--target")
    chosen, _ = parser.parse_known_args(maturin.get_maturin_pep517_args(settings))

    libraries = scripts.with_name("data") / "lib"
    libraries.mkdir(parents=True, exist_ok=True)
    packages = [*_PROGRAMS.values(), "outboard-mpi"]
    command = ["cargo", "build", "--locked", "--message-format=json-render-diagnostics"]
    command += ["--profile", chosen.profile, "--features", chosen.features]
    command += [f"--package={package}" for package in packages] + (["--target", chosen.target] if chosen.target else [])
    built = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    for message in map(json.loads, built.stdout.splitlines()):
        copies = [shutil.copy(file, libraries) for file in message.get("filenames", []) if Path(file).name == _LAYER]
        if message.get("executable") and message["target"]["name"] in _PROGRAMS:
            copies.append(shutil.copy(message["executable"], scripts))
        for copy in copies:
            subprocess.run([os.environ.get("STRIP", "strip"), copy], check=True)


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Mapping[str, Any] | None = None) -> str:
    _scripts_folder()
    return maturin.prepare_metadata_for_build_wheel(metadata_directory, config_settings)


def build_wheel(
    wheel_directory: str, config_settings: Mapping[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    _build_programs(config_settings)
    return maturin.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Mapping[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    _build_programs(config_settings)
    return maturin.build_editable(wheel_directory, config_settings, metadata_directory)


def build_sdist(sdist_directory: str, config_settings: Mapping[str, Any] | None = None) -> str:  # noqa: ARG001
    """Archives the whole workspace. Maturin's own archive would leave out the crates of the programs."""
    metadata = Path(sdist_directory, prepare_metadata_for_build_wheel(sdist_directory))
    name = metadata.name.removesuffix(".dist-info")
    information = f"--add-virtual-file={name}/PKG-INFO:{(metadata / 'METADATA').read_text()}"
    shutil.rmtree(metadata)
    archive = Path(sdist_directory, f"{name}.tar.gz").resolve()
    subprocess.run(["git", "archive", f"--prefix={name}/", information, f"--output={archive}", "HEAD"], check=True)
    return archive.name
