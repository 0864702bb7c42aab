"""A small checkout with the real launchers, and stand-ins for every tool that they call."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

HERE = Path(__file__).parent
TOKEN = "not-a-real 'token' $HOME"
AWKWARD = [
    '--config.data.template=It\'s "{problem}"  $HOME $$ $(touch pwned) `id` & ; * \\n \\\\ \\',
    "--config.mask.strings=<think>\n\t</think>\n",
    "--config.student.system_prompt",
    "",
    "~/é 思 <name> %s # spot",
]
TOOLS = "kubectl", "docker", "sbatch", "srun", "scontrol", "sudo", "sleep", "alfworld-download"
BUCKET = "--workdir=gs://bucket/run"
# Set it to a build of bash 3.2 to try the launchers as macOS runs them.
BASH = os.environ.get("LAUNCH_BASH", "bash")
# Only a hang takes this long, however busy the machine is.
HANG_SECONDS = 300


def wait_for(path):
    deadline = time.monotonic() + HANG_SECONDS
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} never appeared"
        time.sleep(0.02)


def _fields(path):
    return path.read_bytes().decode().split("\0")[:-1]


class Sandbox:
    def __init__(self, folder):
        self.fake, self.checkout = folder / "fake", folder / "my checkout"
        shutil.copytree(HERE / "fakes", self.fake / "bin")
        for name in TOOLS:
            (self.fake / "bin" / name).symlink_to("tool")
        shutil.copytree(HERE.parents[1] / "launch", self.checkout / "launch")
        shutil.copy(HERE.parents[1] / "setup.py", self.checkout)
        (self.checkout / ".gitignore").write_text("ignored*\n")
        for name in ("constraints.txt", "my config.py", "ignored.py", ".env"):
            (self.checkout / name).write_text("first")
        (folder / "tmp").mkdir()
        self.env = {
            "PATH": f"{self.fake / 'bin'}:/usr/bin:/bin",
            "FAKE": str(self.fake),
            "HOME": str(folder),
            "TMPDIR": str(folder / "tmp"),
            "HF_TOKEN": TOKEN,
        }
        self.launchers = []
        self.git("init", "--quiet", "--template=")

    def git(self, *arguments):
        subprocess.run(["git", *arguments], cwd=self.checkout, env=self.env, check=True)

    def start(self, script, *arguments):
        # Traced, as by a user who is debugging: not even that may show a token.
        process = subprocess.Popen(
            # Under nohup, it would inherit a deafness to the hang-ups that the tests send.
            ["env", "--default-signal=HUP", BASH, "-x", f"launch/{script}", *arguments],
            cwd=self.checkout,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            start_new_session=True,
        )
        self.launchers.append(process)
        return process

    def close(self):
        (self.fake / "release").touch()
        for process in self.launchers:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def finish(self, process, code=0):
        output = process.communicate(timeout=HANG_SECONDS)[0]
        assert process.returncode == code, output
        assert "not-a-real" not in output + "\n".join(self.calls())
        return "".join(line for line in output.splitlines(True) if not line.startswith("+"))

    def run(self, script, *arguments, code=0):
        return self.finish(self.start(script, *arguments), code)

    def plan(self, who, *starts):
        """What the fake trainer does at each start, as shell code. After those, it succeeds."""
        (self.fake / f"plan-{who}").write_text("\n".join(starts) + "\n")

    def calls(self, containing=""):
        log = self.fake / "calls"
        lines = log.read_text().splitlines() if log.exists() else []
        return [line for line in lines if containing in line]

    def starts(self):
        return sorted(path.name for path in self.fake.glob("runs/*"))

    def arguments(self, start):
        return _fields(self.fake / "runs" / start / "arguments")

    def environment(self, start):
        pairs = _fields(self.fake / "runs" / start / "environment")
        return dict(pair.split("=", 1) for pair in pairs)
