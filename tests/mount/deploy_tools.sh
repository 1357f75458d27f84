# shellcheck shell=bash
# What test_deploy.py gives each of its machines. $RACK has a folder for each of them.

export PATH=/usr/sbin:/usr/bin HOME=/root LC_ALL=C.UTF-8
own=$RACK/$HOSTNAME

# Gives the machine its address, and its own copy of every folder that the manual writes to.
boot() {
  ip address add "$1/24" dev eth0
  ip link set eth0 up
  mkdir -p "$own"/{etc,work,redfs,lib,log,mnt}
  mount -t overlay overlay -o "lowerdir=/etc,upperdir=$own/etc,workdir=$own/work" /etc
  mount --bind "$RACK/hosts" /etc/hosts
  mount -t overlay overlay -o "lowerdir=$RACK/sbin:/usr/sbin" /usr/sbin
  mount -t tmpfs -o mode=755 tmpfs /run
  mount -t tmpfs tmpfs /dev/shm
  mkdir -p /etc/redfs
  mount --bind "$own/redfs" /etc/redfs
  for folder in /var/lib /var/log /mnt; do mount --bind "$own/${folder##*/}" $folder; done
}

# RedFS is in /usr/sbin already. PostgreSQL is too, and lacks only what its package does last.
apt-get() {
  [[ $* == "install -y postgresql" ]] || return 0
  rm -rf /etc/postgresql/*
  install -d -o postgres -g postgres /var/lib/postgresql /var/log/postgresql /run/postgresql
  make-ssl-cert generate-default-snakeoil --force-overwrite
  pg_createcluster 15 main --start -- --no-sync
}

systemctl() {
  local unit=${*: -1} command
  if [[ $unit == postgresql ]]; then
    pg_ctlcluster 15 main "$1"
    return
  fi
  read -ra command < <(sed -n 's|^ExecStart=@bindir@/||p' "$CHECKOUT/packaging/$unit.service.in")
  "${command[@]}" >>"/var/log/$unit.log" 2>&1 </dev/null &
  echo $! >"/run/$unit.pid"
}

scp() {
  local target=${*: -1}
  local path=${target#*:}
  path=${path#/etc}
  cp "${@:1:$#-1}" "$RACK/${target%%:*}${path#/var}"
}
