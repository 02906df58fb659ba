"""The project's tasks. A bare `nox` runs lint, types and tests, and `nox -l` lists the rest."""

import os
import shutil
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"

ROOT = Path(__file__).parent.resolve()
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
ALL_EXTRAS = f".[{','.join(PROJECT['project']['optional-dependencies'])}]"
CLI_PATHS = {
    version: ROOT / path for version, path in PROJECT["tool"]["grokstream"]["cli-paths"].items()
}
NEWEST_CLI = next(iter(CLI_PATHS.values()))


def install_project(session: nox.Session, *groups: str, project: str = ".") -> None:
    session.install("-e", project, *nox.project.dependency_groups(PROJECT, *groups))


def fetch_clis(session: nox.Session, *paths: Path) -> bool:
    """Install `paths`, by default every CLI version, from xAI's npm package. False without npm."""
    for version, path in CLI_PATHS.items():
        if path.exists() or (paths and path not in paths):
            continue
        if not shutil.which("npm"):
            session.warn("npm is not on PATH, so the Grok Build CLI cannot be installed.")
            return False
        with tempfile.TemporaryDirectory() as prefix:
            options = {"external": True, "silent": True, "env": {"GROK_HOME": str(path.parents[1])}}
            flags = ["--prefix", prefix, "--ignore-scripts", "--no-audit", "--no-fund"]
            session.run("npm", "install", *flags, f"@xai-official/grok@{version}", **options)
            script = f"{prefix}/node_modules/@xai-official/grok/bin/postinstall.js"
            session.run("node", script, **options)
    return True


@nox.session(python=False)
def cli(session: nox.Session) -> None:
    """Install both versions of the Grok Build CLI into .cache/grok."""
    if not fetch_clis(session):
        session.error("Install Node.js and npm first.")


@nox.session
def demo(session: nox.Session) -> None:
    """Watch the real CLI and a scripted model fix a failing test. With no npm, a replay."""
    install_project(session, project=".[cli]")
    real = ["--demo", "--executable", str(NEWEST_CLI)]
    replay = ["--replay", "fixtures/streams/answer.jsonl"]
    session.run("grokstream", *(real if fetch_clis(session, NEWEST_CLI) else replay))


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, and check the import contracts."""
    install_project(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports")


@nox.session
def types(session: nox.Session) -> None:
    """Run mypy on the source, and mypy and pyright on a sample program, all in strict mode."""
    install_project(session, "types", project=ALL_EXTRAS)
    session.run("mypy")
    session.run("mypy", "tests/typing_sample.py")
    if os.environ.get("CI") or shutil.which("node"):
        session.run(
            "pyright", "tests/typing_sample.py", env={"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
        )
    else:
        session.warn("Node.js is not on PATH, so pyright is skipped.")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Arguments after `--` are passed to pytest."""
    install_project(session, "test", "examples", project=ALL_EXTRAS)
    fetch_clis(session)
    session.run("pytest", "-q", "-n", "4", *session.posargs)


@nox.session
def install(session: nox.Session) -> None:
    """Install a wheel, an sdist and a git URL outside the checkout, and run the CLI with each."""
    fetch_clis(session, NEWEST_CLI)
    arguments = (ROOT / "tools/check_install.py", NEWEST_CLI, ROOT / "README.md")
    with tempfile.TemporaryDirectory() as directory, session.chdir(directory):
        session.run("uv", "build", "--quiet", "--out-dir=dist", ROOT, external=True)
        wheel, sdist = sorted(Path("dist").resolve().glob("grokstream-*"))
        for index, source in enumerate((wheel, sdist, f"git+{ROOT.as_uri()}")):
            python = f"{directory}/venv{index}/bin/python"
            session.run("python", "-m", "venv", f"venv{index}")
            session.run(python, "-m", "pip", "install", "--quiet", source, external=True)
            session.run(python, "-I", *arguments, external=True)


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/. A warning is an error."""
    install_project(session, "docs")
    session.run("mkdocs", "build", "--strict")


@nox.session
def record(session: nox.Session) -> None:
    """Record fixtures/streams again from the real CLI."""
    install_project(session)
    fetch_clis(session, NEWEST_CLI)
    session.run("python", "tools/record.py", str(NEWEST_CLI))


@nox.session
def llama(session: nox.Session) -> None:
    """Test `endpoint` against llama-server and SmolLM2. Needs micromamba, and downloads 500 MB."""
    install_project(session, "test", "llama")
    fetch_clis(session)
    prefix = ROOT / ".cache/llama/server"
    if not (prefix / "bin/llama-server").exists():
        options = ["--yes", "--quiet", "--override-channels", "--channel=conda-forge"]
        package = "llama.cpp=*=cpu*"
        session.run("micromamba", "create", *options, f"--prefix={prefix}", package, external=True)
    session.run("pytest", "-q", "tools/llama", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Print the tables of docs/speed.md, and draw its chart. Name parts after `--`."""
    install_project(session, "bench", "examples", project=ALL_EXTRAS)
    fetch_clis(session, NEWEST_CLI)
    session.run("python", "-m", "bench", *session.posargs)


@nox.session
def soak(session: nox.Session) -> None:
    """End thousands of runs at random, and fail if anything is left."""
    install_project(session, "bench")
    session.run("python", "-m", "bench.soak", *session.posargs)
