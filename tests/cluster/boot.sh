#!/bin/sh
# Boots one host of a test site, as the first process of namespaces of its own: boot.sh NAME PACKAGES SITE.
# The unpacked PACKAGES and SITE/etc show through /usr and /etc. The host ends when standard input closes.
set -eu
name=$1 packages=$2 site=$3
hostname "$name"
mount -t overlay -o "lowerdir=$packages/usr:/usr" overlay /usr
mount -t overlay -o "lowerdir=$site/$name/etc:$site/etc:/etc" overlay /etc
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /sys/fs/cgroup # slurmd insists on control groups, and gets empty ones
mkdir /run/sshd /run/munge /run/slurm /sys/fs/cgroup/freezer /sys/fs/cgroup/cpuset /sys/fs/cgroup/memory

/usr/sbin/sshd -E "$site/$name/sshd.log"
munged --force --log-file "$site/$name/munged.log" --seed-file /run/munge/seed
if grep -q "^SlurmctldHost=$name(" /etc/slurm/slurm.conf; then
    slurmctld-wlm -L "$site/$name/slurmctld.log"
fi
slurmd-wlm -L "$site/$name/slurmd.log"
echo up
cat > /dev/null
