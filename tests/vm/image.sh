# Runs once, as root, in each new image of `cargo xtask vm`.
useradd --create-home --shell /bin/bash tester
echo 'tester ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/tester
install -D -o tester -m 600 /key.pub /home/tester/.ssh/authorized_keys
chown tester: /home/tester/.ssh
echo guest >/etc/hostname
printf '127.0.0.1 localhost guest\n::1 localhost\n' >/etc/hosts
mkdir /payload
echo '/dev/vdb /payload ext4 defaults 0 0' >/etc/fstab
printf '[Match]\nName=e*\n[Network]\nAddress=10.0.2.15/24\n' >/etc/systemd/network/qemu.network
systemctl enable systemd-networkd
# These only slow the boot down.
systemctl mask systemd-networkd-wait-online.service podman-auto-update.service podman-restart.service \
    podman.service podman-clean-transient.service e2scrub_reap.service
