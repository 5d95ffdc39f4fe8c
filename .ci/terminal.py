#!/usr/bin/python3
"""Types at an interactive shell on a pseudo-terminal, to see that `amcell run` acts as any command.

Its argument is the folder with the command and the examples.
"""

import os
import pty
import re
import select
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

PATIENCE = 20


class Shell:
    def __init__(self, variables: dict[str, str] | None = None) -> None:
        self.id, self.terminal = pty.fork()
        if self.id == 0:
            # A terminal's shell ignores none of these, though whatever has started this script may.
            for name in ["SIGHUP", "SIGINT", "SIGQUIT", "SIGPIPE", "SIGTSTP", "SIGTTIN", "SIGTTOU"]:
                signal.signal(getattr(signal, name), signal.SIG_DFL)
            environment = os.environ | {"PS1": "", "TERM": "dumb", "HISTFILE": "/dev/null"} | (variables or {})
            os.execvpe("bash", ["bash", "--norc", "--noediting", "-i"], environment)
        self.unread = ""
        self.type("stty -echo; echo ready-$((1 + 1))\n")
        self.expect("ready-2")

    def type(self, keys: str) -> None:
        os.write(self.terminal, keys.encode())

    def expect(self, pattern: str) -> re.Match[str]:
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(pattern, self.unread)):
            if not select.select([self.terminal], [], [], max(0, deadline - time.monotonic()))[0]:
                sys.exit(f"the terminal shows no {pattern!r}, but {self.unread!r}")
            self.unread += os.read(self.terminal, 4096).decode(errors="replace")
        self.unread = self.unread[found.end() :]
        return found

    def start(self, script: str, before: str = "", after: str = "") -> list[int]:
        """Starts two ranks, and returns their process IDs."""
        self.type(f"{before} amcell run -n 2 -- sh -c 'echo up-$$; {script}' {after}\n")
        return [int(self.expect(r"up-(\d+)\s").group(1)) for _ in range(2)]

    def expect_status(self, status: int) -> None:
        self.type("echo status-$?\n")
        assert (found := self.expect(r"status-(\d+)\s").group(1)) == str(status), found


def await_true(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, what
        time.sleep(0.02)


def await_state(processes: list[int], states: str) -> None:
    def state(process: int) -> str:
        try:
            return Path(f"/proc/{process}/stat").read_text().rsplit(") ", 1)[1][0]
        except OSError:
            return "Z"

    await_true(f"the ranks are not in state {states}", lambda: all(state(it) in states for it in processes))


def check_keys(shell: Shell) -> None:
    for wrapper in ["", "timeout 100"]:
        ranks = shell.start(f"exec {wrapper} sleep 100")
        time.sleep(0.2)
        shell.type("\x1a")
        shell.expect("Stopped")
        await_state(ranks, "T")
        shell.type("fg\n")
        await_state(ranks, "SR")
        shell.type("\x03")
        await_state(ranks, "Z")
        shell.expect_status(130)

    # Ranks that handle Ctrl-C get it once, and a second one ends them.
    ranks = shell.start('trap "echo caught" INT; echo armed; while :; do sleep 0.1; done')
    time.sleep(0.3)
    shell.type("\x03")
    shell.expect(r"(?s)caught.*caught")
    time.sleep(0.5)
    shell.type("\x03")
    assert shell.expect(r"(?s)(.*)interrupted by SIGINT").group(1).count("caught") <= 2
    await_state(ranks, "Z")


def check_input(shell: Shell) -> None:
    for reader, source in [(0, ""), (1, "</dev/tty")]:
        shell.start(f'sleep 0.2; [ $PMI_RANK != {reader} ] || {{ printf "name? "; read x {source}; echo hello-$x; }}')
        shell.expect(r"name\? ")
        shell.type("you\n")
        shell.expect("hello-you")
        shell.expect_status(0)


def check_background(shell: Shell) -> None:
    for mode in ["tostop", "-tostop"]:
        shell.start("sleep 0.3; exit 5", f"stty {mode};", "& wait $!")
        shell.expect_status(5)
    shell.type("amcell run -n 2 -- echo kept > >(sleep 0.5; sed s/kept/passed/)\n")
    shell.expect("passed")


def check_hang_up() -> None:
    shell = Shell()
    ranks = shell.start("sleep 100")
    os.close(shell.terminal)
    await_state(ranks, "Z")

    shell, log = Shell(), Path("log")
    shell.type("nohup amcell run -n 2 -- sh -c 'echo up; sleep 2; echo through' >log &\n")
    await_true("the job has not started", lambda: log.exists() and log.read_text().count("up") == 2)
    os.close(shell.terminal)
    await_true("the job has not outlived its terminal", lambda: log.read_text().count("through") == 2)


def check_slurms_shell() -> None:
    names = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_JOB_ID": "1", "SLURM_PTY_PORT": "1"}
    shell = Shell(names)
    shell.type("export SLURM_TASK_PID=$$; mailbox\n")
    shell.expect("srun --pty")
    shell.type("amcell run -n 2 -- mailbox\n")
    shell.expect("ok on 2 ranks")
    os.close(shell.terminal)


def main() -> None:
    os.environ["PATH"] = f"{Path(sys.argv[1]).resolve()}:{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        shell = Shell()
        check_keys(shell)
        check_input(shell)
        check_background(shell)
        os.close(shell.terminal)
        check_hang_up()
        check_slurms_shell()


main()
