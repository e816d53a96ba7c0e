# The write broker's tests.
. "$(dirname "$0")/common.sh"

e2e embedded::broker::
