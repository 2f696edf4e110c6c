# shellcheck shell=bash
# Reports the environment as the code found it and as it left it, for a session to carry over.
__napbox_report=$NAPBOX_REPORT
unset NAPBOX_REPORT BASH_ENV
__napbox_snapshot() {
    # The code may have changed PATH, so `env` is looked for in the standard places.
    { command -p env -0 && printf '\0'; } >>"$__napbox_report"
}
__napbox_snapshot
trap '{ set +x; } 2>/dev/null; __napbox_snapshot' EXIT
