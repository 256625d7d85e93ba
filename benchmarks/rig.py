"""Starts the processes of a sample, and checks that the two ends agree on the audio."""

import io
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import trustme
from workload import Job, Sample

HERE = Path(__file__).parent
FILE = "file"  # as `Job.log`: a file for each call, in a folder that lasts as long as the sample
SAMPLE_SECONDS = 600
_PACKAGES = {"session": "turnlog"} | {name: f"turnlog/{name}" for name in ("core", "adapters", "projections")}
_SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"


class SampleFailed(Exception):
    pass


class Rig:
    def __init__(self, folder: Path, environments: Path, *, quick: bool, rounds: int | None) -> None:
        self.folder, self.quick = folder, quick
        self._environments, self._rounds = environments, rounds
        self._pythons: dict[str, str] = {}
        authority, self._certificate = trustme.CA(), folder / "server.pem"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(self._certificate)
        authority.cert_pem.write_to_path(folder / "authority.pem")
        # Imports are measured from cached bytecode, and loopback must not go through a proxy.
        self._environ = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        self._environ |= {"SSL_CERT_FILE": str(folder / "authority.pem"), "no_proxy": "127.0.0.1"}
        cores = sorted(os.sched_getaffinity(0))
        self._server_core, self._client_core = cores[0], cores[-1]
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 1 << 16), most_files))

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def rounds(self, usual: int) -> int:
        return self._rounds or self.size(usual, 1)

    def interleave(self, jobs: Mapping[str, Job], rounds: int) -> dict[str, list[Sample]]:
        """Every job once a round. Every other round runs backwards, so that a steady drift favours none."""
        samples: dict[str, list[Sample]] = {name: [] for name in jobs}
        for number in range(self.rounds(rounds)):
            for name in list(jobs)[:: -1 if number % 2 else 1]:
                samples[name].append(self.sample(jobs[name]))
        return samples

    def sample(self, job: Job) -> Sample:
        with tempfile.TemporaryDirectory(dir=self.folder) as logs, self._cores_awake():
            log = f"{logs}/{{}}.jsonl" if job.log == FILE else job.log
            if log and log.startswith("redis:"):
                log += f"#{Path(logs).name}-{{}}"
            spec = json.dumps(asdict(replace(job, log=log)))
            command = [sys.executable, str(HERE / "server.py"), spec, str(self._certificate)]
            with self._start(command, self._server_core) as server:
                assert server.stdout
                url = f"{'wss' if job.tls else 'ws'}://127.0.0.1:{server.stdout.readline().strip()}/v1"
                try:
                    output = self.python(job.client, str(HERE / "worker.py"), spec, url, commit=job.commit)
                    sample: Sample = json.loads(output)
                finally:
                    counts = json.loads(server.communicate(timeout=SAMPLE_SECONDS)[0])
                    if counts["faults"]:
                        raise SampleFailed(f"the server failed in {job}: {counts['faults'][0]}")
        for audio in ("mic_bytes", "reply_bytes"):
            if sample[audio] != counts[audio]:
                raise SampleFailed(f"{audio} is {sample[audio]} at the client, {counts[audio]} at the server, in {job}")
        return sample | {"server_lag_ms": counts["worst_lag_ms"]}

    def python(self, client: str, *arguments: str, commit: str | None = None) -> str:
        """What a fresh interpreter in the client's environment prints."""
        command = [self._pythons.get(client, sys.executable), *arguments]
        path = {"PYTHONPATH": str(self.folder / commit)} if commit else {}
        with self._start(command, self._client_core, **path) as process:
            output, _ = process.communicate(timeout=SAMPLE_SECONDS)
        if process.returncode:
            raise SampleFailed(f"{client} exited with status {process.returncode}")
        return output.splitlines()[-1]

    @contextmanager
    def _start(self, command: list[str], core: int, **variables: str) -> Iterator["subprocess.Popen[str]"]:
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=self._environ | variables) as process:
            try:
                os.sched_setaffinity(process.pid, {core})
                yield process
            finally:
                process.kill()

    @contextmanager
    def _cores_awake(self) -> Iterator[None]:
        """A virtual core that goes idle can take milliseconds to wake, which would drown the delays measured here."""
        with ExitStack() as spinners:
            for core in {self._server_core, self._client_core}:
                spinner = spinners.enter_context(self._start([sys.executable, "-Sc", _SPIN], core))
                os.sched_setscheduler(spinner.pid, os.SCHED_IDLE, os.sched_param(0))
            yield

    def check_out(self, commit: str) -> bool:
        """For `Job.commit`. False if there is no git, or its history lacks the commit."""
        for source, package in _PACKAGES.items():
            command = ["git", "-C", str(HERE.parent), "archive", "--format=zip", f"{commit}:{source}"]
            if not shutil.which("git") or (archive := subprocess.run(command, capture_output=True)).returncode:
                return False
            zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(self.folder / commit / package)
        return True

    def install(self, client: str, requirements: tuple[str, ...]) -> None:
        if not (uv := os.environ.get("UV") or shutil.which("uv")):
            raise SampleFailed("the peers are installed with uv: put it on the PATH, or name it in $UV")
        environment = self._environments / f".venv-bench-{client}"
        python = self._pythons[client] = str(environment / "bin" / "python")
        for step in (
            ["venv", "--allow-existing", "--python", sys.executable, str(environment)],
            ["pip", "install", "--python", python, *requirements],
        ):
            if subprocess.run([uv, "--quiet", *step]).returncode:
                raise SampleFailed(f"uv could not install {' '.join(requirements)}")

    @contextmanager
    def redis(self) -> Iterator[str | None]:
        """The URL of a private server that keeps nothing on disk, or None if Redis is not installed."""
        if not (program := shutil.which("redis-server") or shutil.which("valkey-server")):
            yield None
            return
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        settings = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", str(self.folder)]
        with self._start([program, *settings, "--logfile", "redis.log"], self._server_core) as server:
            while not _listens(port):
                if server.poll() is not None:
                    raise SampleFailed(f"{program} exited with status {server.returncode}")
                time.sleep(0.02)
            yield f"redis://127.0.0.1:{port}/0"


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
