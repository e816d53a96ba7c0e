# Container sandboxes on rootless Podman, with no variable set.
. "$(dirname "$0")/common.sh"

systemctl --user start podman.socket
cd "$(mktemp -d)"
mkdir bin etc tmp
cp /usr/bin/busybox bin
for name in $(busybox --list); do [[ -e bin/$name ]] || ln -s busybox "bin/$name"; done
printf 'root:x:0:0::/root:/bin/sh\napp:x:1234:1234::/tmp:/bin/sh\n' >etc/passwd
printf 'root:x:0:\napp:x:1234:\n' >etc/group
chmod 755 .
chmod 1777 tmp
tar -c --owner=0 --group=0 . | podman import - as-root
tar -c --owner=0 --group=0 . | podman import --change 'VOLUME /data' - with-volume
tar -c --owner=0 --group=0 . | podman import --change 'USER app' --change 'VOLUME /tmp' - as-app

new_project
sandkeep create stored --image with-volume
sandkeep run -- chown 1234 /data
expect 0 1234 sandkeep run -- stat -c %u /data
sandkeep run -- sh -ec 'cd /data; echo row >table; ln table twin; mkfifo pipe; chown 1234:1234 . table; chmod 4750 table'
sandkeep run -- sh -ec 'rm /data/*; chown 0 /data'
sandkeep undo --force
expect 0 '1234 2 4750 1234' sandkeep run -- sh -ec 'test -p /data/pipe; echo $(stat -c "%u %h %a" /data/twin; stat -c %u /data)'
sandkeep destroy --purge stored
podman rmi with-volume

new_project

sandkeep create first --image as-root
sandkeep run -- sh -ec 'rm /bin/vi src/lines; echo new >made; chown 1234 made; echo row >/etc/table; chown 1234 /etc/table'
[[ $(stat -c %U made) == tester ]]
sandkeep undo --force
[[ -e src/lines && ! -e made ]]
sandkeep run -- sh -ec 'test -e /bin/vi; test ! -e /etc/table; ! echo evil >.git/hooks/pre-commit'
sandkeep redo --force
expect 0 '1234 4' sandkeep run -- stat -c '%u %s' /etc/table

python3 -m http.server --bind 127.0.0.1 --directory "$PWD" 8321 >/dev/null 2>&1 &
trap "kill $!" EXIT
wait_until curl -sf localhost:8321/made
expect 1 '' sandkeep run -- wget -qO- http://localhost:8321/made
expect 0 new sandkeep run --allow localhost:8321 -- wget -qO- http://localhost:8321/made

# The host replaces a protected file during a run.
sandkeep run -- sh -ec 'touch started; until [ -e finish ]; do sleep 0.2; done
    until ! (: >>.git/config); do sleep 0.2; done' &
wait_until test -e started
git config core.editor vi
touch finish
wait $!
sandkeep destroy --purge first

new_project
sandkeep create second --image as-app
expect 0 app sandkeep run -- sh -ec 'echo new >made; echo own >/tmp/own; id -un'
[[ $(stat -c %U made) == tester ]]
sandkeep run -- rm /tmp/own
sandkeep undo --force
expect 0 app sandkeep run -- stat -c %U /tmp/own
sandkeep destroy --purge second
[[ $(podman images --all --format '{{.Repository}}' | sort | xargs) == 'localhost/as-app localhost/as-root' ]]
[[ -z $(podman ps --all --quiet; podman volume ls --quiet) ]]
