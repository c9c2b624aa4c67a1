"""The laptop's end: it sends the work tree where the command needs it, and shows what the command prints."""

import json
import socket
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from prefect_reprise.remote import MARK, PROTOCOL, hosts
from prefect_reprise.remote.ssh import Ssh
from prefect_reprise.remote.work_tree import WorkTree, key_of, project_root
from prefect_reprise.tasks.find import reprise_home
from prefect_reprise.tasks.results.outputs import File, copy_files
from rank_runtime.config.elements import REDUCER
from rank_runtime.config.paths import nearest_folder
from rank_runtime.errors import BadInput, RepriseError
from rank_runtime.record.files import write_atomically
from rank_runtime.wording import first_few

_LAUNCH = ("run", "stool", "launch")
_READ_THE_CODE = (*_LAUNCH, "reduce", "bisect")
_READ_IT_IN_A_PROJECT = ("up", "doctor", "schedule")
_ONLY_READ = ("status", "logs", "results", "outputs")
_SSH_HAS_FAILED, _NOT_FOUND = 255, 127


class NoSuchRun(Exception):
    """The host has no run of that name."""


@dataclass(frozen=True)
class Remote:
    """One command on one host. With a `run`, it is run only if the host has that."""

    ssh: Ssh
    words: list[str]
    run: str | None = None

    def carry_out(self) -> int:
        """Return the command's exit code."""
        if self.words[:1] == ["init"]:
            raise BadInput("`init` writes a project's files. Run it without --host.")
        if self.words[:1] == ["up"] and "--help" not in self.words:
            return self._up()
        if self.words[:1] == ["outputs"] and any(word.partition("=")[0] == "--to" for word in self.words):
            return self._copy_outputs()
        with self._command(self.words) as (process, output):
            while data := output.read1():  # type: ignore[attr-defined]
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
        return process.returncode

    @contextmanager
    def _session(self, request: dict[str, Any]) -> Iterator[tuple[subprocess.Popen[bytes], dict[str, Any]]]:
        process, host = self.ssh.serve(), self.ssh.host
        assert process.stdin and process.stdout
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps({"protocol": PROTOCOL, **request}).encode() + b"\n")
                process.stdin.flush()
            if not (line := next((line for line in process.stdout if line.startswith(MARK)), None)):
                if process.wait() == _NOT_FOUND:
                    raise BadInput(
                        f"{host} has no `reprise` on a login shell's PATH, or in ~/.local/bin. Install it there."
                    )
                raise RepriseError(
                    f"Reprise on {host} has not answered. To log in, run `reprise --host {host} history`."
                )
            yield process, json.loads(line.removeprefix(MARK))
            if process.wait() == _SSH_HAS_FAILED:
                raise RepriseError(
                    f"The connection to {host} is lost, which stops no run. See `reprise status last`."
                )
        except KeyboardInterrupt:
            print(f"Whatever was launched on {host} goes on. `reprise cancel` stops it.", file=sys.stderr)
            raise
        finally:
            process.kill()
            process.wait()

    @contextmanager
    def _command(self, words: list[str]) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
        root, verb = project_root(), "".join(words[:1])
        is_project = any((root / name).exists() for name in (".git", "prefect.yaml")) or len(words) > 2
        needs_code = (
            verb in _READ_THE_CODE or "--new-code" in words or (verb in _READ_IT_IN_A_PROJECT and is_project)
        )
        tree = WorkTree(root, words) if needs_code else None
        place = {"key": key_of(root), "root": str(root), "folder": str(Path.cwd().relative_to(root))}
        with self._session(
            {"words": words, "run": self.run, "tree": tree and tree.description(), **place}
        ) as (process, answer):
            assert process.stdin and process.stdout
            if answer.get("has_run") is False:
                raise NoSuchRun
            if tree and "lacking" in answer:
                with suppress(BrokenPipeError):  # The host says why.
                    print(
                        f"Sent {tree.send(answer['lacking'], process.stdin)} changed file(s) to {self.ssh.host}.",
                        file=sys.stderr,
                    )
                if names := ", ".join(first_few(tree.withheld, 5)):
                    print(f"These may hold credentials, and were not sent: {names}.", file=sys.stderr)
            if verb in (*_LAUNCH, "rerun", "fork", "reduce", "up"):
                hosts.remember(self.ssh.host, place["key"], root)
            yield process, process.stdout

    def _ask(self, words: list[str]) -> tuple[int, dict[str, Any]]:
        with self._command([*(word for word in words if word != "--json"), "--json"]) as (process, output):
            text = output.read()
        return process.returncode, json.loads(text or "{}")

    def _show(self, result: dict[str, Any], lines: list[str]) -> None:
        has_json = "--json" in self.words
        print(*lines, sep="\n", end="\n" * bool(lines), file=sys.stderr if has_json else sys.stdout)
        if has_json:
            print(json.dumps(result, default=str))

    def _up(self) -> int:
        code, facts = self._ask(self.words)
        if code or not facts.get("ui_url"):
            self._show(facts, [])
            return code
        there = urlsplit(facts["ui_url"])
        self.ssh.forward(port := self._local_port(there.netloc), there.netloc)
        facts["ui_url"] = f"{there.scheme}://127.0.0.1:{port}"
        password = f"`ssh {self.ssh.host} cat {facts['password_file']}` prints its password"
        self._show(facts, [f"The UI on this machine: {facts['ui_url']} ({password})"])
        return 0

    def _local_port(self, address: str) -> int:
        """It stays the same for a server, so that a bookmark works, and a second `up` opens no second tunnel."""
        if (known := reprise_home() / "tunnels" / f"{self.ssh.host}-{address}").exists():
            return int(known.read_text())
        with socket.create_server(("127.0.0.1", 0)) as probe:
            write_atomically(known, str(port := probe.getsockname()[1]))
        return int(port)

    def _copy_outputs(self) -> int:
        words = [
            part
            for word in self.words
            for part in (word.split("=", 1) if word.startswith("--to=") else [word])
        ]
        if (at := words.index("--to")) == len(words) - 1:
            raise BadInput("--to needs a folder.")
        folder = Path(words[at + 1]).absolute()
        code, found = self._ask([*words[:at], *words[at + 2 :]])
        if code:
            self._show(found, [])
            return code
        with tempfile.TemporaryDirectory(prefix=".fetching-", dir=nearest_folder(folder)) as scratch:
            with self._session({"fetch": [each["path"] for each in found["files"]]}) as (process, _):
                _unpack(process.stdout, Path(scratch))
            files = [
                File(
                    REDUCER if each["element"] == "reducer" else each["element"],
                    each["name"],
                    Path(scratch, str(number)),
                    each["bytes"],
                )
                for number, each in enumerate(found["files"])
            ]
            for file in (
                file for file in files if ".." in Path(file.name).parts or not Path(str(file.path)).exists()
            ):
                raise RepriseError(f"{file.name} has not arrived.")
            copies = copy_files(files, folder)
        self._show(
            found | {"files": [file.as_json() for file in copies]}, [f"Copied {file.path}" for file in copies]
        )
        return 0


def _unpack(stream: IO[bytes] | None, into: Path) -> None:
    try:
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            archive.extractall(into, filter="data")
    except (tarfile.TarError, OSError) as error:
        raise RepriseError(f"The files have not arrived whole: {error}") from None


def run_on(host: str, words: list[str]) -> int:
    return Remote(Ssh(host), words).carry_out()


def run_where_it_is(candidates: list[str], words: list[str], run: str) -> int | None:
    """Return None if no host has the run. A command that only reads never prompts."""
    for host in candidates:
        try:
            return Remote(Ssh(host, may_prompt=words[0] not in _ONLY_READ), words, run).carry_out()
        except NoSuchRun:
            continue
        except RepriseError:
            if host == candidates[-1]:
                raise
    return None
