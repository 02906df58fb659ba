import os

import pytest

from tests.support import get_cli_path

pytest_plugins = ["pytester"]


@pytest.fixture
def run_pytest(pytester, monkeypatch):
    """Load only this plugin, by the name of its entry point."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return lambda *args: pytester.runpytest_subprocess("-p", "grokstream", "-rA", *args)


def test_start_up_does_not_import_the_package(pytester, run_pytest):
    pytester.makepyfile("""
        import sys

        def test_modules():
            assert "pytest_grokstream" in sys.modules
            assert "grokstream" not in sys.modules
    """)
    run_pytest().assert_outcomes(passed=1)


def test_a_test_fails_unless_it_matches_its_script(pytester, run_pytest):
    pytester.makepyfile("""
        import asyncio
        import pytest

        @pytest.mark.scripted_grok("Hello", backend="responses")
        def test_complete(scripted_grok):
            assert asyncio.run(scripted_grok.grok().run("Go")).answer == "Hello"
            assert "input" in scripted_grok.requests[0].body

        def test_function(scripted_grok):
            scripted_grok.add(lambda _: "Hello")

        def test_unused(scripted_grok):
            scripted_grok.add("Hello", "Goodbye")

        def test_exhausted(scripted_grok):
            asyncio.run(scripted_grok.grok().run("Go", check=False))

        def test_own_failure(scripted_grok):
            scripted_grok.add("Hello")
            raise KeyError("heron")
    """)
    result = run_pytest(f"--grok-executable={get_cli_path()}", "-vv")
    result.assert_outcomes(passed=2, failed=3)
    result.stdout.fnmatch_lines(
        [
            "FAILED *test_unused - *2 unused replies*'Hello'",
            "FAILED *test_exhausted - *no reply for request 1",
            "FAILED *test_own_failure - KeyError*",
        ]
    )


def test_the_ini_option_is_relative_to_the_ini_file(pytester, run_pytest, monkeypatch):
    (pytester.mkdir("bin") / "cli").symlink_to(get_cli_path())
    pytester.makeini("[pytest]\ngrok_executable = bin/cli")
    test_file = pytester.makepyfile(f"""
        def test_executable(scripted_grok):
            assert scripted_grok.executable == {os.fspath(pytester.path / "bin/cli")!r}
    """)
    monkeypatch.chdir(pytester.mkdir("elsewhere"))
    run_pytest(test_file).assert_outcomes(passed=1)
