# shellcheck shell=bash
# Functions that the other scripts share.

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")

die() {
  echo "$(basename "$0"): $*" >&2
  exit 1
}

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

apt_get() {
  as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600 "$@"
}

# Installs what is missing of the named groups in packages.txt.
install_packages() {
  local group package missing=()
  if ! command -v apt-get >/dev/null; then
    echo "This is not Debian: install the equivalents of scripts/packages.txt yourself." >&2
    return
  fi
  while read -r group package; do
    [[ -n $group && " $* " == *" $group "* ]] || continue
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done <"$root/scripts/packages.txt"
  ((${#missing[@]} > 0)) || return 0

  ((EUID == 0)) || command -v sudo >/dev/null ||
    die "ask root to run: apt-get install ${missing[*]}"
  echo "Installing ${missing[*]}"
  # One broken third-party source fails an update that has fetched all we need.
  apt_get update || true
  apt_get install -y --no-install-recommends "${missing[@]}" >/dev/null ||
    die "could not install: ${missing[*]}"
}

# Debian 12's QEMU has no Flexible Data Placement. That of bookworm-backports does, and comes from
# the same mirror. Without it, one test is skipped.
# shellcheck disable=SC2016  # $(REPO_URI) is apt's own notation.
install_newer_qemu() {
  [[ $(qemu-system-x86_64 -device nvme-subsys,help 2>/dev/null) != *fdp* ]] || return 0
  local mirrors=(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian') mirror
  mirror=$("${mirrors[@]}" 'Codename: bookworm' 2>/dev/null | sed -n 1p) || true
  [[ -n $mirror ]] && { ((EUID == 0)) || command -v sudo >/dev/null; } || return 0
  echo "Installing QEMU from bookworm-backports"
  if ! grep -qrs '^[^#]*bookworm-backports' /etc/apt/sources.list /etc/apt/sources.list.d; then
    echo "deb $mirror bookworm-backports main" |
      as_root tee /etc/apt/sources.list.d/bookworm-backports.list >/dev/null || true
  fi
  apt_get update || true
  apt_get install -y --no-install-recommends -t bookworm-backports qemu-system-x86 >/dev/null ||
    echo "That failed, so the test of Flexible Data Placement will be skipped." >&2
}

# One job for each core, but no more than have 1.5 GiB of memory each. $JOBS overrides it.
job_count() {
  local kib limit jobs
  kib=$(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo)
  limit=$(cat /sys/fs/cgroup/memory.max 2>/dev/null || true)
  if [[ $limit =~ ^[0-9]+$ ]] && ((limit / 1024 < kib)); then kib=$((limit / 1024)); fi
  jobs=$((kib / (1536 * 1024)))
  ((jobs <= $(nproc))) || jobs=$(nproc)
  echo "${JOBS:-$((jobs > 0 ? jobs : 1))}"
}

# configure_into FOLDER MESON_OPTION...: configures the folder if its options are new.
configure_into() {
  local folder=$root/$1 output
  shift
  if [[ ! -f $folder/build.ninja ]]; then
    output=$(meson setup "$@" "$folder" "$root" 2>&1) || die "$output"
  elif [[ $(cat "$folder/options" 2>/dev/null) != "$*" ]]; then
    # `setup --reconfigure` would ignore new compiler flags.
    output=$(meson configure "$@" "$folder" 2>&1) || die "$output"
  fi
  echo "$*" >"$folder/options"
}

# build_into FOLDER MESON_OPTION...: the same, and builds.
build_into() {
  configure_into "$@"
  ninja -C "$root/$1" -j "$(job_count)"
}

# Prints where an environment with a recent PyTorch is, after installing it if micromamba is there.
# Debian's own is too old for tests/mount/test_real_programs.py and scripts/fsbench.py.
install_pytorch() {
  local prefix=${REDFS_PYTORCH:-${XDG_CACHE_HOME:-$HOME/.cache}/redfs/pytorch}
  echo "$prefix"
  [[ -z ${REDFS_PYTORCH:-} && ! -e $prefix/complete ]] && command -v micromamba >/dev/null ||
    return 0
  echo "Installing PyTorch into $prefix" >&2
  rm -rf "$prefix"
  micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    'pytorch-cpu>=2.5' safetensors numpy pip setuptools wheel pybind11 >&2 ||
    die "could not install PyTorch; take micromamba off PATH to skip the tests that need it"
  touch "$prefix/complete"
}
