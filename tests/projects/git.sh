# Branches, a stash, a rebase, a bisection and a push, against the repository at $REMOTE.

prepare() {
    git clone -q "$REMOTE" . 2>&1
    seq 20 >lines
    git add .
    git commit -qm First
    git push -q origin HEAD
}

task() {
    git switch -qc topic
    for number in 1 2 3 4; do
        echo $number >>notes
        git add notes
        git commit -qm "Note $number"
    done
    echo unfinished >>notes
    git stash -q
    git switch -q main
    sed -i 1d lines
    git commit -qam Shorten
    git push -q
    git rebase -q main topic
    git bisect start topic main >/dev/null
    git bisect run sh -c '! grep -q 3 notes' 2>&1 | grep -x ' *Note [0-9]'
    git bisect reset >/dev/null 2>&1
    git stash pop -q
    git commit -qam Finish
    git tag -am Release v1
    git push -qu --follow-tags origin topic
    git pull -q
    git gc -q
    git fsck --no-dangling
    git ls-remote origin | cut -f2
    git log --format=%s
}
