#!/usr/bin/env bash
# Gives a Debian or Ubuntu image what Horovod's build and a cluster's mpirun need.
# The tests pass a directory to stand for the root.
set -euo pipefail
root=${1:-}

packages=(ca-certificates cmake g++ make openssh-client openssh-server)
command -v mpicxx >/dev/null || packages+=(libopenmpi-dev openmpi-bin)
python3 -c 'import ensurepip' 2>/dev/null || packages+=(python3-dev python3-venv)
apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "${packages[@]}"
rm -rf "$root"/var/lib/apt/lists/*

# The package has made host keys, which everyone with the image would share.
rm -f "$root"/etc/ssh/ssh_host_*
# sshd does not start without it.
mkdir -p "$root/run/sshd"
