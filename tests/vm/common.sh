# What each check starts with. It runs in a login session of an ordinary user who may use sudo.
set -euxo pipefail

# Enters a new repository with one commit, beneath $1 or else the home.
new_project() {
    cd "$(mktemp -d -p "${1:-$HOME}" project-XXXX)"
    git init -q
    mkdir src
    seq 20 >src/lines
    git add .
    git commit -qm First
}

# Runs a command, and fails unless it exits with $1 and prints $2.
expect() {
    local status=0 said
    said=$("${@:3}" 2>&1) || status=$?
    [[ $status == "$1" && $said == *"$2"* ]]
}

wait_until() {
    local deadline=$((SECONDS + 300))
    until "$@"; do
        ((SECONDS < deadline))
        sleep 0.5
    done
}

# The end-to-end tests whose names contain $1, on the installed binary.
e2e() {
    [[ $("$HOME/bin/e2e" --list "$@") == *": test"* ]]
    SANDKEEP_TEST_BINARIES=/usr/bin SANDKEEP_TEST_SLOWDOWN=10 "$HOME/bin/e2e" --test-threads 2 "$@"
}
