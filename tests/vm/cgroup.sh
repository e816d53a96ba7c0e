# Limits and pauses go through a cgroup where the user has one, and work without.
. "$(dirname "$0")/common.sh"

new_project
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
delegated() { systemd-run --quiet --user --scope "$@"; }
allocate='import sys; b"x" * (int(sys.argv[1]) << 20)'
fork='for n in $(seq $0); do sleep 2 & done; wait'

expect 0 '"memory_limit":"cgroup"' delegated sandkeep status --json
expect 0 '"memory_limit":"rlimit"' sandkeep status --json
expect 0 /sandkeep- delegated sandkeep run --memory 100M -- cat /proc/self/cgroup
for how in delegated env; do
    $how sandkeep run --memory 100M -- python3 -c "$allocate" 20
    expect 137 '"reason":"memory"' $how sandkeep run --json --memory 100M -- python3 -c "$allocate" 900
    $how sandkeep run --pids 20 -- sh -c "$fork" 5
    expect 137 '"reason":"pids"' $how sandkeep run --json --pids 10 -- sh -c "$fork" 50
done

# A restore freezes the run's cgroup, and thaws it again.
ours() { find /sys/fs/cgroup/user.slice -name 'sandkeep-*'; }
sandkeep snapshot create --label before
delegated sandkeep run --memory 100M -- sh -c 'touch started; until [ -e finish ]; do sleep 0.2; done' &
run=$!
wait_until test -e started
python3 - "$(ours)/cgroup.events" >"$HOME/frozen" <<'END' &
import sys
print("watching", flush=True)
while "frozen 1" not in open(sys.argv[1]).read():
    pass
print("frozen")
END
wait_until grep -q watching "$HOME/frozen"
sandkeep snapshot restore before
wait_until grep -q frozen "$HOME/frozen"
[[ ! -e started ]]
touch finish
wait $run
[[ -z $(ours) ]]
