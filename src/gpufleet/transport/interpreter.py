"""The shell script that chooses a host's Python, and starts the agent in it."""

from gpufleet.agent.core.common import SYSTEM_PATH
from gpufleet.transport.reply import NO_PYTHON, UNTRUSTED_PYTHON

PYTHONS = ("python3", *(f"python3.{minor}" for minor in range(14, 7, -1)))

# Its arguments: this script, the program, a Python to try first, and how many have been tried. One that is too old
# starts the search again with its own arguments.
#
# Root looks in the system's folders first. It takes a Python only if no other user can change it, its library's folder
# or a folder on the way to either. `-O /` tells root without a process, and `command -p` does not use the login's PATH.
SEARCH = f"""\
search=$1 boot=$2 own=$3 tried=$4 count=0 refused= root=
attempt() {{
    count=$((count + 1))
    [ $count -le $tried ] || exec "$1" -ISBc "$boot" "$search" "$boot" "$own" $count
}}
vet() {{
    real=$(command -p readlink -f "$1") || return
    found=$1
    set -- /
    for path in "$found" "$real" "${{real%/*/*}}"/lib/python3*; do
        while [ -e "$path" ]; do set -- "$@" "$path"; path=${{path%/*}}; done
    done
    loose=$(command -p find -L "$@" -prune ! -user 0 -print -o \\
        '(' -perm -002 -o -perm -020 ! -group 0 ')' ! '(' -type d -perm -1000 ')' -print) && [ -z "$loose" ] && return
    refused=${{refused:-$found}}
    return 1
}}
[ ! -x "$own" ] || attempt "$own"
[ ! -O / ] || root={SYSTEM_PATH}
for folders in $root "$PATH"; do
    for name in {" ".join(PYTHONS)}; do
        rest=$folders:
        while [ "$rest" ]; do
            python=${{rest%%:*}}/$name rest=${{rest#*:}}
            case $python in /*) [ -f "$python" ] && [ -x "$python" ] || continue ;; *) continue ;; esac
            if [ -z "$root" ]; then attempt "$python"; elif vet "$python"; then attempt "$real"; fi
        done
    done
done
if [ "$refused" ]; then echo "{UNTRUSTED_PYTHON}: $refused"; else echo "{NO_PYTHON}"; fi >&2
exit 127
"""
