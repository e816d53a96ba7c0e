# The package installs, and finds the machine ready.
. "$(dirname "$0")/common.sh"

sudo dpkg -i /payload/sandkeep_*.deb
git config --global user.name Tester
git config --global user.email tester@home.test
git config --global init.defaultBranch main
sandkeep doctor

mkdir -p "$HOME/bin"
cp /payload/bin/e2e "$HOME/bin"
sudo chmod 755 /payload
sudo mkdir -p "$(dirname "$(cat /payload/checkout)")"
sudo ln -sT /payload "$(cat /payload/checkout)"
