# The package loads its profile where AppArmor can read it, and runs work either way.
. "$(dirname "$0")/common.sh"

aa-enabled
new_project
label() { sandkeep run -- cat /proc/self/attr/current; }
if [[ -e /etc/apparmor.d/abi/4.0 ]]; then
    expect 0 'sandkeep (unconfined)' label
    sandkeep doctor --apparmor-profile | sudo apparmor_parser --skip-kernel-load
    sudo dpkg --remove sandkeep
    [[ -z $(sudo grep '^sandkeep ' /sys/kernel/security/apparmor/profiles) ]]
    sudo dpkg -i /payload/sandkeep_*.deb
else
    [[ $(label) == unconfined && ! -L /etc/apparmor.d/sandkeep ]]
fi
sudo systemctl reload apparmor
