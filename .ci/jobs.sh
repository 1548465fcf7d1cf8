# Steps, and shell functions that run in the background while other steps do. For .ci/run to source.

declare -A running=()
logs=$(mktemp -d)

step() { printf '\n== %s (at %d s)\n' "$*" "$SECONDS"; }

# Starts the function $1 in a process group of its own, and keeps its output for `finish`.
start() {
  set -m
  (set +m; "${@:2}"; "$1"; step "$1 ended") </dev/null >"$logs/$1" 2>&1 &
  running[$1]=$!
  set +m
}

# The same, on a core only while nothing else wants it, so that no test waits for the function.
start_when_idle() { start "$1" take_idle_policy; }
take_idle_policy() { chrt --idle --pid 0 "$BASHPID" || renice -n 19 -p "$BASHPID"; }

# Waits for the function $1, prints its output, and fails if it did.
finish() {
  step "waiting for $1"
  local status=0
  wait "${running[$1]}" || status=$?
  unset "running[$1]"
  cat "$logs/$1"
  return "$status"
}

end_jobs() {
  for pid in "${running[@]}"; do kill -- "-$pid" 2>/dev/null || true; done
  rm -rf "$logs"
}
trap end_jobs EXIT
