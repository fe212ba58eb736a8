# Sourced by the entry scripts: installs what is missing, configures and builds. All of it speaks on stderr.
# PULLBACK_PRESET names a preset of CMakePresets.json; the default is release.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
preset=${PULLBACK_PRESET:-release}
build_dir=$root/build/$preset
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

# The parts of the project that `build` turns on go by the entry script's folder. The script may set others.
case $(cd "$(dirname "${BASH_SOURCE[1]:-.}")" && pwd)/ in
  "$root"/examples/*) parts=(EXAMPLES) ;;
  "$root"/bench/*) parts=(BENCH) ;;
  "$root"/tests/*) parts=(EXAMPLES TESTS) ;;
  *) parts=(EXAMPLES TESTS BENCH) ;;
esac

die() {
  echo "$1" >&2
  exit 2
}

# apt_install PACKAGE...: does nothing unless this is root on a system with apt.
apt_install() {
  [ $# -gt 0 ] && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null || return 0
  { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"; } </dev/null >&2 ||
    echo "apt could not install $*; going on without it" >&2
}

# need_programs PROGRAM:PACKAGE...
need_programs() {
  local pair missing=()
  for pair in "$@"; do command -v "${pair%%:*}" >/dev/null || missing+=("${pair##*:}"); done
  apt_install ${missing[@]+"${missing[@]}"}
  for pair in "$@"; do command -v "${pair%%:*}" >/dev/null || die "${pair%%:*} is needed: install ${pair##*:}"; done
}

# need_clang_runtime NAME: Clang, and its library for a sanitizer or the fuzzer.
need_clang_runtime() {
  need_programs clang++-19:clang-19
  compgen -G "$(clang++-19 -print-resource-dir)/lib/*/libclang_rt.$1*" >/dev/null || apt_install libclang-rt-19-dev
}

# need_libraries CMAKE_PACKAGE:APT_PACKAGE...: CMake downloads any that are still missing afterwards.
need_libraries() {
  local pair missing=() probe
  probe=$(mktemp -d)
  printf '%s\n' 'cmake_minimum_required(VERSION 3.25)' 'project(probe CXX)' 'find_package(${package} REQUIRED)' >"$probe/CMakeLists.txt"
  # One run for each, as a search can end CMake: FindMPI does where mpicxx is installed and its headers are not.
  for pair in "$@"; do
    cmake -S "$probe" -B "$probe/build" -G Ninja -Dpackage="${pair%%:*}" &>/dev/null || missing+=("${pair##*:}")
  done
  rm -rf "$probe"
  apt_install ${missing[@]+"${missing[@]}"}
}

# Turns on the `parts` that the build folder lacks, and fetches the libraries of those alone.
configure() {
  local part options=() libraries=(Eigen3:libeigen3-dev nlohmann_json:nlohmann-json3-dev)
  for part in ${parts[@]+"${parts[@]}"}; do
    ! grep -qsx "PULLBACK_$part:BOOL=ON" "$build_dir/CMakeCache.txt" || [ ! -f "$build_dir/build.ninja" ] || continue
    options+=("-DPULLBACK_$part=ON")
    case $part in
      EXAMPLES) libraries+=(CLI11:libcli11-dev) ;;
      TESTS) libraries+=(doctest:doctest-dev) ;;
      BENCH) libraries+=(benchmark:libbenchmark-dev) ;;
    esac
  done
  [ ${#options[@]} -gt 0 ] || return 0
  need_programs "${CXX:-c++}:g++" cmake:cmake ninja:ninja-build
  case $preset in mpi | ci) need_programs mpirun:openmpi-bin && libraries+=(MPI:libopenmpi-dev) ;; esac
  need_libraries "${libraries[@]}"
  cmake -S "$root" --preset "$preset" -G Ninja "${options[@]}" >&2
}

# build TARGET...
build() {
  mkdir -p "$build_dir"
  {
    flock 9  # commands that start together take turns
    configure
    cmake --build "$build_dir" --parallel "$jobs" --target "$@" >&2
  } 9>"$build_dir/.lock"
}

# run_suite FOLDER SUITE SUFFIX [NAME] [FLAG...]: builds and runs the suite, or only its file NAME_SUFFIX.cpp.
run_suite() {
  local folder=$1 target=$2 suffix=$3
  shift 3
  if [ $# -gt 0 ] && [[ $1 != -* ]]; then
    target=$1_$suffix
    [ -n "$(find "$root/$folder" -name "$target.cpp")" ] || die "there is no $target.cpp in $folder/"
    shift
  fi
  build "$target"
  exec "$build_dir/bin/$target" "$@"
}
