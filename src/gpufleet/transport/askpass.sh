#!/bin/sh
# Answers ssh's prompt, $1, from the standard input of ssh: pairs of lines, a password and a key's passphrase.

# A jump host's ssh is not one that gpufleet started, and must not get the secrets of the host behind it.
if [ -e "$GPUFLEET_SSH_FOLDER/$PPID.pid" ] && [ -z "$SSH_ASKPASS_PROMPT" ] &&
    IFS= read -r password && IFS= read -r passphrase; then
    case $1 in
    "Enter passphrase for "*) answer=$passphrase ;;
    "Enter PIN for "* | *"(yes/no"*) answer= ;;
    *) answer=$password ;;
    esac
    [ -z "$answer" ] || { printf '%s\n' "$answer"; exit; }
fi
printf 'nobody can answer: %s\n' "$1" >&2
exit 1
