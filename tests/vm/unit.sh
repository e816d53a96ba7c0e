# The services start under the shipped unit. A run's limits are cgroups within it, and outlast a restart.
. "$(dirname "$0")/common.sh"

services=(policy guard snapshot runtime)
sudo install /payload/bin/sandkeep-* /payload/bin/nats-server /usr/local/bin
sudo install -m 644 /payload/deploy/systemd/sandkeep@.service /etc/systemd/system
sudo useradd --system --home-dir /var/lib/sandkeep sandkeep
sudo mkdir /etc/sandkeep
url() { echo "SANDKEEP_NATS_URL=nats://$1:only-for-tests@127.0.0.1:4222"; }
passwords=()
for name in "${services[@]}" client auditor; do
    passwords+=("--setenv=SANDKEEP_${name^^}_PASSWORD=only-for-tests")
    url "$name" | sudo tee "/etc/sandkeep/$name.env"
done
sudo systemd-run --unit nats-server "${passwords[@]}" nats-server -c /payload/deploy/nats-server.conf -sd /var/lib/nats
trap 'sudo journalctl --no-pager -u "sandkeep@*" | tail -n 40; sudo systemctl stop "sandkeep@*" nats-server' EXIT
sudo systemctl start "${services[@]/#/sandkeep@}"

new_project
export "$(url client)" SANDKEEP_NODE=laptop
wait_until sandkeep create job --node guest --from .
expect 0 /sandkeep@runtime.service/sandkeep- sandkeep run -n job --memory 100M -- cat /proc/self/cgroup
run=$(sandkeep run -n job --detach --memory 100M -- sh -c \
    'echo started; until [ -e go ]; do sleep 0.2; done; python3 -c "b\"x\" * (900 << 20)"')
wait_until expect 0 started sandkeep output "$run"

sudo systemctl restart sandkeep@runtime
# The kernel rounds it down to whole pages.
limit() { cat /sys/fs/cgroup/system.slice/*/sandkeep@runtime.service/sandkeep-*/memory.max; }
wait_until expect 0 99999744 limit
wait_until expect 0 "$run" sandkeep ps -n job
sandkeep run -n job -- touch go
expect 137 '"memory"' sandkeep wait "$run" --json
[[ $(systemctl show --property NRestarts --value sandkeep@runtime) == 0 ]]
