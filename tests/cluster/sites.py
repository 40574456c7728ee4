"""A site with real OpenSSH and Slurm on test hosts. Nothing is installed, and nothing outlives it."""

import secrets
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

PACKAGES = ["munge", "openssh-client", "openssh-server", "slurm-client", "slurmctld", "slurmd"]
ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}:/usr/bin:/usr/sbin",
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "DISTBP_NO_COMPILE": "1",
    "TMPDIR": "/run",  # a host's own, so nodes share no socket, and a killed one leaves no folder
    "RAY_health_check_period_ms": "500",  # five refused checks make a node dead
}
SLURM = """
ClusterName=test
SlurmUser=root
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/run/slurm
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MessageTimeout=60
MailProg=/bin/true
PartitionName=all Nodes=ALL Default=YES
"""


def unpack_packages(folder):
    """Fetch Debian's packages and what this machine lacks for them, unless `folder` has them."""
    if not (folder / "usr").exists():
        (folder / "partial").mkdir(exist_ok=True)
        apt = ["apt-get", "-qq", f"-oDir::State::Lists={folder}", "-oDebug::NoLocking=1"]
        subprocess.run([*apt, "update"], check=True)
        download = [f"-oDir::Cache={folder}", "-oDir::Cache::Archives=.", "--download-only", "--reinstall"]
        subprocess.run([*apt, *download, "--no-install-recommends", "install", *PACKAGES], check=True)
        for package in folder.glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, folder / "draft"], check=True)
        (folder / "draft/usr/sbin/slurmstepd").symlink_to("slurmstepd-wlm")  # as its installation would
        (folder / "draft/usr").rename(folder / "usr")
    return folder


def _configure(names, folder):
    addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}
    key = folder / "key"
    nodes = "".join(f"NodeName={name} NodeAddr={address}\n" for name, address in addresses.items())
    variables = " ".join(["SetEnv", *map("=".join, ENVIRONMENT.items())])
    files = {
        "etc/passwd": f"root:*:0:0::{folder}:/bin/sh\nsshd:*:100:100::/run/sshd:/bin/false\n",
        "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
        "etc/munge/munge.key": secrets.token_hex(32),
        "etc/slurm/cgroup.conf": "CgroupPlugin=cgroup/v1\n",
        "etc/slurm/slurm.conf": f"SlurmctldHost={names[0]}({addresses[names[0]]})\n{nodes}{SLURM}",
        "etc/ssh/ssh_config": f"IdentityFile {key}\nStrictHostKeyChecking accept-new\nLogLevel ERROR\n",
        "etc/ssh/sshd_config": f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\n{variables}\n",
    }
    for name in names:
        known = addresses | {"localhost": "127.0.0.1", name: "127.0.1.1"}  # as on Debian and Ubuntu
        files[f"{name}/etc/hosts"] = "".join(f"{address} {host}\n" for host, address in known.items())
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


@contextmanager
def site(names, packages, folder):
    """Boot the hosts, with `folder` as their shared home. Yield what runs a command on the first."""
    _configure(names, folder)
    keygen = [packages / "usr/bin/ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"]
    subprocess.run(keygen, check=True)
    alone = ["unshare", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
    with ExitStack() as exits:
        hosts = []
        for name in names:
            boot = ["ip", "netns", "exec", name, *alone, Path(__file__).with_name("boot.sh"), name]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            hosts.append(
                exits.enter_context(subprocess.Popen([*boot, packages, folder], env=ENVIRONMENT, **pipes))
            )
            assert hosts[-1].stdout.readline() == b"up\n"
        (first,) = psutil.Process(hosts[0].pid).children()
        enter = ["nsenter", f"--target={first.pid}", "--mount", "--uts", "--pid", "--net", f"--wd={folder}"]
        yield [*enter, "env", "-i", f"HOME={folder}", *map("=".join, ENVIRONMENT.items())]
