"""A real Slurm on two machines of our own making, with no route out."""

import contextlib
import os
import re
import secrets
import subprocess

from tests.support.project import Command, Project, wait_for
from tests.support.ray_cluster import HEAD, RAY_SETTINGS, WORKER, two_machines
from tests.support.sandboxes import require

CONFIG = """
ClusterName=test
SlurmctldHost={host}({head})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/spool_%n
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
MailProg=/bin/true
NodeName=n1 NodeAddr={head} CPUs=1
NodeName=n2 NodeAddr={worker} CPUs=1
PartitionName=usual Nodes=n1,n2 Default=YES PriorityTier=1 GraceTime=600
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
"""


class SlurmProject(Project):
    """Its commands run on the first machine."""

    def __init__(self, folder, machines):
        super().__init__(folder)
        self.machines = machines
        self.env = {name: value for name, value in self.env.items() if not name.startswith(("RAY_", "SLURM_"))}
        self.env |= RAY_SETTINGS | {"SLURM_CONF": str(machines[0].folder / "slurm.conf"), "GLOO_SOCKET_IFNAME": "eth0"}

    def start(self, program, *arguments):
        argv = [*self.machines[0].inside(self.folder), self.bin / program, *arguments]
        self._commands.append(Command(argv, self.folder, self.env, self.folder / f"command_{len(self._commands)}"))
        return self._commands[-1]

    def slurm(self, *words):
        argv = [*self.machines[0].inside(self.folder), *words]
        return subprocess.run(argv, env=self.env, capture_output=True, text=True).stdout

    def submit(self, *words):
        return self.run("ng_slurm", "--parsable", *words).stdout.strip()

    def job(self, number):
        return dict(re.findall(r"(\S+?)=(\S*)", self.slurm("scontrol", "show", "job", number)))

    def log(self, number):
        path = self.folder / f"slurm-{number}.out"
        return path.read_text() if path.exists() else ""

    def wait(self, number, condition, seconds=400):
        """Wait for something that the job must do before it ends."""
        while seconds and not condition():
            assert self.job(number)["JobState"] not in ("COMPLETED", "FAILED") or condition(), self.log(number)
            self.slurm("sleep", "0.5")
            seconds -= 0.5
        assert condition(), self.log(number)

    def ends_as(self, number, state):
        self.wait(number, lambda: self.job(number)["JobState"] == state)


@contextlib.contextmanager
def slurm_project(folder):
    require("slurm")
    daemons = []
    with two_machines() as machines, SlurmProject(folder, machines) as project:
        home = machines[0].folder
        host = os.uname().nodename.partition(".")[0]
        (home / "slurm.conf").write_text(CONFIG.format(host=host, head=HEAD, worker=WORKER, folder=home))
        (home / "munge.key").write_bytes(secrets.token_bytes(64))

        def start(machine, *words):
            log = folder / f"daemon_{len(daemons)}"
            daemons.append(Command([*machine.inside(home), *words], home, project.env, log))

        files = [f"--{name}={home}/munge.{name}" for name in ("socket", "pid-file", "seed-file")]
        start(machines[0], "munged", "--foreground", "--force", f"--key-file={home}/munge.key", *files)
        wait_for((home / "munge.socket").exists)
        start(machines[0], "slurmctld", "-D")
        for machine, name in zip(machines, ("n1", "n2"), strict=True):
            start(machine, "slurmd", "-D", "-N", name)
        wait_for(lambda: project.slurm("sinfo", "--noheader", "--partition=usual", "--format=%D %T") == "2 idle\n")
        try:
            yield project
        finally:
            for machine in machines:
                machine.kill()
            for daemon in daemons:
                daemon.process.wait()
