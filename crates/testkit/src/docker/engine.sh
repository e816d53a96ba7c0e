# Runs a Docker engine in the current directory until stdin closes, then removes all that it made.
# Stdin closes however the starter ends, so not even `kill -9` of it leaves an engine behind.
#
# Arguments: the directory, and the group that may use the socket.

top=$1 group=$2
cgroup=${top##*/}

# This is the first process of a namespace, so the engine's processes and mounts all end with it.
inside='
    set -e
    # The machine may have an engine of its own: hide its sockets and settings, and add to neither.
    mount -t tmpfs -o mode=755 run /run
    if [ -d /etc/docker ]; then mount -t tmpfs -o mode=755 settings /etc/docker; fi
    ip link set lo up
    cat >containerd.toml <<END
version = 2
root = "$1/containerd"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
END
    containerd --config containerd.toml &
    until [ -S /run/containerd/containerd.sock ]; do kill -0 $!; sleep 0.02; done
    {
        dockerd --data-root "$1/data" --host "unix://$1/socket" --group "$2" \
            --containerd /run/containerd/containerd.sock \
            --cgroup-parent "/$3" --exec-opt native.cgroupdriver=cgroupfs \
            --iptables=false --ip-masq=false || touch failed
    } &
    cat >/dev/null
    # With cgroup v1 a paused process outlasts SIGKILL.
    find /sys/fs/cgroup -path "*/$3/*" -name freezer.state |
        while read -r state; do echo THAWED >"$state" || true; done
'
unshare --net --mount --propagation slave --pid --fork --mount-proc \
    sh -c "$inside" sh "$top" "$group" "$cgroup"
touch failed
# After a failure the starter reads the log first.
cat >/dev/null

find /sys/fs/cgroup -depth -type d \( -name "$cgroup" -o -path "*/$cgroup/*" \) -delete
rm -rf --one-file-system "$top"
