# Undo, forks and attributes, with the project and Sandkeep's state on btrfs and on XFS.
. "$(dirname "$0")/common.sh"

for kind in btrfs xfs; do
    truncate -s 1G "$HOME/$kind.img"
    "/usr/sbin/mkfs.$kind" -q "$HOME/$kind.img"
    sudo mkdir "/$kind"
    sudo mount -o loop "$HOME/$kind.img" "/$kind"
    sudo chown tester: "/$kind"
    for tests in everyday forks coverage::attributes broker::hard_links; do
        TMPDIR=/$kind e2e "embedded::$tests::"
    done
done

# A subvolume has a device number of its own, though it is no mount.
new_project /btrfs
btrfs subvolume create part
echo kept >part/file
sandkeep run -- sh -c 'rm part/file; echo new >part/new'
sandkeep undo
[[ $(cat part/file) == kept && ! -e part/new ]]
