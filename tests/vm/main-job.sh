# A run builds and destroys while its user edits, and undo takes back only the run.
. "$(dirname "$0")/common.sh"

new_project
echo secret >"$HOME/sentinel"
echo 'int main() {}' >main.c
sandkeep status
expect 1 'No such file' sandkeep run -- cat "$HOME/sentinel"
expect 0 secret sandkeep run --read "$HOME/sentinel" -- cat "$HOME/sentinel"

sandkeep run -- sh -ec 'make main; ./main; touch started; until [ -e mine ]; do sleep 0.2; done
    mv main src; git rm -q src/lines; git commit -qm Second; echo evil >.envrc' &
wait_until test -e started
echo mine >mine
wait $!
[[ -e src/main && ! -e src/lines && ! -e .envrc ]]
sandkeep undo
[[ $(cat mine) == mine && $(wc -l <src/lines) == 20 && ! -e src/main && $(git log --format=%s) == First ]]

e2e embedded::everyday::
