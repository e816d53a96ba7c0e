# The claims of the threat model.
. "$(dirname "$0")/common.sh"

e2e embedded::threats::
