"""Help, the man page, completion, and usage errors."""

import re
import shlex

import pytest
from launch.jobs import User


def list_commands(shoal: User) -> list[str]:
    return re.findall(r"^  (\w+)  +[A-Z]", shoal("--help").out, re.MULTILINE)


def list_options(shoal: User, command: str) -> list[str]:
    return re.findall(r"^  (?:-\w, )?(--?[\w-]+)", shoal(command, "--help").out, re.MULTILINE)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Usage"),
        ("stauts", "did you mean 'status'"),
        ("run --restart 1 true", "did you mean '--restarts'"),
        ("run -restarts 1 true", "did you mean '--restarts'"),
        ("run --on slrum true", "did you mean 'slurm'"),
        ("run --on hosts true", "unknown backend 'hosts'"),
        ("run --engine tensorfow true", "did you mean 'tensorflow'"),
        ("kill job", "did you mean 'stop'"),
        ("run -np 2 true", "did you mean '-n'"),
        ("run --nproc_per_node=2 true", "did you mean '-n'"),
        ("run -n 2-4 true", "like 2:4"),
        ("up --serve ps=1 --allow 10.0.0.0/99", "10.0.0.0/99"),
        ("run", "PROGRAM"),
        ("run -n", "needs a value"),
        ("run --name -- true", "needs a value"),
        ("run --detach=no true", "takes no value"),
        ("run -n four true", "'four' is not a whole number"),
        ("run -n -1 true", "'-1' is not a whole number"),
        ("run -n 0 true", "worker"),
        ("run -n 4:2 true", "worker"),
        ("run -n 2: true", "not a whole number"),
        ("run -n 100000 true", "limit"),
        ("run -n 2 --role worker=2 true", "worker"),
        ("run --role ps true", "as in ps=2"),
        ("run --role ../x=1 true", "../x"),
        ("run --role ps=1:2 true", "range"),
        ("run --memory 4096 true", "give a unit"),
        ("run --cpus ps=2 true", "no role 'ps'"),
        ("run --grace soon true", "--grace: 'soon' is not a duration"),
        ("run --timeout 0 true", "at least"),
        ("run --env NOT_SET_ANYWHERE true", "not set"),
        ("run --name 'a\nb' true", "one line"),
        ("run --here 2 true", "--listen"),
        ("run --listen host:port true", "--listen"),
        ("run --file missing true", "missing"),
        ("run --file /etc/passwd --file /etc/group#passwd true", "two files"),
        ("run --file /etc/passwd#../x true", "plain file name"),
        ("up", "--serve"),
        ("up --serve ps=1 extra", "unexpected argument 'extra'"),
        ("agent 127.0.0.1:1", "secret"),
        ("agent 127.0.0.1", "port"),
        ("scale job", "JOB N"),
        ("scale job many", "whole number"),
    ],
)
def test_usage_error_exits_2_without_creating_a_job(shoal: User, line: str, message: str) -> None:
    result = shoal(*shlex.split(line), status=2)
    assert message in result.err
    assert result.out == ""
    assert not (shoal.home / "state").exists()


def test_every_command_has_help_with_examples(shoal: User) -> None:
    assert {"run", "up", "agent", "list", "status", "logs", "scale", "stop"} < set(
        list_commands(shoal)
    )
    for command in list_commands(shoal):
        output = shoal(command, "--help")
        assert "Examples:" in output.out
        assert output.err == ""
        assert output.out == shoal("help", command).out


def test_man_page_has_no_warnings_and_lists_every_option(shoal: User) -> None:
    page = shoal.spawn("man", "--warnings", "-l", shoal.bin_dir.parent / "shoal.1").assert_exit(0)
    assert page.err == ""
    for command in list_commands(shoal):
        assert f"shoal {command} " in page.out
        assert all(option in page.out for option in list_options(shoal, command))


def test_docs_list_every_option(shoal: User, pytestconfig: pytest.Config) -> None:
    manual = (pytestconfig.rootpath / "docs/command-line.md").read_text()
    for command in set(list_commands(shoal)) - {"serve", "bench"}:
        assert [
            option for option in list_options(shoal, command) if f"`{option}" not in manual
        ] == []


def get_completions(shoal: User, line: str) -> list[str]:
    script = f"""compopt() {{ :; }}; . {shoal.bin_dir.parent / "shoal.bash"}
        COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _shoal shoal; echo "${{COMPREPLY[@]}}" """
    return shoal.spawn("bash", "-c", script, "bash", *line.split(" ")).assert_exit(0).out.split()


def test_bash_completes_commands_options_values_and_jobs(shoal: User) -> None:
    assert get_completions(shoal, "shoal st") == ["status", "stop"]
    assert get_completions(shoal, "shoal run --res") == ["--restarts"]
    assert get_completions(shoal, "shoal run --on ") == ["local", "yarn", "slurm", "kubernetes"]
    assert get_completions(shoal, "shoal run -- prog --re") == []
    shoal("run", "--name=train", "true")
    shoal("run", "--name=tr$(date)", "true")
    assert get_completions(shoal, "shoal logs tr") == ["train"]
