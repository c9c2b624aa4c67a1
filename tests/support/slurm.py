"""A private Slurm of four nodes on loopback, made of the real daemons. A job in `urgent` preempts `learn`.

It is as strict as a real site. Accounting is enforced, partitions, nodes and others' jobs are hidden, and a signal to a
job step reaches only its tasks' process groups.
"""

import os
import shutil
import socket
import stat
import subprocess
from contextlib import ExitStack, suppress

import psutil

from tests.support.hosts import CACHES_AS_NFS, USER, Host
from tests.support.waiting import free_ports, wait_for

NODES = ["n1", "n2", "n3", "n4"]
MAX_ARRAY = 3
_PROGRAMS = ("slurmctld", "slurmd", "slurmdbd", "sbatch", "munged", "mariadbd")
_ACCOUNTING = (
    "modify qos normal set MaxWall=4:00:00",
    "add qos short MaxWall=30 MaxTRESPerJob=node=1 MaxSubmitJobsPerUser=2",
    "add account closed MaxSubmitJobs=0",
    "add account research MaxSubmitJobs=20 QOS=normal,short DefaultQOS=normal",
    f"add user {USER} Account=closed,research DefaultAccount=research",
)


def why_unavailable():
    if missing := [name for name in _PROGRAMS if not shutil.which(name)]:
        return f"{', '.join(missing)} not installed"
    return None if os.geteuid() == 0 else "slurmd needs root"


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


class Slurm:
    def __init__(self, folder, shared=None, largest_array=MAX_ARRAY, network=None):
        """`shared` is the folder that the ordinary user works in. Without it, the cluster is a lenient one for root.

        With a `network`, the controller and each node get a namespace of their own in place of loopback.
        """
        self._shared, self._hosts, self._stack = shared, {}, ExitStack()
        self._network = network
        self._largest_array = largest_array
        self.folder = folder
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}
        self._daemons = {}

    def start(self):
        self.folder.chmod(0o755)
        self._write_config()
        for name in ["login", *NODES] if self._shared else ():
            host = Host(self._shared, name if CACHES_AS_NFS and name in NODES else None, self.on(name))
            self._hosts[name] = self._stack.enter_context(host)
        key, munge_socket = self.folder / "munge.key", self.folder / "munge.sock"
        self.call("mungekey", "--create", f"--keyfile={key}")
        files = [f"--{kind}-file={self.folder}/munged.{kind}" for kind in ("pid", "seed")]
        self._spawn(
            "munged", "munged", "-F", "--force", f"--key-file={key}", f"--socket={munge_socket}", *files
        )
        wait_for(munge_socket.exists, "munged")
        if self._shared:
            self._start_accounting()
        self._spawn("slurmctld", "slurmctld", "-D", "-c")
        for node in NODES:
            self._spawn(node, "slurmd", "-D", "-N", node)
        self._wait_until_idle()

    def stop(self):
        try:
            if "slurmctld" in self._daemons:
                self.cancel_all()
        finally:
            for daemon in self._daemons.values():
                daemon.kill()
                daemon.wait()
            self._stack.close()

    def _start_accounting(self):
        data = self.folder / "database"
        data.mkdir(mode=0o700)
        database = [
            "--no-defaults",
            "--user=root",
            f"--datadir={data}",
            f"--socket={data}/socket",
            "--skip-networking",
        ]
        database += ["--innodb-log-file-size=8M", "--innodb-flush-log-at-trx-commit=0", "--debug-no-sync"]
        self.call("mariadb-install-db", *database, "--skip-test-db", "--force")
        self._spawn("mariadbd", "mariadbd", *database)
        wait_for((data / "socket").exists, f"MariaDB; see {self.folder}")
        self._spawn("slurmdbd", "env", f"MYSQL_UNIX_PORT={data}/socket", "slurmdbd", "-D")
        wait_for(
            lambda: not self._run("sacctmgr", "-i", "add", "cluster", "test").returncode,
            f"slurmdbd; see {self.folder}",
        )
        for line in _ACCOUNTING:
            self.call("sacctmgr", "-i", *line.split())

    def call(self, *argv):
        done = self._run(*argv)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def _run(self, *argv):
        return subprocess.run(
            [*self.on("login"), *argv],
            env=os.environ | self.env,
            capture_output=True,
            text=True,
            cwd=self.folder,
        )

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
        def is_empty():
            if queue := self.queue():  # A job may have queued another as it ended.
                self._run("scancel", *queue)
            return not queue

        wait_for(is_empty, "an empty queue")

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
            return self._run("sinfo", "-h", "-p", "learn", "-N", "-o", "%t").stdout.split().count("idle")

        wait_for(lambda: num_idle() == len(NODES), f"idle nodes; see {self.folder}")

    def on(self, host):
        if host in self._hosts:
            return self._hosts[host].enter
        return self._network.enter(host) if self._network else []

    def _address(self, host):
        return self._network.address(host) if self._network else "127.0.0.1"

    def _spawn(self, name, *argv):
        with open(self.folder / f"{name}.out", "ab") as log:
            self._daemons[name] = subprocess.Popen(
                [*self.on(name if name in NODES else "login"), *argv],
                env=os.environ | self.env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _write_config(self):
        folder, host = self.folder, socket.gethostname().partition(".")[0]
        controller_port, accounting_port, *node_ports = free_ports(2 + len(NODES))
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
        if self._shared:
            settings |= self._write_accounting_config(accounting_port)
        lines, gres = [f"{name}={value}" for name, value in settings.items()], []
        for node, port in zip(NODES, node_ports, strict=True):
            (folder / f"spool-{node}").mkdir()
            place = f"NodeName={node} NodeHostname={host} NodeAddr={self._address(node)} Port={port}"
            lines.append(f"{place} CPUs=8 RealMemory=64000 MemSpecLimit=1000 Gres=gpu:2 Features=test")
            for index in (0, 1):  # Slurm wants a device file for each GPU; these are copies of /dev/null.
                os.mknod(folder / f"{node}-gpu{index}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
            gres.append(f"NodeName={node} Name=gpu File={folder}/{node}-gpu[0-1]")
        lines.append("PartitionName=learn Nodes=n[1-4] Default=YES MaxTime=2-0 PriorityTier=1 GraceTime=60")
        lines.append("PartitionName=urgent Nodes=n[1-4] MaxTime=INFINITE PriorityTier=10 PreemptMode=OFF")
        (folder / "state").mkdir()
        if not subprocess.check_output(["slurmd", "-V"], text=True).split()[1].startswith("22."):
            (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
        (folder / "gres.conf").write_text("\n".join(gres) + "\n")

    def _write_accounting_config(self, port):
        """Returns the settings that make the cluster strict."""
        socket_path, address = self.folder / "munge.sock", self._address("login")
        settings = {
            "AuthInfo": f"socket={socket_path}",
            "CommunicationParameters": "NoInAddrAny",
            "DbdHost": "localhost",
            "DbdAddr": address,
            "DbdPort": port,
            "SlurmUser": "root",
            "PidFile": self.folder / "slurmdbd.pid",
            "StorageType": "accounting_storage/mysql",
            "StorageHost": "localhost",
            "StorageUser": "root",
        }
        if self._network:
            del settings["CommunicationParameters"]
        path = self.folder / "slurmdbd.conf"
        path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        path.chmod(0o600)
        return {
            "AccountingStorageType": "accounting_storage/slurmdbd",
            "AccountingStorageHost": address,
            "AccountingStoragePort": port,
            "AccountingStoragePass": socket_path,
            "AccountingStorageEnforce": "associations,limits,qos",
            "PrivateData": "jobs,nodes,partitions",
            "ProctrackType": "proctrack/pgid",
        }
