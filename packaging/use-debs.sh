# shellcheck shell=bash
# What packaging/try-debs runs inside the clean root. $1 is the checkout's path outside it.
set -euo pipefail

step() { printf '\n== %s\n' "$*"; }
install_quietly() {
  DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
    -o Dpkg::Options::=--force-unsafe-io "$@" >/apt.log 2>&1 || { tail -n 30 /apt.log && false; }
}
examples=/usr/share/doc/redfs/examples
[[ ! -e $1/meson.build ]]

step "The packages alone: redfs up, and mount -t redfuse"
apt-get -qq update
install_quietly /debs/*.deb
redfs up /srv/redfs --size 1G
mount -t redfuse /srv/redfs/cluster.toml /mnt
echo kept >/mnt/note
python3 -c 'import redfs; assert redfs.open("/mnt/note", "rb").read() == b"kept\n"'
umount /mnt

step "fstab"
echo '/srv/redfs/cluster.toml /mnt redfuse _netdev,nofail,memory=256M 0 0' >/etc/fstab
mount -a
grep -x kept /mnt/note
redfs status /srv/redfs

step "fio"
install_quietly fio gcc libc6-dev man-db pkgconf python3-torch systemd
fio --name=check --directory=/mnt --size=128M --bs=1M --rw=write --end_fsync=1 --verify=crc32c \
  --verify_state_save=0 | grep -E 'err= 0|READ:|WRITE:'

step "The examples"
python3 $examples/checkpoint.py /mnt/model.pt
mkdir /mnt/samples
for number in {1..40}; do printf '\1\2' >"/mnt/samples/$number"; done
python3 $examples/dataset.py /mnt/samples | grep '40 files, whose bytes add up to 120'
# shellcheck disable=SC2046 # Several flags.
gcc $examples/read_file.c $(pkg-config --cflags --libs redfs) -o /read_file
/read_file /mnt/model.pt | cmp - /mnt/model.pt

step "Units, manual pages and completion"
systemd-analyze verify redfs-meta.service redfs-store.service
man -w redfs mount.redfuse
bash -c 'source /usr/share/bash-completion/completions/redfs && complete -p redfs'

step "Removal"
umount /mnt
redfs down /srv/redfs
apt-get -qq -y -o Dpkg::Use-Pty=0 purge 'redfs-*' 'libredfs*' python3-redfs >/apt.log
[[ ! -e /usr/bin/redfs && ! -L /sbin/mount.redfuse && ! -e /usr/lib/python3/dist-packages/redfs ]]
echo "The packages work."
