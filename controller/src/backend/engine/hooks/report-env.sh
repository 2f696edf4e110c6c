# shellcheck shell=bash
# Reports the environment as the code found it and as it left it, for a session to carry over.
__napbox_report=$NAPBOX_REPORT
unset NAPBOX_REPORT BASH_ENV

__napbox_snapshot() (
    set +eu
    # No program can start with a variable of 128 KiB, so those that may be as long are printed from here.
    for __napbox_name in $(compgen -e); do
        __napbox_value=${!__napbox_name}
        if [ ${#__napbox_value} -gt 30000 ]; then
            printf '%s=%s\0' "$__napbox_name" "$__napbox_value"
            export -n "${__napbox_name?}"
        fi
    done
    export -n __napbox_name __napbox_value
    # The code may have changed PATH, so `env` is looked for in the standard places.
    command -p env -0 && printf '\0'
) >>"$__napbox_report"

__napbox_snapshot
trap '{ set +x; } 2>/dev/null; __napbox_snapshot' EXIT
