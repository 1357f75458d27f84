# shellcheck shell=bash
# Functions that the other scripts share.

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")

die() {
  echo "$(basename "$0"): $*" >&2
  exit 1
}

# Installs what is missing of the named groups in packages.txt.
install_packages() {
  local group package missing=() as_root=()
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

  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "ask root to run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}"
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq
    -o DPkg::Lock::Timeout=600)
  # One broken third-party source fails an update that has fetched all we need.
  "${apt[@]}" update || true
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null ||
    die "could not install: ${missing[*]}"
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
  local folder=$root/$1 again=()
  shift
  if [[ ! -f $folder/build.ninja || $(cat "$folder/options" 2>/dev/null) != "$*" ]]; then
    [[ ! -f $folder/build.ninja ]] || again=(--reconfigure)
    local output
    output=$(meson setup "${again[@]}" "$@" "$folder" "$root" 2>&1) || die "$output"
    echo "$*" >"$folder/options"
  fi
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
