"""The programs that are compared. Each is installed or built when a suite first asks for it."""

import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .commands import BENCHMARKS, Command, ComparisonError, output_of, progress

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "allfold"
COMPILER = os.environ.get("CC", "cc")


@dataclass
class Mpi:
    name: str
    launcher: Command
    program: Path
    scale_rank: Path
    bound: Sequence[str] = ("--bind-to", "core")
    unbound: Sequence[str] = ("--bind-to", "none")


@dataclass
class Tools:
    given_allfold: Path | None
    given_python: Path | None
    host_network: bool

    @cached_property
    def allfold(self) -> Path:
        if self.given_allfold:
            return self.given_allfold
        manifest = BENCHMARKS.parent / "crates" / "cli" / "Cargo.toml"
        build = [
            "cargo",
            "build",
            "--release",
            "--bins",
            "--examples",
            "--message-format=json-render-diagnostics",
        ]
        messages = map(json.loads, output_of([*build, "--manifest-path", manifest]).splitlines())
        programs = (Path(message["executable"]) for message in messages if message.get("executable"))
        return next(program for program in programs if program.name == "allfold")

    def example(self, name: str) -> Path:
        program = self.allfold.parent / "examples" / name
        if not program.exists():
            raise ComparisonError(f"there is no {program}; build it with cargo's --example {name}")
        return program

    @cached_property
    def open_mpi(self) -> Mpi:
        return build_mpi("Open MPI", "openmpi", ["--allow-run-as-root"])

    @cached_property
    def mpich(self) -> Mpi:
        return build_mpi("MPICH", "mpich", [])

    @cached_property
    def intel_mpi(self) -> Mpi:
        prefix = CACHE / "impi"
        if not (prefix / "include" / "mpi.h").exists():
            progress(f"installing Intel MPI in {prefix}")
            output_of([sys.executable, "-m", "venv", prefix])
            output_of([prefix / "bin" / "pip", "install", "--quiet", "impi-rt", "impi-devel"])
        compiler: Command = [COMPILER, f"-I{prefix / 'include'}", f"-L{prefix / 'lib'}"]
        programs = build_programs(prefix, compiler, ["-lmpi"])
        path = f"PATH={prefix / 'bin'}:{os.environ['PATH']}"
        mpiexec: Command = ["env", path, f"LD_LIBRARY_PATH={prefix / 'lib'}", "I_MPI_FABRICS=shm", "mpiexec"]
        version = re.search(r"Version (\d+\.\d+)", output_of([*mpiexec, "--version"]))
        return Mpi(
            f"Intel MPI {version[1]}" if version else "Intel MPI",
            [*mpiexec, "-launcher", "fork", "-hosts", "127.0.0.1"],
            *programs,
            bound=["-env", "I_MPI_PIN", "1"],
            unbound=["-env", "I_MPI_PIN", "0"],
        )

    @cached_property
    def torch_python(self) -> Path:
        """An interpreter with PyTorch and this checkout's Python package."""
        python = self.python_with("torch")
        if not self.given_python:
            progress("building the Python package")
            output_of([python, "-m", "pip", "install", "--quiet", BENCHMARKS.parent])
        return self.python_with("allfold")

    @cached_property
    def gloo_name(self) -> str:
        script = "from importlib.metadata import version; print(version('torch').split('+')[0])"
        return f"Gloo (torch {output_of([self.torch_python, '-c', script]).strip()})"

    def fetch_model(self, name: str) -> None:
        """Put a model in Hugging Face's cache, as the ranks run where they can download nothing."""
        loaders = "(t.AutoModelForCausalLM, t.AutoTokenizer)"
        script = f"import transformers as t; [each.from_pretrained({name!r}) for each in {loaders}]"
        self.python_with("transformers")
        output_of([self.torch_python, "-c", script])

    def python_with(self, package: str) -> Path:
        python = self.given_python or CACHE / "venv" / "bin" / "python"
        if not self.given_python and not python.exists():
            output_of([sys.executable, "-m", "venv", CACHE / "venv"])
        script = f"from importlib.util import find_spec; print(bool(find_spec({package!r})))"
        if output_of([python, "-c", script]).strip() != "True":
            if self.given_python or package == "allfold":
                raise ComparisonError(f"{python} lacks the package {package}")
            progress(f"installing {package} in {CACHE / 'venv'}")
            output_of([python, "-m", "pip", "install", "--quiet", package])
        return python

    @cached_property
    def one_host(self) -> Command:
        """A prefix for commands that hides every interface but loopback, as MPI would listen on them all."""
        if self.host_network:
            return []
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        script = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'
        return ["unshare", "--net", *as_root, "sh", "-c", script, "sh"]


def build_mpi(name: str, package: str, options: Command) -> Mpi:
    prefix = CACHE / package
    launcher = prefix / "bin" / "mpiexec"
    if not launcher.exists():
        progress(f"installing {name} in {prefix}")
        output_of(["micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", package])
    # The wrappers would otherwise look for conda's own compiler.
    wrapper: Command = ["env", f"OMPI_CC={COMPILER}", f"MPICH_CC={COMPILER}", prefix / "bin" / "mpicc"]
    programs = build_programs(prefix, wrapper, [])
    version = re.search(r"\d+\.\d+(\.\d+)?", output_of([launcher, "--version"]))
    return Mpi(f"{name} {version[0]}" if version else name, [launcher, *options], *programs)


def build_programs(prefix: Path, compiler: Command, libraries: Command) -> tuple[Path, Path]:
    """The benchmark and the rank of `scale`, for the MPI in `prefix`."""
    programs = (prefix / "mpi_bench", prefix / "mpi_scale_rank")
    for program in programs:
        source = BENCHMARKS / f"{program.name}.c"
        output_of([*compiler, "-O2", f"-Wl,-rpath,{prefix / 'lib'}", source, *libraries, "-o", program])
    return programs
