"""A private Slurm of four nodes on loopback, made of the real daemons. A job in `urgent` preempts `learn`."""

import os
import shutil
import socket
import stat
import subprocess
from contextlib import suppress

import psutil

from tests.support.waiting import free_ports, wait_for

NODES = ["n1", "n2", "n3", "n4"]
MAX_ARRAY = 3


def why_unavailable():
    if missing := [name for name in ("slurmctld", "slurmd", "sbatch", "munged") if not shutil.which(name)]:
        return f"{', '.join(missing)} not installed"
    return None if os.geteuid() == 0 else "slurmd needs root"


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


class Slurm:
    def __init__(self, folder, largest_array=MAX_ARRAY, network=None):
        """With a `network`, the controller and each node get a namespace of their own in place of loopback."""
        self._network = network
        self._largest_array = largest_array
        self.folder = folder
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}
        self._daemons = {}

    def start(self):
        self._write_config()
        key, munge_socket = self.folder / "munge.key", self.folder / "munge.sock"
        self.call("mungekey", "--create", f"--keyfile={key}")
        files = [f"--{kind}-file={self.folder}/munged.{kind}" for kind in ("pid", "seed")]
        self._spawn(
            "munged", "munged", "-F", "--force", f"--key-file={key}", f"--socket={munge_socket}", *files
        )
        wait_for(munge_socket.exists, "munged")
        self._spawn("slurmctld", "slurmctld", "-D", "-c")
        for node in NODES:
            self._spawn(node, "slurmd", "-D", "-N", node)
        self._wait_until_idle()

    def stop(self):
        try:
            self.cancel_all()
        finally:
            for daemon in self._daemons.values():
                daemon.kill()
                daemon.wait()

    def call(self, *argv):
        done = subprocess.run(
            [*self._on("login"), *argv],
            env=os.environ | self.env,
            capture_output=True,
            text=True,
            cwd=self.folder,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def queue(self):
        """The state of each job that is not over, by id."""
        return dict(line.split() for line in self.call("squeue", "-h", "-r", "-o", "%i %T").splitlines())

    def job(self, job_id):
        words = self.call("scontrol", "-o", "show", "job", str(job_id)).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def occupy(self, partition):
        """Take every node, and return the job's id."""
        options = [
            "--parsable",
            "--exclusive",
            f"--nodes={len(NODES)}",
            f"--partition={partition}",
            "-o/dev/null",
        ]
        return self.call("sbatch", *options, "--wrap=exec sleep 3600").strip()

    def cancel_all(self):
        if self.queue():
            self.call("scancel", f"--user={os.getuid()}")
            wait_for(lambda: not self.queue(), "an empty queue")

    def kill_node(self, node):
        """As a power cut does: its daemon and all that it runs end without a word."""
        doomed = [psutil.Process(self._daemons[node].pid)]
        for task in self._started_with("SLURMD_NODENAME", node):
            with suppress(psutil.Error):
                stepd = next(each for each in task.parents() if each.name() == "slurmstepd")
                doomed += [stepd, *stepd.children(recursive=True)]
        for action in ("suspend", "kill"):
            for process in doomed:
                with suppress(psutil.Error):
                    getattr(process, action)()
        self._daemons[node].wait()
        wait_for(lambda: not any(map(_is_alive, doomed)), f"the end of {node}")
        # What the controller would conclude by itself after SlurmdTimeout.
        self.call("scontrol", "update", f"nodename={node}", "state=down", "reason=dead")

    def revive_node(self, node):
        self._spawn(node, "slurmd", "-D", "-c", "-N", node)
        self._wait_until_idle()

    def processes(self, job_id):
        return self._started_with("SLURM_JOB_ID", job_id)

    def _started_with(self, name, value):
        """Among the processes of this cluster's jobs."""
        wanted = {**self.env, name: value}.items()
        return [
            each
            for each in psutil.process_iter(["environ"])
            if wanted <= (each.info["environ"] or {}).items()
        ]

    def _wait_until_idle(self):
        def num_idle():
            argv = [*self._on("login"), "sinfo", "-h", "-p", "learn", "-N", "-o", "%t"]
            return (
                subprocess.run(argv, env=os.environ | self.env, capture_output=True)
                .stdout.split()
                .count(b"idle")
            )

        wait_for(lambda: num_idle() == len(NODES), f"idle nodes; see {self.folder}")

    def _on(self, host):
        return self._network.enter(host) if self._network else []

    def _address(self, host):
        return self._network.address(host) if self._network else "127.0.0.1"

    def _spawn(self, name, *argv):
        with open(self.folder / f"{name}.out", "ab") as log:
            self._daemons[name] = subprocess.Popen(
                [*self._on(name if name in NODES else "login"), *argv],
                env=os.environ | self.env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _write_config(self):
        folder, host = self.folder, socket.gethostname().partition(".")[0]
        controller_port, *node_ports = free_ports(1 + len(NODES))
        settings = {
            "ClusterName": "test",
            "SlurmUser": "root",
            "SlurmctldHost": f"{host}({self._address('login')})",
            "SlurmctldPort": controller_port,
            "CommunicationParameters": "NoAddrCache" if self._network else "NoInAddrAny,NoCtldInAddrAny",
            # A requeued job waits until its credential has expired.
            "AuthInfo": f"socket={folder}/munge.sock,cred_expire=5",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "spool-%n",
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmdPidFile": folder / "%n.pid",
            "TmpFS": folder / "spool-%n",  # PMIx makes a folder of one name there on each node.
            "SlurmdParameters": "config_overrides",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "MpiDefault": "none",
            "GresTypes": "gpu",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_Core_Memory",
            "DefMemPerCPU": 256,
            "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=2",
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
            "ReturnToService": 2,
            "KillWait": 30,
            "MaxArraySize": self._largest_array,
        }
        lines, gres = [f"{name}={value}" for name, value in settings.items()], []
        for node, port in zip(NODES, node_ports, strict=True):
            (folder / f"spool-{node}").mkdir()
            place = f"NodeName={node} NodeHostname={host} NodeAddr={self._address(node)} Port={port}"
            lines.append(f"{place} CPUs=8 RealMemory=64000 Gres=gpu:2 Features=test")
            for index in (0, 1):  # Slurm wants a device file for each GPU; these are copies of /dev/null.
                os.mknod(folder / f"{node}-gpu{index}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
            gres.append(f"NodeName={node} Name=gpu File={folder}/{node}-gpu[0-1]")
        lines.append("PartitionName=learn Nodes=n[1-4] Default=YES MaxTime=2-0 PriorityTier=1 GraceTime=60")
        lines.append("PartitionName=urgent Nodes=n[1-4] MaxTime=INFINITE PriorityTier=10 PreemptMode=OFF")
        (folder / "state").mkdir()
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
        (folder / "gres.conf").write_text("\n".join(gres) + "\n")
