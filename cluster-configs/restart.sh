#!/bin/sh
# Ends the processes that its last run left, and no others, then runs a command that starts daemons:
#
#   restart.sh ray start --head
#
# They share a session, whose id is recorded. An idle member holds a lock on the record, so an id that has
# outlived its session, in a reboot for instance, is never taken for that of another.
set -eu
record=$HOME/.distbp-session
if ! flock --nonblock "$record" true; then
    session=$(cat "$record")
    while members=$(pgrep --session "$session" --runstates R,S,D,T); do
        echo "$members" | xargs kill -KILL 2> /dev/null || true
        sleep 0.2
    done
fi
# shellcheck disable=SC2016
exec setsid --wait sh -c '
    exec 9> "$0" && flock 9 && echo $$ >&9
    sleep infinity < /dev/null > /dev/null 2>&1 &
    exec "$@" 9>&-' "$record" "$@"
